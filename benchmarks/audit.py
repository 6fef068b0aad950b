"""`audit` against cleanlab on the same features, with planted mistakes."""

import io
import itertools
import json
import tarfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from common import COMMAND, features, process, row, run_parts
from PIL import Image, ImageDraw, ImageEnhance
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import normalize

from tau_probe import Embeddings, Probe, audit, embed, embed_pool

SETS = {"cifar": "cifar/train", "blood_cells": "classes/blood_cells", "trash": "classes/trash"}
SETS |= {"flowers": "flowers/train", "chess": "boxes/chess"}
SETS |= {name: f"shift/office/{name}" for name in ("catalogue", "web", "webcam")}
KINDS_OF_COPY = 5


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


def flips_found(images, share, similar, seeds):
    """The mean average precision of `audit`, Datalab, and cleanlab on a logistic model."""
    from cleanlab.rank import get_label_quality_scores

    unit, truth = normalize(images.features), np.unique(images.labels, return_inverse=True)[1]
    span = unit @ np.linalg.svd(unit, full_matrices=False)[2].T  # The same fits, sooner.
    results = []
    for seed in range(seeds):
        given = flipped(unit, truth, share, similar, np.random.default_rng(seed))
        found = without_strays(Embeddings(images.features, labels=given), seed)
        scores = [severities(found, "wrong_label", len(given))]
        scores.append(-datalab(unit, given, "label").get_issues("label")["label_score"])
        model = LogisticRegression(C=10, max_iter=300)
        held = cross_val_predict(model, span, given, cv=5, method="predict_proba")
        scores.append(-get_label_quality_scores(given, held))
        results.append([100 * average_precision_score(given != truth, s) for s in scores])
    return np.mean(results, 0)


def wrong_labels(arguments):
    row("backbone", "set", "flipped", "audit", "Datalab", "cleanlab")
    for backbone, name, images in each_set(arguments):
        for share, similar in ((0.05, False), (0.05, True), (0.2, False), (0.2, True)):
            kind = f"{share:.0%} {'similar' if similar else 'random'}"
            row(backbone, name, kind, *flips_found(images, share, similar, arguments.seeds))


