"""`audit` against cleanlab on the same features, with planted mistakes."""

import io
import itertools
import tarfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from common import COMMAND, features, process, row, run_parts
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import normalize

from tau_probe import Embeddings, Probe, audit, embed, embed_pool

SETS = {"cifar": "cifar/train", "blood_cells": "classes/blood_cells", "trash": "classes/trash"}
SETS |= {"flowers": "flowers/train"}


def without_strays(data, seed=0):
    """They take most of the time, and change no other finding."""
    with mock.patch("tau_probe.audits.findings._strays", return_value={}):
        return audit(data, seed=seed)


def each_set(arguments):
    for backbone in arguments.backbones.split(","):
        for name in arguments.sets.split(","):
            yield backbone, name, features(arguments.data / SETS[name], backbone)


def severities(found, issue, count):
    """As audit.csv has them, for rows of bare features. A row that it does not list gets 0."""
    values = np.zeros(count)
    for each in found.findings:
        if each.issue == issue:
            values[int(each.path.removeprefix("row "))] = each.severity
    return values


def flipped(unit, truth, share, similar, random):
    """To a random other class, or to the class whose mean is nearest."""
    classes, given = truth.max() + 1, truth.copy()
    means = normalize([(unit - unit.mean(0))[truth == k].mean(0) for k in range(classes)])
    nearest = (means @ means.T - 9 * np.eye(classes)).argmax(1)
    rows = random.permutation(len(truth))[: round(share * len(truth))]
    others = (truth[rows] + random.integers(1, classes, len(rows))) % classes
    given[rows] = nearest[truth[rows]] if similar else others
    return given


def datalab(unit, labels, issue):
    from cleanlab import Datalab

    lab = Datalab({"label": labels}, label_name="label", verbosity=0)
    with redirect_stdout(io.StringIO()):
        lab.find_issues(features=unit, issue_types={issue: {}})
    return lab


def wrong_labels(arguments):
    """Average precision. cleanlab gets its own kNN, and a cross-validated logistic model."""
    from cleanlab.rank import get_label_quality_scores

    row("backbone", "set", "flipped", "audit", "Datalab", "cleanlab")
    for backbone, name, images in each_set(arguments):
        unit, truth = normalize(images.features), np.unique(images.labels, return_inverse=True)[1]
        span = unit @ np.linalg.svd(unit, full_matrices=False)[2].T  # The same fits, sooner.
        for share, similar in ((0.05, False), (0.05, True), (0.2, False), (0.2, True)):
            results = []
            for seed in range(arguments.seeds):
                given = flipped(unit, truth, share, similar, np.random.default_rng(seed))
                found = without_strays(Embeddings(images.features, labels=given), seed)
                scores = [severities(found, "wrong_label", len(given))]
                scores.append(-datalab(unit, given, "label").get_issues("label")["label_score"])
                model = LogisticRegression(C=10, max_iter=300)
                held = cross_val_predict(model, span, given, cv=5, method="predict_proba")
                scores.append(-get_label_quality_scores(given, held))
                results.append([100 * average_precision_score(given != truth, s) for s in scores])
            kind = f"{share:.0%} {'similar' if similar else 'random'}"
            row(backbone, name, kind, *np.mean(results, 0))


def with_strays(images, others, seed, share=0.03):
    """Add a share of `others` under random labels. Give features, labels and the added rows."""
    random, count = np.random.default_rng(seed), round(share * len(images))
    x = torch.cat([images.features, others[random.permutation(300)[:count]].features])
    labels = [*images.labels, *map(str, random.choice(images.labels, count))]
    return x, labels, np.arange(len(x)) >= len(images)


def strays(arguments):
    """3% more images, of another kind, with random labels: average precision, and the flags."""
    row("backbone", "set", "strays", "audit", "Datalab", "recall", "others flagged, %")
    for backbone, name, images in each_set(arguments):
        for kind in ("cifar/ood/svhn", "flowers/train"):
            others, results = features(arguments.data / kind, backbone), []
            for seed in range(arguments.seeds):
                x, labels, planted = with_strays(images, others, seed)
                ours = severities(audit(Embeddings(x, labels=labels), seed=seed), "stray", len(x))
                theirs = datalab(normalize(x), labels, "outlier").get_issues("outlier")
                both = (ours, -theirs["outlier_score"])
                shares = [(ours[rows] > 0).mean() for rows in (planted, ~planted)]
                results.append([average_precision_score(planted, s) for s in both] + shares)
            row(backbone, name, kind, *100 * np.mean(results, 0))


def strays_of_a_fit(arguments):
    """The planted strays and the other images that `audit` lists, and that `fit` leaves out."""
    row("backbone", "set", "strays", "audit: recall", "others, %", "fit: recall", "others, %")
    cases = (("cifar/ood/svhn", 0.03), ("cifar/ood/cifar100", 0.03), ("cifar/ood/cifar100", 0.005))
    for (backbone, name, images), (kind, share) in itertools.product(each_set(arguments), cases):
        others, results = features(arguments.data / kind, backbone), []
        for seed in range(arguments.seeds):
            x, labels, planted = with_strays(images, others, seed, share)
            data = Embeddings(x, labels=labels)
            listed = severities(audit(data, seed=seed), "stray", len(x)) > 0
            named = Probe.fit_features(data, seed=seed).info()["strays"]
            left_out = np.isin([data.name(index) for index in range(len(x))], named)
            masks = (listed, left_out)
            results.append([mask[rows].mean() for mask in masks for rows in (planted, ~planted)])
        row(backbone, name, f"{share:.1%} {kind}", *100 * np.mean(results, 0))


