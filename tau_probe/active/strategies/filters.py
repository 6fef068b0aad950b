"""What no strategy should offer: near-duplicates of a covered image, and images like junk."""

from collections.abc import Callable

import torch
from torch import Tensor

from tau_probe.core.duplicates import DuplicateFinder
from tau_probe.core.linear_algebra import centred_on
from tau_probe.core.neighbours import best_similarity
from .base import Candidates, Pick
from .moments import near_an_earlier, near_any

# Near-duplicate thresholds, as shares of the mean squared distance between candidates. They are
# far tighter than a fit's, because an image that is dropped here is never offered for labelling.
COPY_WITHIN = 4.5e-4  # 3% of the distance from a typical candidate to their mean
TRAINED_COPY_WITHIN = 5e-7  # 0.1% of it: a trained encoder packs distinct images far closer

_MIN_JUNK_COSINE = 0.25  # between centred features, so that junk claims only what resembles it
_MIN_KNOWN_FOR_CENTRE = 10
_SAMPLE = 10_000  # rows to take a mean from: a bound on memory
_PICKS_AT_ONCE = 1024  # a bound on memory


def like_junk(features: Tensor, junk: Tensor, known: Tensor) -> Tensor:
    """Which rows are close to a junk image, and closer to it than to any known one."""
    if not len(junk):
        return torch.zeros(len(features), dtype=torch.bool)
    # Centre on the known images if there are enough: the mean of a pool of junk is itself junk.
    if len(known) >= _MIN_KNOWN_FOR_CENTRE:
        centred = centred_on(known)
    else:
        centred = centred_on(torch.cat([features[:_SAMPLE], known]))
    to_junk = best_similarity(features, centred(junk), centred)
    to_known = best_similarity(features, centred(known), centred)
    return (to_junk > to_known.clamp(min=_MIN_JUNK_COSINE)).cpu()


def without_copies(
    choose: Callable[[Candidates, int, torch.Generator], list[Pick]],
    candidates: Candidates,
    budget: int,
    generator: torch.Generator,
    threshold: float,
) -> list[Pick]:
    """Choose, and choose again for each pick that is a near-duplicate of an earlier image.

    Content hashes catch copies of a file. This catches the same picture saved another way, and
    two frames of one moment.
    """
    if not len(candidates) or not budget:
        return []
    sample = torch.cat([candidates.features[:_SAMPLE], candidates.covered[:_SAMPLE]])
    finder = DuplicateFinder(sample, threshold)
    rows = torch.arange(len(candidates))  # each remaining candidate's original row
    picks: list[Pick] = []
    while len(picks) < budget and len(rows):
        offered = choose(candidates, min(budget - len(picks), len(rows)), generator)
        offered_rows = torch.tensor([pick.row for pick in offered])
        verdicts = []
        for part in offered_rows.split(_PICKS_AT_ONCE):
            features = candidates.features[part]
            repeats = finder.found_in(features, candidates.covered) | finder.repeated(features)
            candidates = candidates.covering(features[~repeats])
            verdicts.append(repeats)
        is_duplicate = torch.cat(verdicts).cpu()
        is_out = is_duplicate
        if candidates.moment is not None:
            is_out = is_duplicate | near_an_earlier(candidates.moment[offered_rows], is_duplicate)
        for pick, rejected in zip(offered, is_out.tolist(), strict=True):
            if not rejected:
                picks.append(Pick(int(rows[pick.row]), pick.reason))
        if is_out.any():
            # Drop all their duplicates now, or a long burst would cost one round for each frame.
            duplicates = candidates.features[offered_rows[is_duplicate]]
            dropped = finder.found_in(candidates.features, duplicates).cpu()
            dropped[offered_rows] = True
            if candidates.moment is not None:
                seen = near_any(candidates.moment, candidates.moment[offered_rows[~is_out]])
                candidates = candidates.covering(candidates.features[seen])
                dropped |= seen
            rows, candidates = rows[~dropped], candidates[~dropped]
    return picks
