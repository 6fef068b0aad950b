"""Images that belong to no class: each half of the set is scored by a detector of the other."""

import warnings

import torch
from torch import Tensor

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeWarning
from tau_probe.core.ranks import rank_within
from tau_probe.detect.detector import Detector

FEWEST_IMAGES = 40
_FITTED = 2000
_SPREADS = 3.0  # above the median, where a spread reaches from there to the 84th percentile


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
        middle, upper = scores.quantile(torch.tensor([0.5, 0.84]))
        spreads = ((scores - middle) / (upper - middle).clamp(min=1e-9)).clamp(min=0)
        found[scored] = spreads / (spreads + _SPREADS)
        if targets is not None:  # A class with one image is in one half only.
            found[scored[~torch.isin(targets[scored], targets[fitted])]] = 0
    return found
