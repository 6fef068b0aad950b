"""The reports, in a real browser."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from expected import own_weights, tolerate
from playwright.sync_api import sync_playwright
from samples import files, picture

from tau_probe import Embeddings, Probe, audit, diagnose, evaluate, score_pool, select
from tau_probe.report.page import Block, Card, Page

MARKUP = "<img src=x onerror=alert(1)>$\\x$"
CUT_NAMES = """[...document.querySelectorAll('.file')]
    .filter(name => name.scrollWidth > name.clientWidth).map(name => name.textContent)"""
BROKEN_NUMBERS = """[...document.querySelectorAll('td')].filter(cell => {
    const text = document.createRange();
    text.selectNodeContents(cell);
    return text.getClientRects().length > 1;
}).map(cell => cell.textContent)"""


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
            page.set_viewport_size({"width": 390, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == 390
            assert page.evaluate(CUT_NAMES) == []
            assert not re.search(r"\b1\s+(images|classes|picks|copies)", page.inner_text("body"))
            return page

        yield opened


@own_weights
def test_the_pool_report(visit, data, backbone):
    shutil.copytree(data.train, "train")
    Path("train/red").rename(Path("train", MARKUP))
    shutil.copytree(data.novel, "pool")
    Path("pool", f"{MARKUP}.png").touch()
    files("pool/noise")[-1].rename(Path("pool/noise", "z" * 90 + ".png"))
    probe = Probe.fit("train", backbone=backbone, precision="fp32")  # bf16 splits the noise in two.
    score_pool(probe, ["pool", data.test], "s.csv", report="r.html")
    page = visit("r.html")
    assert page.locator("img.plot").count() == 2
    assert page.locator(".missing").count() == 0
    assert f"{MARKUP}.png" in page.locator("table").inner_text()
    assert f"predicted {MARKUP}" in page.content().replace("&lt;", "<").replace("&gt;", ">")
    group = page.locator("section", has_text=re.compile(r"Group 1: 2\d images"))
    assert group.locator(".card").first.locator("img").count() == 2
    assert "tau-probe diagnose" in page.inner_text("body")
    assert "Drift: yes." in page.locator(".findings").inner_text()
    group.locator("summary").click()
    names = group.locator(".card figure:first-child .file").all_inner_texts()
    assert set(names) >= {path.name for path in files("pool/noise")}
    assert group.locator(".card img").last.is_visible()

    files("pool/noise")[0].rename(Path("pool/noise", f"a{MARKUP}.png"))
    diagnose(probe, ["pool", data.test], "d.csv", report="d.html")
    page = visit("d.html")
    group = page.locator("section", has_text="Group 1: new, 20 images")
    assert (group.locator(".tiles img").count(), group.locator(".card img").count()) == (20, 2)
    assert f"pool/noise/a{MARKUP}.png" in group.locator("pre").text_content().splitlines()


def test_a_pool_that_has_not_drifted_or_cannot_show_it(visit, probe, data):
    for pool, verdict in ((data.test, "Drift: no."), (files(data.test)[0], "Drift: unknown.")):
        score_pool(probe, pool, "s.csv", report="r.html")
        assert verdict in visit("r.html").locator(".findings").inner_text()


def test_the_evaluation_report(visit, probe, data):
    shutil.copytree(data.test, "test")
    files("test/red")[0].rename("test/blue/mislabelled.png")
    shutil.copytree(data.novel, "novel")
    files("test/green")[0].rename("novel/noise/familiar.png")
    files("novel")[-1].rename("test/red/strange.png")
    result = evaluate(probe, "test", "novel", report="e.html")
    page = visit("e.html")
    assert page.locator("img.plot").count() == 5
    assert page.locator(".findings").inner_text() == result["verdict"]
    assert "Alpha is 0.05" in page.inner_text("body")
    assert "In %" in page.locator("section", has_text="FPR95").inner_text()
    assert page.evaluate(BROKEN_NUMBERS) == []
    for title, name in (
        ("Wrong predictions", "mislabelled.png"),
        ("Unfamiliar images that passed", "familiar.png"),
        ("Known images that were flagged", "strange.png"),
    ):
        assert page.locator("section", has_text=title).get_by_alt_text(name).count() == 1


def test_the_batch_report_claims_no_doubt_that_its_confidence_denies(visit, probe, data):
    batch = select([data.pool, data.novel], 7, probe=probe, strategy="herding", report="b.html")
    captions = visit("b.html").locator(".card figcaption").all_inner_texts()
    for pick, caption in zip(batch.picks, captions, strict=True):
        assert f"{pick.predicted}, {pick.confidence:.2f}" in caption
        assert "between" not in caption


@tolerate("Strays were not looked for")
def test_the_audit_report_counts_only_what_was_looked_for(visit, data):
    paths = files(data.test)[:8]
    shutil.copy(paths[0], "again.png")
    images = Embeddings(np.eye(8)[[*range(8), 0]], [*map(str, paths), "again.png"])
    audit(images, out="my audit.csv", report="a.html")
    page = visit("a.html")
    assert [each.split() for each in page.locator(".figure").all_inner_texts()] == [
        ["9", "images"],
        ["1", "copy"],
    ]
    gaps = page.locator(".findings p").all_inner_texts()
    assert [line.split(" were not")[0] for line in gaps] == ["Wrong labels", "Strays", "Leaks"]
    assert page.locator("code").first.inner_text().endswith("--review 'my audit.csv'")
    audit(images[:4], against=images[4:8], report="a.html")
    assert "0\nleaks" in visit("a.html").locator(".figure").all_inner_texts()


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
