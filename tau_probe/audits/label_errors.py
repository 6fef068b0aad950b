"""The chance that each label is wrong.

Kernel ridge regressions predict each image's class from all the others, in closed form. With
p(k | x) from those, and T[k, j] the rate at which class k is labelled j, the true class has the
posterior p(k | x) T[k, j]. That posterior replaces the labels, and the regressions run again.

The settings were chosen on the image sets of docs/benchmarks/audit.md.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.ranks import rank_within


class _Kernel(NamedTuple):
    whitened: bool
    sharpness: float
    ridge: float


_KERNELS = (
    _Kernel(whitened=True, sharpness=1.0, ridge=0.3),  # sees fine differences
    _Kernel(whitened=False, sharpness=1.0, ridge=10.0),  # smooth
    _Kernel(whitened=False, sharpness=2.0, ridge=0.5),  # local
)
# The sharp kernels are confidently wrong about a few hard images. So the final weights are a share
# of the fitted ones, and the smooth kernel gets a share of their sum as well.
_SMOOTH_KERNEL = 1
_FITTED_SHARE = 0.5
_SMOOTH_SHARE = 0.35
_WHITENED_AXES = 32  # Weaker axes are mostly noise, so whitening amplifies them no further.
_ANCHOR_SHARE = 0.4  # T comes from each class's clearest images, as hard ones look like mistakes.
_PRIOR_MISTAKES = 10.0  # for each class, spread evenly over the others
# With a flat prior on the overall rate of mistakes, "every label is wrong" explains a handful of
# images as well as "none is". So each class adds this many right labels, and fewer the more anchors
# it has, down to none at _ENOUGH_ANCHORS.
_PRIOR_RIGHT = 8.0
_ENOUGH_ANCHORS = 35
_WEIGHT_PENALTY = 0.1  # keeps the kernels' weights finite where the classes are separable

# Bounds on time and memory.
_LANDMARKS = 1024
_SHORTLIST = 12  # the classes kept for each image, so that memory is not N x classes
_ROWS_AT_ONCE = 4096
_ROUNDS = 3
_ALTERNATIONS = 2  # between T and the weights, in each round
_NEWTON_STEPS = 8


@dataclass(frozen=True)
class LabelEstimates:
    wrong: Tensor  # [N]: the chance that the label is wrong
    alternative: Tensor  # [N]: the likeliest class but the given one
    predicted: Tensor  # [N]: the class from the other images alone


def estimate_labels(unit: Tensor, targets: Tensor, generator: torch.Generator) -> LabelEstimates:
    """`unit` has principal axes for columns. `targets` number two or more classes, with no gaps."""
    classes = int(targets.max()) + 1
    order = torch.randperm(len(unit), generator=generator)
    landmarks = order[rank_within(targets[order]).argsort(stable=True)[:_LANDMARKS]]
    regressions = [
        _Regression(_whitened(unit) if whitened else unit, landmarks, sharpness, ridge)
        for whitened, sharpness, ridge in _KERNELS
    ]
    shortlist, posterior = targets[:, None], torch.ones(len(unit), 1)
    weights = torch.full([len(regressions)], 1 / len(regressions))
    for _ in range(_ROUNDS):
        predictions = [each.left_out(shortlist, posterior, classes) for each in regressions]
        shortlist, outputs = _shortlisted(predictions, targets, classes)
        outputs /= outputs.std((0, 1)).clamp(min=1e-9)
        for _ in range(_ALTERNATIONS):
            rates = _mistake_rates((outputs @ weights).softmax(1), shortlist, classes)
            log_rates = rates[shortlist, targets[:, None]].log()
            weights = _fitted_weights(outputs, log_rates, weights)
        logits = outputs @ weights
        posterior = (logits + log_rates).softmax(1)
    final_weights = _FITTED_SHARE * weights
    final_weights[_SMOOTH_KERNEL] += _SMOOTH_SHARE * weights.sum()
    of_other_classes = (outputs @ final_weights + log_rates).softmax(1)[:, 1:]
    rows = torch.arange(len(unit))
    return LabelEstimates(
        wrong=of_other_classes.sum(1),
        alternative=shortlist[rows, 1 + of_other_classes.argmax(1)],
        predicted=shortlist[rows, logits.argmax(1)],
    )


def _shortlisted(
    predictions: list[Iterator[Tensor]], targets: Tensor, classes: int
) -> tuple[Tensor, Tensor]:
    """Each image's likeliest classes [N, S], the given one first, and each regression's outputs
    for those classes [N, S, regressions].
    """
    shortlists, outputs = [], []
    for given, *parts in zip(targets.split(_ROWS_AT_ONCE), *predictions, strict=True):
        stacked = torch.stack(parts, 2)
        given_first = stacked.sum(2).scatter(1, given[:, None], torch.inf)
        shortlist = given_first.topk(min(_SHORTLIST, classes)).indices
        shortlists.append(shortlist)
        outputs.append(stacked.gather(1, shortlist[..., None].expand(-1, -1, len(parts))))
    return torch.cat(shortlists), torch.cat(outputs)


class _Regression:
    """Ridge regression on an RBF kernel's Nyström features."""

    def __init__(self, unit: Tensor, landmarks: Tensor, sharpness: float, ridge: float) -> None:
        self._unit, self._landmarks, self._sharpness = unit, unit[landmarks], sharpness
        eye = torch.eye(len(landmarks))
        root = torch.linalg.cholesky(self._kernel(self._landmarks).double() + 1e-3 * eye)
        basis = torch.linalg.solve_triangular(root, eye.double(), upper=False).T.float()
        gram = ridge * eye.double()
        for part in unit.split(_ROWS_AT_ONCE):
            mapped = self._kernel(part) @ basis
            gram += mapped.T @ mapped
        root = torch.linalg.cholesky(gram)
        self._half = torch.linalg.solve_triangular(root, basis.T.double(), upper=False).T.float()
        self._leverage = [
            (self._kernel(part) @ self._half).square().sum(1) for part in unit.split(_ROWS_AT_ONCE)
        ]

    def left_out(self, shortlist: Tensor, posterior: Tensor, classes: int) -> Iterator[Tensor]:
        """(f - h y) / (1 - h), with h the leverage: what a fit without each row predicts for it."""

        def parts() -> Iterator[tuple[Tensor, Tensor]]:
            """Each block's kernel values, and its centred soft labels."""
            for start in range(0, len(self._unit), _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                unit = self._unit[rows]
                wanted = torch.zeros(len(unit), classes).scatter_(
                    1, shortlist[rows], posterior[rows]
                )
                yield self._kernel(unit), wanted - 1 / classes

        moments = torch.zeros(len(self._landmarks), classes, dtype=torch.float64)
        for kernel, wanted in parts():
            moments += kernel.T @ wanted
        weights = (self._half.double() @ (self._half.T.double() @ moments)).float()
        for (kernel, wanted), leverage in zip(parts(), self._leverage, strict=True):
            yield (kernel @ weights - leverage[:, None] * wanted) / (1 - leverage[:, None])

    def _kernel(self, unit: Tensor) -> Tensor:
        return (unit @ self._landmarks.T).sub_(1).mul_(self._sharpness).exp_()


def _whitened(unit: Tensor) -> Tensor:
    variance = unit.square().mean(0)
    floor = variance[min(_WHITENED_AXES, len(unit) // 8, len(variance) // 8)]
    return F.normalize(unit / (variance + floor + 1e-12).sqrt())


def _mistake_rates(probabilities: Tensor, shortlist: Tensor, classes: int) -> Tensor:
    """T[k, j], the rate at which class k is labelled j, from the most confident predictions."""
    confidence, place = probabilities.max(1)
    order = confidence.argsort(descending=True)
    predicted, given = shortlist.gather(1, place[:, None])[order, 0], shortlist[order, 0]
    anchors = rank_within(predicted) < _ANCHOR_SHARE * predicted.bincount()[predicted]
    counts = (predicted * classes + given)[anchors].bincount(minlength=classes**2)
    counts = counts.reshape(classes, classes).float()
    shortfall = max(1 - float(counts.sum()) / classes / _ENOUGH_ANCHORS, 0)
    assumed_right = 1 + _PRIOR_RIGHT * shortfall * classes
    # Where few images teach the classes, even the anchors are sometimes predicted wrongly.
    mispredicted = shortfall * float((1 - confidence[order][anchors]).sum())
    mistakes = max(float(counts.sum() - counts.trace()) - mispredicted, 0)
    overall = (mistakes + 1) / (float(counts.sum()) + 1 + assumed_right)
    even = torch.full_like(counts, 1 / (classes - 1)).fill_diagonal_((1 - overall) / overall)
    return F.normalize(counts + _PRIOR_MISTAKES * even, p=1)


def _fitted_weights(outputs: Tensor, log_rates: Tensor, weights: Tensor) -> Tensor:
    """The regressions' weights that best explain the given labels, by EM with Newton steps."""
    for _ in range(_NEWTON_STEPS):
        logits = outputs @ weights
        prior, posterior = logits.softmax(1)[..., None], (logits + log_rates).softmax(1)
        centred = (outputs - (prior * outputs).sum(1, keepdim=True)).flatten(0, 1)
        curvature = centred.T @ (prior.flatten(0, 1) * centred)
        curvature += _WEIGHT_PENALTY * torch.eye(len(weights))
        gradient = posterior.flatten() @ centred - _WEIGHT_PENALTY * weights
        weights = weights + torch.linalg.solve(curvature, gradient)
    return weights
