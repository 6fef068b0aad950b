"""Inspection through the commands, with a small random network."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from expected import tolerating, too_few_to_calibrate
from PIL import Image, ImageDraw
from samples import picture, rows

import tau_probe
from tau_probe import Probe, TauProbeError, TauProbeWarning
from tau_probe.core.patches import PATCHES
from tau_probe.data.datasets.masks import find_masks
from tau_probe.detect.patches.maps import Heat
from tau_probe.encode.pipeline import Request
from tau_probe.encode.reader import Reader
from tau_probe.jobs import demo_boards
from tau_probe.probe.encoder_choice import choose_encoder
from tau_probe.probe.encoder_options import EncoderSettings
from tau_probe.report.overlays import overlaid

SIZES = ((200, 100), (150, 150))
SPOT = (110, 20, 134, 44)


def part(random, size, spot=False):
    image, mask = picture("green", random, size), Image.new("L", size)
    if spot:
        image.paste(picture("noise", random, (4, 4)).resize((24, 24)), SPOT)
        ImageDraw.Draw(mask).rectangle(SPOT, 1)
    return image, mask


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("parts") / "widget", np.random.default_rng(0)
    for folder, count in {"train/good": 24, "test/good": 6, "test/spot": 4}.items():
        (root / folder).mkdir(parents=True)
        for number in range(count):
            image, mask = part(random, SIZES[number % 2], "spot" in folder)
            image.save(root / folder / f"{number:03d}.png")
            if "spot" in folder:
                (root / "ground_truth/spot").mkdir(parents=True, exist_ok=True)
                mask.save(root / f"ground_truth/spot/{number:03d}_mask.png")
    return root


@pytest.fixture(scope="module")
def inspector(root, backbone):
    options = {"backbone": backbone, "image_size": 160, "precision": "fp32"}
    with pytest.warns(TauProbeWarning, match="is an inspection set"):
        Probe.fit(root, scorer="inspect:bank=128", **options).save(root.parent / "probe")
    return root.parent / "probe"


def on_the_spot(box):
    left, top, right, bottom = box
    return left < 122 < right and top < 32 < bottom and right - left < 70


def test_score_writes_maps_boxes_and_overlays(cli, root, inspector):
    shutil.copytree(root / "test", "pool")
    Path("pool/spot/broken.png").write_bytes(b"no picture")
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = Image.open("pool/spot/000.png").transpose(Image.Transpose.ROTATE_90)
    sideways.save("pool/spot/000.jpg", exif=exif, quality=95)
    cli("score pool --maps maps --report r.html --precision fp32 --probe", inspector)
    table = {Path(row["path"]).relative_to("pool").as_posix(): row for row in rows("scores.csv")}
    assert table.pop("spot/broken.png")["box"] == ""
    assert sum(row["is_ood"] == "true" for row in table.values()) in (5, 6)
    for name, row in table.items():
        levels = np.asarray(Image.open(f"maps/{name}.png"))
        assert levels.shape[::-1] == SIZES[int(Path(name).stem) % 2]
        assert levels.any() == bool(row["box"]) == (row["is_ood"] == "true")
        if "spot" in name:
            assert on_the_spot(json.loads(row["box"]))
            assert levels[32, 122] > 128 > levels[90, 20]
    assert "above the threshold" in Path("r.html").read_text()
    assert "inside the pool" in cli("score pool --maps pool/m --probe", inspector, code=1).err


def test_a_map_stays_in_its_folder(root, inspector):
    Path("tables").mkdir()
    shutil.copy(root / "test/spot/000.png", "a.png")
    Path("tables/pool.csv").write_text("path\n../a.png\n")
    tau_probe.score_pool(Probe.load(inspector), "tables/pool.csv", "s.csv", maps="out/maps")
    [written] = Path().rglob("a.png.png")
    assert written.is_relative_to("out/maps")


def test_eval_takes_a_root_or_masks(cli, root, inspector):
    [whole] = json.loads(cli("eval --json --probe", inspector, root).out)["detection"]
    assert (whole["auroc"], whole["images"]) == (1, 4)
    assert min(whole["pixel_auroc"], whole["pro"]) > 0.9
    shutil.copytree(root / "ground_truth", "masks")
    sets = ("eval --masks masks --probe", inspector, "--id", root / "test/good", "--ood")
    assert f"{100 * whole['pro']:.1f}" in cli(*sets, root / "test/spot").out
    Image.new("L", (50, 90)).save("masks/spot/001_mask.png")
    assert "must have one shape" in cli(*sets, root / "test/spot", code=1).err
    Path("masks/spot/001_mask.png").unlink()
    assert "1 defective images have no mask" in cli(*sets, root / "test/spot", code=1).err


def test_masks_as_people_save_them_give_one_result(root, inspector):
    probe, found = Probe.load(inspector), []
    mask = Image.fromarray(np.asarray(Image.open(root / "ground_truth/spot/000_mask.png")) > 0)
    clear = Image.merge("LA", (Image.new("L", mask.size), mask.convert("L")))
    kinds = [mask, mask.convert("RGBA"), mask.convert("P"), clear, mask.resize((400, 200))]
    for number, each in enumerate([*kinds, mask.convert("L")]):
        Path(f"m{number}").mkdir()
        each.save(f"m{number}/000.{'png' if number < len(kinds) else 'jpg'}")
        sets = root / "test/good/000.png", root / "test/spot/000.png"
        found.append(tau_probe.evaluate(probe, *sets, masks=f"m{number}")["detection"][0]["pro"])
    assert found == [found[0]] * 6


def test_an_overlay_tints_only_what_is_above_the_threshold():
    grid, grey = np.ones((4, 8), np.float32), Image.new("RGB", (80, 40), "grey")
    grid[1, 6] = 3
    drawn = np.asarray(overlaid(grey, Heat(grid, (400, 800), 2))).astype(int)
    assert drawn[15, 65, 0] > drawn[15, 65, 2] + 100
    assert (drawn[:, :50] == 128).all()
    assert overlaid(grey, Heat(grid, (400, 800), 3)).tobytes() == grey.tobytes()


def test_select_takes_such_a_probe(cli, root, inspector):
    cli("select --budget 3 --out batch.csv --probe", inspector, root / "test")
    assert len(rows("batch.csv")) == 3


def test_masks_are_never_taken_from_another_kind_of_defect():
    for name in ("m/crack/0_mask.png", "m/hole/0/a.png", "m/hole/0/b.png", "flat/0.png"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2)).save(name)
    images = ["t/crack/0.jpg", "t/hole/0.jpg", "t/dent/0.jpg"]
    assert [len(files) for files in find_masks("m", images).values()] == [1, 2, 0]
    with pytest.raises(TauProbeError, match="fits several images"):
        find_masks("flat", images)


def test_onnx_has_the_map_at_any_shape(cli, root, inspector):
    probe = Probe.load(inspector, precision="fp32").update(root / "test/spot/003.png", ["_junk"])
    probe.save("probe")  # With junk, the graph holds every component.
    cli("export --out p.onnx")
    session = onnxruntime.InferenceSession("p.onnx")
    for path in sorted((root / "test/spot").iterdir())[:2]:
        [[found]] = session.run(["map"], {"image": np.asarray(Image.open(path))[None]})
        assert found == pytest.approx(probe.score(path).map[0], rel=0.03)


def test_calibrating_moves_the_maps_threshold(root, inspector):
    probe, random = Probe.load(inspector), np.random.default_rng(1)
    spotted = [part(random, SIZES[0], spot=True)[0] for _ in range(19)]
    with pytest.raises(TauProbeError, match="flags 19 of these 19"):
        probe.calibrate(spotted)
    probe.detector.decide(alpha=0.01)  # With no threshold, it has no grounds to refuse them.
    with tolerating(too_few_to_calibrate):
        probe.calibrate(spotted).detector.decide(alpha=0.05)
    found = probe.score(root / "test/good")
    assert found.map.threshold[0] > 1.2 * Probe.load(inspector).info()["threshold"]
    assert found.box == [None] * 6


def test_update_learns_junk_from_the_known_files_and_keeps_it(cli, root, backbone):
    shutil.copytree(root / "train/good", "good")
    cli(f"fit good --scorer inspect:bank=64 --image-size 96 --precision fp32 --backbone {backbone}")
    for name in ("000.png", "001.png"):
        Path("more/_junk").mkdir(parents=True)
        shutil.copy(root / "test/spot" / name, "more/_junk")
        cli("update more --precision fp32")
        shutil.rmtree("more")
    probe, path = Probe.load("probe", precision="fp32"), root / "test/spot/002.png"
    assert "2 junk images" in probe.info()["chose"]["inspect"]
    found = probe.score(path)
    assert on_the_spot(found.box[0])
    data = [root / "train/good", *(root / "test/spot" / name for name in ("000.png", "001.png"))]
    at_once = Probe.fit(
        data,
        [None] * 24 + ["_junk"] * 2,
        scorer="inspect:bank=64",
        backbone="probe",
        precision="fp32",
    )
    assert found.score == pytest.approx(at_once.score(path).score, rel=0.05)

    shutil.copy(root / "test/good/000.png", "good/000.png")
    assert "000.png has changed" in cli("update", root / "test/good/001.png", code=1).err
    shutil.rmtree("good")
    assert "Pass them too" in cli("update", root / "test/good/001.png", code=1).err
    assert probe.update([root / "train/good", root / "test/good"]).info()["images"] == 30


@too_few_to_calibrate
def test_a_plain_fit_on_alike_images_suggests_it(cli, root, backbone):
    layout, kept = "is an inspection set", "keeps its backbone"
    assert "--inspect" in cli(f"fit --backbone {backbone} --image-size 96", root, warns=layout).err
    assert "gives no maps" in cli("score --maps m", root / "test", code=1).err
    assert (
        "no --resize" in cli("fit --inspect --resize crop", root, code=1, warns=[layout, kept]).err
    )
    # Over the plain probe, whose size is too coarse.
    cli("fit --inspect", root / "test/spot", warns=[kept, "earlier probe is kept"])
    assert Probe.load("probe").info()["image_size"] == [224, 224]
    assert "too large to store" in cli("embed --scorer patch", root / "test", code=1).err


@pytest.mark.parametrize(("size", "side"), [((64, 64), 224), ((640, 480), 448), ((1500, 999), 672)])
def test_the_resolution_follows_the_images(size, side, backbone):
    reader, patches = Reader([Image.new("L", size)], labelled=False), Request(frozenset([PATCHES]))
    encoder = choose_encoder(reader, EncoderSettings(backbone), to_fit=patches)
    assert encoder.spec.preprocessing.size == (side, side)


@too_few_to_calibrate
def test_the_demo_draws_faults_with_their_masks_and_maps_them(cli, backbone, monkeypatch):
    for name, value in {"_TRAIN": 5, "_GOOD": 2, "_EACH_FAULT": 1}.items():
        monkeypatch.setattr(demo_boards, name, value)
    monkeypatch.setattr("tau_probe.probe.encoder_choice._PATCH_SIDES", ((1000, 128),))
    assert "swapped parts" in cli(f"demo --inspect --backbone {backbone}").out
    assert len(list(Path("demo-inspect/maps").rglob("*.png"))) == 7
    masks = [np.asarray(Image.open(path)) for path in Path("demo-inspect").rglob("*_mask.png")]
    assert [0 < mask.mean() < 0.02 for mask in masks] == [True] * 5
