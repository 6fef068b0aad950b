"""Rehearsing a new class: leave a known one out, and see which signs give it away."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tau_probe.core.ranks import rank_within
from tau_probe.detect.batches import FittingSet
from .components import MIN_HELD_OUT, Evidence

MIN_CLASSES = 4  # With fewer, what is left is too unlike the whole task to learn from.
_MAX_CLASSES, _MAX_IMAGES, _MAX_ROUNDS = 60, 600, 8
_PAIRS_A_ROUND = 400
_SHARPNESS = 4.0
_PULL, _PULL_IMAGES = 0.03, 25  # The pull to the usual weights is stronger with few images.
_STEPS, _STEP_SIZE = 40, 4.0


def rehearsed_weights(
    known: FittingSet, usual: dict[str, float], inner: str | None
) -> dict[str, float]:
    """Weights of the same sum that rank left-out classes higher; none if images are too few.

    They maximise a smooth AUROC, less their Kullback-Leibler divergence from the usual ones.
    """
    evidence = Evidence(usual, inner)
    sample = _sample(replace(known, outputs={name: known[name] for name in evidence.inputs}))
    rounds = list(_gaps(evidence, sample))
    if not rounds:
        return {}
    gaps, start = torch.cat(rounds).cpu(), torch.tensor(list(usual.values()))
    pull, logits = _PULL + (_PULL_IMAGES / len(sample)) ** 2, start.log()
    for _ in range(_STEPS):  # Mirror ascent, which keeps every weight positive.
        wins = (_SHARPNESS * gaps @ logits.softmax(0)).sigmoid()
        slope = _SHARPNESS * (wins * (1 - wins)) @ gaps / len(gaps)
        logits = logits + min(_STEP_SIZE, 0.5 / pull) * (slope - pull * (logits - start.log()))
    return dict(zip(usual, (logits.softmax(0) * start.sum()).tolist(), strict=True))


def _sample(known: FittingSet) -> FittingSet:
    """A bounded number of images, from few enough classes that each keeps several."""
    classes = torch.randperm(known.classes, generator=known.generator())[:_MAX_CLASSES]
    rows = torch.randperm(len(known), generator=known.generator())
    rows = rows[torch.isin(known.targets[rows], classes)]
    in_turn = rank_within(known.targets[rows]).argsort(stable=True)
    return known.take(rows[in_turn[:_MAX_IMAGES]].sort().values)


def _gaps(evidence: Evidence, known: FittingSet) -> Iterator[Tensor]:
    """For random pairs: a left-out class's signs minus a held-out known image's, in deviations."""
    generator = known.generator()
    classes = known.targets.unique(return_inverse=True)[1]
    # Runs of rows, not every third one, so that neighbours in a burst mostly stay together.
    third = 3 * rank_within(classes) // classes.bincount()[classes]
    rounds = min(int(classes.max()) + 1, _MAX_ROUNDS)
    for turn in range(rounds):
        new = classes % rounds == turn
        held = ~new & (third == turn % 3) & (classes.bincount()[classes] > 1)
        if held.sum() < MIN_HELD_OUT:
            continue
        fitted = known.take(~new & ~held)
        left, targets = fitted.targets.unique(return_inverse=True)
        evidence.fit(replace(fitted, targets=targets, classes=len(left)))
        familiar, strange = (evidence.measure(known.take(rows)) for rows in (held, new))
        low, high = (
            each[torch.randint(len(each), (_PAIRS_A_ROUND,), generator=generator)]
            for each in (familiar, strange)
        )
        yield (high - low) / familiar.std(0).clamp(min=1e-4)
