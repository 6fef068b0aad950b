"""Earlier probe formats, restated as the current one."""

from typing import Any

import torch
from torch import Tensor

from tau_probe.detect.conformal.classifier import Answers

# Version 1 kinds whose names have since passed to another class, and the kinds that they are now.
RENAMED_SINCE_V1 = {"auto": "auto-1", "tau": "tau-1"}


def from_version_1(
    manifest: dict[str, Any], tensors: dict[str, Tensor], images: dict[str, Any]
) -> None:
    """In place. Version 1 called the detector `head`, and described it at the top level."""
    detector = {
        name: manifest[name] for name in ("classes", "alpha", "widths", "calibrated", "details")
    }
    manifest["detector"] = (
        detector | manifest["head"] | {"seed": manifest["details"].get("seed", 0)}
    )
    manifest["detector"] |= dict.fromkeys(("coverage", "max_error", "junk"))
    manifest["detector"] |= dict.fromkeys(("per_class", "keep_strays", "own_head"), False)
    for scorer in manifest["head"]["scorers"]:
        scorer["kind"] = RENAMED_SINCE_V1.get(scorer["kind"], scorer["kind"])
    # It did not record which images a strategy picked, only whether every one could calibrate.
    fair = tensors["head.calibration"].shape[1] == len(tensors["head.held_out"])
    images["fitted"] = {**images, "picked": ["" if fair else "unknown"] * len(images["paths"])}
    prefixes = {"head.scorer.": "scorers.", "head.": "", "memory.": "fitted."}
    for name in list(tensors):
        old = next(filter(name.startswith, prefixes))
        tensors[prefixes[old] + name.removeprefix(old)] = tensors.pop(name)
    tensors |= {f"answers.{name}": value for name, value in Answers().state_dict().items()}
    tensors["calibration_classes"] = torch.empty(0, dtype=torch.long)
