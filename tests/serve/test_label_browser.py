"""The labelling page in Chromium. Its clock stands still until a test moves it."""

import shutil
import subprocess
import threading
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import uvicorn
from expected import class_of_one, own_weights, too_few_to_calibrate
from filelock import FileLock
from label_sessions import BY_INITIAL, answered, reviewing, saved, started
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from samples import COMMAND, files, picture, write_rows

from tau_probe import Probe
from tau_probe.labels.table import LabelTable
from tau_probe.serve.label import server
from tau_probe.serve.label import session as session_module
from tau_probe.serve.listener import listening

CLASSES = ["blue", "green", "red"]
MARKUP = "<img src=x onerror=alert(1)>"
A_MOMENT = 500  # ms; time enough to see a picture, and for a letter to count as a key
SLOW = 60_000  # ms


class Tab:
    def __init__(self, context, address):
        self.page, self.address = context.new_page(), address
        self.page.goto(address)
        self.wait()

    def __call__(self, selector):
        return self.page.locator(selector)

    def idle(self):
        self.page.wait_for_selector("body:not(.busy)", timeout=SLOW)

    def wait(self):
        for _ in range(2):  # for a letter, and then for the picture that follows
            self.idle()
            self.page.clock.run_for(A_MOMENT)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.wait()

    def type(self, text, gap=120):
        for key in text:
            self.page.keyboard.type(key)
            self.idle()
            self.page.clock.run_for(gap)
        self.wait()

    def click(self, selector, **options):
        self(selector).click(**options)
        self.wait()

    def rename(self, old, new):
        self.page.get_by_label(f"Rename or merge {old}").click()
        self.page.keyboard.type(new)
        offer = self("#rename").inner_text()
        self.page.keyboard.press("Enter")
        self.wait()
        return offer

    def texts(self, selector):
        return self(selector).all_inner_texts()

    def keys(self):
        return dict(zip(self.texts("#classes kbd"), self.texts("#classes span"), strict=True))

    def boxes(self):
        return [each.bounding_box() for each in self("#actions button, #classes button").all()]


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """Opens a tab on a session, or on an address. No script may fail or break the policy."""
    context, errors = browser.new_context(viewport={"width": 1280, "height": 720}), []
    context.on("weberror", lambda failure: errors.append(failure.error))
    context.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
    context.clock.install(time=0)
    context.clock.pause_at(1000)
    with ExitStack() as stack:

        def opened(session):
            if isinstance(session, str):
                return Tab(context, session)
            listener = stack.enter_context(listening(0))
            config = uvicorn.Config(server.application(session, "token"), log_config=None)
            running = uvicorn.Server(config)
            thread = threading.Thread(target=running.run, args=[[listener]])
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, running, "should_exit", True)
            return Tab(context, f"http://127.0.0.1:{listener.getsockname()[1]}/token/")

        yield opened
        context.close()
    assert errors == []


def label_rightly(session, count):
    for _ in range(count):
        answered(session, BY_INITIAL[session.state()["question"]["name"][0]])
    return session


def test_a_quick_second_press_labels_nothing(visit, stored):
    tab = visit(started(stored, CLASSES))
    for count, (press, gap) in enumerate(
        [
            (lambda: tab.page.keyboard.press("1"), 120),
            (tab("#classes [data-key='2']").click, 120),
            (tab("#classes [data-key='3']").click, 300),  # a slow double click
            (lambda: tab.page.keyboard.press("j"), 120),
        ],
        1,
    ):
        press()
        tab.idle()
        tab.page.clock.run_for(gap)
        press()
        tab.wait()
        assert len(saved()) == count
    assert tab.texts("#recent button") == ["junk", "red", "green", "blue"]
    assert tab("#recent img").evaluate_all("all => Promise.all(all.map((one) => one.decode()))")


