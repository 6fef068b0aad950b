"""Whether the printed rates hold on real data: video, a new camera, and clean sets."""

import copy
import csv
import shutil
from pathlib import Path

import numpy as np
from common import auroc, features, row, run_parts

from tau_probe import Detector, Embeddings, Probe, evaluate, merge_labels, select

# The clips to fit on. Clips 3 and 8 to 11 have few normal frames, or none.
CLIPS = [(1, 2, 7), (1, 2, 5, 6), (2, 4, 12), (1, 7, 12), (2, 5, 7, 12), (4, 5, 6), (1, 4, 6, 12)]
CLIPS += [(2, 6, 7)]
UNUSUAL_EVERY = 16
CLEAN = {
    "cifar": ["cifar/train", "cifar/test"],
    "flowers": ["flowers/train", "flowers/test"],
    "blood_cells": ["classes/blood_cells"],
    "trash": ["classes/trash"],
    **{f"office {name}": [f"shift/office/{name}"] for name in ("catalogue", "web", "webcam")},
    "imagenet": ["imagenet/train", "imagenet/test"],
    **{
        name: [f"inspect/{name}/train/good", f"inspect/{name}/test/good"]
        for name in ("toothbrush", "juice_bottle", "magnetic_tile", "circuit_board")
    },
    "chess": ["boxes/chess/train", "boxes/chess/valid"],
    "smears": ["boxes/smears/JPEGImages"],
}


def percent(flags):
    return 100 * float(np.mean(flags))


def unlabelled(images):
    return images.labelled([None] * len(images))


def halves(images, first, seed):
    """`first` random images and the rest, each in the order of their files."""
    order = np.random.default_rng(seed).permutation(len(images))
    return images[np.sort(order[:first])], images[np.sort(order[first:])]


def write_frames(folder):
    """As normal/1.png, normal/2.png and so on. Return each normal frame's clip."""
    import av

    clips = []
    for name in ("normal", "unusual"):
        Path(name).mkdir()
    with open(folder / "unusual.csv") as file:
        for each in csv.DictReader(file):
            unusual = range(int(each["first_frame"]), int(each["last_frame"]) + 1)
            with av.open(folder / each["path"]) as video:
                for number, frame in enumerate(video.decode(video=0)):
                    if number not in unusual:
                        clips.append(int(each["path"][:2]))
                        frame.to_image().save(f"normal/{len(clips)}.png")
                    elif number % UNUSUAL_EVERY == 0:
                        frame.to_image().save(f"unusual/{each['path']}-{number}.png")
    return np.array(clips)


def walkway(arguments):
    """Fit on the normal frames of three or four clips, with no group. Score the other clips."""
    clips = write_frames(arguments.data / "video/walkway")
    files = [f"normal/{number + 1}.png" for number in range(len(clips))]
    row("backbone", "scorer", "% normal flagged", "by split", "% unusual flagged", "AUROC")
    for backbone in arguments.backbones.split(","):
        for scorer in arguments.scorers.split(","):
            # A probe on a few frames chooses the encoder as `fit` would, so each is embedded once.
            chooser = Probe.fit(files[:6], backbone=backbone, scorer=scorer, cache=True)
            normal, unusual = chooser.embed(files), chooser.embed("unusual")
            found = []
            for fitted in CLIPS:
                is_fitted = np.isin(clips, fitted)
                detector = Detector(scorer).fit(normal[is_fitted])
                known, new = detector.score(normal[~is_fitted]), detector.score(unusual)
                found.append(
                    [percent(known.is_ood), percent(new.is_ood), auroc(known.score, new.score)]
                )
            flagged, caught, area = np.mean(found, axis=0)
            row(backbone, scorer, flagged, " ".join(f"{f[0]:.0f}" for f in found), caught, area)


def sets(probe, images):
    """The % flagged, the % that the sets cover, and their mean size."""
    found = probe.score_features(images)
    pairs = zip(images.labels, found.prediction_set, strict=True)
    covered = [label in each for label, each in pairs]
    return percent(found.is_ood), percent(covered), float(found.in_set.sum(1).mean())


def labelled_by_the_loop(probe, pool, budgets, seed):
    """`select`, `labels` and `update`, with their defaults. Class folders give the answers."""
    probe = copy.deepcopy(probe)
    shutil.rmtree("loop", ignore_errors=True)
    for number, budget in enumerate(budgets):
        batch = Path(f"loop/{number}.csv")
        select(pool, budget, probe=probe, seed=seed, out=batch)
        with open(batch) as file:
            picks = [
                pick | {"label": Path(pick["path"]).parent.name} for pick in csv.DictReader(file)
            ]
        with open(batch, "w") as file:
            table = csv.DictWriter(file, picks[0])
            table.writeheader()
            table.writerows(picks)
        merge_labels(batch, pool.paths, "loop/labels.csv")
        probe.update("loop/labels.csv")
    return probe


