"""`tau`: a per-image temperature, from "Temperature as Uncertainty in Contrastive Learning".

The head gives u, the contrastive loss scales each anchor's cosines by sigmoid(u) / floor, and the
score is -u. The published head reads raw features, and its direction is left to chance. This one
reads how far an image lies from the known ones, through weights that cannot turn negative.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core import losses
from tau_probe.core.embeddings import VIEWS, Outputs
from tau_probe.core.errors import TauProbeError

from .base import Known, Needs, Scorer
from .blend import Blend

CERTAINTY = "certainty"  # u and the floor, from an encoder trained with its own temperature head
_STEPS = 300
_BATCH_IMAGES = 128
_MAX_IMAGES = 1500


class Temperature(Scorer):
    """A scorer whose score is -u."""

    floor: float = 0.1

    def temperature(self, score: Tensor) -> Tensor:
        return self.floor * (1 + score.clamp(max=80).exp())  # floor / sigmoid(u)


class EncoderTau(Temperature):
    def __init__(self, floor: float) -> None:
        super().__init__()
        self.floor, self.settings = floor, {"floor": floor}

    @property
    def inputs(self) -> set[str]:
        return {CERTAINTY}

    def measure(self, outputs: Outputs) -> Tensor:
        return -outputs[CERTAINTY][:, 0]


class Tau(Blend, Temperature):
    needs = Needs(outputs=("stages", CERTAINTY), views=True)
    floor = 0.03  # Cosines between frozen features lie closer together than trained ones.

    bias: Tensor

    def __init__(self, parts: list[str]) -> None:
        super().__init__(parts)
        self.register_buffer("bias", torch.zeros(()))

    @classmethod
    def suited_to(cls, known: Known) -> Scorer:  # type: ignore[override]
        if CERTAINTY in known.outputs:
            return EncoderTau(float(known.outputs[CERTAINTY][0, 1]))
        if known.classes < 2 and VIEWS + "features" not in known.outputs:
            raise TauProbeError(
                "tau needs two or more labelled classes, or augmented views. Fit it on images, or "
                "on the output of `embed --scorer tau`."
            )
        return super().suited_to(known)

    def tune(self, held_out: Known, measures: Tensor, view_measures: Tensor | None) -> None:
        if len(held_out) < 4:
            raise TauProbeError(
                "tau needs at least 4 distinct images in classes of two or more, as it learns "
                "from held-out images. Add images, or use `auto`."
            )
        super().tune(held_out, measures, view_measures)
        rows = held_out.sample(_MAX_IMAGES)
        features, evidence = held_out.outputs["features"][rows, None], measures[rows, None]
        if view_measures is not None:
            features = torch.cat([features, held_out.outputs[VIEWS + "features"][rows]], dim=1)
            evidence = torch.cat([evidence, view_measures[rows]], dim=1)
        # Positives share a class or, with no classes to tell apart, an image.
        groups = held_out.targets[rows] if held_out.classes > 1 else rows
        self._learn(features, self.standardised(evidence), groups, held_out.generator())

    def _learn(
        self, features: Tensor, evidence: Tensor, groups: Tensor, generator: torch.Generator
    ) -> None:
        images, views = features.shape[:2]
        unit = F.normalize(features.flatten(0, 1))
        similarity = losses.cosines(unit - unit.mean(0))
        evidence, groups = evidence.flatten(0, 1), groups.repeat_interleave(views)
        log_weights = (self.weights / 10).log().requires_grad_()
        bias = torch.zeros((), requires_grad=True)
        optimiser = torch.optim.Adam([log_weights, bias], lr=0.03)
        for _ in range(_STEPS):
            chosen = torch.randperm(images, generator=generator)[:_BATCH_IMAGES]
            rows = (chosen[:, None] * views + torch.arange(views)).flatten()
            scale = losses.tau_scale(bias - evidence[rows] @ log_weights.exp(), self.floor)
            optimiser.zero_grad()
            losses.supcon(similarity[rows][:, rows], groups[rows], scale).backward()
            optimiser.step()
        self.weights, self.bias = log_weights.detach().exp(), bias.detach()

    def combine(self, measures: Tensor) -> Tensor:
        return super().combine(measures) - self.bias
