"""Scoring the flower photos, against the usual script. Run it on an idle machine."""

import sys
from pathlib import Path

import numpy as np
import torch
import usual_script
from common import COMMAND, auroc, features, process, row, run_parts, seconds
from PIL import Image

from tau_probe import Probe, export
from tau_probe.detect.scorers import SCORERS


def flowers_auroc(table):
    from tau_probe.data.table_reader import read_table

    found = [(line["path"], float(line["score"])) for _, line in read_table(table)]
    return auroc(*([s for path, s in found if part in path] for part in ("/test/", "/ood/")))


def each_backbone(arguments):
    flowers = arguments.data / "flowers"
    for backbone in arguments.backbones.split(","):
        Probe.fit(flowers / "train", backbone=backbone, cache=True).save("probe")
        yield backbone, flowers, sorted(flowers.rglob("*.jpg"))


def throughput(arguments):
    """Whole processes on all the photos; steady state as the median of 3 turns on 160."""
    for backbone, flowers, photos in each_backbone(arguments):
        bank = features(flowers / "train", backbone).features
        np.save("bank.npy", bank)
        usual = usual_script.load(backbone)

        def usual_rate(paths, size, usual=usual, bank=bank):
            return len(paths) / seconds(lambda: usual_script.score(*usual, paths, bank, size))

        best = max((4, 8, 32), key=lambda size: usual_rate(photos[:64], size))
        probe = Probe.load("probe")
        probe.score(photos[:16])
        batches = torch.randint(255, (20, 8, *probe.info()["image_size"], 3), dtype=torch.uint8)
        ways = (
            lambda: list(map(probe.encoder.runner(), batches)),
            lambda: probe.score(photos[:160]),
            lambda: usual_script.score(*usual, photos[:160], bank, best),
        )
        bare, ours, theirs = 160 / np.median([[seconds(way) for way in ways] for _ in range(3)], 0)
        row(
            backbone,
            "images a second: usual",
            theirs,
            f"batch {best}",
            "ours",
            ours,
            "bare forward",
            bare,
        )
        row(backbone, "steady state over usual", ours / theirs, "over bare forward", ours / bare)
        script = Path(usual_script.__file__)
        baseline = process(sys.executable, script, backbone, flowers, "bank.npy", best)[0]
        row(backbone, f"{len(photos)} photos, seconds: usual", baseline)
        Probe.fit(flowers / "train", backbone=backbone, precision="int8").save("int8")
        for folder in ("probe", "int8"):
            took = process(*COMMAND, "score", flowers, "--probe", folder, "--no-cache")[0]
            row(
                backbone,
                folder,
                took,
                "over usual",
                baseline / took,
                "AUROC",
                flowers_auroc("scores.csv"),
            )


def latency(arguments):
    """One image at a time, in milliseconds; then a cached pool against an uncached one."""
    for backbone, _, photos in each_backbone(arguments):
        probe = Probe.load("probe", cache=backbone)
        one, run = probe.embed(photos[0]), probe.encoder.runner()
        pixels = torch.zeros(1, *probe.info()["image_size"], 3, dtype=torch.uint8)
        steps = (lambda: run(pixels), lambda: probe.score_features(one))
        times = 1000 * np.array([[seconds(step) for step in steps] for _ in range(100)])
        (network, scorer), slow = np.percentile(times, [50, 99], axis=0)
        row(
            backbone,
            "network p50, p99",
            network,
            slow[0],
            "scorer",
            scorer,
            slow[1],
            "% added",
            100 * scorer / network,
        )
        first, again = (seconds(lambda: probe.score(photos[1:151])) for _ in range(2))
        row(backbone, "cached over first time", first / again)


def agreement(arguments):
    """A probe fitted in bf16, scoring the test and novel photos in other ways."""
    flowers = arguments.data / "flowers"
    Probe.fit(flowers / "train", backbone="resnet50", precision="bf16").save("probe")
    ways = (
        {"precision": "bf16"},
        {"precision": "fp32", "cache": True},
        {"precision": "bf16", "batch_size": 1},
    )
    flags = [
        Probe.load("probe", **way).score([flowers / "test", flowers / "ood"]).is_ood for way in ways
    ]
    row(
        "% the same is_ood: in fp32",
        100 * (flags[0] == flags[1]).mean(),
        "at batch 1",
        100 * (flags[0] == flags[2]).mean(),
    )


def exports(arguments):
    """The largest gap on 10 photos, in standard deviations."""
    flowers = arguments.data / "flowers"
    photos = [np.asarray(Image.open(p)) for p in sorted(flowers.glob("[to][eo]*/**/*.jpg"))[::30]]
    for backbone in arguments.backbones.split(","):
        for scorer in arguments.scorers.split(","):
            probe = Probe.fit(flowers / "train", backbone=backbone, scorer=scorer, cache=True)
            row(
                backbone,
                scorer,
                f"{export(probe, 'p.onnx', check=photos)['largest_difference']:.4f}",
            )


if __name__ == "__main__":
    defaults = {
        "backbones": "resnet50,dinov2-small",
        "scorers": ",".join(n for n, kind in SCORERS.items() if not kind.locates),
    }
    run_parts(__doc__, throughput, latency, agreement, exports, **defaults)