def test_any_earlier_answer_can_be_changed_alone(visit, stored):
    tab = visit(label_rightly(started(stored, CLASSES), 11))
    expected, asked = saved(), tab("#caption").inner_text()
    ten_back = list(expected)[1]
    tab.click("#recent button >> nth=9")
    assert ten_back in tab("#caption").inner_text()
    tab.press("j")
    assert (saved(), tab("#caption").inner_text()) == (expected | {ten_back: "_junk"}, asked)
    tab.press("u")
    assert saved() == expected
    tab.press("ArrowLeft", "ArrowLeft")
    assert list(expected)[-2] in tab("#caption").inner_text()

    tab.click("#to-gallery")
    assert tab.texts("#stage .tile span") == list(reversed(expected))
    name, count = Counter(expected.values()).most_common(1)[0]
    tab.click(f"#shelves button:has-text('{name}')")
    assert tab.texts("#stage .tile b") == [name] * count
    three, other = tab.texts("#stage .tile span")[:3], CLASSES[CLASSES.index(name) - 1]
    tab.click("#stage .tile >> nth=0")
    tab.click("#stage .tile >> nth=2", modifiers=["Shift"])
    tab.click(f"#classes [title={other}]")
    assert saved() == expected | dict.fromkeys(three, other)
    assert tab("#stage .tile").count() == count - 3


def test_classes_are_added_renamed_and_merged_without_labelling(visit, stored):
    tab = visit(started(stored))
    tab.type(f"nMaße\nMasse\n{MARKUP}\n\n", gap=10)
    assert tab.keys() == {"1": "Maße", "2": "Masse", "3": MARKUP}
    assert not Path("labels.csv").exists()
    tab.press("1", "2", "3")
    assert list(saved().values()) == ["Maße", "Masse", MARKUP]
    assert tab.rename("Masse", "mass") == "Rename"
    assert tab.rename("Maße", "Mass") == "Merge 1 label into mass"
    assert list(saved().values()) == ["mass", "mass", MARKUP]
    assert tab.keys() == {"2": "mass", "3": MARKUP}
    tab.press("u")
    assert list(saved().values()) == ["Maße", "mass", MARKUP]
    tab.click("#to-gallery")
    assert tab("[onerror]").count() == 0


def test_a_word_typed_without_n_is_a_name(visit, stored):
    tab = visit(started(stored, CLASSES))
    tab.press("u", "1")  # With nothing to undo, U does nothing.
    before = saved()
    for word, gap in (("tulip", 900), ("umbrella", 200), ("Sunflower", 200), ("jasmine", 200)):
        tab.type(word, gap)
        assert (tab("#name").input_value(), saved()) == (word, before)
        tab.press("Escape")
    assert tab("#progress").inner_text() == "1 of 90 labelled"
    tab.type("RED\n")
    tab.type("tulip")
    tab.press("Shift+Enter")
    assert list(saved().values()) == ["blue", "red", "tulip"]


@own_weights
@class_of_one
@too_few_to_calibrate
def test_keys_are_the_same_after_a_fit(visit, stored, data, probe_folder):
    tab = visit(started(stored))
    tab.type("nzebra\nmole\nant\n\n", gap=10)
    tab.press("3", "1", "2")
    probe = Probe.fit("labels.csv", backbone=probe_folder, scorer="knn")
    assert probe.classes == ["ant", "mole", "zebra"]
    again = visit(started(files(data.test)[:3], probe=probe))
    assert again.keys() == {"1": "zebra", "2": "mole", "3": "ant"}


def test_a_name_that_is_mended_under_an_open_page(visit, stored):
    tab = visit(started(stored, ["rose", "daisy"]))
    tab.press("1")
    Path("labels.csv").write_text(Path("labels.csv").read_text().replace(",rose,", ",Rose,"))
    tab.press("1")
    assert (list(saved().values()), tab.keys()["1"]) == (["Rose", "Rose"], "Rose")


def test_a_stale_tab_touches_only_its_own_answers(visit, stored):
    stale = visit(started(stored, CLASSES))
    stale.press("1")
    other = visit(stale.address)
    other.press("2")
    stale.press("u", "u")
    assert list(saved().values()) == ["green"]
    other.press("3")
    assert "another tab" in other("#message").inner_text()
    assert list(saved().values()) == ["green"]
    other.page.reload()
    other.wait()
    other.press("u")
    assert saved() == {}


