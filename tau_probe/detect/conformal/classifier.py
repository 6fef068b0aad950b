"""How far to trust a predicted class: prediction sets, abstention and estimated accuracy."""

import math

import numpy as np
import torch
from torch import Tensor

from tau_probe.core.fitted_module import FittedModule

DEFAULT_COVERAGE = 0.9
_TAIL = 0.025  # The error's bound is the upper end of a 95% interval.


class ConformalClassifier(FittedModule):
    """What the classifier said of labelled images that it was not fitted on, [n] each."""

    of_truth: Tensor  # the probability that it gave the true class
    targets: Tensor
    confidence: Tensor
    predicted: Tensor
    p_value: Tensor
    sources: Tensor  # the harder source that it belongs to, from 0, or -1

    def __init__(self) -> None:
        super().__init__("of_truth", "targets", "confidence", "predicted", "p_value", "sources")

    @property
    def size(self) -> int:
        return len(self.targets)

    def accuracy(self) -> float | None:
        return float((self.predicted == self.targets).double().mean()) if self.size else None

    def fit(self, probabilities: Tensor, targets: Tensor, p_value: Tensor, sources: Tensor) -> None:
        self.of_truth, self.targets = probabilities.gather(1, targets[:, None])[:, 0], targets
        self.confidence, self.predicted = probabilities.max(1)
        self.p_value, self.sources = p_value.float(), sources

    def _of_each_source(self) -> list[Tensor]:
        """A mask for each harder source. A promise must hold for it alone, as for all together."""
        return [self.sources == source for source in self.sources.unique() if source >= 0]

    def set_floors(self, coverage: float, classes: int, *, per_class: bool) -> Tensor:
        """[classes]: the least probability that puts a class in the set.

        It is the floor((n + 1)(1 - coverage))-th smallest probability of a true class, from "Least
        Ambiguous Set-Valued Classifiers with Bounded Error Levels". With too few images it is 0.
        """

        def floor(values: Tensor, least_rank: int = 0) -> float:
            rank = max(math.floor((len(values) + 1) * (1 - coverage) + 1e-9), least_rank)
            return float(values.kthvalue(rank).values) if rank else 0.0

        floors = torch.full([classes], floor(self.of_truth))
        if per_class:
            floors = torch.tensor([floor(self.of_truth[self.targets == k]) for k in range(classes)])
        for rows in self._of_each_source():
            floors = floors.clamp(max=floor(self.of_truth[rows], least_rank=1))
        return floors

    def least_confidence(self, max_error: float, familiar: Tensor, worth: float) -> float:
        """The lowest confidence above which the Clopper-Pearson bound is at most `max_error`.

        Each image counts for `worth`, which is under 1 if they came in clips or groups.
        """
        subsets = [familiar, *(familiar & rows for rows in self._of_each_source())]
        return max(self._least_confidence(max_error, rows, worth) for rows in subsets)

    def _least_confidence(self, max_error: float, rows: Tensor, worth: float) -> float:
        from scipy.special import betaincinv

        confidence, order = self.confidence[rows].cpu().sort(descending=True)
        is_wrong = (self.predicted != self.targets)[rows].cpu()
        errors = is_wrong[order].cumsum(0).numpy()  # among the 1, 2, ... most confident
        right = np.arange(1, len(errors) + 1) - errors
        upper = betaincinv(worth * errors + 1, worth * right.clip(1), 1 - _TAIL)
        bounds = np.where(right > 0, upper, 1)
        last_of_a_tie = np.diff(confidence.numpy(), append=-1) != 0
        holding = np.flatnonzero((bounds <= max_error) & last_of_a_tie)
        return float(confidence[holding[-1]]) if len(holding) else math.inf

    def estimated_accuracy(self, confidence: np.ndarray) -> float:
        """Average thresholded confidence: the share of images above a confidence limit.

        The limit is set so that this share, among the held-out images, equals their accuracy.
        From "Leveraging Unlabeled Data to Predict Out-of-Distribution Performance".
        """
        wrong = int((self.predicted != self.targets).sum())
        limit = float(self.confidence.kthvalue(wrong).values) if wrong else 0.0
        return float((confidence > limit).mean())


def prediction_sets(
    probabilities: Tensor, floors: Tensor, is_ood: Tensor, coverage: float
) -> Tensor:
    """A mask [N, classes]. It always holds the likeliest class.

    The floors were set on images unlike a flagged one. So that one also gets the likeliest classes
    until their probabilities sum to the coverage.
    """
    if not probabilities.shape[1]:
        return probabilities > 0
    ranked = probabilities.sort(1, descending=True).values
    is_needed = ranked.cumsum(1) - ranked < coverage
    least_needed = ranked.masked_fill(~is_needed, 1).amin(1, keepdim=True)
    least = torch.where(is_ood[:, None], least_needed, ranked[:, :1])
    return probabilities >= least.minimum(floors)


def fewest_to_hold(max_error: float) -> int:
    """How many calibration images, all of them right, show that the error is held."""
    return math.ceil(math.log(_TAIL) / math.log1p(-max_error))
