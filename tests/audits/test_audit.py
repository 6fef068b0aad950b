import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from expected import tolerate, tolerating
from PIL import Image
from samples import clusters, rows, write_rows
from sklearn.kernel_ridge import KernelRidge
from torch.nn import functional as F

from tau_probe import Embeddings, TauProbeError, TauProbeWarning, audit
from tau_probe.audits import label_errors
from tau_probe.audits.outliers import stray_severity
from tau_probe.audits.pictures import miniature, mismatch


def listed(found, issue, least=0):
    return [f for f in found.findings if f.issue == issue and f.severity >= least]


def scene(seed):
    blotches = np.random.default_rng(seed).integers(0, 255, (9, 9, 3), np.uint8)
    return Image.fromarray(blotches).resize((96, 96), Image.Resampling.BICUBIC)


def test_the_closed_form_is_a_refit_without_each_image():
    unit = F.normalize(torch.randn(30, 8, generator=torch.Generator().manual_seed(0)))
    targets = torch.arange(30) % 3
    regression = label_errors._Regression(unit, torch.arange(30), 2.0, 0.5)
    (ours,) = regression.left_out(targets[:, None], torch.ones(30, 1), 3)
    wanted = F.one_hot(targets) - 1 / 3
    for row in range(0, 30, 7):
        others = torch.arange(30) != row
        peer = KernelRidge(alpha=0.5, kernel="rbf", gamma=1.0).fit(unit[others], wanted[others])
        assert ours[row].numpy() == pytest.approx(peer.predict(unit[[row]])[0], abs=0.005)


no_files = tolerate(r"\d+ images have features but no file")
small_classes = tolerate("Labels are not checked in classes of under")


@no_files
def test_wrong_labels_strays_and_overlap():
    twin = clusters(40, seed=1, classes=(2,)).labelled(["twin"] * 40)
    strays = clusters(1, seed=2, classes=(5, 6)).labelled(["c0", "c1"])
    images = Embeddings.concatenate([clusters(40, seed=0), twin, strays])
    flips = {3: "c1", 17: "c2", 45: "c0", 60: "twin"}
    given = [flips.get(row, label) for row, label in enumerate(images.labels)]
    found = audit(images.labelled(given))
    worst = {f.path: f.suggested for f in listed(found, "wrong_label", 0.5)}
    plain = {images.paths[row]: images.labels[row] for row in range(80)}
    assert {p: c for p, c in worst.items() if p in plain} == {
        images.paths[row]: images.labels[row] for row in flips
    }
    assert {f.path for f in listed(found, "stray")[:2]} == set(strays.paths)
    assert len(listed(found, "stray", 0.7)) == 2
    assert len(listed(found, "stray")) <= 0.06 * len(images)
    assert [(each.first, each.second) for each in found.overlaps] == [("c2", "twin")]
    assert not listed(found, "copy")


@no_files
def test_a_clean_set_with_a_rare_class_has_no_likely_mistakes():
    images = Embeddings.concatenate([clusters(100, 0, (0, 1)), clusters(6, 0, (2,))])
    # A known fault: most of the six rare images are taken for copies, so too few of them count.
    with tolerating(small_classes):
        found = audit(images)
    assert not listed(found, "wrong_label", 0.5)
    assert sum(each.label == "c2" for each in listed(found, "stray")) < 3
    with pytest.warns(TauProbeWarning, match="under 5 images: c2"):
        audit(images[:203])


few_images = tolerate("Strays were not looked for")


@no_files
@few_images
@pytest.mark.parametrize(("each", "classes"), [(5, 2), (5, 3), (5, 6), (12, 8)])
def test_a_small_clean_set_keeps_its_labels(each, classes):
    """In many dimensions, as a backbone's are, where the classes hardly show in a few images."""
    random, targets = np.random.default_rng(0), np.repeat(range(classes), each)
    for _ in range(5):
        centres = 0.15 * random.normal(size=(classes, 384))
        features = centres[targets] + random.normal(size=(len(targets), 384))
        found = audit(Embeddings(features, labels=targets))
        assert len(listed(found, "wrong_label", 0.5)) <= 0.05 * len(targets)


@no_files
@few_images
def test_a_plain_mistake_in_a_small_set_is_found():
    images = clusters(10, seed=0, classes=(0, 1))
    found = audit(images.labelled(["c1", *images.labels[1:]]))
    assert [each.path for each in listed(found, "wrong_label", 0.5)] == images.paths[:1]


@no_files
@pytest.mark.parametrize("labelled", [True, False])
def test_strays_that_are_each_others_neighbours_are_found_with_any_seed_or_order(labelled):
    random = np.random.default_rng(0)
    targets = np.arange(248) % 3
    features = 3 + random.normal(size=(3, 64))[targets] + random.normal(size=(248, 64))
    features[-4:] = 3 + 1.1 * random.normal(size=64) + 0.7 * random.normal(size=(4, 64))
    names = [f"{row}.png" for row in range(248)]
    images = Embeddings(features, names, targets if labelled else [])
    first, *others = (
        {each.path for each in listed(audit(data, seed=seed), "stray")}
        for seed, data in enumerate([images, images, images[random.permutation(248)]])
    )
    assert others == [first, first]
    assert first >= set(names[-4:])
    assert len(first) <= 0.06 * 248


def test_a_set_of_many_small_clusters_is_not_made_of_strays():
    random = np.random.default_rng(0)
    features = np.repeat(random.normal(size=(50, 64)), 6, 0) + 0.5 * random.normal(size=(300, 64))
    features[0] = random.normal(size=64)
    severity = stray_severity(torch.tensor(features), torch.arange(300), None)
    assert (severity > 0.6).nonzero().tolist() == [[0]]