def test_zoom_and_pan_at_full_resolution(visit, probe):
    Path("pool").mkdir()
    picture("red", np.random.default_rng(0), (4000, 500)).save("pool/wide.jpg")
    tab = visit(started("pool", ["a"], probe=probe))
    shown = tab("#stage img")
    fitted = shown.bounding_box()
    tab.page.mouse.dblclick(400, 300)
    expect(shown).to_have_js_property("naturalWidth", 4000, timeout=SLOW)
    tab.press("+")
    zoomed = shown.bounding_box()
    assert zoomed["width"] > 4000
    tab.page.mouse.down()
    tab.page.mouse.move(300, 250)
    tab.page.mouse.up()
    moved = shown.bounding_box()
    assert (moved["x"], moved["y"]) == pytest.approx((zoomed["x"] - 100, zoomed["y"] - 50), abs=1)
    tab.page.mouse.wheel(0, 100)
    tab.page.wait_for_function(
        "(width) => document.querySelector('#stage img').getBoundingClientRect().width < width",
        arg=zoomed["width"],
    )
    tab.press("Escape")
    assert (shown.bounding_box(), Path("labels.csv").exists()) == (fitted, False)


@pytest.mark.parametrize("width", [1280, 390])
def test_no_button_moves(width, visit, stored):
    names = {"b": "b", "g": "green " * 30, "r": "a red one"}
    session = started(stored, names.values(), budget=4)
    tab, offers = visit(session), set()
    tab.page.set_viewport_size({"width": width, "height": 720})
    first = tab.boxes()
    for _ in range(9):
        offers.add(tab("#accept span").inner_text()[:8])
        tab.press(str("bgr".index(tab("#caption").inner_text()[0]) + 1))
        assert tab.boxes() == first
    assert len(offers) > 2
    assert tab.page.evaluate("document.documentElement.scrollWidth") == width


def test_skipped_images_are_not_done(visit, stored):
    session = label_rightly(started(stored, CLASSES, budget=200), 2)
    for _ in range(87):
        answered(session, None)
    tab = visit(session)
    assert tab("#progress").inner_text() == "2 of 90 labelled, 87 skipped"
    tab.press("s")
    assert tab("#stage h1").inner_text() == "You skipped 88 images."
    tab.click("#stage button")
    tab.press("1")
    assert tab("#progress").inner_text() == "3 of 90 labelled"


def test_the_estimate_is_early_at_first_and_agrees_with_its_classes(visit, stored):
    session = label_rightly(started(stored, CLASSES, budget=200), 38)
    tab = visit(session)
    expect(tab("#interval")).to_contain_text("at 38 labels", timeout=SLOW)
    assert tab("#trend").inner_text().startswith("Too early to tell")
    # With the pool used up, these mistakes are all among the picks that were not random.
    while question := session.state()["question"]:
        is_slip = question["picked"] != "random" and question["image"] % 6 == 0
        answered(session, CLASSES["bgr".index(question["name"][0]) - is_slip])
    tab.page.reload()
    expect(tab("#interval")).to_contain_text("at 90 labels", timeout=SLOW)
    overall, *by_class = (int(t[:-1]) for t in tab.texts("#accuracy") + tab.texts("small")[1::2])
    assert min(by_class) <= overall <= max(by_class) <= 100 > overall
    assert tab("#stage h1").inner_text() == "Every image has an answer."


def test_a_read_only_or_locked_table_says_so_and_loses_nothing(visit, stored, monkeypatch):
    monkeypatch.setattr(session_module, "_WAIT", 0.01)
    tab = visit(started(stored, CLASSES))
    tab.press("1")
    before, asked = saved(), tab("#caption").inner_text()
    Path("labels.csv").chmod(0o444)
    tab.press("2")
    assert "labels.csv is read-only" in tab("#message").inner_text()
    Path("labels.csv").chmod(0o644)
    with FileLock(".labels.csv.lock"):
        tab.press("2")
    assert "labels.csv is locked" in tab("#message").inner_text()
    assert (saved(), tab("#caption").inner_text()) == (before, asked)
    tab.press("2")
    assert (saved(), tab("#message").is_hidden()) == (before | {asked[:8]: "green"}, True)


