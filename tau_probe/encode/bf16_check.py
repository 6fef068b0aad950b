"""Whether some images are too alike for bf16.

Each runtime and CPU rounds in its own way, and moves images that are alike in the same direction.
If that is far beside the gaps between them, a probe flags known images wherever it was not fitted.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import warn
from tau_probe.data.items import Item
from .encoder import Encoder
from .pipeline import Pipeline, Request
from .reader import Reader

_LIMIT = 0.2  # of `rounding_beside_gaps`
_LOOKED_AT, _PAIRS = 128, 8


def precise_enough(encoder: Encoder, reader: Reader, request: Request) -> Encoder:
    """The encoder itself, or the same in fp32 if `auto` gives bf16 and that will not do."""
    runtime = encoder.runtime
    if (runtime.precision, runtime.resolved_precision()) != ("auto", "bf16"):
        return encoder
    items = _pairs(reader)
    if len(items) < 2:
        return encoder
    exact = encoder.running(replace(runtime, precision="fp32"))
    rough, fine = (_embedded(each, items, request.outputs) for each in (encoder, exact))
    if len(fine) < 2 or all(
        rounding_beside_gaps(rough.outputs[name], value) <= _LIMIT
        for name, value in fine.outputs.items()
    ):
        return encoder
    warn(
        "These images are so alike that bf16's rounding could shift their scores, so this probe "
        "runs in fp32, which is slower."
    )
    return exact


def rounding_beside_gaps(rough: Tensor, fine: Tensor) -> float:
    """The median, over images, of how far rounding moves one over how far its nearest other is."""
    rough, fine = F.normalize(rough), F.normalize(fine)
    gaps = torch.cdist(fine, fine).fill_diagonal_(torch.inf).amin(1)
    return float(((rough - fine).norm(dim=1) / gaps).median())


def _pairs(reader: Reader) -> list[Item]:
    """Images near each other in a listing tend to share a class, however many classes there are."""
    items = [i for source in reader.sources() for i in source.sample(_LOOKED_AT, lambda _: False)]
    step = max(2, len(items) // _PAIRS)
    return [item for start in range(0, len(items), step)[:_PAIRS] for item in items[start:][:2]]


def _embedded(encoder: Encoder, items: list[Item], outputs: frozenset[str]) -> Embeddings:
    chunks = Pipeline(encoder, Request(outputs)).run(items, lambda _: None)
    found = Embeddings.concatenate([chunk.embeddings for chunk in chunks])
    return found[list({key: row for row, key in enumerate(found.hashes)}.values())]  # no copies
