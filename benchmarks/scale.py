"""Time and peak memory as the data grows. Where only its size matters, the data is made up."""

import contextlib
import filecmp
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from common import COMMAND, auroc, process, row, run_parts

from tau_probe import Probe, embed_pool
from tau_probe.detect.scorers import knn

WIDTH = 384  # that of dinov2-small


def blobs(count, seed, classes=range(1000), noise=1.0):
    centres = np.random.default_rng(0).standard_normal((2000, WIDTH), np.float32)
    labels = np.resize(np.array(classes), count)
    values = np.random.default_rng(seed).standard_normal((count, WIDTH), np.float32)
    values *= noise
    values += centres[labels]
    return {"features": values, "label": labels.astype(str)}


def write_images(data, folder, count):
    """The pool's files over and over, each with a few bytes added so that none is cached."""
    contents = [path.read_bytes() for path in sorted(data.glob("cifar/pool/*/*"))]
    for number in range(count):
        path = Path(folder, str(number // 1000), f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents[number % len(contents)] + f"{folder}{number}".encode())


def small_probe(data):
    Probe.fit(data / "cifar/train", backbone="resnet18", image_size=32).save("probe")


def images(arguments):
    """`score` with resnet18 at 32 pixels, filling an empty cache."""
    small_probe(arguments.data)
    for count in (10_000, 100_000):
        write_images(arguments.data, f"pool{count}", count)
        command = ("env", f"TAU_PROBE_CACHE=cache{count}", *COMMAND, "score", f"pool{count}")
        row(count, "seconds, MB", *process(*command))


def stored_features(arguments):
    for count in (20_000, 200_000):
        np.savez("train.npz", **blobs(count, 1))
        np.savez("pool.npz", **blobs(count, 3))
        row(f"fit {count} in 1,000 classes", *process(*COMMAND, "fit", "train.npz"))
        row(f"select 1,000 of {count}", *process(*COMMAND, "select", "pool.npz", "--budget", 1000))
    Probe.fit_features(*blobs(1000, 2, range(10)).values()).save("small")
    np.savez("pool.npz", **blobs(1_000_000, 1))
    embed_pool("pool.npz", "pool.parquet")  # An .npz would be read whole.
    score = (*COMMAND, "score", "pool.parquet", "--probe", "small", "--fdr", 0.1)
    row("score 1,000,000", *process(*score))
    row("fit 1,000,000 in 1,000 classes", *process(*COMMAND, "fit", "pool.parquet"))


def unlabelled_fit(arguments):
    np.savez("train.npz", features=blobs(200_000, 1)["features"])
    row("fit 200,000 with no labels: seconds, MB", *process(*COMMAND, "fit", "train.npz"))


def bounded_bank(arguments):
    """kNN's AUROC on CIFAR-100 as its bank is cut down from 6,000 real features."""
    from common import features

    names = ("train", "pool", "test", "ood/cifar100")
    train, pool, test, ood = (features(arguments.data / "cifar" / n, "dinov2-small") for n in names)
    for bank_rows in (6000, 2000, 600):
        knn.MAX_BANK_ROWS = bank_rows
        probe = Probe.fit([train, pool], scorer="knn")
        row(bank_rows, auroc(*(probe.score_features(each).score for each in (test, ood))))


def killed_run(arguments):
    """`score` on cifar/test with resnet50: whole, and again after a kill at 70% of that time."""
    cifar = arguments.data / "cifar"
    Probe.fit(cifar / "train", backbone="resnet50", cache=True).save("probe")

    def score(name):
        cache = f"TAU_PROBE_CACHE={name}"
        return "env", cache, *COMMAND, "score", cifar / "test", "--out", f"{name}.csv"

    whole = process(*score("whole"))[0]
    with contextlib.suppress(subprocess.TimeoutExpired):  # The timeout sends SIGKILL.
        subprocess.run(score("killed"), capture_output=True, timeout=0.7 * whole)
        sys.exit("The run ended before it could be killed.")
    rerun = process(*score("killed"))[0]
    same = filecmp.cmp("whole.csv", "killed.csv", shallow=False)
    row("seconds: whole", whole, "rerun", rerun, "ratio", rerun / whole, "same bytes", same)


def ray(arguments):
    """Whole processes on 20,000 images, with Ray starting its own cluster on this machine."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this means loopback.
    small_probe(arguments.data)
    write_images(arguments.data, "pool", 20_000)
    score = (*COMMAND, "score", "pool", "--no-cache")
    one, cluster = process(*score, "--out", "one.parquet")[0], process(*score, "--ray", "local")[0]
    row("seconds: one process", one, "Ray", cluster, "ratio", cluster / one)


if __name__ == "__main__":
    run_parts(__doc__, images, stored_features, unlabelled_fit, bounded_bank, killed_run, ray)