def test_a_review_of_findings_and_copies(visit, data):
    shutil.copytree(data.test, "train")
    expected = {path.name: BY_INITIAL[path.name[0]] for path in files("train")}
    Image.open("train/red/r000.png").resize((24, 20)).save(f"train/red/{MARKUP}.png")
    shutil.copy("train/red/r001.png", "train/blue/twin.png")
    findings = [
        "train/blue/b000.png,blue,wrong_label,0.9,red,",
        "train/green/g000.png,green,wrong_label,0.03,red,",
        "train/blue/b000.png,blue,stray,0.6,_junk,",
        f"train/red/r000.png,red,copy,0.98,,train/red/{MARKUP}.png",
        "train/red/r001.png,red,copy,1,blue,train/blue/twin.png",
    ]
    tab = visit(reviewing("train", findings))
    wrong, stray = tab.texts(".finding")
    assert ("90% likely" in wrong, "no class: 0.60" in stray) == (True, True)
    tab.press("x")

    small, large = tab.texts("figcaption")
    assert f"train/red/{MARKUP}.png\n\n24 \N{MULTIPLICATION SIGN} 20" in small
    assert "train/red/r000.png\n\n48 \N{MULTIPLICATION SIGN} 40" in large
    assert tab.texts("figure:has([aria-pressed=true]) figcaption") == [large]
    tab.page.set_viewport_size({"width": 390, "height": 720})
    left, right = (each.bounding_box() for each in tab("figure img").all())
    assert (left["y"], left["x"] + left["width"] <= right["x"] < 390) == (right["y"], True)
    tab.press("Enter")

    tab.press("Enter")  # The labels differ, so there is nothing to accept.
    assert tab.texts("figcaption b") == ["blue", "red"]
    tab.press("g", "k")
    expected |= {"b000.png": "", f"{MARKUP}.png": "", "twin.png": ""}
    assert saved() == expected

    assert "1 long shot." in tab("#stage").inner_text()
    tab.press("Enter")
    assert (saved(), tab("#progress").inner_text()) == (expected, "3 of 3 reviewed")
    tab.click("#stage button")
    assert "3% likely" in tab(".finding").inner_text()


def test_groups(visit, cli, data, probe_folder, monkeypatch):
    cells = {"novelty": 1, "p_value": 0.01, "verdict": "shifted", "group": 1, "label": "blue"}
    write_rows("d.csv", [{"path": path, **cells, "confidence": 1} for path in files(data.test)[:5]])

    def person(session, *_):
        tab = visit(session)
        tab.click("#stage button >> nth=0")
        tab.press("g")
        assert tab("#stage [aria-pressed=true]").count() == 1
        tab.press("j")
        assert tab("#stage button").count() == 4
        tab.press("Enter")
        assert tab("#stage h1").inner_text() == "The review is done."

    monkeypatch.setattr(server, "serve", person)
    said = cli("label --review d.csv --probe", probe_folder).err
    assert "Next: tau-probe update labels.csv --probe" in said
    assert sorted(saved().values()) == ["_junk", "blue", "blue", "blue", "blue"]


def test_the_command_until_it_is_killed(visit, stored):
    options = ["--classes", ",".join(CLASSES), "--budget", "12", "--no-open"]
    with subprocess.Popen([*COMMAND, "label", stored, *options], stdout=subprocess.PIPE) as process:
        try:
            tab = visit(process.stdout.readline().decode().strip())
            for _ in range(12):
                tab.press(str("bgr".index(tab("#caption").inner_text()[0]) + 1))
            expect(tab("#accuracy")).to_contain_text("%", timeout=SLOW)
            tab.press("Enter", "g")
            tab.click("#stage button >> nth=23")
            tab.press("j")
        finally:
            process.kill()
    tab.press("1")
    assert "has stopped" in tab("#message").inner_text()
    labels = [(name[0], label[0]) for name, label in saved().items()]
    assert all(truth == given for truth, given in labels[:13])
    assert [given for _, given in labels[13:]] == ["_"] * 23
    # The killed process holds the table no longer.
    with LabelTable("labels.csv").reserved():
        pass
