"""How far to trust a predicted class: prediction sets, abstention and estimated accuracy."""

import math

import numpy as np
import torch
from torch import Tensor

from tau_probe.detect.scorers.base import FittedModule

DEFAULT_COVERAGE = 0.9
_DOUBT = 0.025  # the chance left to a higher error rate, at the threshold that is chosen


class Answers(FittedModule):
    """What the classifier said of labelled images that it was not fitted on, [n] each."""

    of_truth: Tensor  # the probability that it gave the true class
    targets: Tensor
    confidence: Tensor
    predicted: Tensor
    p_value: Tensor

    def __init__(self) -> None:
        super().__init__("of_truth", "targets", "confidence", "predicted", "p_value")

    def record(self, probabilities: Tensor, targets: Tensor, p_value: Tensor) -> None:
        self.of_truth, self.targets = probabilities.gather(1, targets[:, None])[:, 0], targets
        self.confidence, self.predicted = probabilities.max(1)
        self.p_value = p_value.float()

    def set_floors(self, coverage: float, classes: int, *, per_class: bool) -> Tensor:
        """[classes]: the least probability that puts a class in the set.

        It is the floor((n + 1)(1 - coverage))-th smallest probability of a true class, from "Least
        Ambiguous Set-Valued Classifiers with Bounded Error Levels". With too few images it is 0.
        """

        def floor(values: Tensor) -> float:
            rank = math.floor((len(values) + 1) * (1 - coverage) + 1e-9)
            return float(values.kthvalue(rank).values) if rank else 0.0

        if not per_class:
            return torch.full([classes], floor(self.of_truth))
        return torch.tensor([floor(self.of_truth[self.targets == k]) for k in range(classes)])

    def least_confidence(self, max_error: float, familiar: Tensor) -> float:
        """The lowest at which a Clopper-Pearson bound holds the error of the accepted images."""
        from scipy.special import betaincinv

        confidence, order = self.confidence[familiar].cpu().sort(descending=True)
        errors = (self.predicted != self.targets)[familiar].cpu()[order].cumsum(0).numpy()
        right = np.arange(1, len(errors) + 1) - errors
        bounds = np.where(right > 0, betaincinv(errors + 1, right.clip(1), 1 - _DOUBT), 1)
        last_of_a_tie = np.diff(confidence.numpy(), append=-1) != 0
        holding = np.flatnonzero((bounds <= max_error) & last_of_a_tie)
        return float(confidence[holding[-1]]) if len(holding) else math.inf

    def estimated_accuracy(self, confidence: np.ndarray) -> float | None:
        """The share above the confidence that as many held-out images exceed as were right.

        From "Leveraging Unlabeled Data to Predict Out-of-Distribution Performance".
        """
        if not len(self.targets):
            return None
        wrong = int((self.predicted != self.targets).sum())
        limit = float(self.confidence.kthvalue(wrong).values) if wrong else 0.0
        return float((confidence > limit).mean())


def fewest_to_hold(max_error: float) -> int:
    """How many calibration images, all of them right, show that the error is held."""
    return math.ceil(math.log(_DOUBT) / math.log1p(-max_error))
