"""The probe's classifier against a logistic regression on the pooled features."""

from itertools import product

import numpy as np
import torch
from common import features, row, run_parts, seconds
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from tau_probe import Detector, Embeddings
from tau_probe.core import metrics
from tau_probe.detect.classifier import Classifier

SETS = {  # the images to draw labels from, and to test on if not the rest of those
    "blood_cells": ("classes/blood_cells", None),
    "trash": ("classes/trash", None),
    "cifar": ("cifar/train", "cifar/test"),
    "flowers": ("flowers/train", "flowers/test"),
    "office": ("shift/office/catalogue", None),
    "webcam": ("shift/office/catalogue", "shift/office/webcam"),
}


def drawn(arguments, name, backbone, counts, seed):
    """`counts` labels from the classes, in a random order of those, and the test images."""
    source, test = (part and features(arguments.data / part, backbone) for part in SETS[name])
    random, classes = np.random.default_rng(seed), source.rows.class_numbers().numpy()
    order = random.permutation(classes.max() + 1)
    members = [random.permutation(np.flatnonzero(classes == number)) for number in order]
    # A set that is its own test keeps 20 images of each class.
    limits = [len(each) - (0 if test else 20) for each in members]
    counts = np.minimum(np.round(counts(len(members))).astype(int), limits)
    rows = np.concatenate([each[:count] for each, count in zip(members, counts, strict=True)])
    return source[rows], test or source[np.setdiff1d(np.arange(len(source)), rows)]


def logistic(train, test):
    """C = 30 on centred features of unit mean square length, temperature-scaled out of fold."""
    x, y = train.features.numpy(), train.rows.class_numbers()
    centre, length = x.mean(0), np.sqrt(x.var(0).sum())
    x, peer, scaled = (x - centre) / length, LogisticRegression(C=30, max_iter=200), Classifier()
    held = cross_val_predict(peer, x, y, cv=5, method="decision_function")
    scaled.fit_temperature(torch.tensor(held), y)
    logits = peer.fit(x, y).decision_function((test.features.numpy() - centre) / length)
    return scaled.probabilities(torch.tensor(logits))


def table(arguments, columns):
    """Accuracy in each column, and then the mean ECE: ours, and the peer's."""
    row("backbone", "set", *columns, "ECE")
    for names in arguments.sets.split(";"):
        results = []
        for backbone, name in product(arguments.backbones.split(","), names.split(",")):
            found = np.zeros((len(columns), 2, 2))
            seeds = range(arguments.seed, arguments.seed + arguments.seeds)
            for (column, counts), seed in product(enumerate(columns.values()), seeds):
                train, test = drawn(arguments, name, backbone, counts, seed)
                ours = Detector(seed=seed).fit(train).verdicts(test).probabilities
                for side, probabilities in enumerate((ours, logistic(train, test))):
                    quality = metrics.classification(
                        probabilities.numpy(), test.rows.class_numbers().numpy()
                    )
                    found[column, side] += quality["accuracy"], quality["ece"]
            results.append(100 * found / len(seeds))
            row(backbone, name, *cells(results[-1]))
        mean = np.mean(results, 0)
        row("mean", "{:.1f} / {:.1f}".format(*mean[:, :, 0].mean(0)), *cells(mean))


def cells(found):
    return ["{:.1f} / {:.1f}".format(*pair) for pair in (*found[:, :, 0], found[:, :, 1].mean(0))]


def accuracy(arguments):
    table(arguments, {n: lambda classes, n=n: np.full(classes, n) for n in (5, 20, 60)})


def long_tail(arguments):
    """From 50 labels in the largest class to 5 in the smallest."""
    table(arguments, {"50 to 5": lambda classes: np.geomspace(50, 5, classes)})


def many_classes(arguments):
    """A whole fit, on Gaussian classes with the widths of dinov2-small's features and layers."""

    def made_up(classes, each):
        random, targets = np.random.default_rng(0), np.arange(classes).repeat(each)
        pooled, layers = (
            random.standard_normal((classes, width), np.float32)[targets] / 2
            + random.standard_normal((len(targets), width), np.float32)
            for width in (384, 1920)
        )
        return Embeddings(pooled, labels=targets, extras={"layers": layers})

    Detector().fit(made_up(10, 10))  # to warm up
    row("classes", "images a class", "fit, s", "with ten times the classes, s", "ratio")
    for classes, each in ((100, 10), (300, 10), (300, 5), (500, 4)):
        sets = made_up(classes, each), made_up(10 * classes, each)
        few, many = (seconds(lambda images=images: Detector().fit(images)) for images in sets)
        row(classes, each, few, many, many / few)


if __name__ == "__main__":
    sets = "blood_cells,trash;cifar,flowers;office,webcam"
    options = {"backbones": "dinov2-small,resnet50", "sets": sets, "seed": 10, "seeds": 3}
    run_parts(__doc__, accuracy, long_tail, many_classes, **options)
