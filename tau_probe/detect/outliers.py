"""Outliers among images that should all be known. The commands call them strays.

A few outliers of one kind are each other's nearest neighbours, so a detector that was fitted on
some of them passes the rest. This search therefore measures an image against the bulk of its class,
skipping its nearest neighbours, and then asks the fit's own scorer.

A fit drops what it names without asking, so it names few images. `audits/outliers.py` lists more,
for a person to review. The cut-offs in both are empirical, and docs/cleaning.md compares the two.
"""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from tau_probe.core.clusters import connected_components
from tau_probe.core.embeddings import VIEWS
from tau_probe.core.linear_algebra import centred_on
from tau_probe.core.neighbours import mean_similarity, nearest
from tau_probe.core.ranks import rank_within, rows_by_group
from .batches import FittingSet
from .classifier import AnyClassifier
from .cross_fit import component_scores, fit_parts
from .scorers import Scorer

# A cluster with up to this share of the images can be outliers. A larger one counts as known.
_MAX_CLUSTER_SHARE = 0.04
_MAX_REFERENCES = 2000  # images to search or fit on: a bound on time

_MIN_IMAGES = 100  # With fewer, too few are held out to estimate a high quantile.
_MIN_CLASS_SIZE = 12  # A smaller class has no bulk to compare with.
_CANDIDATE_SHARE = 0.06  # by each of two statistics; a margin above _MAX_CLUSTER_SHARE
_MAX_CLASS_SHARE = 0.3  # Outliers are assumed to be a minority of any class.
_MIN_NEIGHBOURS = 3
_MAX_NEIGHBOURS = 8  # Between the two, one for each 100 images, so that a cluster can fill them.
_MAX_TRIAL_IMAGES = 5000  # a bound on time
_TRIAL_IMAGES_PER_CLASS = 5  # raises that bound where there are very many classes
_HOLD_OUT_ONE_IN = 4
_ENOUGH_HELD_OUT = 1000
_HIGH_QUANTILE = 0.97  # of the scores of ordinary images
_EXTREME_MARGIN = 1.5  # above that quantile, in multiples of its distance from the median
_ROWS_AT_ONCE = 1024  # a bound on memory


def suspects(
    scorer: Scorer,
    classifier: AnyClassifier | None,
    known: FittingSet,
    eligible: Tensor,
    groups: Tensor,
) -> Tensor:
    """A mask of the rows to leave out of a fit.

    The candidates are the rows that lie apart from their class. A trial fit without any of them
    then scores them. A candidate is an outlier if most of its neighbours score high, or if it
    scores extremely high itself.

    Args:
        scorer: The scorer to copy for the trial fit.
        classifier: The classifier to copy for it.
        known: Every image of the fit.
        eligible: A mask of the rows to judge: randomly sampled, and no near-duplicate of another.
        groups: The first row of each row's group. Rows that are not judged follow that row.
    """
    known = replace(known, seed=0)  # Borderline suspects would make the rate swing with the seed.
    eligible = eligible & _in_common_class(known, eligible)
    if eligible.sum() < _MIN_IMAGES:
        return torch.zeros_like(eligible)
    rows = eligible.nonzero()[:, 0]
    isolation, neighbours = _isolation(known, rows)
    is_candidate = _candidates(known.targets, rows, isolation)

    fitted, held_out = _trial_split(known, eligible, is_candidate, groups)
    candidates = is_candidate.nonzero()[:, 0]
    ordinary_scores, scores = _trial_scores(scorer, classifier, known, fitted, held_out, candidates)
    median, high = ordinary_scores.quantile(torch.tensor([0.5, _HIGH_QUANTILE]))
    is_high = torch.zeros_like(eligible)
    is_high[candidates] = scores > high
    is_extreme = torch.zeros_like(eligible)
    is_extreme[candidates] = scores > high + _EXTREME_MARGIN * (high - median)

    # A lone high score is not enough: one odd image hides little, and may be a rare true example.
    has_high_neighbours = torch.zeros_like(eligible)
    has_high_neighbours[rows] = is_high[rows][neighbours].float().mean(1) >= 0.5
    is_outlier = (is_candidate & has_high_neighbours) | is_extreme
    found = is_outlier | (is_outlier[groups] & ~eligible)
    if found.sum() <= _MAX_CLUSTER_SHARE * len(known):
        return found
    # Suspects calibrate, and score high. So many would leave none of alpha for other images.
    pairs = torch.stack([rows[:, None].expand_as(neighbours), rows[neighbours]], 2).flatten(0, 1)
    duplicates = torch.stack([torch.arange(len(groups)), groups], 1)[~eligible]
    return _largest_cluster(found, torch.cat([pairs, duplicates]))


def _largest_cluster(found: Tensor, pairs: Tensor) -> Tensor:
    """The largest that `pairs` form among the rows `found`, unless it is large enough to keep."""
    clusters = connected_components(len(found), pairs[found[pairs].all(1)])
    largest = clusters == clusters[found].mode().values
    return largest & (largest.sum() <= _MAX_CLUSTER_SHARE * len(found))


