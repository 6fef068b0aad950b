"""`diagnose` against `score`, pytorch-ood and AdaDetect, on new classes and under shifts."""

import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from common import COMMAND, auroc, features, process, row, run_parts
from detection import SPLIT_SETS, peers, split
from PIL import Image, ImageFilter
from scale import blobs
from sklearn.ensemble import RandomForestClassifier

from tau_probe import Embeddings, Probe, diagnose, embed_pool

ALPHA = 0.05
MOST = 300  # known images in a pool


def labelled(data, folders, backbone):
    images = Embeddings.concatenate(features(data / folder, backbone) for folder in folders)
    return images.labelled(Path(path).parent.name for path in images.paths)


def seeds(arguments):
    return range(arguments.seed, arguments.seed + arguments.seeds)


def shuffled(images, seed):
    return images[np.random.default_rng(seed).permutation(len(images))]


def adadetect(train, pool, seed):
    """Its paper's random forest tells two thirds of the known images from the rest and the pool."""
    known = shuffled(train, seed).features
    fitted, held = known.tensor_split([2 * len(known) // 3])
    mixed = torch.cat([held, pool.features])
    forest = RandomForestClassifier(max_depth=10, random_state=seed)
    forest.fit(torch.cat([fitted, mixed]), [0] * len(fitted) + [1] * len(mixed))
    of_held, scores = np.split(forest.predict_proba(mixed)[:, 1], [len(held)])
    return scores, (1 + (of_held >= scores[:, None]).sum(1)) / (len(held) + 1) <= ALPHA


def measured(train, probe, rivals, pool, seed):
    """Each method's figures on one pool, in percent."""
    is_new = ~np.isin(pool.labels, probe.classes)
    found, own = diagnose(probe, pool), probe.score_features(pool)
    answers = {
        "diagnose": (found.novelty, np.array(found.verdict) == "new"),
        "score": (own.score, own.is_ood),
    }
    if rivals:
        answers["AdaDetect"] = adadetect(train, pool, seed)
        answers |= {name: (rival(pool.features).numpy(), None) for name, rival in rivals.items()}
    figures = {"shifted": 100 * bool(found.shifted), "causes": found.causes}
    for name, (scores, called_new) in answers.items():
        if is_new.any() and not is_new.all():
            figures[name, "AUROC"] = auroc(scores[~is_new], scores[is_new])
        for key, rows in (("found", is_new), ("false", ~is_new)):
            if called_new is not None and rows.any():
                figures[name, key] = 100 * called_new[rows].mean()
    if found.accuracy and not is_new.all():
        estimate, low, high = (100 * value for value in found.accuracy)
        truth = 100 * (np.array(own.label) == pool.labels)[~is_new].mean()
        figures |= {"truth": truth, "estimate": estimate, "width": high - low}
        figures["held"] = 100 * (low <= truth <= high)
    return figures


def show(runs, *title):
    """Means over the runs. The best of pytorch-ood's detectors is chosen with hindsight."""
    keys = dict.fromkeys(key for run in runs for key in run if key != "causes")
    means = {key: np.mean([run[key] for run in runs if key in run]) for key in keys}

    def cell(*wanted):
        return ", ".join(f"{means[key]:.1f}" for key in wanted if key in means)

    ours = ("diagnose", "score", "AdaDetect")
    theirs = [key for key in keys if key[1:] == ("AUROC",) and key[0] not in ours]
    theirs = [key for key in theirs if all(key in run for run in runs)]
    best = max(theirs, key=means.get, default=None)
    row(
        *title,
        *(cell(*((name, key) for key in ("AUROC", "found", "false"))) for name in ours),
        f"{cell(best)} {best[0]}" if best else "",
        cell("shifted"),
        cell("truth", "estimate", "width", "held"),
        *{" and ".join(run["causes"]) for run in runs if run["causes"]},
    )


def header(*title):
    methods = (f"{name}: AUROC, found, false" for name in ("diagnose", "score", "AdaDetect"))
    row(*title, *methods, "pytorch-ood", "shifted", "accuracy: truth, estimate, width, held")


def class_splits(arguments):
    header("backbone", "set", "pool")
    totals = defaultdict(list)
    for backbone, name in itertools.product(
        arguments.backbones.split(","), arguments.sets.split(",")
    ):
        images, runs = labelled(arguments.data, SPLIT_SETS[name], backbone), defaultdict(list)
        for seed in seeds(arguments):
            train, known, (new,) = split(images, seed)
            known, new = shuffled(known, seed)[:MOST], shuffled(new, seed)
            probe, rivals, half = Probe.fit_features(train), peers(train), min(len(known), len(new))
            for kind, parts in {
                "half new": [known[:half], new[:half]],
                "a tenth new": [known, new[: len(known) // 9]],
                "nothing new": [known],
            }.items():
                pool = shuffled(Embeddings.concatenate(parts), seed)
                others = rivals if kind != "nothing new" else None
                runs[kind].append(measured(train, probe, others, pool, seed))
        for kind, each in runs.items():
            show(each, backbone, name, kind)
            totals[kind] += each
    for kind, each in totals.items():
        show(each, "mean", "", kind)


def office(arguments):
    """Fitted on the catalogue's photos of 7 products. The other sources show all 10."""
    header("backbone", "pool")
    for backbone in arguments.backbones.split(","):
        catalogue, *others = (
            labelled(arguments.data, [f"shift/office/{name}"], backbone)
            for name in ("catalogue", "webcam", "web")
        )
        runs = defaultdict(list)
        for seed in seeds(arguments):
            train = split(catalogue, seed)[0]
            probe, rivals = Probe.fit_features(train), peers(train)
            for name, pool in zip(("webcam", "web"), others, strict=True):
                runs[name].append(measured(train, probe, rivals, pool, seed))
            is_known = np.isin(others[0].labels, probe.classes)
            for name, rows in (("webcam, known only", is_known), ("webcam, new only", ~is_known)):
                runs[name].append(measured(train, probe, None, others[0][rows], seed))
        for name, each in runs.items():
            show(each, backbone, name)


def degraded_copy(image, kind, seed):
    if kind == "blur":
        return image.filter(ImageFilter.GaussianBlur(0.01 * min(image.size)))
    pixels = np.asarray(image, float)
    pixels = np.random.default_rng(seed).normal(pixels, 20) if kind == "noise" else 0.4 * pixels
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def degraded(arguments):
    """The pool is the last 25 images of every class, degraded. None of them is fitted on."""
    header("backbone", "set", "shift")
    cases = (("dinov2-small", "blood_cells"), ("dinov2-small", "trash"))
    for backbone, name in cases:
        images, originals = labelled(arguments.data, SPLIT_SETS[name], backbone), []
        for folder in sorted((arguments.data / "classes" / name).iterdir()):
            originals += enumerate(sorted(folder.iterdir())[-25:])
        others = images[~np.isin(images.paths, [str(path) for _, path in originals])]
        fits = [(seed, Probe.fit_features(split(others, seed)[0])) for seed in seeds(arguments)]
        unseen = [others[~np.isin(others.labels, probe.classes)] for _, probe in fits]
        runs = [measured(None, fit[1], None, new, 0) for fit, new in zip(fits, unseen, strict=True)]
        show(runs, backbone, name, "none, and all new")
        for kind in ("blur", "noise", "dark"):
            for number, path in originals:
                (folder := Path(name, kind, path.parent.name)).mkdir(parents=True, exist_ok=True)
                copy = degraded_copy(Image.open(path).convert("RGB"), kind, number)
                copy.save(folder / f"{path.stem}.jpg", quality=95)
            pool = labelled(Path.cwd(), [f"{name}/{kind}"], backbone)
            show(
                [measured(None, probe, None, pool, seed) for seed, probe in fits],
                backbone,
                name,
                kind,
            )


def other_pools(arguments):
    """Fitted on 60 images of each of cifar's classes. The largest pool is sampled."""
    header("pool")
    names = ("train", "pool", "ood/svhn", "ood/cifar100")
    train, pool, *new = (labelled(arguments.data, [f"cifar/{n}"], "dinov2-small") for n in names)
    runs = defaultdict(list)
    for seed in seeds(arguments):
        order = shuffled(train, seed)
        rows = [np.flatnonzero(np.array(order.labels) == n)[:60] for n in sorted(set(train.labels))]
        probe = Probe.fit_features(order[np.concatenate(rows)])
        for name, images in {
            "5,000 known": pool,
            "500 of one known class": pool[np.array(pool.labels) == probe.classes[seed % 10]],
            "SVHN": new[0],
            "CIFAR-100": new[1],
        }.items():
            runs[name].append(measured(None, probe, None, images, seed))
    for name, each in runs.items():
        show(each, name)


def scale(arguments):
    """Whole processes on made-up features in a Parquet file. A tenth of the classes are new."""
    Probe.fit_features(*blobs(540, 2, range(9)).values()).save("probe")
    row("images", "seconds", "MB")
    for count in (arguments.images // 10, arguments.images):
        embed_pool(Embeddings(blobs(count, 1, range(10))["features"]), "pool.parquet")
        row(count, *process(*COMMAND, "diagnose", "pool.parquet", "--report", "report.html"))


if __name__ == "__main__":
    parts = (class_splits, office, degraded, other_pools, scale)
    cases = {"backbones": "dinov2-small,resnet50", "sets": ",".join(SPLIT_SETS)}
    run_parts(__doc__, *parts, **cases, seed=10, seeds=4, images=200_000)
