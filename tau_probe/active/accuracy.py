"""How accurate the classifier is so far, from labels that were not sampled at random.

Strategies pick hard images, so cross-validation on them runs 10 to 20 points low. What does carry
over is how often the classifier is right at a given margin. That is learned out of fold, and then
averaged over the margins of a random sample: the pool.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.rows import Rows
from tau_probe.detect.batches import Batch, FittingSet
from tau_probe.detect.classifier import Classifier
from tau_probe.detect.scorers.joined_features import inner_output
from tau_probe.detect.splits import calibration_folds, find_groups, randomly_sampled

POOL, RANDOM, CHOSEN = "pool", "random", "chosen"
EARLY, RISING, LEVEL = "early", "rising", "level"
_FEWEST = 10  # labels; with fewer, the interval spans nearly everything
_FEWEST_RANDOM = 15  # random picks, before they alone give the estimate
_CURVE = (0.25, 0.5, 0.75)  # the shares of the labels at which the learning curve is drawn
_Z = 1.96  # the normal quantile of a 95% interval
_CLASSES_SHOWN = 10
# A curve's shape is noise until there are this many labels, and its interval is this narrow.
_FEWEST_FOR_TREND, _FEWEST_A_CLASS, _WIDEST_FOR_TREND = 60, 10, 0.1
_RISE = 0.02  # the gain from half of the labels to all of them, below which the curve is level
_OWN_WEIGHT = 0.5  # Held out, a labelled image lacks the label that a new one like it has nearby.


@dataclass(frozen=True)
class Accuracy:
    """An estimate with its 95% interval. `basis` says what it was averaged over."""

    labels: int
    value: float
    low: float
    high: float
    basis: str
    by_class: dict[str, float]  # the share of each class that is recognised
    curve: list[tuple[int, float]] = field(default_factory=list)  # as the labels came in
    band: list[tuple[float, float]] = field(default_factory=list)  # each point's interval
    trend: str = ""  # what the curve says, if there is one

    def lines(self) -> list[str]:
        basis = {
            POOL: "for the images in the pool",
            RANDOM: "on held-out images that no strategy chose",
            CHOSEN: "on held-out picks, which are the hard images: expect 10 to 20 points more",
        }[self.basis]
        worst = sorted(self.by_class.items(), key=lambda pair: pair[1])
        by_class = ", ".join(f"{name} {value:.0%}" for name, value in worst[:_CLASSES_SHOWN])
        which = f", the worst {_CLASSES_SHOWN}" if len(worst) > _CLASSES_SHOWN else ""
        if self.basis == RANDOM:  # Too few picks are random to be split by class.
            which += ", with the hard picks counted too"
        lines = [
            f"Accuracy: about {self.value:.0%} ({self.low:.0%} to {self.high:.0%}), {basis}.",
            f"By class{which}: {by_class}.",
        ]
        if len(self.curve) > 1:
            steps = ", ".join(f"{value:.0%} at {count:,}" for count, value in self.curve)
            early = " It is too early to tell whether more would help." * (self.trend == EARLY)
            lines.append(f"By number of labels: {steps}.{early}")
        return lines


def estimate_accuracy(
    labelled: Embeddings, pool: Embeddings | None = None, *, seed: int = 0, curve: bool = True
) -> Accuracy | None:
    """None with too few labels. `labelled` is in the order of labelling; `pool` is unlabelled."""
    rows = [row for row, label in enumerate(labelled.labels) if label not in (None, JUNK)]
    # Images that no round picked are in folder order, whose start would hold one class.
    first = np.random.default_rng(seed).permutation([r for r in rows if not labelled.picked[r]])
    # The classifier reads the inner layers if both sets have them.
    inner = inner_output(Batch(labelled.outputs))
    shared = [inner] if inner and (pool is None or inner in pool.extras) else []
    images = replace(labelled, extras={name: labelled.extras[name] for name in shared})[
        [*first.tolist(), *(r for r in rows if labelled.picked[r])]
    ]
    now = _estimate(images, pool, seed)
    if now is None or not curve:
        return now
    earlier = (images[: round(share * len(images))] for share in _CURVE)
    points = [*filter(None, (_estimate(each, pool, seed, now.basis) for each in earlier)), now]
    return replace(
        now,
        curve=[(each.labels, each.value) for each in points],
        band=[(each.low, each.high) for each in points],
        trend=_trend(points, len(set(images.labels))),
    )


def _trend(points: list[Accuracy], classes: int) -> str:
    now = points[-1]
    needed = max(_FEWEST_FOR_TREND, _FEWEST_A_CLASS * classes)
    if now.labels < needed or now.high - now.low > _WIDEST_FOR_TREND or len(points) < len(_CURVE):
        return EARLY
    at_half = points[-3]
    return RISING if now.value - at_half.value >= _RISE else LEVEL


def _estimate(
    images: Embeddings, pool: Embeddings | None, seed: int, basis: str = ""
) -> Accuracy | None:
    names, numbers = np.unique(np.array(images.labels, str), return_inverse=True)
    if len(names) < 2 or len(images) < _FEWEST:
        return None
    known = FittingSet(images.outputs, torch.from_numpy(numbers), len(names), seed)
    is_random = randomly_sampled(images.picked)
    parts = list(_held_out(known, images.rows, is_random))
    if sum(len(rows) for rows, _ in parts) < _FEWEST:
        return None
    rows, measures = (torch.cat(column) for column in zip(*parts, strict=True))
    targets, is_random = known.targets[rows], is_random[rows]
    classifier = Classifier(inner=inner_output(known))
    classifier.tune(measures, targets)
    logits = classifier.combine(measures)
    right = (logits.argmax(1) == targets).double()
    if not basis:
        by_labels = RANDOM if is_random.sum() >= min(_FEWEST_RANDOM, len(is_random)) else CHOSEN
        basis = by_labels if pool is None else POOL
    # Once nearly all of a pool is labelled, the labelled images are the pool.
    if pool is not None and len(pool) >= _FEWEST:
        of_pool = classifier.fit(known).label_logits(classifier.batch(pool.outputs))
        value, low, high, hits, sizes = _over_pool(of_pool, logits, targets, right)
    else:
        counted = is_random if basis == RANDOM else torch.ones_like(is_random)
        if counted.sum() < _FEWEST / 2:
            return None
        value, low, high = _wilson(int(right[counted].sum()), int(counted.sum()))
        hits, sizes = (
            targets.bincount(each, len(names)) for each in (right, torch.ones_like(right))
        )
    shares = zip(names.tolist(), (hits / sizes).tolist(), strict=True)
    by_class = {name: share for name, share in shares if not math.isnan(share)}
    return Accuracy(len(images), value, low, high, basis, by_class)


def _held_out(known: FittingSet, about: Rows, is_random: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for fitted, held in calibration_folds(known, is_random, find_groups(known, about)):
        classifier = Classifier(inner=inner_output(known)).fit(known.take(fitted))
        yield held, classifier.measure(classifier.batch(known.take(held).outputs))


def _wilson(right: int, count: int) -> tuple[float, float, float]:
    from scipy.stats import binomtest

    interval = binomtest(right, count).proportion_ci(method="wilson")
    return right / count, float(interval.low), float(interval.high)


def _over_pool(
    pool: Tensor, held: Tensor, targets: Tensor, right: Tensor
) -> tuple[float, float, float, Tensor, Tensor]:
    """The accuracy, its interval, and each class's expected hits and images, from logits."""
    from sklearn.linear_model import LogisticRegression

    def terms(logits: Tensor) -> Tensor:
        best = logits.topk(2).values.double()
        return torch.stack([best[:, 0] - best[:, 1], torch.ones(len(best))], 1)

    # Three made-up answers keep the fit finite: a tie is a toss-up, and a wide margin is right.
    seen = torch.cat([terms(held), torch.tensor([[0.0, 1], [0, 1], [6, 1]])])
    fit = LogisticRegression(C=3).fit(seen[:, :1], [*right.tolist(), 0, 1, 1])
    weights = torch.tensor([fit.coef_[0, 0], fit.intercept_[0]])
    spread = (seen @ weights).sigmoid() * (-seen @ weights).sigmoid()
    covariance = (seen.T @ (spread[:, None] * seen) + torch.tensor([1 / 3, 0]).diag()).inverse()
    chance = (terms(pool) @ weights).sigmoid()

    top, classes = pool.argmax(1), pool.shape[1]
    runners_up = pool.scatter(1, top[:, None], -torch.inf).softmax(1).double()
    hits = top.bincount(chance, classes)
    sizes = hits + (1 - chance) @ runners_up + _OWN_WEIGHT * targets.bincount(minlength=classes)
    hits = hits + _OWN_WEIGHT * targets.bincount(right, classes)
    value = float(hits.sum() / sizes.sum())
    # The delta method, on the log odds, with the pool's own sampling error.
    slope = (chance * (1 - chance)) @ terms(pool) / len(pool)
    variance = float(slope @ covariance @ slope) + value * (1 - value) / float(sizes.sum())
    reach = _Z * math.sqrt(variance) / max(value * (1 - value), 1e-9)
    low, high = (torch.tensor(value).logit(1e-9) + torch.tensor([-reach, reach])).sigmoid().tolist()
    return value, low, high, hits, sizes
