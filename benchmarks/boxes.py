"""Detection sets: the formats agree, new objects are found, wrong labels too, and how fast."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
from common import COMMAND, auroc, process, row, run_parts, seconds
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import normalize

from tau_probe import Detector, Probe, audit, embed
from tau_probe.data.decode.images import decode
from tau_probe.data.fetch import read_content
from tau_probe.data.sources import Source

FLIPPED = 0.05
FEWEST = 10  # Chess has one box of a stray class, which is left out.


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
    """Average precision. cleanlab gets a cross-validated logistic model, and its own kNN."""
    from cleanlab.rank import get_label_quality_scores
    from sklearn.neighbors import KNeighborsClassifier

    row("set", "audit", "cleanlab, logistic", "cleanlab, kNN")
    for name, data in {
        "chess": chess(arguments),
        "smears": arguments.data / "boxes/smears",
    }.items():
        boxes = embed(data, backbone=arguments.backbone, cache=True)
        boxes = boxes[[boxes.labels.count(label) >= FEWEST for label in boxes.labels]]
        names, truth = np.unique(boxes.labels, return_inverse=True)
        unit, results = normalize(boxes.features), []
        for seed in range(arguments.seeds):
            random = np.random.default_rng(seed)
            wrong = random.permutation(len(truth)) < FLIPPED * len(truth)
            given = (truth + wrong * random.integers(1, len(names), len(truth))) % len(names)
            findings = audit(boxes.labelled(names[given]), seed=seed).findings
            severity = {f.path: f.severity for f in findings if f.issue == "wrong_label"}
            scores = [[severity.get(path, 0) for path in boxes.paths]]
            for model in (
                LogisticRegression(C=10, max_iter=300),
                KNeighborsClassifier(10, weights="distance"),
            ):
                held = cross_val_predict(model, unit, given, cv=5, method="predict_proba")
                scores.append(-get_label_quality_scores(given, held))
            results.append([100 * average_precision_score(wrong, each) for each in scores])
        row(name, *np.mean(results, 0))


def speed(arguments):
    """Whole `score` commands on every chess box, with the fast graph built and nothing cached."""
    smears = list(Source(arguments.data / "boxes/smears", labelled=True))[:120]
    os.environ["TAU_PROBE_CACHE"] = os.path.abspath("cache")
    Probe.fit(smears, backbone=arguments.backbone, cache=True).save("boxes")
    Probe.fit(write_crops(smears, "known"), backbone=arguments.backbone, cache=True).save("crops")
    cropping = seconds(lambda: write_crops(chess(arguments), "pool"))
    as_boxes, _ = process(*COMMAND, "score", *chess(arguments), "--probe", "boxes")
    as_files, _ = process(*COMMAND, "score", "pool", "--probe", "crops")
    row("boxes, s", "cropping, s", "scoring the files, s", "ratio")
    row(as_boxes, cropping, as_files, (cropping + as_files) / as_boxes)


if __name__ == "__main__":
    run_parts(__doc__, formats, new_objects, wrong_labels, speed, backbone="dinov2-small", seeds=5)
