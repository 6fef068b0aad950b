"""Finding fitted images that belong to no class. A few of a kind make the rest of it seem known."""

import copy

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.embeddings import VIEWS
from tau_probe.core.ranks import rank_within
from .batches import FittingSet
from .classifier import AnyClassifier
from .cross_fit import fit_parts, measure
from .scorers import Scorer

_FEWEST_IMAGES, _SMALLEST_CLASS = 100, 12
_CLUSTER_SHARE = 0.04  # A kind with more images than this counts as known.
_CANDIDATE_SHARE = 0.06
_MOST_OF_A_CLASS = 0.3
_REFERENCES, _TRIAL_IMAGES = 2000, 5000
_NEIGHBOURS = 8
_BEYOND = 0.97  # a quantile of the ordinary images' scores
_EXTREME = 1.5  # beyond that, in multiples of its distance from their median


def suspects(
    scorer: Scorer,
    classifier: AnyClassifier | None,
    known: FittingSet,
    eligible: Tensor,
    groups: Tensor,
) -> Tensor:
    """Which rows lie apart from their class and, with their neighbours, look unfamiliar to a fit
    that lacks them all. Only `eligible` rows, which are distinct and fairly drawn, can be named.
    """
    nobody = torch.zeros(len(known), dtype=torch.bool)
    sizes = known.targets[eligible].bincount(minlength=max(known.classes, 1))
    # A rare class looks just like a kind of stray, but its label vouches for it.
    usual_size = int(sizes.median()) // 2
    eligible = eligible & (sizes >= max(_SMALLEST_CLASS, usual_size))[known.targets]
    if eligible.sum() < _FEWEST_IMAGES:
        return nobody
    rows = eligible.nonzero()[:, 0]
    apart, neighbours = _apartness(known, rows)
    candidates = nobody.clone()
    for values in apart:
        candidates[rows[values.topk(int(_CANDIDATE_SHARE * len(rows))).indices]] = True
    candidates = _thinned(
        candidates, known.targets, torch.zeros(len(known)).index_put((rows,), apart.amax(0))
    )

    ordinary = rows[~candidates[rows]]
    ordinary = ordinary[torch.randperm(len(ordinary), generator=known.generator())]
    ordinary = ordinary[known.targets[ordinary].argsort(stable=True)]
    held = ordinary[:: max(4, len(ordinary) // 1000)]
    rest = ordinary[~torch.isin(ordinary, held)]
    rest = torch.cat(
        [rest, (~eligible & ~(candidates[groups] | torch.isin(groups, held))).nonzero()[:, 0]]
    )
    trial, judge = copy.deepcopy((scorer, classifier))
    fit_parts(
        {"": trial}, judge, known.take(known.sample(max(_TRIAL_IMAGES, 5 * known.classes), rest))
    )
    found = measure({"": trial}, judge, known.take(held))
    trial.tune(known.take(held), found["", ""], found.get(("", VIEWS)))
    usual, limit = trial.combine(found["", ""]).cpu().quantile(torch.tensor([0.5, _BEYOND]))
    parts = (known.take(part) for part in candidates.nonzero()[:, 0].split(1024))
    scores = trial.combine(torch.cat([measure({"": trial}, judge, p)["", ""] for p in parts])).cpu()
    beyond = nobody.masked_scatter(candidates, scores > limit)
    # A lone odd image hides little, and may be the class's rightful edge.
    company = beyond[rows][neighbours].float().mean(1) >= 0.5
    extreme = nobody.masked_scatter(candidates, scores > limit + _EXTREME * (limit - usual))
    named = candidates & nobody.index_put((rows,), company) | extreme
    return named | (named[groups] & ~eligible)  # A stray's near-copies go with it.


def _apartness(known: FittingSet, rows: Tensor) -> tuple[Tensor, Tensor]:
    """[2, rows]: how far each is from the bulk of its class, and how much nearer its neighbours
    are, both averaged over those neighbours; and the neighbours, as places in `rows`."""
    targets, order = known.targets[rows], torch.randperm(len(rows), generator=known.generator())
    centre = F.normalize(known.features[rows[order[:_REFERENCES]]]).mean(0)

    def closest(places: Tensor, among: Tensor, count: int) -> tuple[Tensor, Tensor]:
        def unit(some: Tensor) -> Tensor:
            return F.normalize(F.normalize(known.features[rows[some]]) - centre)

        others = unit(among)
        # Written in place: small results kept between large freed blocks would pin the heap.
        values = others.new_empty(len(places), count)
        nearest = torch.empty_like(values, dtype=torch.long)
        for part, *out in zip(
            *(each.split(2048) for each in (places, values, nearest)), strict=True
        ):
            torch.topk(unit(part) @ others.T, count, out=tuple(out))
        return values.cpu(), nearest.cpu()

    count = min(_NEIGHBOURS, max(3, len(rows) // 100)) + 1
    similarity, neighbours = closest(torch.arange(len(rows)), order[:_REFERENCES], count)
    neighbours = order[neighbours]
    apart = torch.empty(2, len(rows))
    for members in filter(
        len, order[targets[order].argsort(stable=True)].split(targets.bincount().tolist())
    ):
        among = members[:_REFERENCES]
        skipped = int(min(_CLUSTER_SHARE * len(rows) / len(members), 0.3) * len(among))
        far = torch.empty(len(members))
        for part, out in zip(members.split(8192), far.split(8192), strict=True):
            torch.mean(closest(part, among, 2 * skipped)[0][:, skipped:], 1, out=out)
        values = torch.stack([-far, similarity[members, 1:].mean(1) - far])
        values = values - values.median(1, keepdim=True).values
        apart[:, members] = values / values.abs().median(1, keepdim=True).values.clamp(min=1e-6)
    return apart[:, neighbours].mean(2), neighbours


def _thinned(candidates: Tensor, targets: Tensor, strength: Tensor) -> Tensor:
    """No class gives up more than a share of its images."""
    rows = candidates.nonzero()[:, 0]
    rows = rows[strength[rows].argsort(descending=True)]
    room = _MOST_OF_A_CLASS * targets.bincount()[targets[rows]]
    return torch.zeros_like(candidates).index_fill(0, rows[rank_within(targets[rows]) < room], True)
