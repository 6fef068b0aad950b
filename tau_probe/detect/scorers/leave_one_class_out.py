"""Learning the weights of `auto`: leave a known class out, and see which components detect it."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tau_probe.core.ranks import rank_within
from tau_probe.detect.batches import FittingSet
from .base import MIN_HELD_OUT
from .components import ComponentScorer

MIN_CLASSES = 4  # With fewer, what is left is too unlike the whole task to learn from.
# Bounds on time. Each round is one more fit.
_MAX_CLASSES = 60
_MAX_IMAGES = 600
_MAX_ROUNDS = 8
_PAIRS_PER_ROUND = 400
_PARTS = 3  # Each round holds out one of this many parts of every class that it fits on.
# The smooth AUROC is the mean of sigmoid(_SHARPNESS * gap), with gaps in standard deviations.
_SHARPNESS = 4.0
# The penalty for leaving the default weights is _PENALTY + (_FEW_IMAGES / images)^2, so that a
# small sample moves them little.
_PENALTY = 0.03
_FEW_IMAGES = 25
_STEPS = 40
_MAX_STEP_SIZE = 4.0


def leave_one_class_out_weights(
    known: FittingSet, defaults: dict[str, float], inner: str | None
) -> dict[str, float]:
    """Weights of the same sum that rank left-out classes higher; empty if images are too few.

    They maximise a smooth AUROC, less their Kullback-Leibler divergence from the defaults.
    """
    scorer = ComponentScorer(defaults, inner)
    sample = _sample(replace(known, outputs={name: known[name] for name in scorer.inputs}))
    rounds = list(_gaps(scorer, sample))
    if not rounds:
        return {}
    gaps = torch.cat(rounds).cpu()
    start = torch.tensor(list(defaults.values()))
    penalty = _PENALTY + (_FEW_IMAGES / len(sample)) ** 2
    step_size = min(_MAX_STEP_SIZE, 0.5 / penalty)  # A longer step would overshoot the defaults.
    logits = start.log()
    for _ in range(_STEPS):  # Mirror ascent, which keeps every weight positive.
        wins = (_SHARPNESS * gaps @ logits.softmax(0)).sigmoid()
        gradient = _SHARPNESS * (wins * (1 - wins)) @ gaps / len(gaps)
        logits = logits + step_size * (gradient - penalty * (logits - start.log()))
    weights = logits.softmax(0) * start.sum()
    return dict(zip(defaults, weights.tolist(), strict=True))


def _sample(known: FittingSet) -> FittingSet:
    """A bounded number of images, from few enough classes that each keeps several."""
    classes = torch.randperm(known.classes, generator=known.generator())[:_MAX_CLASSES]
    rows = torch.randperm(len(known), generator=known.generator())
    rows = rows[torch.isin(known.targets[rows], classes)]
    in_turn = rank_within(known.targets[rows]).argsort(stable=True)
    return known.take(rows[in_turn[:_MAX_IMAGES]].sort().values)


def _gaps(scorer: ComponentScorer, known: FittingSet) -> Iterator[Tensor]:
    """For each round, [pairs, components]: the scores of an image from a left-out class minus those
    of a held-out known image, in the known images' standard deviations.
    """
    generator = known.generator()
    classes = known.targets.unique(return_inverse=True)[1]
    class_sizes = classes.bincount()[classes]
    # Consecutive rows share a part, so that the frames of a burst mostly stay together.
    parts = _PARTS * rank_within(classes) // class_sizes
    rounds = min(int(classes.max()) + 1, _MAX_ROUNDS)
    for number in range(rounds):
        left_out = classes % rounds == number
        held_out = ~left_out & (parts == number % _PARTS) & (class_sizes > 1)
        if held_out.sum() < MIN_HELD_OUT:
            continue
        fitted = known.take(~left_out & ~held_out)
        remaining, targets = fitted.targets.unique(return_inverse=True)
        scorer.fit(replace(fitted, targets=targets, classes=len(remaining)))
        familiar = scorer.measure(known.take(held_out))
        novel = scorer.measure(known.take(left_out))
        familiar_rows = torch.randint(len(familiar), (_PAIRS_PER_ROUND,), generator=generator)
        novel_rows = torch.randint(len(novel), (_PAIRS_PER_ROUND,), generator=generator)
        yield (novel[novel_rows] - familiar[familiar_rows]) / familiar.std(0).clamp(min=1e-4)