@no_files
def test_featureless_images_at_the_centre_are_strays():
    random = np.random.default_rng(0)
    targets = np.arange(310) % 6
    features = 2 + random.normal(size=(6, 64))[targets] + random.normal(size=(310, 64))
    features[300:] = features.mean(0) + 0.8 * random.normal(size=(10, 64))
    strays = {each.path for each in listed(audit(Embeddings(features, labels=targets)), "stray")}
    assert len(strays & {f"row {row}" for row in range(300, 310)}) >= 8


def test_a_path_under_two_labels_is_a_finding(cli, backbone):
    for number in range(12):
        scene(number).save(f"{number}.png")
    table = [{"path": f"{number}.png", "label": "ab"[number % 2]} for number in range(12)]
    write_rows("t.csv", [*table, {"path": "./0.png", "label": "b"}, table[1]])
    said = cli(f"audit t.csv --backbone {backbone}", warns=["Strays were not looked for"]).err
    found = [list(row.values()) for row in rows("audit.csv") if row["issue"] != "wrong_label"]
    assert found == [["0.png", "a", "conflict", "1", "b", ""]]
    assert "Of 12 images: 1 path with two labels, 0 likely wrong labels" in said
    assert "Not looked for: strays, leaks." in said
    assert "0 leaks" not in said
    assert "Keep one" in cli(f"fit t.csv --backbone {backbone}", code=1).err


@no_files
def test_copies_do_not_vouch_for_a_wrong_label():
    images = clusters(30, seed=0)
    burst = images.features[:1] + 0.01 * torch.randn(25, 24, generator=torch.manual_seed(0))
    labels = [*images.labels[1:], *["c1"] * 25]
    found = audit(Embeddings(torch.cat([images.features[1:], burst]), labels=labels), out="a/b.csv")
    names = [f"row {row}" for row in range(89, 114)]
    assert {f.path for f in listed(found, "wrong_label", 0.5)} == set(names)
    assert {row["path"] for row in rows("a/b.csv") if row["issue"] == "copy"} == set(names[1:])


def test_a_crop_is_undone_and_another_picture_is_not():
    images = [scene(0), scene(0).crop((7, 2, 93, 89)), scene(1)]
    first, *others = (torch.tensor(miniature(image)) for image in images)
    same, other = mismatch(torch.stack([first, first]), torch.stack(others))[0]
    assert same < 0.02 < 0.4 < other


def test_copies_and_leaks(cli, backbone):
    for number in range(24):
        Path(folder := f"train/{'ab'[number % 2]}").mkdir(parents=True, exist_ok=True)
        scene(number).save(f"{folder}/{number:02d}.png")
    shutil.copy("train/a/00.png", "train/b/same.png")
    scene(2).resize((60, 60)).save("train/a/small.jpg", quality=60)
    scene(4).crop((5, 4, 92, 95)).save("train/a/cropped.png")
    luma, blue, red = scene(6).convert("YCbCr").split()
    Image.merge("YCbCr", [luma, blue.point(lambda v: v - 25), red]).save("train/a/yellow.jpg")
    Path("train/a/broken.png").write_bytes(b"no image")
    Path("test").mkdir()
    shutil.copy("train/b/01.png", "test/same.png")
    scene(3).save("test/saved.jpg")
    scene(99).save("test/new.png")
    for _ in range(2):  # An audit may replace an audit.
        said = cli(
            f"audit train --against test --backbone {backbone}",
            warns=["unreadable.*broken.png", "Strays were not looked for"],
        ).err
    table = rows("audit.csv")
    assert list(table[0]) == ["path", "label", "issue", "severity", "suggested", "related"]
    pairs = [(r["issue"], r["path"], r["related"]) for r in table if r["related"]]
    assert pairs[0] == ("copy", "train/b/same.png", "train/a/00.png")
    assert sorted(pairs[1:]) == [
        ("copy", "train/a/cropped.png", "train/a/04.png"),
        ("copy", "train/a/small.jpg", "train/a/02.png"),
        ("leak", "train/b/01.png", "test/same.png"),
        ("leak", "train/b/03.png", "test/saved.jpg"),
    ]
    assert "3 copies, 2 leaks" in said
    assert "Not looked for: strays." in said
    assert "0 strays" not in said
    assert "broken.png" in said
    assert Path("audit.html").read_text().count("<img") >= 10


@pytest.mark.parametrize(
    "table",
    [
        "path,label\na.png,cat\n",
        "path,label,issue,severity,suggested,related\na.png,cat,wrong_label,1,cat,\n",
    ],
)
@pytest.mark.parametrize("option", ["out", "report"])
def test_no_output_replaces_labels(option, table):
    Path("mine.csv").write_text(table)
    with pytest.raises(TauProbeError, match="so it is kept"):
        audit(clusters(5, seed=0), **{option: "mine.csv"})


@small_classes
@no_files
@pytest.mark.parametrize("features", [np.ones((1, 4)), np.ones((50, 4)), np.eye(3)])
def test_tiny_and_flat_sets(features):
    with (
        pytest.warns(TauProbeWarning, match="Wrong labels were not looked for"),
        pytest.warns(TauProbeWarning, match="Strays were not looked for"),
    ):
        found = audit(Embeddings(features, labels=np.arange(len(features)) % 2))
    assert len(listed(found, "copy")) == len(features) - len(np.unique(features, axis=0))
