"""Scores read from the classifier's logits, before its temperature is applied."""

from torch import Tensor

from tau_probe.detect.batches import Batch
from .base import Scorer


class MaxSoftmax(Scorer):
    """`msp`: -log max softmax(logits). On cosines to class names, maximum concept matching.

    See ["A Baseline for Detecting Misclassified and Out-of-Distribution Examples in Neural
    Networks"](https://arxiv.org/abs/1610.02136).

    Examples:
        >>> detector = Detector(scorers.MaxSoftmax()).fit(features, labels)
        >>> bool(detector.score(novel).is_ood.mean() > 0.5)
        True
    """

    min_classes = 2

    def forward(self, batch: Batch) -> Tensor:
        return -batch.class_logits.log_softmax(1).amax(1)


class Energy(Scorer):
    """`energy`: -log sum exp(logits).

    See ["Energy-based Out-of-distribution Detection"](https://arxiv.org/abs/2010.03759).

    Examples:
        >>> detector = Detector(scorers.Energy()).fit(features, labels)
        >>> bool(detector.score(novel).is_ood.mean() > 0.5)
        True
    """

    min_classes = 2

    def forward(self, batch: Batch) -> Tensor:
        return -batch.class_logits.logsumexp(1)


class Entropy(Scorer):
    """`entropy`: -sum p log p, with p = softmax(logits).

    Examples:
        >>> detector = Detector(scorers.Entropy()).fit(features, labels)
        >>> bool(detector.score(novel).is_ood.mean() > 0.5)
        True
    """

    min_classes = 2

    def forward(self, batch: Batch) -> Tensor:
        logs = batch.class_logits.log_softmax(1)
        return -(logs.exp() * logs).sum(1)
