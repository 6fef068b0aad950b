"""Detection sets: the formats agree, new objects are found, wrong labels too, and how fast."""

import json
import shutil
from pathlib import Path

import numpy as np
from audit import flips_found
from common import COMMAND, auroc, process, row, run_parts, seconds
from PIL import Image

from tau_probe import Detector, Probe, embed, score_pool
from tau_probe.core.image_ref import ImageRef
from tau_probe.data.decode.images import decode
from tau_probe.data.fetch import read_content
from tau_probe.data.sources import Source

FLIPPED = 0.05
FEWEST = 10  # Chess has one box of a stray class, which is left out.
# Chess's own mistakes, by box: those that `audit` lists first. The corrections are model-labelled.
MISLABELLED = {
    (170, 347, 51, 71): "white-rook",
    (552, 39, 42, 59): "black-knight",
    (607, 280, 55, 67): "black-knight",
    (467, 360, 56, 72): "white-rook",
    (312, 182, 49, 77): "white-bishop",
}


def chess(arguments):
    splits = ("train", "valid")
    return [arguments.data / "boxes/chess" / split / "_annotations.coco.json" for split in splits]


def convert(coco):
    """Copy a COCO set into images/, with YOLO's labels/ and VOC's Annotations/."""
    stored = json.loads(coco.read_text())
    names = {each["id"]: each["name"] for each in stored["categories"]}
    for folder in ("images", "labels", "Annotations"):
        Path(folder).mkdir()
    Path("data.yaml").write_text(f"train: images\nnames: {names}\n")
    for image in stored["images"]:
        name, size = Path(image["file_name"]), np.array([image["width"], image["height"]] * 2)
        shutil.copy(coco.with_name(name.name), "images")
        lines, objects = "", ""
        for each in stored["annotations"]:
            if each["image_id"] == image["id"]:
                x, y, width, height = each["bbox"]
                shares = np.array([x + width / 2, y + height / 2, width, height]) / size
                lines += f"{each['category_id']} {' '.join(f'{v:.6f}' for v in shares)}\n"
                corners = {"xmin": x + 1, "ymin": y + 1, "xmax": x + width, "ymax": y + height}
                box = "".join(f"<{tag}>{value:.2f}</{tag}>" for tag, value in corners.items())
                objects += f"<object><name>{names[each['category_id']]}</name>"
                objects += f"<bndbox>{box}</bndbox></object>"
        Path("labels", f"{name.stem}.txt").write_text(lines)
        Path("Annotations", f"{name.stem}.xml").write_text(f"<annotation>{objects}</annotation>")


def formats(arguments):
    train, valid = chess(arguments)
    convert(valid)
    probe = Probe.fit(train, backbone=arguments.backbone, cache=True)
    row("format", "rows", "with COCO's box and label", "largest difference in score")

    def listed(data):
        return [(Path(item.path).name, item.label) for item in Source(data, labelled=True)]

    expected = probe.score(valid).score
    for name, data in {"YOLO": "data.yaml", "VOC": "Annotations"}.items():
        same = sum(a == b for a, b in zip(listed(valid), listed(data), strict=True))
        row(name, len(expected), same, f"{np.abs(probe.score(data).score - expected).max():g}")


def left_out(train, test, groups):
    """AUROC, % of known boxes flagged and % of new ones caught, leaving out each group in turn."""
    found = []
    for classes in groups:
        detector = Detector().fit(train[~np.isin(train.labels, classes)])
        scores, is_new = detector.score(test), np.isin(test.labels, classes)
        rates = (100 * scores.is_ood[rows].mean() for rows in (~is_new, is_new))
        found.append([auroc(scores.score[~is_new], scores.score[is_new]), *rates])
    found = np.array(found)
    spans = (f"{each.min():.1f} to {each.max():.1f}" for each in found.T[:2])
    return [*found.mean(0), *spans]


