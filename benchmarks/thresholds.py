"""False alarms and detection on data that is hard to set a threshold on."""

import multiprocessing
import time
import warnings

import numpy as np
from common import auroc, features, row, run_parts

from tau_probe import Detector, Embeddings, Probe


def bursts(arguments):
    """100 scenes as random 64-d vectors, with noise of 1% of their length. Seeds 0 to 9."""
    row("frames a scene", "% of new scenes flagged: mean", "least", "most")
    for frames in (1, 5, 20, 100):
        rates = []
        for random in map(np.random.default_rng, range(10)):
            known = random.normal(size=(100, 64)).repeat(frames, axis=0)
            detector = Detector().fit(known + 0.01 * random.normal(size=known.shape))
            rates.append(100 * detector.score(random.normal(size=(2000, 64))).is_ood.mean())
        row(frames, np.mean(rates), min(rates), max(rates))


def stray_cases(data, backbone):
    """The images to fit on, other known ones, and the unfamiliar kind."""
    train, test = (features(data / "cifar" / name, backbone) for name in ("train", "test"))
    for name in ("svhn", "tinyimagenet"):
        yield f"cifar / {name}", train, test, features(data / "cifar/ood" / name, backbone)
    ours, theirs = (np.array(each.labels) != "frog" for each in (train, test))
    yield (
        "cifar / frog",
        train[ours],
        test[theirs],
        Embeddings.concatenate([train[~ours], test[~theirs]]),
    )
    names = ("train", "test", "ood/novel")
    yield "flowers / novel", *(features(data / "flowers" / name, backbone) for name in names)


def strays(arguments):
    """3% of the fitted images are of the unfamiliar kind, filed under random classes."""
    row(
        "case", "labels", "AUROC, % caught, % false alarms: clean", "strays kept", "strays", "named"
    )
    for backbone in arguments.backbones.split(","):
        for name, train, test, other in stray_cases(arguments.data, backbone):
            random, count = np.random.default_rng(0), round(0.03 * len(train))
            other = other[random.permutation(len(other))]
            planted = other[:count].labelled(random.choice(train.labels, count))
            for labelled in (True, False):
                cells = []
                for images, keep in (
                    (train, False),
                    *(([train, planted], k) for k in (True, False)),
                ):
                    images = Embeddings.concatenate(images) if isinstance(images, list) else images
                    images = images if labelled else images.labelled([None] * len(images))
                    detector = Detector(keep_strays=keep).fit(images)
                    known, new = detector.score(test), detector.score(other[count:])
                    shares = (100 * each.is_ood.mean() for each in (new, known))
                    cells.append(
                        "{:.1f}, {:.0f}, {:.1f}".format(auroc(known.score, new.score), *shares)
                    )
                named = set(detector.model.summary.strays)
                right = len(named & set(planted.paths))
                found = f"{right} of {count}, and {len(named) - right} others"
                row(f"{backbone}, {name}", "yes" if labelled else "no", *cells, found)


def two_images_a_class(arguments):
    """Five draws from cifar."""
    row("backbone", "accuracy %", "mean confidence %")
    for backbone in arguments.backbones.split(","):
        train, test = (features(arguments.data / "cifar" / n, backbone) for n in ("train", "test"))
        found = []
        for random in map(np.random.default_rng, range(5)):
            order = random.permutation(len(train))
            labels = np.array(train.labels)[order]
            rows = np.concatenate([order[labels == name][:2] for name in np.unique(labels)])
            scores = Detector().fit(train[rows]).score(test)
            found.append([np.mean(np.array(scores.label) == test.labels), scores.confidence.mean()])
        row(backbone, *(100 * np.mean(found, axis=0)))


def _small_probe(number):
    known = np.random.default_rng(number).normal(size=(30, 16))
    return Probe.fit_features(known, [f"class {number}"] * 30, scorer="knn")


def _save(number, together):
    warnings.simplefilter("ignore")  # Each save says that it keeps the other's probe.
    probe = _small_probe(number)
    for _ in range(100):
        together.wait()
        probe.save("probe")
        together.wait()


def concurrent_saves(arguments):
    """100 pairs of saves to one folder from two processes, while this one reads it."""
    probes, test = [_small_probe(number) for number in (0, 1)], np.ones(16)
    expected = {probe.classes[0]: probe.score_features(test).score[0] for probe in probes}
    probes[0].save("probe")
    context = multiprocessing.get_context("spawn")
    together = context.Barrier(2)
    savers = [context.Process(target=_save, args=(number, together)) for number in (0, 1)]
    for saver in savers:
        saver.start()
    reads = whole = 0
    while any(saver.is_alive() for saver in savers):
        loaded = Probe.load("probe")
        reads += 1
        whole += loaded.score_features(test).score[0] == expected[loaded.classes[0]]
        time.sleep(0.002)
    row(
        "savers that failed",
        sum(bool(saver.exitcode) for saver in savers),
        "reads",
        reads,
        "whole",
        whole,
    )


if __name__ == "__main__":
    parts = (bursts, strays, two_images_a_class, concurrent_saves)
    run_parts(__doc__, *parts, backbones="resnet50,dinov2-small")