def near_copy(path, kind, random):
    """Resized, saved as a JPEG, cropped by up to 8% a side, or all three."""
    image = Image.open(path).convert("RGB")
    if kind >= 2:
        left, top, right, bottom = np.round(random.uniform(0, 0.08, 4) * (image.size * 2))
        image = image.crop((left, top, image.width - right, image.height - bottom))
    if kind in (0, 3):
        scale = random.choice([0.5, 0.75, 1.5] if image.width > 64 else [0.75, 1.5, 2])
        image = image.resize([round(side * scale) for side in image.size], Image.LANCZOS)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG" if kind % 2 else "PNG", quality=int(random.integers(50, 90)))
    return buffer.getvalue()


def copies(arguments):
    """Recall and precision on 100 planted copies. Any other pair counts as a mistake."""
    names = ("audit", "features alone", "Datalab")
    row("backbone", "set", "pairs before", *(f"{n}: recall, precision" for n in names))
    for backbone, name, images in each_set(arguments):
        results, before = [], []
        for seed in range(arguments.seeds):
            random = np.random.default_rng(seed)
            sources, paths = random.permutation(len(images))[:100], []
            for number, source in enumerate(sources):
                paths.append(Path(f"{number}.png").absolute())
                paths[-1].write_bytes(near_copy(images.paths[source], number % 4, random))
            both = Embeddings.concatenate([images, embed(paths, backbone=backbone, cache=True)])
            both, origin = both.labelled([None] * len(both)), [*range(len(images)), *sources]
            place = {p: n for n, p in enumerate(both.paths)} | {f"row {n}": n for n in range(2000)}
            sets = datalab(normalize(both.features), [0, 1] * (len(both) // 2), "near_duplicate")
            sets = sets.get_issues("near_duplicate")["near_duplicate_sets"]
            pairs = [
                [(place[f.path], place[f.related]) for f in without_strays(d).findings]
                for d in (both, Embeddings(both.features))
            ] + [[(a, b) for a, others in enumerate(sets) for b in others if b < a]]
            results.append([])
            for found in pairs:
                right = {max(a, b) for a, b in found if origin[a] == origin[b]}
                results[-1] += [len(right), 100 * len(right) / max(len(found), 1)]
            before.append(sum(max(pair) < len(images) for pair in pairs[0]))
        means = np.mean(results, 0).reshape(3, 2)
        row(backbone, name, np.mean(before), *(f"{a:.1f}, {b:.1f}" for a, b in means))


def scale(arguments):
    """The whole command on stored features: mixtures of two cifar images of a class, with noise."""
    row("backbone", "rows", "seconds", "peak MB")
    for backbone in arguments.backbones.split(","):
        real, random = features(arguments.data / "cifar/train", backbone), np.random.default_rng(0)
        x, labels = real.features.numpy(), np.array(real.labels)
        for count in map(int, arguments.rows.split(",")):
            first = random.integers(len(x), size=count)
            made = (x[first] + x[first // 100 * 100 + random.integers(100, size=count)]) / 2
            made += x.std(0) / 2 * random.standard_normal(made.shape, np.float32)
            np.savez("features.npz", features=made, labels=labels[first])
            del made
            row(backbone, count, *process(*COMMAND, "audit", "features.npz"))


def tar_embeddings(arguments):
    """The whole command on the embeddings of a tar, whose pictures it reads. It should be linear.

    The images are blends of two cifar images of a class. `--members` gives their numbers.
    """
    row("archive", "images", "seconds", "ms an image", "peak MB")
    classes = [
        sorted(each.iterdir()) for each in sorted((arguments.data / "cifar/train").iterdir())
    ]
    counts = map(int, arguments.members.split(","))
    for count, (name, mode) in itertools.product(counts, (("a.tar", "w"), ("a.tar.gz", "w:gz"))):
        random = np.random.default_rng(0)
        with tarfile.open(name, mode) as archive:
            for number in range(count):
                first, second = random.choice(classes[number % len(classes)], 2, replace=False)
                Image.blend(Image.open(first), Image.open(second), 0.5).save("image.png")
                archive.add("image.png", f"{first.parent.name}/{number}.png")
        embed_pool(name, "features.npz", backbone="resnet18", image_size=32, cache=True)
        taken, peak = process(*COMMAND, "audit", "features.npz")
        row(name, count, taken, 1000 * taken / count, peak)


if __name__ == "__main__":
    options = {"seeds": 3, "backbones": "dinov2-small", "sets": "cifar,blood_cells,trash"}
    parts = (wrong_labels, strays, strays_of_a_fit, copies, scale, tar_embeddings)
    run_parts(__doc__, *parts, rows="25000,100000", members="500,1000,2500,5000", **options)
