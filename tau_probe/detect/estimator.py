"""The Detector as a scikit-learn outlier detector."""

import copy
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from .detector import Detector
from .model import ROWS_AT_ONCE
from .scorers import ScorerChoice

_NEVER = 1e9  # a threshold that no score reaches; scikit-learn wants a finite one


class DetectorEstimator(OutlierMixin, BaseEstimator):
    """A `Detector` for pipelines and searches. As scikit-learn has it, lower is more unfamiliar.

    Args:
        scorer: As for `Detector`.
        alpha: The share of new known rows to call outliers.
        random_state: The seed.

    Attributes:
        detector_: The fitted `Detector`.
        offset_: `decision_function` is `score_samples` less this, and negative for an outlier.

    Examples:
        >>> DetectorEstimator(alpha=0.05).fit(features, labels).predict(novel[:3])
        array([-1, -1, -1])
    """

    def __init__(self, scorer: ScorerChoice = "auto", alpha: float = 0.05, random_state: int = 0):
        self.scorer, self.alpha, self.random_state = scorer, alpha, random_state

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Fit on features [N, D], with their classes `y` if there are any."""
        labels = None if y is None else np.asarray(y)
        features = validate_data(self, X, dtype=np.float32)
        self.detector_ = Detector(self.scorer, self.alpha, seed=self.random_state).fit(
            features, labels
        )
        threshold = self.detector_.calibration.threshold()
        # With no threshold nothing is an outlier, which `fit` has warned of.
        self.offset_ = -(_NEVER if threshold is None else threshold)
        # In float32, a row's last digits would depend on the rows beside it.
        self._exact = copy.deepcopy(self.detector_.model).double()
        return self

    @torch.no_grad()
    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Minus the score, [N]."""
        check_is_fitted(self)
        checked = np.array(validate_data(self, X, reset=False), np.float64, order="C")
        parts = torch.tensor(checked).split(ROWS_AT_ONCE)
        return -torch.cat([self._exact({"features": part}).scores[:, 0] for part in parts]).numpy()

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """[N]; negative where the detector flags the row."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> np.ndarray:
        """[N]: -1 for an outlier, and 1 for the others."""
        return np.where(self.decision_function(X) < 0, -1, 1)
