"""The negative of the best cosine to a class mean, after centring z and whitening it."""

from torch import Tensor

from tau_probe.core.embeddings import Outputs

from .base import Known, Needs, Scorer
from .whitening import Whitening


class WhitenedCosine(Scorer):
    needs = Needs(classes=2)  # The mean of a single class is the centre, which has no direction.

    def __init__(self, shrinkage: float | None = 0.3) -> None:
        super().__init__()
        self.settings = {"shrinkage": shrinkage}
        self.whitening = Whitening()

    def fit(self, known: Known) -> None:
        self.whitening.fit(known.outputs["features"], known.targets, self.settings["shrinkage"])

    def measure(self, outputs: Outputs) -> Tensor:
        lengths, products = self.whitening(outputs["features"])
        return -(products / (lengths * self.whitening.mean_lengths).sqrt().clamp(min=1e-12)).amax(1)
