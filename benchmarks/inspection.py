"""Small defects: `fit --inspect` beside anomalib's PatchCore and AnomalyDINO, on the same images.

DATA/inspect holds one folder for each object, in the MVTec or VisA layout. anomalib may be in an
environment of its own: pass that one's interpreter as --peer-python.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from common import COMMAND, auroc, process, row, run_parts, seconds
from PIL import Image

import tau_probe
from tau_probe.data.datasets.inspection_sets import inspection_set
from tau_probe.detect.patches.pixel_metrics import pixel_metrics
from tau_probe.runtime.settings import Runtime

PEER = Path(__file__).resolve().with_name("inspection_peers.py")
KNOWN_IMAGES, TIMED_IMAGES = 4, 8


def sets(arguments):
    roots = sorted((arguments.data / "inspect").iterdir())
    return {root: found for root in roots if (found := inspection_set(root))}


def peer(arguments, name, train, test, side=0):
    Path("paths.json").write_text(json.dumps([train, test]))
    command = [arguments.peer_python, PEER, name, str(side), "paths.json", "peer.npz"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return dict(np.load("peer.npz"))


def against_masks(found, maps):
    """Pixel AUROC and PRO of maps of any size, stretched over the good and defective images."""
    masks = found.masks()

    def pairs():
        for path, values in zip(found.good + found.defective, maps, strict=True):
            size = Image.open(path).size
            mask = np.zeros(size[::-1], bool)
            for file in masks.get(path, ()):
                mask |= np.asarray(Image.open(file).convert("L")) > 0
            yield np.asarray(Image.fromarray(values).resize(size, Image.Resampling.BILINEAR)), mask

    return [100 * value for value in pixel_metrics(pairs(), max(each.max() for each in maps))]


def table(method, figures):
    rows = []
    for name, cells in figures:
        rows.append(cells)
        row(method, name, *cells)
    row(method, "mean", *np.mean(rows, 0).tolist())


def peers(arguments):
    def figures(name):
        for root, found in sets(arguments).items():
            result = peer(arguments, name, found.train, found.good + found.defective)
            good, defective = np.split(result["scores"], [len(found.good)])
            yield root.name, [auroc(good, defective), *against_masks(found, result["maps"])]

    row("method", "set", "image AUROC", "pixel AUROC", "PRO")
    for name in ("AnomalyDINO", "PatchCore"):
        table(name, figures(name))


def ours(arguments):
    """The first scorer gives every figure, and each other one its image AUROC."""

    def figures():
        for root in sets(arguments):
            probe = tau_probe.Probe.fit(root, scorer=arguments.scorer, seed=arguments.seed)
            first, *others = tau_probe.evaluate(probe, root)["detection"]
            shares = [first[k] for k in ("auroc", "pixel_auroc", "pro", "false_alarm", "detected")]
            yield root.name, [100 * share for share in shares + [each["auroc"] for each in others]]

    first, *others = arguments.scorer.split(",")
    row("method", "set", "image AUROC", "pixel AUROC", "PRO", "false alarms", "caught", *others)
    table(first, figures())


def speed(arguments):
    """Seconds an image at 448 pixels, from file to score and map, on the first set.

    A search costs the same whatever its bank holds, so a few known images stand in for many: the
    peer's bank repeats them, and they already fill ours.
    """
    found = next(iter(sets(arguments).values()))
    train, test = found.train[:KNOWN_IMAGES], found.defective[:TIMED_IMAGES]
    row("method", "known images", "precision", "seconds an image")
    for count in map(int, arguments.known.split(",")):
        taken = peer(arguments, "AnomalyDINO", (train * count)[:count], test, 448)["seconds"]
        row("AnomalyDINO", count, "fp32", f"{taken:.3f}")
    tau_probe.Probe.fit(train, inspect=True, image_size=448).save("probe")
    for precision in dict.fromkeys(("fp32", Runtime().resolved_precision())):
        probe = tau_probe.Probe.load("probe", precision=precision)
        probe.score(test[:2])
        taken = seconds(lambda probe=probe: list(probe.score(test).map)) / len(test)
        row("inspect", "a full bank", precision, f"{taken:.3f}")


def memory(arguments):
    """The whole command, on random crops of the first set's known images."""
    train, random = next(iter(sets(arguments).values())).train, np.random.default_rng(0)
    Path("known").mkdir()
    for number in range(arguments.images):
        image = Image.open(train[number % len(train)])
        left, top, right, bottom = random.integers(0, min(image.size) // 20, 4)
        image.crop((left, top, image.width - right, image.height - bottom)).resize(image.size).save(
            f"known/{number}.jpg", quality=95
        )
    row("known images", "peak MB of fit --inspect", "MB of the probe")
    _, peak = process(*COMMAND, "fit", "known", "--inspect", "--backbone", arguments.backbone)
    row(arguments.images, peak, sum(f.stat().st_size for f in Path("probe").iterdir()) / 2**20)


if __name__ == "__main__":
    settings = {"scorer": "inspect,patch-fre", "seed": 0, "known": "40,100", "images": 1000}
    settings |= {"backbone": "dinov2-small", "peer-python": sys.executable}
    run_parts(__doc__, peers, ours, speed, memory, **settings)