def small_sets(arguments):
    """Ten draws a seed. Of clean sets, the labels called likely wrong: the mean, and the worst
    draw. Then with a twentieth of the labels flipped, the share of those that are called so.
    """
    row("images", "classes", "called wrong, %", "worst", "flips found, %")
    sets = [images for _, _, images in each_set(arguments)]
    for count, classes in ((10, 2), (20, 2), (30, 6), (50, 3), (100, 2), (100, 6)):
        random, clean, caught = np.random.default_rng(0), [], []
        for images, _ in itertools.product(sets, range(10 * arguments.seeds)):
            labels = np.unique(images.labels, return_inverse=True)[1]
            chosen = random.permutation(labels.max() + 1)[:classes]
            members = [random.permutation(np.flatnonzero(labels == k)) for k in chosen]
            rows = np.concatenate([each[: count // len(chosen)] for each in members])
            x, truth = images.features[rows], np.unique(labels[rows], return_inverse=True)[1]
            given = flipped(normalize(x), truth, 0.05, False, random)
            found = [without_strays(Embeddings(x, labels=each)) for each in (truth, given)]
            before, after = (severities(each, "wrong_label", len(x)) > 0.5 for each in found)
            clean.append(100 * before.mean())
            caught += list(100 * after[given != truth])
        row(count, classes, np.mean(clean), max(clean), np.mean(caught) if caught else "")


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


def rubbish(arguments):
    """Four photos of rubbish among 244 flowers, in ten draws a seed. Each is audited twice."""
    row("backbone", "listed, %", "others listed, %", "lists that change with the seed, %")
    for backbone in arguments.backbones.split(","):
        flowers, trash = (
            features(arguments.data / SETS[n], backbone) for n in ("flowers", "trash")
        )
        random, results = np.random.default_rng(100), []
        for _ in range(10 * arguments.seeds):
            kept = flowers[random.permutation(len(flowers))[:244]]
            x = torch.cat([kept.features, trash[random.permutation(len(trash))[:4]].features])
            data = Embeddings(x, labels=[*kept.labels, *map(str, random.choice(kept.labels, 4))])
            listed, again = (severities(audit(data, seed=s), "stray", len(x)) > 0 for s in (0, 1))
            results.append([listed[244:].mean(), listed[:244].mean(), (listed != again).any()])
        row(backbone, *100 * np.mean(results, 0))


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
    """Resized, saved as a JPEG, cropped by up to 8% a side, all three, or brightened."""
    image = Image.open(path).convert("RGB")
    if kind in (2, 3):
        left, top, right, bottom = np.round(random.uniform(0, 0.08, 4) * (image.size * 2))
        image = image.crop((left, top, image.width - right, image.height - bottom))
    if kind in (0, 3):
        scale = random.choice([0.5, 0.75, 1.5] if image.width > 64 else [0.75, 1.5, 2])
        image = image.resize([round(side * scale) for side in image.size], Image.LANCZOS)
    if kind == 4:
        image = ImageEnhance.Brightness(image).enhance(random.choice([0.8, 1.1, 1.2, 1.3]))
    buffer = io.BytesIO()
    image.save(buffer, "PNG" if kind in (0, 2) else "JPEG", quality=int(random.integers(50, 90)))
    return buffer.getvalue()


def with_copies(images, count, backbone, random):
    """The images and then copies of some, with no labels; and the image that each row shows."""
    sources, paths = random.permutation(len(images))[:count], []
    for number, source in enumerate(sources):
        paths.append(Path(f"{number}.png").absolute())
        paths[-1].write_bytes(near_copy(images.paths[source], number % KINDS_OF_COPY, random))
    both = Embeddings.concatenate([images, embed(paths, backbone=backbone, cache=True)])
    return both.labelled([None] * len(both)), [*range(len(images)), *sources]


def copies(arguments):
    """Recall and precision on 100 planted copies. Any other pair counts as a mistake."""
    names = ("audit", "features alone", "Datalab")
    row("backbone", "set", "pairs before", *(f"{n}: recall, precision" for n in names))
    for backbone, name, images in each_set(arguments):
        results, before = [], []
        for seed in range(arguments.seeds):
            random = np.random.default_rng(seed)
            both, origin = with_copies(images, 100, backbone, random)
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


def chess_photos(data):
    """Each photo's pieces: their classes, and the centres of their boxes."""
    pieces = {}
    for file in sorted((data / SETS["chess"]).glob("*/_annotations.coco.json")):
        coco = json.loads(file.read_text())
        for image in coco["images"]:
            own = [each for each in coco["annotations"] if each["image_id"] == image["id"]]
            pieces[str(file.parent / image["file_name"])] = [
                (each["category_id"], np.add(each["bbox"][:2], np.divide(each["bbox"][2:], 2)))
                for each in own
            ]
    return pieces


def same_pieces(first, second):
    """Each has a piece of its class within 15 pixels, which is a quarter of a square."""
    return len(first) == len(second) and all(
        any(kind == other and np.linalg.norm(at - place) < 15 for other, place in second)
        for kind, at in first
    )


def objects_on_white(data, random):
    """60 round cuts of different flower photos, a tenth as wide as the white picture."""
    photos, paths = sorted((data / "flowers/test").glob("*/*")), []
    mask = Image.new("L", (48, 48))
    ImageDraw.Draw(mask).ellipse((0, 0, 47, 47), 255)
    for number, photo in enumerate(random.choice(photos, 60, replace=False)):
        picture = Image.new("RGB", (480, 360), "white")
        picture.paste(Image.open(photo).resize(mask.size), (216, 156), mask)
        paths.append(str(Path(f"object{number}.jpg").absolute()))
        picture.save(paths[-1], quality=90)
    return paths


def look_alikes(arguments):
    """Different images that share most pixels. A third of them stand for a test set, for leaks.

    The percentage that is called a copy, or a leak, of a different one; and the recall of 50
    planted copies. Chess photos with the same pieces may be called either.
    """
    row("backbone", "set", "called copies", "called leaks", "recall")
    pieces = chess_photos(arguments.data)

    def differ(path, other):
        return path != other and not (path in pieces and same_pieces(pieces[path], pieces[other]))

    for backbone, name in itertools.product(arguments.backbones.split(","), ("chess", "on white")):
        random = np.random.default_rng(0)
        paths = list(pieces) if name == "chess" else objects_on_white(arguments.data, random)
        images, cut = embed(paths, backbone=backbone, cache=True), 2 * len(paths) // 3
        alone = without_strays(images).findings
        across = audit(images[:cut], against=images[cut:]).findings
        mistaken = [
            100 * sum(f.issue == issue and differ(f.path, f.related) for f in found) / count
            for issue, found, count in (("copy", alone, len(paths)), ("leak", across, cut))
        ]
        recalls = []
        for seed in range(arguments.seeds):
            both, origin = with_copies(images, 50, backbone, np.random.default_rng(seed))
            shows = {path: paths[source] for path, source in zip(both.paths, origin, strict=True)}
            found = without_strays(both).findings
            right = [f for f in found if not differ(shows[f.path], shows[f.related])]
            paired = {path for f in right for path in (f.path, f.related)}
            recalls.append(100 * np.isin(both.paths[len(paths) :], list(paired)).mean())
        row(backbone, name, *mistaken, np.mean(recalls))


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
    parts = (wrong_labels, small_sets, strays, rubbish, strays_of_a_fit, copies, look_alikes)
    parts += (scale, tar_embeddings)
    run_parts(__doc__, *parts, rows="25000,100000", members="500,1000,2500,5000", **options)