def pairs_of(labels, seeds):
    """For each seed, every class is left out once."""
    names, counts = np.unique(labels, return_counts=True)
    shuffled = (np.random.default_rng(seed).permutation(names[counts >= FEWEST]) for seed in seeds)
    return [pair for each in shuffled for pair in each.reshape(-1, 2)]


def write_crops(data, folder):
    """What a user would do without us: each box as a file, in a folder for its class."""
    for number, item in enumerate(Source(data, labelled=True)):
        Path(folder, item.label).mkdir(parents=True, exist_ok=True)
        crop = decode(read_content(item), Image.Image.copy)
        crop.save(Path(folder, item.label, f"{number}.png"))
    return folder


def new_objects(arguments):
    """Seeds 1 to 3 draw the pairs. Seed 0 chose the crop and its size."""
    options = {"backbone": arguments.backbone, "cache": True}
    row("set", "input", "AUROC", "% false alarms", "% caught", "AUROC range", "false alarm range")
    train, test = (embed(each, **options) for each in chess(arguments))
    pairs = pairs_of(train.labels, (1, 2, 3))
    row("chess", "boxes", *left_out(train, test, pairs))
    folders = map(write_crops, chess(arguments), ("train", "test"))
    row("chess", "crops as files", *left_out(*(embed(f, **options) for f in folders), pairs))
    smears = embed(arguments.data / "boxes/smears", **options)
    is_test = np.unique(smears.groups, return_inverse=True)[1] % 3 == 0
    row("smears", "boxes", *left_out(smears[~is_test], smears[is_test], [["WBC"], ["Platelets"]]))


def wrong_labels(arguments):
    """Average precision, with 5% of the labels flipped."""
    options = {"backbone": arguments.backbone, "cache": True}
    pieces = embed(chess(arguments), **options)
    pieces = pieces[[pieces.labels.count(label) >= FEWEST for label in pieces.labels]]
    places = (ImageRef.parse(path).box for path in pieces.paths)
    mended = [MISLABELLED.get(at, label) for at, label in zip(places, pieces.labels, strict=True)]
    assert sum(a != b for a, b in zip(mended, pieces.labels, strict=True)) == len(MISLABELLED)
    sets = {
        "chess": pieces,
        "chess, mended": pieces.labelled(mended),
        "smears": embed(arguments.data / "boxes/smears", **options),
    }
    row("set", "flipped to", "audit", "Datalab", "cleanlab")
    for name, boxes in sets.items():
        for kind, similar in (("any class", False), ("a similar class", True)):
            row(name, kind, *flips_found(boxes, FLIPPED, similar, arguments.seeds))


def speed(arguments):
    """Every chess box, the best of three turns. The graphs are built, and no feature is cached."""
    train, _ = chess(arguments)
    known = list(Source(train, labelled=True))[:200]
    warm = {}
    for name, data in {"boxes": known, "crops": write_crops(known, "known")}.items():
        Probe.fit(data, backbone=arguments.backbone, cache=True).warm_up().save(name)
        warm[name] = Probe.load(name).warm_up()

    def as_command(pool, probe):
        return process(*COMMAND, "score", *pool, "--probe", probe, "--no-cache")[0]

    def when_warm(pool, probe):
        return seconds(lambda: score_pool(warm[probe], pool, "scores.csv"))

    cropping = min(seconds(lambda: write_crops(chess(arguments), "pool")) for _ in range(3))
    row("", "boxes, s", "cropping, s", "scoring the files, s", "ratio")
    for name, timed in {"a warm probe": when_warm, "the whole command": as_command}.items():
        turns = [[timed(chess(arguments), "boxes"), timed(["pool"], "crops")] for _ in range(3)]
        as_boxes, as_files = np.min(turns, 0)
        row(name, as_boxes, cropping, as_files, (cropping + as_files) / as_boxes)


if __name__ == "__main__":
    parts = (formats, new_objects, wrong_labels, speed)
    run_parts(__doc__, *parts, backbone="dinov2-small", seeds=10)
