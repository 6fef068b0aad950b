"""Made-up images and features, and small readers."""

import csv
import io
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tau_probe import Embeddings

SIDE = 32
COLOURS = {"blue": (50, 60, 200), "green": (60, 190, 70), "red": (200, 50, 50)}
COMMAND = [sys.executable, "-m", "tau_probe_cli"]
TINY = {"width": 4, "epochs": 2, "batch_size": 16, "precision": "fp32"}


def picture(name, random, size=(48, 40)):
    if name == "noise":
        return Image.fromarray((255 * (random.random((*size[::-1], 3)) > 0.5)).astype(np.uint8))
    blotches = random.normal(COLOURS[name], 22, (5, 6, 3)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(blotches).resize(size, Image.Resampling.BICUBIC)


def write_classes(folder, each, seed, names=tuple(COLOURS)):
    random = np.random.default_rng(seed)
    for name in names:
        (Path(folder) / name).mkdir(parents=True)
        for number in range(each):
            picture(name, random).save(Path(folder) / name / f"{name[0]}{number:03d}.png")
    return Path(folder)


def files(folder):
    return sorted(Path(folder).rglob("*.png"))


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def clusters(each, seed, classes=(0, 1, 2), width=24):
    """A Gaussian blob for each class. Class k lies in the same place whatever the seed."""
    centres = np.random.default_rng(99).normal(size=(12, width)) * 3
    targets = np.repeat(classes, each)
    features = centres[targets] + np.random.default_rng(seed).normal(size=(len(targets), width))
    paths = [f"{seed}-{target}-{row}.png" for row, target in enumerate(targets)]
    return Embeddings(features, paths, [f"c{target}" for target in targets])


def rows(table):
    with open(table, encoding="utf-8", errors="surrogateescape", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(table, records):
    with open(table, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)


def fill_in(table):
    """Answer a batch from the class folders that its images are in."""
    write_rows(table, [{**row, "label": Path(row["path"]).parent.name} for row in rows(table)])


def with_views(embeddings):
    noise = torch.randn(
        len(embeddings), 2, embeddings.features.shape[1], generator=torch.Generator().manual_seed(0)
    )
    embeddings.extras["view_features"] = embeddings.features[:, None] + noise
    return embeddings
