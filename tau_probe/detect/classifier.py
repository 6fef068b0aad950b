"""The classifiers that give a probe its `label` and `confidence`."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.embeddings import Outputs
from tau_probe.core.fitted_module import FittedModule
from .batches import CLASS_LOGITS, PREDICTED, Batch, FittingSet
from .model_classes import as_logits

_INVERSE_PENALTY = 30.0  # scikit-learn's C, on centred features of unit mean square length
_ITERATIONS = 60  # of L-BFGS: a bound on the time, as every fold pays it
_MAX_ROWS = 30_000  # a bound on time and memory, raised so that each class keeps some images
_MIN_ROWS_A_CLASS = 10
_LOG_TEMPERATURES = (-6, 4)  # wide enough for cosines and for a network's logits


class _TemperatureScaled(FittedModule):
    weight: Tensor
    bias: Tensor
    temperature: Tensor
    on_unit_features = False

    def __init__(self) -> None:
        super().__init__("weight", "bias", "temperature")
        self.temperature = torch.ones(())

    def fit_temperature(self, logits: Tensor, targets: Tensor) -> None:
        """Set the temperature that minimises the log loss of held-out logits."""
        from scipy.optimize import minimize_scalar

        # Platt's smoothing: n correct answers justify (n + 1) / (n + 2), not certainty.
        smoothing = 1 / (len(targets) + 2)

        def loss(log_temperature: float) -> float:
            scaled = logits.double() / math.exp(log_temperature)
            return float(F.cross_entropy(scaled, targets, label_smoothing=smoothing))

        best = minimize_scalar(loss, bounds=_LOG_TEMPERATURES).x
        self.temperature = torch.tensor(math.exp(best))

    def forward(self, features: Tensor) -> Tensor:
        features = F.normalize(features) if self.on_unit_features else features
        return F.linear(features, self.weight, self.bias)

    def probabilities(self, logits: Tensor) -> Tensor:
        return (logits / self.temperature).softmax(1)


class Classifier(_TemperatureScaled):
    """A linear classifier of our own, on the features."""

    def __init__(self, on_unit_features: bool = False) -> None:
        super().__init__()
        self.on_unit_features = on_unit_features

    @classmethod
    def from_text(cls, embedded_names: Tensor, logit_scale: float) -> "Classifier":
        """Logits are cosines to the class names; the model's own scale gives the confidence."""
        classifier = cls(on_unit_features=True)
        classifier.weight = F.normalize(embedded_names)
        classifier.bias = torch.zeros(len(embedded_names))
        classifier.temperature = torch.tensor(1 / logit_scale)
        return classifier

    def fit(self, known: FittingSet) -> None:
        """Multinomial logistic regression with an L2 penalty."""
        rows = known.sample(max(_MAX_ROWS, _MIN_ROWS_A_CLASS * known.classes))
        features, targets = known.features[rows], known.targets[rows].to(known.device)
        centre = features.mean(0)
        features = features - centre
        length = features.square().sum(1).mean().sqrt().clamp(min=1e-12)
        features /= length
        weight = features.new_zeros(known.classes, features.shape[1], requires_grad=True)
        bias = features.new_zeros(known.classes, requires_grad=True)
        optimiser = torch.optim.LBFGS(
            [weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimiser.zero_grad()
            penalty = weight.square().sum() / (2 * _INVERSE_PENALTY * len(rows))
            value = F.cross_entropy(F.linear(features, weight, bias), targets) + penalty
            value.backward()
            return value

        optimiser.step(loss)
        self.weight = weight.detach() / length
        self.bias = bias.detach() - self.weight @ centre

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

    def fit(self, known: FittingSet) -> None:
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
