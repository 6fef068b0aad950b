"""The labelling page: how long it keeps a person waiting, and its advice on when to stop."""

import csv
import shutil
import statistics
import subprocess
import time
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from common import COMMAND, features, row, run_parts
from playwright.sync_api import sync_playwright

from tau_probe import Embeddings, embed
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.detect.evaluation import classification_metrics
from tau_probe.detect.model_fit import fit_model
from tau_probe.detect.settings import FitSettings
from tau_probe.labels.table import LabelRow
from tau_probe.serve.label.loop import Loop

KEYS = "1234567890"
BUDGET = 20  # the default of `label`
SETS = (
    ("flowers/train", "flowers/test"),
    ("classes/trash",),
    ("classes/blood_cells",),
    ("cifar/train",),
)
READ_AT = range(BUDGET, 141, BUDGET)  # the numbers of labels at which the page's advice is read


def page(arguments):
    """The wait from a key to the next picture on cifar's pool of 5,000, in Chromium, until killed.

    The image size changes only the time to embed.
    """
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
                tab.wait_for_selector("body:not(.unseen)")  # An earlier key would not count.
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


def advice_and_gains(images, seed):
    """Label two thirds of the images as the page would, and test on the rest."""
    order = np.random.default_rng(seed).permutation(len(images))
    pool, test = images[order[len(order) // 3 :]], images[order[: len(order) // 3]]
    nothing, settings = Embeddings.concatenate([]), FitSettings(keep_strays=True, seed=seed)
    options = {"budget": BUDGET, "random_share": 0.2, "seed": seed}
    loop = Loop(replace(pool, labels=[]), nothing, nothing, Preprocessing(), **options)
    asked, rows, advice, accuracy = [], [], {}, {}
    while len(rows) < 2 * max(READ_AT):
        for question in loop.next_batch(rows, ()):
            image = loop.pool.row(question.image)
            asked.append(question.image)
            rows.append(LabelRow(image.path, pool.labels[asked[-1]], question.picked, image.hash))
        model = fit_model(pool[asked], "knn", settings, with_layers=True).model
        accuracy[len(rows)] = 100 * classification_metrics(model, test)["accuracy"]
        if len(rows) in READ_AT:
            estimate = loop.accuracy(rows)
            advice[len(rows)] = estimate.trend if estimate else "early"
    return [(advice[count], accuracy[2 * count] - accuracy[count]) for count in READ_AT]


def advice(arguments):
    """What twice the labels then gained on a test set, in points, by what the page had said."""
    row("backbone", "the page says", "times", "mean gain", "largest gain")
    for backbone in arguments.backbones.split(","):
        gains = defaultdict(list)
        for folders, seed in product(SETS, range(10, 10 + arguments.seeds)):
            parts = [features(arguments.data / folder, backbone) for folder in folders]
            for said, gain in advice_and_gains(Embeddings.concatenate(parts), seed):
                gains[said].append(gain)
        for said, each in sorted(gains.items()):
            row(backbone, said, len(each), f"{np.mean(each):.1f}", f"{max(each):.1f}")


if __name__ == "__main__":
    options = {"size": 28, "answers": 200, "backbones": "dinov2-small,resnet50", "seeds": 2}
    run_parts(__doc__, page, advice, **options)
