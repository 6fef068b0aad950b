"""Earlier probe formats, restated as the current one."""

from typing import Any

from torch import Tensor

from tau_probe.detect.scorers import RENAMED_SINCE_V1


def from_version_1(manifest: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """In place. Version 1 called the detector `head`, and described it at the top level."""
    detector = {
        name: manifest[name] for name in ("classes", "alpha", "widths", "calibrated", "details")
    }
    manifest["detector"] = (
        detector | manifest["head"] | {"seed": manifest["details"].get("seed", 0)}
    )
    for scorer in manifest["head"]["scorers"]:
        scorer["kind"] = RENAMED_SINCE_V1.get(scorer["kind"], scorer["kind"])
    prefixes = {"head.scorer.": "scorers.", "head.": "", "memory.": "fitted."}
    for name in list(tensors):
        old = next(filter(name.startswith, prefixes))
        tensors[prefixes[old] + name.removeprefix(old)] = tensors.pop(name)
