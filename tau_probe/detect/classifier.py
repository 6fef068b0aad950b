"""The classifiers that give a probe its `label` and `confidence`."""

import copy
import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.embeddings import Outputs
from tau_probe.core.fitted_module import FittedModule
from .batches import CLASS_LOGITS, PREDICTED, Batch, FittingSet
from .model_classes import as_logits
from .scorers.discriminant import MAX_SCATTER_ROWS, fit_discriminant
from .scorers.joined_features import JoinedFeatures
from .scorers.ridge import Ridge

# On centred features of unit mean square length. Less is a little more accurate, and more gives
# logits that detect better. It was chosen on other seeds than docs/benchmarks/classifier.md has.
_POOLED_PENALTY = 0.6
# Before the temperature, a class's mean is this many logits ahead of the average class. Whitened
# distances alone would be far too sure of themselves with few labels.
_LEAD = 6.0
_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)  # that the inner layers' logits may have
_DEFAULT_SHARE = 0.5
_SHARE_PRIOR = 4.0  # Leaving the default by d must gain this times d^2 in total log-likelihood.
_TRUSTED_LENGTH = 1.5  # squared, of a joined vector. The fitted images average 1.
_MAX_ROWS = 30_000  # a bound on time and memory
_MAX_TUNING_LOGITS = 2_000_000  # a bound on time, which thousands of classes reach
_MIN_TUNING_ROWS = 500
_LOG_TEMPERATURES = (-6, 4)  # wide enough for cosines and for a network's logits


class _TemperatureScaled(FittedModule):
    """`weight` and `bias` are the head on the pooled features, whose logits the scorers read.

    The logits behind `label` come from `measure`, `tune` and `combine`, as a scorer's score does.
    """

    weight: Tensor
    bias: Tensor
    temperature: Tensor
    on_unit_features = False

    def __init__(self) -> None:
        super().__init__("weight", "bias", "temperature")
        self.temperature = torch.ones(())

    def measure(self, batch: Batch) -> Tensor:
        """Each head's logits, [N, heads, K]."""
        return batch.class_logits[:, None]

    def tune(self, measures: Tensor, targets: Tensor) -> None:
        """Learn to `combine`, from labelled images that their fit did not see."""

    def combine(self, measures: Tensor) -> Tensor:
        return measures[:, 0]

    def label_logits(self, batch: Batch) -> Tensor:
        return self.combine(self.measure(batch))

    def fit_temperature(self, logits: Tensor, targets: Tensor) -> None:
        rows = _tuning_rows(logits)
        self.temperature = torch.tensor(_best_temperature(logits[rows], targets[rows])[0])

    def forward(self, features: Tensor) -> Tensor:
        features = F.normalize(features) if self.on_unit_features else features
        return F.linear(features, self.weight, self.bias)

    def probabilities(self, logits: Tensor) -> Tensor:
        return (logits / self.temperature).softmax(1)


class Classifier(_TemperatureScaled):
    """Regularised linear discriminants: one on the pooled features and, given `inner`, one on those
    joined with the inner layers. Held-out images decide the second one's share of the logits.
    """

    joined_weight: Tensor
    joined_bias: Tensor
    share: Tensor

    def __init__(self, on_unit_features: bool = False, inner: str | None = None) -> None:
        super().__init__()
        self.on_unit_features, self.inner = on_unit_features, inner
        if inner:
            self.joined = JoinedFeatures(inner)
            self.register_buffer("joined_weight", torch.empty(0))
            self.register_buffer("joined_bias", torch.empty(0))
            self.register_buffer("share", torch.tensor(_DEFAULT_SHARE))

    @property
    def inputs(self) -> set[str]:
        return {"features", self.inner} if self.inner else {"features"}

    @classmethod
    def from_text(cls, embedded_names: Tensor, logit_scale: float) -> "Classifier":
        """Logits are cosines to the class names; the model's own scale gives the confidence."""
        classifier = cls(on_unit_features=True)
        classifier.weight = F.normalize(embedded_names)
        classifier.bias = torch.zeros(len(embedded_names))
        classifier.temperature = torch.tensor(1 / logit_scale)
        return classifier

    def fit(self, known: FittingSet) -> "Classifier":
        self.to(known.device).fit_head(known)
        self.fit_inner(known)
        return self

    def fit_head(self, known: FittingSet) -> None:
        rows = known.sample(MAX_SCATTER_ROWS)
        variances, origin = torch.var_mean(known.features[rows], 0, correction=0)
        length = variances.sum().sqrt().clamp(min=1e-12)
        found = fit_discriminant(
            known, lambda part: (known.features[part] - origin) / length, rows, _POOLED_PENALTY
        )
        weight, bias = _linear_map(found.directions, found.mean_lengths)
        self.weight = weight / length
        self.bias = bias - weight @ found.centre - self.weight @ origin

    def fit_inner(self, known: FittingSet, fitted: Iterable[Ridge] = ()) -> None:
        """`fitted` are scorers' regressions on these same images. One of them saves a fit."""
        if not self.inner:
            return
        ridge = next((each for each in fitted if each.joined.inner == self.inner), None)
        if ridge is None:
            ridge = Ridge(self.inner, labelled=True)
            ridge.fit(known)
        self.joined = copy.deepcopy(ridge.joined)
        self.joined_weight, self.joined_bias = _linear_map(ridge.directions, ridge.mean_lengths)

    def measure(self, batch: Batch) -> Tensor:
        if not self.inner:
            return super().measure(batch)
        x, pooled = self.joined(batch), batch.class_logits
        joined = F.linear(x, self.joined_weight, self.joined_bias)
        # Blur or a new camera moves the inner layers most, so far out they are trusted less.
        trust = (_TRUSTED_LENGTH / x.square().sum(1, keepdim=True).clamp(min=_TRUSTED_LENGTH)) ** 2
        return torch.stack([pooled, trust * joined + (1 - trust) * pooled], dim=1)

    def tune(self, measures: Tensor, targets: Tensor) -> None:
        if not self.inner or not len(targets):
            return
        rows = _tuning_rows(measures)
        (pooled, joined), targets = measures[rows].cpu().unbind(1), targets[rows]

        def cost(share: float) -> float:
            _, loss = _best_temperature(pooled.lerp(joined, share), targets)
            return len(targets) * loss + _SHARE_PRIOR * (share - _DEFAULT_SHARE) ** 2

        self.share = self.share.new_tensor(min(_SHARES, key=cost))

    def combine(self, measures: Tensor) -> Tensor:
        if not self.inner:
            return super().combine(measures)
        return (1 - self.share) * measures[:, 0] + self.share * measures[:, 1]

    def batch(self, outputs: Outputs) -> Batch:
        return Batch({**outputs, CLASS_LOGITS: self(outputs["features"])})


