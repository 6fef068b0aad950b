"""Small defects: `fit --inspect` beside anomalib's PatchCore and AnomalyDINO, on the same images.

DATA/inspect holds one folder for each object, in the MVTec or VisA layout. anomalib may be in an
environment of its own: pass that one's interpreter as --peer-python. --features names a folder,
by its absolute path, that keeps the patch features for later parts and runs: 2.4 MB an image.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from common import COMMAND, auroc, process, row, run_parts, seconds
from inspection_sets import TEXTURED, embedded, fitted_once, sets, with_drawn_cracks
from PIL import Image

import tau_probe
from tau_probe.detect.patches.pixel_metrics import pixel_metrics
from tau_probe.runtime.settings import Runtime

PEER = Path(__file__).resolve().with_name("inspection_peers.py")
KNOWN_IMAGES, TIMED_IMAGES = 4, 8
JUNK_COUNTS = (1, 3, 5)
CRACKS = "drawn cracks"


class WithoutResidual(tau_probe.scorers.Inspection):
    """`inspect` without the residual, as a stored probe that lacks it scores."""

    def prepared(self, known):
        return self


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
        for set_name, found in sets(arguments).items():
            result = peer(arguments, name, found.train, found.good + found.defective)
            good, defective = np.split(result["scores"], [len(found.good)])
            yield set_name, [auroc(good, defective), *against_masks(found, result["maps"])]

    row("method", "set", "image AUROC", "pixel AUROC", "PRO")
    for name in ("AnomalyDINO", "PatchCore"):
        table(name, figures(name))


def compared(arguments, named_sets):
    """A table for each scorer. `named_sets` holds the paths and the features of each set."""

    def figures(scorer):
        for name, (found, images) in named_sets.items():
            probe = tau_probe.Probe.fit_features(images.train, scorer=scorer, seed=arguments.seed)
            good, defective = map(probe.score_features, (images.good, images.defective))
            pixels = against_masks(found, [*good.map, *defective.map])
            flagged = [100 * float(each.is_ood.mean()) for each in (good, defective)]
            yield name, [auroc(good.score, defective.score), *pixels, *flagged]

    row("method", "set", "image AUROC", "pixel AUROC", "PRO", "false alarms", "caught")
    scorers = {name: name for name in arguments.scorer.split(",")}
    with fitted_once():
        for name, scorer in (scorers | {"no residual": WithoutResidual()}).items():
            table(name, figures(scorer))


def real_sets(arguments):
    found = sets(arguments)
    return {name: (each, embedded(arguments, name, each)) for name, each in found.items()}


def cracked_set(arguments):
    found = with_drawn_cracks(sets(arguments)[TEXTURED])
    return {CRACKS: (found, embedded(arguments, TEXTURED, found, "cracks"))}


def ours(arguments):
    compared(arguments, real_sets(arguments))


def cracks(arguments):
    """Thin cracks, drawn on the textured set's held-out good images."""
    compared(arguments, cracked_set(arguments))


def junk(arguments):
    """A few defective images are labelled `_junk`, and only the other defective ones are scored.

    They are drawn from all the defective images, or from those that the probe missed.
    """
    figures = ("AUROC", "false alarms", "caught")
    columns = [f"{figure} {when}" for when in ("before", "after") for figure in figures]
    row("set", "junk from", "junk images", *columns, "worst change in caught")
    with fitted_once():
        for name, (_, images) in (real_sets(arguments) | cracked_set(arguments)).items():
            before = taught(images, [], arguments.seed)
            missed = np.flatnonzero(~before[1].is_ood)
            for origin, rows in {"any": np.arange(len(images.defective)), "missed": missed}.items():
                for count in (count for count in JUNK_COUNTS if count <= len(rows)):
                    draws = []
                    for seed in range(arguments.draws):
                        chosen = np.random.default_rng(seed).permutation(rows)[:count]
                        after = taught(images, chosen, arguments.seed)
                        # A drawn crack lies on a copy of the good image with its number.
                        left_out = chosen if name == CRACKS else [], chosen
                        draws.append([*without(left_out, before), *without(left_out, after)])
                    worst = min(draw[5] - draw[2] for draw in draws)
                    row(name, origin, count, *np.mean(draws, 0).tolist(), worst)


def taught(images, rows, seed):
    """The good and the defective images' results, with these defective rows as junk."""
    labelled = images.defective[rows].labelled(["_junk"] * len(rows))
    data = tau_probe.Embeddings.concatenate([images.train, labelled])
    probe = tau_probe.Probe.fit_features(data, scorer="inspect", seed=seed)
    return probe.score_features(images.good), probe.score_features(images.defective)


def without(left_out, results):
    """AUROC, false alarms and catch, without some rows of the good and the defective images."""
    pairs = list(zip(results, left_out, strict=True))
    scores = [np.delete(result.score, rows) for result, rows in pairs]
    flags = [np.delete(result.is_ood, rows) for result, rows in pairs]
    return [auroc(*scores), *(100 * float(each.mean()) for each in flags)]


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
    settings |= {"features": "", "draws": 4}
    run_parts(__doc__, peers, ours, cracks, junk, speed, memory, **settings)
