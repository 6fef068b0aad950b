"""Runs one of anomalib's models for inspection.py, in an environment that has anomalib.

Usage: inspection_peers.py MODEL SIDE PATHS.json OUT.npz. A SIDE of 0 keeps the model's default.
"""

import json
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from anomalib.data.utils import read_image
from anomalib.models import AnomalyDINO, Patchcore

CORESET = 0.01  # the smallest share in the PatchCore paper; anomalib's 0.1 is slow on a CPU


@torch.no_grad()
def main(name, side, paths, out):
    kind = {"AnomalyDINO": AnomalyDINO, "PatchCore": Patchcore}[name]
    transform = kind.configure_pre_processor((int(side),) * 2 if int(side) else None).transform
    model = kind(post_processor=False, evaluator=False, visualizer=False).model
    train, test = json.loads(Path(paths).read_text())

    def run(path):
        return model(transform(read_image(path, as_tensor=True))[None])

    model.eval()
    model.training = True  # It collects features; its frozen layers stay in evaluation mode.
    for path, copies in Counter(train).items():
        run(path)
        model.embedding_store += model.embedding_store[-1:] * (copies - 1)
    model.fit() if kind is AnomalyDINO else model.subsample_embedding(CORESET)
    model.eval()
    run(test[0])
    started = time.perf_counter()
    found = [run(path) for path in test]
    np.savez(
        out,
        seconds=(time.perf_counter() - started) / len(test),
        scores=[float(each.pred_score) for each in found],
        maps=np.stack([each.anomaly_map.squeeze().numpy() for each in found]),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
