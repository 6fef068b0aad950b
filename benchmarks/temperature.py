"""The frozen TaU heads. With --every N, they are fitted on every Nth training image."""

import numpy as np
from common import OOD, auroc, features, row, run_parts
from PIL import Image, ImageFilter
from scipy.stats import spearmanr

from tau_probe import Probe, embed, scorers

SIDE = 256


def fitted(task, backbone, scorer, every, *, labelled=True):
    folders = sorted((task / "train").glob("*/")) or [task / "train"]
    paths = [path for folder in folders for path in sorted(folder.iterdir())[::every]]
    images = embed(paths, backbone=backbone, scorer=scorer, cache=True)
    labels = [path.parent.name if labelled else None for path in paths]
    return Probe.fit_features(images.labelled(labels), scorer=scorer)


def aurocs(score, task, names):
    """Each scorer's AUROC on each OOD set, and the correlation of tau with auto on known images."""
    known, *others = (score(task / each).scores for each in ("test", *(f"ood/{n}" for n in names)))
    found = {key: [auroc(known[key], other[key]) for other in others] for key in known}
    return found, np.corrcoef(known["tau"], known["auto"])[0, 1]


def imagenet(arguments):
    task, names = arguments.data / "imagenet", ("cifar10", *OOD)
    probe = fitted(task, "resnet50", "tau,tau-linear,auto", arguments.every, labelled=False)
    probe.save("probe")
    found, correlation = aurocs(Probe.load("probe", cache=True).score, task, names)
    row("scorer", *names, "mean")
    for scorer, values in found.items():
        row(scorer, *values, np.mean(values))
    print(f"correlation with auto {correlation:.2f}; direction:", probe.info()["direction"])


def cells(arguments):
    row("cell", "tau", "untrained", "auto", "correlation with auto")
    table = []
    for backbone in arguments.backbones.split(","):
        for name, oods in (("cifar", OOD), ("flowers", ("novel",))):
            task = arguments.data / name
            probe = fitted(task, backbone, ["tau", scorers.Tau(steps=0), "auto"], arguments.every)
            found, correlation = aurocs(
                lambda folder, p=probe, b=backbone: p.score_features(features(folder, b)),
                task,
                oods,
            )
            for ood, values in zip(oods, zip(*found.values(), strict=True), strict=True):
                row(f"{backbone}, {name} / {ood}", *values, correlation)
                table.append(values)
    row("mean", *np.mean(table, axis=0))


def ladder(path, random):
    """A photo, then five strengths each of blur, noise and a grey square over its middle."""
    photo = Image.open(path).convert("RGB").resize((SIDE, SIDE))
    steps = [np.array(photo)]
    steps += [np.array(photo.filter(ImageFilter.GaussianBlur(r))) for r in (1, 2, 3, 5, 8)]
    steps += [random.normal(steps[0], s).clip(0, 255).astype(np.uint8) for s in (8, 16, 32, 48, 80)]
    for area in (0.1, 0.2, 0.35, 0.5, 0.7):
        margin = SIDE // 2 - int(SIDE / 2 * area**0.5)
        steps.append(steps[0].copy())
        steps[-1][margin:-margin, margin:-margin] = 128
    return steps


def degradation(arguments):
    """The mean Spearman correlation within a photo, between strength and temperature."""
    task, random = arguments.data / "flowers", np.random.default_rng(1)
    paths = sorted(task.glob("test/*/*"))[5::15]
    pixels = np.stack([step for path in paths for step in ladder(path, random)])
    row("backbone", "labels", "blur", "noise", "occlusion", "median clean", "median at strongest")
    for backbone in arguments.backbones.split(","):
        images = features(pixels, backbone)
        for labelled in (True, False):
            probe = fitted(task, backbone, "tau", arguments.every, labelled=labelled)
            heat = probe.score_features(images).temperature.reshape(len(paths), -1).astype(float)
            kinds = heat[:, 1:].reshape(-1, 3, 5).swapaxes(0, 1)
            ranks = [np.mean([spearmanr(each, range(5))[0] for each in kind]) for kind in kinds]
            row(backbone, labelled, *ranks, np.median(heat[:, 0]), np.median(kinds[..., -1]))


if __name__ == "__main__":
    backbones = "resnet18,resnet50,dinov2-small"
    run_parts(__doc__, imagenet, cells, degradation, every=1, backbones=backbones)
