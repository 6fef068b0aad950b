"""`tau`: a per-image temperature, from "Temperature as Uncertainty in Contrastive Learning".

The head gives u, the contrastive loss scales each anchor's cosines by sigmoid(u) / floor, and the
score is -u. The published head reads raw features, and its direction is left to chance. This one
reads how far an image lies from the known ones, through weights that cannot turn negative.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core import losses
from tau_probe.core.embeddings import VIEWS
from tau_probe.core.errors import TauProbeError
from tau_probe.detect.batches import Batch, FittingSet
from .base import Scorer
from .blend import Blend

CERTAINTY = "certainty"  # u and the floor, from an encoder trained with its own temperature head
_STEPS = 300
_BATCH_IMAGES = 128
_MAX_IMAGES = 1500


class EncoderTau(Scorer):
    def __init__(self, floor: float) -> None:
        super().__init__()
        self.floor = floor

    @property
    def inputs(self) -> set[str]:
        return {CERTAINTY}

    def forward(self, batch: Batch) -> Tensor:
        return -batch[CERTAINTY][:, 0]


class Tau(Blend):
    """`tau`: -u, where u = b - sum w_i s_i is learned by the contrastive loss, with w >= 0.

    See "Temperature as Uncertainty in Contrastive Learning" (https://arxiv.org/abs/2110.04403).

    Example:
        >>> detector = Detector(scorers.Tau()).fit(features, labels)
        >>> bool(detector.score(novel).is_ood.mean() > 0.5)
        True
    """

    wants = ("stages", CERTAINTY)
    wants_views = True
    floor: float = 0.03  # Cosines between frozen features lie closer together than trained ones.

    bias: Tensor

    def __init__(self, parts: Iterable[str] = ()) -> None:
        super().__init__(parts)
        self.register_buffer("bias", torch.zeros(()))

    def prepared(self, known: FittingSet) -> Scorer:
        if CERTAINTY in known:
            return EncoderTau(float(known[CERTAINTY][0, 1]))
        if known.classes < 2 and VIEWS + "features" not in known:
            raise TauProbeError(
                "tau needs two or more labelled classes, or augmented views. Fit it on images, or "
                "on the output of `embed --scorer tau`."
            )
        return super().prepared(known)

    def tune(self, held_out: FittingSet, measures: Tensor, view_measures: Tensor | None) -> None:
        if len(held_out) < 4:
            raise TauProbeError(
                "tau needs at least 4 distinct images in classes of two or more, as it learns "
                "from held-out images. Add images, or use `auto`."
            )
        super().tune(held_out, measures, view_measures)
        rows = held_out.sample(_MAX_IMAGES)
        features, evidence = held_out.features[rows, None], measures[rows, None]
        if view_measures is not None:
            features = torch.cat([features, held_out[VIEWS + "features"][rows]], dim=1)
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
