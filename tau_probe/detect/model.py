"""The fitted half of a Detector: embeddings to scores and class probabilities. It flags nothing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from tau_probe.core.arguments import argument
from tau_probe.core.devices import using
from tau_probe.core.embeddings import Embeddings, Outputs
from tau_probe.core.errors import TauProbeError, require, some
from tau_probe.core.fitted_module import FittedModule
from tau_probe.core.patches import PATCHES, joined, needs_images_message
from .classifier import AnyClassifier, with_logits
from .diagnostics import Diagnostic, StraysLeftOut, UnreliableScorer
from .fitted_images import FittedImages
from .junk import JunkLikeness
from .scorers import Scorer

ROWS_AT_ONCE = 1024  # bounds the [rows, bank] matrices
_MAX_EXPONENT = 80  # exp of more overflows float32
# Scrambled images are easy to tell from real ones. Below this AUROC, a head has not learned to.
_RELIABLE_DIRECTION = 0.7

Columns = TypeVar("Columns", bound=tuple[Tensor, ...])


class Prediction(NamedTuple):
    """What a model says of N images. What it lacks is NaN, -1 or has no columns."""

    scores: Tensor  # [N, scorers]
    logits: Tensor  # [N, classes], before the classifier's temperature
    probabilities: Tensor
    label: Tensor
    confidence: Tensor
    temperature: Tensor  # a TaU scorer's
    map: Tensor


@dataclass
class FitSummary:
    """What a fit saw, as `info` reports it."""

    images: int = 0
    class_counts: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)  # how many, by reason
    strays: list[str] = field(default_factory=list)
    direction: dict[str, float] = field(default_factory=dict)  # AUROC against scrambled images
    precision: str | None = None  # that the features were computed in, if known
    training: dict[str, Any] | None = None  # the objective and epochs, for an encoder trained here

    def diagnostics(self) -> list[Diagnostic]:
        found: list[Diagnostic] = [StraysLeftOut(self.strays)] if self.strays else []
        for name, auroc in self.direction.items():
            if auroc < _RELIABLE_DIRECTION:
                found.append(UnreliableScorer(name, auroc))
        return found


class Model(FittedModule):
    """Scorers and a classifier, as `fit_model` leaves them.

    Attributes:
        scorers: By name. The first gives an image's `score`.
        junk: If any image was labelled `_junk`, how much an image is like those.
        widths: The backbone outputs that scoring reads, with their widths.
        trained_on: Whether the backbone learned from the fitted images.
        known_scores: The first scorer's sorted scores of held-out images. They include a
            strategy's picks, so they guide selection and set no threshold.
    """

    known_scores: Tensor

    def __init__(self, scorers: Mapping[str, Scorer], seed: int = 0) -> None:
        super().__init__("known_scores")
        self.scorers: Any = nn.ModuleDict(scorers)
        self.classifier: AnyClassifier | None = None
        self.junk: JunkLikeness | None = None
        self.classes: list[str] = []
        self.widths: dict[str, int] = {}
        self.fitted_images = FittedImages()
        self.summary = FitSummary()
        self.trained_on = False
        self.seed = seed

    @property
    def device(self) -> torch.device:
        return self.known_scores.device

    @property
    def first_scorer(self) -> Scorer:
        first: Scorer = next(iter(self.scorers.values()))
        return first

    @property
    def locates(self) -> bool:
        """Whether its scores come with maps."""
        return self.first_scorer.locates

    def forward(self, outputs: Outputs) -> Prediction:
        batch = with_logits(self.classifier, outputs)
        first, *others = self.scorers.values()
        score, maps = first.locate(batch)
        each = [score, *(scorer(batch) for scorer in others)]
        if self.junk is not None:
            score = score.maximum(self.junk(batch))
        scores = torch.stack([score, *each[1:]], dim=1)
        if self.classifier is None:
            logits = probabilities = scores[:, :0]
            label = torch.full_like(score, -1, dtype=torch.long)
            confidence = torch.full_like(score, torch.nan)
        else:
            logits = self.classifier.label_logits(batch)
            probabilities = self.classifier.probabilities(logits)
            label, confidence = logits.argmax(1), probabilities.amax(1)
        temperature = self._temperature(each)
        return Prediction(scores, logits, probabilities, label, confidence, temperature, maps)

    def _temperature(self, scores: list[Tensor]) -> Tensor:
        """The first TaU scorer's floor / sigmoid(u), where its score is -u."""
        for scorer, score in zip(self.scorers.values(), scores, strict=True):
            if scorer.floor is not None:
                return scorer.floor * (1 + score.clamp(max=_MAX_EXPONENT).exp())
        return torch.full_like(scores[0], torch.nan)

    def predict(self, images: Embeddings) -> Prediction:
        return self.in_chunks(self, images)

    @torch.no_grad()
    def in_chunks(self, forward: Callable[[Outputs], Columns], images: Embeddings) -> Columns:
        """`forward` on checked inputs, in bounded memory, with the result on the CPU."""
        outputs: Outputs = images.outputs
        if not len(images):
            outputs = {name: torch.empty(0, width) for name, width in self.widths.items()}
        self.check_inputs(outputs)
        device, parts = self.device, []
        with using(device), torch.autocast(device.type, enabled=False):
            for start in range(0, max(len(images), 1), ROWS_AT_ONCE):
                rows = slice(start, start + ROWS_AT_ONCE)
                parts.append(forward({n: outputs[n][rows].to(device) for n in self.widths}))
            columns = parts[0] if len(parts) == 1 else map(joined, zip(*parts, strict=True))
            return type(parts[0])(*(column.cpu() for column in columns))

    def scale_confidence(self, logits: Tensor, targets: Tensor) -> None:
        """Temperature-scale the classifier on held-out images. An unlabelled one has target -1."""
        labelled = targets >= 0
        if self.classifier is not None and len(self.classes) > 1 and labelled.any():
            self.classifier.fit_temperature(logits[labelled], targets[labelled])

    def targets_of(self, images: Embeddings, role: str, advice: str) -> Tensor:
        """Each image's index into the classes, or -1 without a label."""
        number = {name: index for index, name in enumerate(self.classes)}
        unknown = sorted(set(filter(None, images.labels)) - number.keys())
        if number and unknown:
            raise TauProbeError(
                f"The {role} data has classes that the probe does not know: {some(unknown)}. "
                + advice
            )
        return torch.tensor([number.get(label or "", -1) for label in images.labels])

    def check_inputs(self, outputs: Outputs) -> None:
        require(self.widths, "This detector is not fitted yet: call `fit`.")
        if PATCHES in self.widths and PATCHES not in outputs:
            raise TauProbeError(needs_images_message())
        for name, width in self.widths.items():
            if name not in outputs:
                raise TauProbeError(
                    f"This probe also reads the backbone's {name}, so plain features are not "
                    "enough. Pass Embeddings from probe.embed(images) or `tau-probe embed "
                    f"--backbone PROBE`, or fit with {argument('pooled_only', True)}."
                )
            shape = list(outputs[name].shape)
            if shape[1:] != [width]:
                raise TauProbeError(f"The probe takes {name} shaped [N, {width}], not {shape}.")
