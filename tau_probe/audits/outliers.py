"""Images that belong to no class. Two measures find them, and each catches some that the other
misses: a detector fitted on the other half of the set, and the distance to the bulk of it.
"""

import math
import warnings

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeWarning
from tau_probe.core.ranks import rank_within
from tau_probe.detect.detector import Detector

FEWEST_IMAGES = 40
_FITTED = 2000
# A stray lies this many spreads above the median. A spread reaches to the 84th percentile.
_SCORE_SPREADS, _DISTANCE_SPREADS = 1.9, 2.8
_BULK = (0.04, 0.06)  # Neighbours from this far down the list lie beyond a small clump of strays.


def strangeness(
    features: Tensor, rows: Tensor, targets: Tensor | None, generator: torch.Generator
) -> Tensor:
    """For each of `rows` a value from 0 to 1, where 0.5 and above is a stray."""
    found = torch.zeros(len(rows))
    order = torch.randperm(len(rows), generator=generator)
    turn = rank_within(torch.zeros_like(order) if targets is None else targets[order])
    order, turn = order[turn.argsort(stable=True)], turn.sort().values
    for half in (0, 1):
        fitted, scored = order[turn % 2 == half][:_FITTED], order[turn % 2 != half]
        if len(fitted) < 2 or not len(scored):
            continue
        with warnings.catch_warnings():  # They are about thresholds, which nothing here uses.
            warnings.simplefilter("ignore", TauProbeWarning)
            detector = Detector().fit(
                features[rows[fitted]], None if targets is None else targets[fitted]
            )
        parts = (Embeddings(features[rows[part]]) for part in scored.split(4096))
        scores = torch.cat([detector.verdicts(part).score for part in parts])
        found[scored] = _spreads(scores) / _SCORE_SPREADS
        if targets is not None:  # A class with one image is in one half only.
            found[scored[~torch.isin(targets[scored], targets[fitted])]] = 0
    distances = _spreads(_from_bulk(features, rows, generator)) / _DISTANCE_SPREADS
    if targets is not None:  # A rare class is itself a small clump.
        distances[targets.bincount()[targets] < _BULK[1] * len(rows)] = 0
    found = found.maximum(distances)
    return found / (1 + found)


def _from_bulk(features: Tensor, rows: Tensor, generator: torch.Generator) -> Tensor:
    sample = rows[torch.randperm(len(rows), generator=generator)[:_FITTED]]
    others = F.normalize(features[sample].float())
    first, last = (math.ceil(share * len(sample)) for share in _BULK)
    parts = (F.normalize(features[part].float()) @ others.T for part in rows.split(4096))
    cosines = torch.cat([part.topk(last + 1).values[:, first:].mean(1) for part in parts])
    return (1 - cosines).clamp(min=0).sqrt()


def _spreads(values: Tensor) -> Tensor:
    middle, upper = values.quantile(torch.tensor([0.5, 0.84]))
    return ((values - middle) / (upper - middle).clamp(min=1e-9)).clamp(min=0)