class ModelHead(_TemperatureScaled):
    """The backbone's own classifier, read from its `logits`.

    `fitted` lists those of its classes that had images, in the order that scorers number them.
    `gives` is what those `logits` really hold, as `output_kind` names it.
    """

    fitted: Tensor

    def __init__(self, gives: str = "logits") -> None:
        super().__init__()
        self.gives = gives
        self.register_buffer("fitted", torch.empty(0, dtype=torch.long))

    @property
    def inputs(self) -> set[str]:
        return {"features", "logits"}

    def fit_head(self, known: FittingSet) -> None:
        """Recover the head as a linear map by least squares, for scorers that need weights."""
        if self.weight.numel():  # Folds change nothing here.
            return
        sample = known.take(known.sample(_MAX_ROWS))
        features, logits = sample.features.double(), self.logits(sample["logits"]).double()
        centred = features - features.mean(0)
        scatter = centred.T @ centred
        scatter.diagonal().add_(1e-6 * scatter.diagonal().mean() + 1e-12)
        weight = torch.linalg.solve(scatter, centred.T @ logits).T
        self.weight = weight.float().contiguous()
        self.bias = (logits.mean(0) - weight @ features.mean(0)).float()

    def logits(self, output: Tensor) -> Tensor:
        """The model's output, as one logit for each class."""
        return as_logits(output, self.gives)

    def batch(self, outputs: Outputs) -> Batch:
        logits = self.logits(outputs["logits"])
        return Batch({**outputs, CLASS_LOGITS: logits, PREDICTED: logits[:, self.fitted].argmax(1)})


AnyClassifier = Classifier | ModelHead


def with_logits(classifier: AnyClassifier | None, outputs: Outputs) -> Batch:
    return Batch(outputs) if classifier is None else classifier.batch(outputs)


def _linear_map(directions: Tensor, mean_lengths: Tensor) -> tuple[Tensor, Tensor]:
    """A weight and bias whose logits fall with the whitened squared distance to each class mean."""
    scale = _LEAD / mean_lengths.mean().clamp(min=1e-12)
    return scale * directions, scale * (mean_lengths.mean() - mean_lengths) / 2


def _tuning_rows(logits: Tensor) -> slice:
    limit = max(_MAX_TUNING_LOGITS // logits.shape[-1], _MIN_TUNING_ROWS)
    return slice(None, None, math.ceil(len(logits) / limit))


def _best_temperature(logits: Tensor, targets: Tensor) -> tuple[float, float]:
    """The temperature that minimises the log loss of held-out logits, and that loss."""
    from scipy.optimize import minimize_scalar

    # Under Jeffreys' prior, n correct answers justify (n + 1/2) / (n + 1), not certainty.
    smoothing, logits = 0.5 / (len(targets) + 1), logits.double()

    def loss(log_temperature: float) -> float:
        scaled = logits / math.exp(log_temperature)
        return float(F.cross_entropy(scaled, targets, label_smoothing=smoothing))

    best = minimize_scalar(loss, bounds=_LOG_TEMPERATURES, options={"xatol": 1e-3})
    return math.exp(best.x), best.fun
