"""A version 2 probe, restated as version 3."""

from typing import Any

import torch
from torch import Tensor


def from_version_2(
    manifest: dict[str, Any], tensors: dict[str, Tensor], images: dict[str, Any]
) -> None:
    """In place. Version 2 knew of one source, and took its calibration images as independent."""
    size = tensors["calibration"].shape[1]
    manifest["detector"] |= {
        "source_sizes": [],
        "units": size,
        "effective_units": size,
        "lacks": "",
    }
    tensors["calibration_sources"] = torch.empty(0)
    tensors["answers.sources"] = torch.full([len(tensors["answers.targets"])], -1)
    tensors["fitted.sources"] = torch.zeros(len(images["fitted"]["paths"]), dtype=torch.long)
