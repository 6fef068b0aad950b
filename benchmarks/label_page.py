"""The labelling page on cifar's pool of 5,000, driven by keys in Chromium, and then killed."""

import csv
import shutil
import statistics
import subprocess
import time
from pathlib import Path

from common import COMMAND, row, run_parts
from playwright.sync_api import sync_playwright

from tau_probe import embed

KEYS = "1234567890"
BUDGET = 20  # the default of `label`


def page(arguments):
    """The wait from a key to the next picture. The image size changes only the time to embed."""
    pool = arguments.data / "cifar/pool"
    paths = embed(pool, image_size=arguments.size, cache=True).paths
    classes = sorted({Path(path).parent.name for path in paths})
    command = [*COMMAND, "label", pool, "--classes", ",".join(classes), "--no-open"]
    command += ["--image-size", str(arguments.size)]
    started, waits, given = time.perf_counter(), [], {}
    server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    with server, sync_playwright() as playwright:
        try:
            tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            tab.goto(server.stdout.readline().strip())
            tab.wait_for_selector("body:not(.busy) #stage img")
            opening = time.perf_counter() - started
            for _ in range(arguments.answers):
                path = Path(paths[int(tab.get_attribute("#stage img", "src").split("/")[1])])
                given[path], started = path.parent.name, time.perf_counter()
                tab.keyboard.press(KEYS[classes.index(given[path])])
                tab.wait_for_function("() => !document.body.classList.contains('busy')")
                waits.append(time.perf_counter() - started)
        finally:
            server.kill()
    with open("labels.csv") as file:
        saved = {Path(each["path"]).resolve(): each["label"] for each in csv.DictReader(file)}
    batches = waits[BUDGET - 1 :: BUDGET]  # The last answer of a batch waits for the next batch.
    survived = len(given.items() & saved.items())
    row("start, s", "answer, median s", "next batch, median s", "slowest, s", "saved after SIGKILL")
    row(opening, statistics.median(waits), statistics.median(batches), max(waits), survived)


if __name__ == "__main__":
    run_parts(__doc__, page, size=28, answers=200)
