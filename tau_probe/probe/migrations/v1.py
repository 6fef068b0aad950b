"""A version 1 probe, restated as version 2."""

from typing import Any

import torch
from torch import Tensor

from tau_probe.detect.conformal.classifier import ConformalClassifier

# Kinds whose names have since passed to another class, and the kinds that they are now.
_SCORER_KINDS = {"auto": "auto-1", "tau": "tau-1"}
_TENSOR_PREFIXES = {"head.scorer.": "scorers.", "head.": "", "memory.": "fitted."}


def from_version_1(
    manifest: dict[str, Any], tensors: dict[str, Tensor], images: dict[str, Any]
) -> None:
    """In place. Version 1 called the detector `head`, and described it at the top level."""
    for scorer in manifest["head"]["scorers"]:
        scorer["kind"] = _SCORER_KINDS.get(scorer["kind"], scorer["kind"])
    moved = ("classes", "alpha", "widths", "calibrated", "details")
    manifest["detector"] = {
        **{name: manifest[name] for name in moved},
        **manifest["head"],
        "seed": manifest["details"].get("seed", 0),
        "coverage": None,
        "max_error": None,
        "junk": None,
        "own_head": False,
    }

    # It did not record which images a strategy picked, only whether every one could calibrate.
    all_random = tensors["head.calibration"].shape[1] == len(tensors["head.held_out"])
    picked = "" if all_random else "unknown"
    images["fitted"] = {**images, "picked": [picked] * len(images["paths"])}

    for name in list(tensors):
        prefix = next(prefix for prefix in _TENSOR_PREFIXES if name.startswith(prefix))
        tensors[_TENSOR_PREFIXES[prefix] + name.removeprefix(prefix)] = tensors.pop(name)
    for name, empty in ConformalClassifier().state_dict().items():
        tensors[f"answers.{name}"] = empty
    tensors["calibration_classes"] = torch.empty(0, dtype=torch.long)
