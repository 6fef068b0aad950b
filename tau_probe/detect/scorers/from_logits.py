"""Scores read from the classifier's logits, before its temperature is applied."""

from torch import Tensor

from tau_probe.core.embeddings import Outputs

from .base import CLASS_LOGITS, Needs, Scorer


class MaxSoftmax(Scorer):
    """Minus the log of the largest probability, which ranks as the probability does.

    On cosines to class names, this is maximum concept matching.
    """

    needs = Needs(classes=2)

    def measure(self, outputs: Outputs) -> Tensor:
        return -outputs[CLASS_LOGITS].log_softmax(1).amax(1)


class Energy(Scorer):
    needs = Needs(classes=2)

    def measure(self, outputs: Outputs) -> Tensor:
        return -outputs[CLASS_LOGITS].logsumexp(1)


class Entropy(Scorer):
    needs = Needs(classes=2)

    def measure(self, outputs: Outputs) -> Tensor:
        logs = outputs[CLASS_LOGITS].log_softmax(1)
        return -(logs.exp() * logs).sum(1)