def new_camera(arguments):
    """Fit on the office catalogue. Half of another source is the pool, and half comes later."""
    row("backbone", "source", "labels", "% flagged", "most", "% covered", "set size")
    for backbone in arguments.backbones.split(","):
        office = arguments.data / "shift/office"
        probes = [
            Probe.fit(office / "catalogue", backbone=backbone, seed=seed, cache=True)
            for seed in range(arguments.splits)
        ]
        for source in ("webcam", "web"):
            images = features(office / source, backbone)
            for budgets in ((), (60,), (30, 30), (30,)):
                found = []
                for seed, probe in enumerate(probes):
                    pool, later = halves(images, len(images) // 2, seed)
                    if budgets:
                        probe = labelled_by_the_loop(probe, pool, budgets, seed)
                    found.append(sets(probe, later))
                flagged, *others = np.mean(found, axis=0)
                labels = " + ".join(map(str, budgets)) or 0
                row(backbone, source, labels, flagged, max(found)[0], *others)


def clean_sets(arguments):
    """Each backbone's features of each set."""
    for backbone in arguments.backbones.split(","):
        for name, folders in CLEAN.items():
            parts = [arguments.data / folder for folder in folders]
            if name in ("chess", "smears"):  # As files, since their folders hold annotations too.
                parts = [sorted(folder.glob("*.jpg")) for folder in parts]
            yield backbone, name, Embeddings.concatenate(features(each, backbone) for each in parts)


def clean(arguments):
    """Fit on a random 60% of each set, up to 600 images, and score the rest."""
    row("backbone", "set", "labels", "splits", "% flagged", "± standard error", "estimates held")
    for backbone, name, images in clean_sets(arguments):
        # A small set's rate varies more from split to split, and it is quicker to fit.
        splits = arguments.splits * (8 if len(images) < 200 else 2 if len(images) < 500 else 1)
        for has_labels in (True, False) if any(images.labels) else (False,):
            rates, holds = [], []
            for seed in range(splits):
                train, test = halves(images, min(3 * len(images) // 5, 600), seed)
                probe = Probe.fit_features(train if has_labels else unlabelled(train))
                rates.append(percent(probe.score_features(test).is_ood))
                if has_labels:
                    (found,) = evaluate(probe, test)["classification"]
                    low, high = found["estimated_accuracy_low"], found["estimated_accuracy_high"]
                    holds += [] if low is None else [low <= found["accuracy"] <= high]
            error = float(np.std(rates, ddof=1) / np.sqrt(splits))
            held = f"{sum(holds)} of {len(holds)}" if holds else ""
            row(backbone, name, has_labels, splits, float(np.mean(rates)), error, held)


def large_sets(arguments):
    for backbone, name, images in clean_sets(arguments):
        if name in ("cifar", "flowers", "blood_cells", "trash", "office catalogue"):
            yield backbone, name, images


def seeds(arguments):
    """One split of each set, fitted with each seed."""
    row("backbone", "set", "% flagged, least to most: with labels", "without")
    for backbone, name, images in large_sets(arguments):
        train, test = halves(images, min(3 * len(images) // 5, 600), 0)
        cells = []
        for known in (train, unlabelled(train)):
            detectors = (Detector(seed=seed).fit(known) for seed in range(arguments.splits))
            rates = [percent(detector.score(test).is_ood) for detector in detectors]
            cells.append(f"{min(rates):.1f} to {max(rates):.1f}")
        row(backbone, name, *cells)


def small_classes(arguments):
    """Two classes have 10 images, and the others 45."""
    row("backbone", "set", "% flagged: the small classes", "the others")
    for backbone, name, images in large_sets(arguments):
        labels, found = np.array(images.labels), []
        for random in map(np.random.default_rng, range(arguments.splits)):
            classes, order = random.permutation(np.unique(labels)), random.permutation(len(labels))
            small = classes[: min(2, len(classes) - 2)]
            rows = [order[labels[order] == each][: 10 if each in small else 45] for each in classes]
            is_fitted = np.isin(np.arange(len(labels)), np.concatenate(rows))
            flags = Detector().fit(images[is_fitted]).score(images[~is_fitted]).is_ood
            is_small = np.isin(labels[~is_fitted], small)
            found.append([percent(flags[is_small]), percent(flags[~is_small])])
        row(backbone, name, *np.mean(found, axis=0))


def few_labels(arguments):
    """cifar's 1,000 images, of which 30 have labels, against Tiny ImageNet."""
    row("backbone", "fitted on", "% of known flagged", "% caught")
    for backbone in arguments.backbones.split(","):
        names = ("train", "test", "ood/tinyimagenet")
        train, test, new = (features(arguments.data / "cifar" / name, backbone) for name in names)
        found = {"the 30": [], "all, with 30 labels": [], "all, with none": []}
        for seed in range(arguments.splits):
            few, rest = halves(train, 30, seed)
            both = Embeddings.concatenate([few, unlabelled(rest)])
            for results, known in zip(found.values(), (few, both, unlabelled(train)), strict=True):
                detector = Detector(seed=seed).fit(known)
                results.append([percent(detector.score(each).is_ood) for each in (test, new)])
        for name, results in found.items():
            row(backbone, name, *np.mean(results, axis=0))


if __name__ == "__main__":
    parts = (walkway, new_camera, clean, seeds, small_classes, few_labels)
    run_parts(__doc__, *parts, backbones="dinov2-small,resnet18", scorers="auto,inspect", splits=5)