def _in_common_class(known: FittingSet, eligible: Tensor) -> Tensor:
    """A rare class looks just like a cluster of outliers, so its label is trusted instead."""
    sizes = known.targets[eligible].bincount(minlength=max(known.classes, 1))
    smallest = max(_MIN_CLASS_SIZE, int(sizes.median()) // 2)
    return (sizes >= smallest)[known.targets]


def _isolation(known: FittingSet, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Two statistics [2, rows], and each row's neighbours as indices into `rows`.

    The first is how far a row is from the bulk of its class. The second is how much nearer its
    neighbours are than that bulk, which is high in a tight cluster. Both are standardised within
    the class, and then averaged over the neighbours.
    """
    shuffled = torch.randperm(len(rows), generator=known.generator())
    references = shuffled[:_MAX_REFERENCES]
    centred = centred_on(known.features[rows[references]])

    def vectors(indices: Tensor) -> Tensor:
        return centred(known.features[rows[indices]])

    count = min(max(len(rows) // 100, _MIN_NEIGHBOURS), _MAX_NEIGHBOURS)
    # One more, because a reference is its own nearest neighbour.
    found = nearest(torch.arange(len(rows)), vectors(references), count + 1, vectors)
    neighbours = references[found.rows.cpu()]
    to_neighbours = found.similarity[:, 1:].mean(1).cpu()

    statistics = torch.empty(2, len(rows))
    for in_class in rows_by_group(known.targets[rows[shuffled]]):
        members = shuffled[in_class]
        bank = vectors(members[:_MAX_REFERENCES])
        # A whole cluster of outliers may have been given this one label.
        cluster_share = min(_MAX_CLUSTER_SHARE * len(rows) / len(members), _MAX_CLASS_SHARE)
        skipped = int(cluster_share * len(bank))
        to_bulk = mean_similarity(members, bank, range(skipped, 2 * skipped), vectors).cpu()
        values = torch.stack([-to_bulk, to_neighbours[members] - to_bulk])
        deviations = values - values.median(1, keepdim=True).values
        median_deviation = deviations.abs().median(1, keepdim=True).values
        statistics[:, members] = deviations / median_deviation.clamp(min=1e-6)
    return statistics[:, neighbours].mean(2), neighbours


def _candidates(targets: Tensor, rows: Tensor, isolation: Tensor) -> Tensor:
    """A mask of the rows that are highest by either statistic, up to a share of each class."""
    highest = isolation.topk(int(_CANDIDATE_SHARE * len(rows))).indices.unique()
    strongest_first = isolation.amax(0)[highest].argsort(descending=True)
    ranked = rows[highest[strongest_first]]
    allowed_in_class = _MAX_CLASS_SHARE * targets.bincount()[targets[ranked]]
    is_candidate = torch.zeros(len(targets), dtype=torch.bool)
    is_candidate[ranked] = rank_within(targets[ranked]) < allowed_in_class
    return is_candidate


def _trial_split(
    known: FittingSet, eligible: Tensor, is_candidate: Tensor, groups: Tensor
) -> tuple[Tensor, Tensor]:
    """The rows that the trial fits on, and the ordinary rows that it holds out, class by class."""
    ordinary = (eligible & ~is_candidate).nonzero()[:, 0]
    ordinary = ordinary[torch.randperm(len(ordinary), generator=known.generator())]
    ordinary = ordinary[known.targets[ordinary].argsort(stable=True)]
    step = max(_HOLD_OUT_ONE_IN, len(ordinary) // _ENOUGH_HELD_OUT)
    held_out = ordinary[::step]

    # Rows that are not judged are fitted on too, unless they share a group with a scored row.
    group_is_scored = is_candidate[groups] | torch.isin(groups, held_out)
    unjudged = (~eligible & ~group_is_scored).nonzero()[:, 0]
    available = torch.cat([ordinary[~torch.isin(ordinary, held_out)], unjudged])
    # The few rows of a rare class may all share a group with a scored one. A fit needs them.
    is_missing = ~torch.isin(known.targets, known.targets[available])
    available = torch.cat([available, is_missing.nonzero()[:, 0]])
    limit = max(_MAX_TRIAL_IMAGES, _TRIAL_IMAGES_PER_CLASS * known.classes)
    return known.sample(limit, available), held_out


def _trial_scores(
    scorer: Scorer,
    classifier: AnyClassifier | None,
    known: FittingSet,
    fitted: Tensor,
    held_out: Tensor,
    candidates: Tensor,
) -> tuple[Tensor, Tensor]:
    """The scores of the held-out rows and of the candidates, from copies fitted on `fitted`."""
    scorer, classifier = copy.deepcopy((scorer, classifier))
    scorers = {"trial": scorer}
    fit_parts(scorers, classifier, known.take(fitted))
    held = known.take(held_out)
    found = component_scores(scorers, classifier, held)
    scorer.tune(held, found["trial", ""], found.get(("trial", VIEWS)))
    of_candidates = [
        component_scores(scorers, classifier, known.take(part))["trial", ""]
        for part in candidates.split(_ROWS_AT_ONCE)
    ]
    return scorer.combine(found["trial", ""]).cpu(), scorer.combine(torch.cat(of_candidates)).cpu()
