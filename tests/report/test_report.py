"""The reports, in a real browser."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from expected import own_weights
from playwright.sync_api import sync_playwright
from samples import files, picture

from tau_probe import Probe, diagnose, evaluate, score_pool, select
from tau_probe.report.page import Block, Card, Page

MARKUP = "<img src=x onerror=alert(1)>$\\x$"


@pytest.fixture(scope="module")
def visit():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)

        def opened(path):
            page, requests = browser.new_page(), []
            page.on("request", lambda request: requests.append(request.url))
            page.goto(url := Path(path).absolute().as_uri())
            assert [each for each in requests if not each.startswith("data:")] == [url]
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.locator("script, [onerror]").count() == 0
            return page

        yield opened


@own_weights
def test_the_pool_report(visit, data, backbone):
    shutil.copytree(data.train, "train")
    Path("train/red").rename(Path("train", MARKUP))
    shutil.copytree(data.novel, "pool")
    Path("pool", f"{MARKUP}.png").touch()
    probe = Probe.fit("train", backbone=backbone)
    score_pool(probe, ["pool", data.test], "s.csv", report="r.html")
    page = visit("r.html")
    assert page.locator("img.plot").count() == 2
    assert page.locator(".missing").count() == 0
    assert f"{MARKUP}.png" in page.locator("table").inner_text()
    assert f"predicted {MARKUP}" in page.content().replace("&lt;", "<").replace("&gt;", ">")
    group = page.locator("section", has_text=re.compile(r"Group 1: 2\d images"))
    assert group.locator(".card").first.locator("img").count() == 2
    assert "tau-probe diagnose" in page.inner_text("body")

    files("pool/noise")[0].rename(Path("pool/noise", f"a{MARKUP}.png"))
    diagnose(probe, ["pool", data.test], "d.csv", report="d.html")
    page = visit("d.html")
    group = page.locator("section", has_text="Group 1: new, 20 images")
    assert (group.locator(".tiles img").count(), group.locator(".card img").count()) == (20, 2)
    assert f"pool/noise/a{MARKUP}.png" in group.locator("pre").text_content().splitlines()
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_evaluation_and_batch_reports(visit, probe, data):
    evaluate(probe, data.test, data.novel, report="e.html")
    assert visit("e.html").locator("img.plot").count() == 5
    select(data.pool, 7, probe=probe, report="b.html")
    assert visit("b.html").locator(".card img").count() == 7


@own_weights
def test_a_known_image_that_changed_is_not_shown(data, backbone):
    shutil.copytree(data.train, "train")
    probe = Probe.fit("train", backbone=backbone)
    for path in files("train"):
        shutil.copy(files(data.pool)[0], path)
    score_pool(probe, data.novel, "s.csv", report="r.html")
    page = Path("r.html").read_text()
    assert page.count("no picture") == page.count("nearest known") > 0


def test_a_report_of_the_least_compressible_images_stays_under_10_mb():
    picture("noise", np.random.default_rng(0), (112, 112)).save("a.png")
    Page("Many", "", blocks=[Block("All", cards=[Card("a.png") for _ in range(2000)])]).write(
        "r.html"
    )
    assert 1e6 < Path("r.html").stat().st_size < 9e6
