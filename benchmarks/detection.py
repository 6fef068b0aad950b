"""Detection against pytorch-ood on the same features, and calibration."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import OOD, auroc, features, row, run_parts, seconds
from pytorch_ood import detector
from sklearn.linear_model import LogisticRegression

from tau_probe import Embeddings, Probe, evaluate

BACKBONES = ("resnet18", "resnet50", "dinov2-small")
SPLIT_BACKBONES = "dinov2-small,resnet50,clip-b32"
SPLIT_SETS = {
    "blood_cells": ["classes/blood_cells"],
    "trash": ["classes/trash"],
    "flowers": ["flowers/train", "flowers/test", "flowers/ood/novel"],
    "cifar": ["cifar/train"],
}


def neighbours(train, ks=(1, 10, 50)):
    zeros = torch.zeros(len(train), dtype=torch.long)
    fitted = {
        k: detector.KNN(None, k).fit_features(train.features, zeros) for k in ks if k < len(train)
    }
    return {f"kNN k={k}": each.predict_features for k, each in fitted.items()}


def peers(train):
    """Their logits come from a logistic regression on the same labels."""
    x, y = train.features, torch.tensor(np.unique(train.labels, return_inverse=True)[1])
    model = LogisticRegression(max_iter=300).fit(x, y)
    head = torch.nn.Linear(x.shape[1], len(model.classes_)).requires_grad_(False)
    head.load_state_dict(
        {"weight": torch.tensor(model.coef_), "bias": torch.tensor(model.intercept_)}
    )
    same = torch.nn.Identity()
    fitted = {
        "NNGuide": detector.NNGuide(same, head),
        "fDBD": detector.fDBD(same, head),
        "ViM": detector.ViM(None, min(64, len(x) // 4), head.weight, head.bias),
    }
    if len(x) > x.shape[1]:  # Otherwise their covariance is singular, and they score at chance.
        fitted |= {"Mahalanobis": detector.Mahalanobis(None), "RMD": detector.RMD(None)}
    found = {name: each.fit_features(x, y).predict_features for name, each in fitted.items()}
    for name, each in {
        "energy": detector.EnergyBased(None),
        "MSP": detector.MaxSoftmax(None),
    }.items():
        found[name] = lambda h, each=each: each.predict_logits(head(h))
    return found | neighbours(train)


def compare(train, test, oods, scorers, rivals):
    """For each OOD set: our scorers' AUROC, and each rival's."""
    probe = Probe.fit_features(train, scorer=scorers)
    ours = [probe.score_features(each).scores for each in (test, *oods)]
    theirs = [{n: f(each.features).numpy() for n, f in rivals.items()} for each in (test, *oods)]
    return [
        tuple(
            {name: auroc(side[0][name], side[i][name]) for name in side[0]}
            for side in (ours, theirs)
        )
        for i in range(1, len(ours))
    ]


def tasks(data, backbones):
    for backbone in backbones.split(",") if backbones else BACKBONES:
        for task, names in (("cifar", OOD), ("flowers", ("novel",))):
            train = features(data / task / "train", backbone)
            test, *oods = (
                features(data / task / n, backbone) for n in ("test", *(f"ood/{n}" for n in names))
            )
            yield [f"{backbone}, {task} / {name}" for name in names], train, test, oods


def summarise(title, results, *, each=()):
    """Means over cells. The best peer is chosen in each cell, with hindsight."""
    ours, theirs = zip(*results, strict=True)
    best = np.array([max(cell.values()) for cell in theirs])
    for name, own, rivals in zip(each, ours, theirs, strict=False):
        row(name, *own.values(), max(rivals.values()), max(rivals, key=rivals.get))
    single = {name: np.mean([cell.get(name, 0) for cell in theirs]) for name in theirs[0]}
    means = {name: np.mean([cell[name] for cell in ours]).round(2).item() for name in ours[0]}
    gaps = np.array([cell["auto"] for cell in ours]) - best
    top = max(single, key=single.get)
    row(
        title,
        means,
        f"best per cell {best.mean():.2f}",
        f"{top} {single[top]:.2f}",
        f"worst gap {gaps.min():.2f}",
    )


def cells(arguments):
    names, labelled, unlabelled, few = [], [], [], []
    for titles, train, test, oods in tasks(arguments.data, arguments.backbones):
        names += titles
        labelled += compare(train, test, oods, "auto,vim,nnguide,fdbd", peers(train))
        bare = train.labelled([None] * len(train))
        unlabelled += compare(bare, test, oods, "auto", neighbours(train))
        order = np.random.default_rng(0).permutation(len(train))
        labels = np.array(train.labels)[order]
        ten = train[np.concatenate([order[labels == name][:10] for name in np.unique(labels)])]
        few += compare(ten, test, oods, "auto", peers(ten))
    row("cell", "auto", "vim", "nnguide", "fdbd", "best peer", "which")
    summarise("100 labels a class", labelled, each=names)
    summarise("10 labels a class", few)
    summarise("no labels", unlabelled)


def many_labels(arguments):
    results, cifar = [], arguments.data / "cifar"
    for backbone in BACKBONES[1:]:
        train = Embeddings.concatenate(
            features(cifar / name, backbone) for name in ("train", "pool")
        )
        oods = [features(cifar / "ood" / name, backbone) for name in OOD]
        results += compare(train, features(cifar / "test", backbone), oods, "auto", peers(train))
    summarise("600 labels a class", results)


def split(images, seed):
    """Two thirds of the classes, 60 images each; their other images; and the other classes."""
    random, labels = np.random.default_rng(seed), np.array(images.labels)
    names = np.unique(labels)
    known = random.permutation(names)[: round(len(names) * 2 / 3)]
    fitted = np.concatenate([random.permutation(np.flatnonzero(labels == n))[:60] for n in known])
    inside = np.isin(labels, known)
    return images[fitted], images[np.setdiff1d(np.flatnonzero(inside), fitted)], [images[~inside]]


def class_splits(arguments):
    """A cell is a backbone and a set, averaged over four seeds from --seed on."""
    row("backbone", "set", "auto", "best peer", "which", "best peer in each seed")
    results, backbones = [], arguments.backbones or SPLIT_BACKBONES
    for backbone, name in itertools.product(backbones.split(","), SPLIT_SETS):
        images = Embeddings.concatenate(
            features(arguments.data / folder, backbone) for folder in SPLIT_SETS[name]
        )
        images, runs = images.labelled(Path(path).parent.name for path in images.paths), []
        for seed in range(arguments.seed, arguments.seed + 4):
            train, test, oods = split(images, seed)
            runs += compare(train, test, oods, "auto", peers(train))
        ours, theirs = (
            {key: np.mean([run[key] for run in side]) for key in side[0]}
            for side in zip(*runs, strict=True)
        )
        best, by_seed = max(theirs, key=theirs.get), np.mean([max(r[1].values()) for r in runs])
        row(backbone, name, ours["auto"], theirs[best], best, by_seed)
        results.append((ours, theirs))
    summarise("class splits", results)


def cost(arguments):
    """Seven classes of `cifar`, then all ten. Scoring is the best of ten runs."""
    row("backbone", "images", "fit, s", "score one, ms", "network, ms", "share, %")
    for backbone in BACKBONES[1:]:
        images = features(arguments.data / "cifar" / "train", backbone)
        pixels = torch.zeros(1, 224, 224, 3, dtype=torch.uint8)
        for train in (split(images, 0)[0], images):
            probe = Probe.fit_features(train[::20])  # to warm up
            fitting = seconds(partial(probe.detector.fit, train))
            with torch.no_grad():
                own, network = (
                    1000 * min(seconds(work) for _ in range(10))
                    for work in (
                        partial(probe.detector, train[:1].outputs),
                        partial(probe.encoder.runner(), pixels),
                    )
                )
            row(backbone, len(train), fitting, own, network, 100 * own / network)


def calibration(arguments):
    row("backbone", "accuracy %", "ECE %", "flagged at 0.05, %")
    for backbone in BACKBONES:
        train, test = (features(arguments.data / "cifar" / n, backbone) for n in ("train", "test"))
        (found,) = evaluate(Probe.fit_features(train), test)["classification"]
        row(backbone, *(100 * found[name] for name in ("accuracy", "ece", "flagged")))


def drift(arguments):
    """200 shuffles of the test images; in the drifted streams, 30% are SVHN from the start."""
    row("backbone", "false alarms of 200", "images to the alarm: median", "most")
    for backbone in BACKBONES[1:]:
        sets = [
            features(arguments.data / "cifar" / n, backbone) for n in ("train", "test", "ood/svhn")
        ]
        probe, random = Probe.fit_features(sets[0]), np.random.default_rng(0)
        known, svhn = (probe.score_features(each).p_value for each in sets[1:])
        false, delays = 0, []
        for _ in range(200):
            false += probe.monitor().update(stream := random.permutation(known))
            monitor = probe.monitor()
            monitor.update(np.where(random.random(1000) < 0.3, random.choice(svhn, 1000), stream))
            delays.append(monitor.alarm_at or np.inf)
        row(backbone, false, np.median(delays), max(delays))


if __name__ == "__main__":
    parts = (class_splits, cells, many_labels, cost, calibration, drift)
    run_parts(__doc__, *parts, backbones="", seed=10)
