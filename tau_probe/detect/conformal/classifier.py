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

    def __init__(self) -> None:
        super().__init__("of_truth", "targets", "confidence", "predicted", "p_value")

    @property
    def size(self) -> int:
        return len(self.targets)

    def accuracy(self) -> float | None:
        return float((self.predicted == self.targets).double().mean()) if self.size else None

    def fit(self, probabilities: Tensor, targets: Tensor, p_value: Tensor) -> None:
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
        """The lowest confidence above which the Clopper-Pearson bound is at most `max_error`."""
        from scipy.special import betaincinv

        confidence, order = self.confidence[familiar].cpu().sort(descending=True)
        is_wrong = (self.predicted != self.targets)[familiar].cpu()
        errors = is_wrong[order].cumsum(0).numpy()  # among the 1, 2, ... most confident
        right = np.arange(1, len(errors) + 1) - errors
        bounds = np.where(right > 0, betaincinv(errors + 1, right.clip(1), 1 - _TAIL), 1)
        last_of_a_tie = np.diff(confidence.numpy(), append=-1) != 0
        holding = np.flatnonzero((bounds <= max_error) & last_of_a_tie)
        return float(confidence[holding[-1]]) if len(holding) else math.inf

    def estimated_accuracy(self, confidence: np.ndarray) -> float | None:
        """Average thresholded confidence: the share of images above a confidence limit.

        The limit is set so that this share, among the held-out images, equals their accuracy.
        From "Leveraging Unlabeled Data to Predict Out-of-Distribution Performance".
        """
        if not self.size:
            return None
        wrong = int((self.predicted != self.targets).sum())
        limit = float(self.confidence.kthvalue(wrong).values) if wrong else 0.0
        return float((confidence > limit).mean())


def fewest_to_hold(max_error: float) -> int:
    """How many calibration images, all of them right, show that the error is held."""
    return math.ceil(math.log(_TAIL) / math.log1p(-max_error))
