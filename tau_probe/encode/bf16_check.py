"""Whether some images are too alike for bf16.

Each runtime and CPU rounds in its own way, and moves similar images in the same direction. If that
shift is large beside the gaps between them, a probe flags known images on any other machine.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core import progress
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import warn
from tau_probe.data.items import Item
from .encoder import Encoder
from .pipeline import Pipeline, Request

_MAX_SHIFT = 0.2  # of `rounding_beside_gaps`; chosen on five backbones, confirmed on three others
_PAIRS = 8  # so that the check takes about a second


def in_safe_precision(encoder: Encoder, sample: list[Item], outputs: frozenset[str]) -> Encoder:
    """A bf16 encoder as it is, or the same in fp32 if bf16 rounds these images too coarsely."""
    items = _neighbouring_pairs(sample)
    if len(items) < 2:
        return encoder
    exact = encoder.running(replace(encoder.runtime, precision="fp32"))
    with progress.announcing_to(None):  # The precision is not settled yet.
        rough, fine = _embedded(encoder, items, outputs), _embedded(exact, items, outputs)
    if len(fine) < 2 or all(
        rounding_beside_gaps(rough.outputs[name], value) <= _MAX_SHIFT
        for name, value in fine.outputs.items()
    ):
        return encoder
    warn(
        "These images are so alike that bf16's rounding could shift their scores, so this probe "
        "runs in fp32, which is slower."
    )
    return exact


def rounding_beside_gaps(rough: Tensor, fine: Tensor) -> float:
    """The median, over images, of the shift by rounding over the gap to the nearest other image."""
    rough, fine = F.normalize(rough), F.normalize(fine)
    gaps = torch.cdist(fine, fine).fill_diagonal_(torch.inf).amin(1)
    return float(((rough - fine).norm(dim=1) / gaps).median())


def _neighbouring_pairs(items: list[Item]) -> list[Item]:
    """Images near each other in a listing tend to share a class, however many classes there are."""
    step = max(2, len(items) // _PAIRS)
    starts = range(0, len(items), step)[:_PAIRS]
    return [item for start in starts for item in items[start : start + 2]]


def _embedded(encoder: Encoder, items: list[Item], outputs: frozenset[str]) -> Embeddings:
    """One row for each distinct image, as a copy would leave no gap."""
    chunks = Pipeline(encoder, Request(outputs)).run(items, lambda _: None)
    found = Embeddings.concatenate([chunk.embeddings for chunk in chunks])
    row_of_hash = {key: row for row, key in enumerate(found.hashes)}
    return found[list(row_of_hash.values())]
