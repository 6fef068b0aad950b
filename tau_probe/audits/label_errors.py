"""The chance that each label is wrong.

Kernel ridge regressions predict each image's class from all the others, in closed form. With
p(k | x) from those, and T[k, j] the rate at which class k is labelled j, the true class has the
posterior p(k | x) T[k, j]. That posterior replaces the labels, and the regressions run again.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.ranks import rank_within

# Whether each view is whitened, its kernel's sharpness and its ridge: fine, smooth and local.
_VIEWS = ((True, 1.0, 0.3), (False, 1.0, 10.0), (False, 2.0, 0.5))
_SMOOTH, _TRUST, _LEAN = 1, 0.5, 0.35
_WHITENED_AXES, _ROWS = 32, 4096
_LANDMARKS, _SHORTLIST, _ROUNDS = 1024, 12, 3
_ANCHOR_SHARE = 0.4  # T comes from each class's clearest images, as hard ones look like mistakes.
_PRIOR_MISTAKES = 10.0  # for each class, spread evenly over the others


@dataclass(frozen=True)
class Opinion:
    wrong: Tensor  # [N]: the chance that the label is wrong
    other: Tensor  # [N]: the likeliest class but the given one
    predicted: Tensor  # [N]: the class from the other images alone


def judge_labels(space: Tensor, targets: Tensor, generator: torch.Generator) -> Opinion:
    """`space` is from `projected`. `targets` number two or more classes, with no gaps."""
    classes = int(targets.max()) + 1
    order = torch.randperm(len(space), generator=generator)
    landmarks = order[rank_within(targets[order]).argsort(stable=True)[:_LANDMARKS]]
    views = [
        _Regression(_whitened(space) if white else space, landmarks, sharpness, ridge)
        for white, sharpness, ridge in _VIEWS
    ]
    # Each image keeps a short list of classes, the given one first, so memory is not N x classes.
    listed, belief = targets[:, None], torch.ones(len(space), 1)
    weights = torch.full([len(views)], 1 / len(views))
    for _ in range(_ROUNDS):
        lists, outputs = [], []
        predictions = (view.left_out(listed, belief, classes) for view in views)
        for given, *parts in zip(targets.split(_ROWS), *predictions, strict=True):
            stacked = torch.stack(parts, 2)
            first = stacked.sum(2).scatter(1, given[:, None], torch.inf)
            lists.append(first.topk(min(_SHORTLIST, classes)).indices)
            outputs.append(stacked.gather(1, lists[-1][..., None].expand(-1, -1, len(views))))
        listed, evidence = torch.cat(lists), torch.cat(outputs)
        evidence /= evidence.std((0, 1)).clamp(min=1e-9)
        for _ in range(2):
            rates = _mistake_rates((evidence @ weights).softmax(1), listed, classes)
            log_rates = rates[listed, targets[:, None]].log()
            weights = _fitted_weights(evidence, log_rates, weights)
        logits = evidence @ weights
        belief = (logits + log_rates).softmax(1)
    # The sharp views are confidently wrong about a few hard images, so the verdict leans smooth.
    hedged = _TRUST * weights + _LEAN * weights.sum() * (torch.arange(len(views)) == _SMOOTH)
    belief = (evidence @ hedged + log_rates).softmax(1)
    other = listed.gather(1, 1 + belief[:, 1:].argmax(1, keepdim=True))[:, 0]
    return Opinion(belief[:, 1:].sum(1), other, listed.gather(1, logits.argmax(1, True))[:, 0])


class _Regression:
    """Ridge regression on an RBF kernel's Nyström features."""

    def __init__(self, unit: Tensor, landmarks: Tensor, sharpness: float, ridge: float) -> None:
        self._unit, self._landmarks, self._sharpness = unit, unit[landmarks], sharpness
        eye = torch.eye(len(landmarks))
        root = torch.linalg.cholesky(self._kernel(self._landmarks).double() + 1e-3 * eye)
        basis = torch.linalg.solve_triangular(root, eye.double(), upper=False).T.float()
        gram = ridge * eye.double()
        for part in unit.split(_ROWS):
            mapped = self._kernel(part) @ basis
            gram += mapped.T @ mapped
        root = torch.linalg.cholesky(gram)
        self._half = torch.linalg.solve_triangular(root, basis.T.double(), upper=False).T.float()
        self._leverage = [(self._kernel(p) @ self._half).square().sum(1) for p in unit.split(_ROWS)]

    def left_out(self, listed: Tensor, belief: Tensor, classes: int) -> Iterator[Tensor]:
        """(f - h y) / (1 - h), with h the leverage: what a fit without each row predicts for it."""

        def parts() -> Iterator[tuple[Tensor, Tensor]]:
            for unit, at, value in zip(
                *(each.split(_ROWS) for each in (self._unit, listed, belief)), strict=True
            ):
                wanted = torch.zeros(len(unit), classes).scatter_(1, at, value)
                yield self._kernel(unit), wanted - 1 / classes

        moments = sum(((k.T @ y).double() for k, y in parts()), torch.zeros(()))
        weights = (self._half.double() @ (self._half.T.double() @ moments)).float()
        for (kernel, wanted), leverage in zip(parts(), self._leverage, strict=True):
            yield (kernel @ weights - leverage[:, None] * wanted) / (1 - leverage[:, None])

    def _kernel(self, unit: Tensor) -> Tensor:
        return (unit @ self._landmarks.T).sub_(1).mul_(self._sharpness).exp_()


def _whitened(space: Tensor) -> Tensor:
    variance = space.square().mean(0)
    floor = variance[min(_WHITENED_AXES, len(space) // 8, len(variance) // 8)]
    return F.normalize(space / (variance + floor + 1e-12).sqrt())


def _mistake_rates(probabilities: Tensor, listed: Tensor, classes: int) -> Tensor:
    confidence, place = probabilities.max(1)
    order = confidence.argsort(descending=True)
    predicted, given = listed.gather(1, place[:, None])[order, 0], listed[order, 0]
    anchors = rank_within(predicted) < _ANCHOR_SHARE * predicted.bincount()[predicted]
    counts = (predicted * classes + given)[anchors].bincount(minlength=classes**2)
    counts = counts.reshape(classes, classes).float()
    overall = float((counts.sum() - counts.trace() + 1) / (counts.sum() + 2))
    even = torch.full_like(counts, 1 / (classes - 1)).fill_diagonal_((1 - overall) / overall)
    return F.normalize(counts + _PRIOR_MISTAKES * even, p=1)


def _fitted_weights(evidence: Tensor, log_rates: Tensor, weights: Tensor) -> Tensor:
    """The views' weights that best explain the given labels, by EM with Newton steps."""
    for _ in range(8):
        logits = evidence @ weights
        prior, posterior = logits.softmax(1)[..., None], (logits + log_rates).softmax(1)
        centred = (evidence - (prior * evidence).sum(1, keepdim=True)).flatten(0, 1)
        curvature = centred.T @ (prior.flatten(0, 1) * centred) + 0.1 * torch.eye(len(weights))
        step = torch.linalg.solve(curvature, posterior.flatten() @ centred - 0.1 * weights)
        weights = weights + step
    return weights
