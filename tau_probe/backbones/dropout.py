"""BALD: how much an encoder's predictions disagree when its dropout stays on."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tau_probe.core.errors import TauProbeError
from .backbone import Backbone, test_pattern
from .batchnorm import folded_copy
from .feature_head import FeatureHead
from .network import ForwardResult, Indices, Network


class _AlwaysDropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, values: Tensor) -> Tensor:
        return values * (torch.rand_like(values) >= self.rate) / (1 - self.rate)


def with_dropout_on(network: nn.Module) -> Any:
    """A copy that drops out even in eval mode, where BatchNorm keeps its learned statistics."""
    noisy = copy.deepcopy(network)
    layers = [(n, m.p) for n, m in noisy.named_modules() if isinstance(m, nn.Dropout) and m.p]
    if not layers:
        raise TauProbeError(
            "bald needs an encoder that was trained with dropout, such as one from "
            "`tau-probe scal --strategy bald`."
        )
    for name, rate in layers:
        noisy.set_submodule(name, _AlwaysDropout(rate))
    return noisy


def mutual_information(probabilities: Tensor) -> Tensor:
    """The entropy of the mean of [passes, N, K] predictions, less their mean entropy."""
    entropy = torch.special.entr
    return entropy(probabilities.mean(0)).sum(1) - entropy(probabilities).sum(2).mean(0)


class _Bald(Network):
    library = "encoder"

    def __init__(self, network: Network, weight: Tensor, bias: Tensor, passes: int) -> None:
        super().__init__(network)
        self.noisy = with_dropout_on(network)
        self.classifier = nn.Linear(*weight.shape[::-1])
        self.classifier.load_state_dict({"weight": weight, "bias": bias})
        self.passes = passes
        if network.stage is not None:
            self.stage = f"model.{network.stage}"

    def pool_stage(self, output: Any) -> Tensor:
        return self.model.pool_stage(output)

    def set_precision(self, dtype: torch.dtype) -> None:
        self.model.set_precision(dtype)
        self.noisy.set_precision(dtype)

    def run(self, pixels: Tensor, indices: Indices) -> ForwardResult:
        own, outputs, depths = self.model.run(pixels, indices)
        samples = [self.noisy.run(pixels, ()).outputs for _ in range(self.passes)]
        logits = [s["logits"] if "logits" in s else self.classifier(s["features"]) for s in samples]
        probabilities = torch.stack(logits).softmax(2)
        bald = mutual_information(probabilities)[:, None]
        return ForwardResult(own, outputs | {"bald": bald}, depths)


class BaldHead(FeatureHead):
    """A head with a `bald` output too. Only its dropout and classifier run in each pass.

    `logits_of` is the probe's classifier, for a head that has none of its own.
    """

    def __init__(
        self, head: FeatureHead, logits_of: Callable[[Tensor], Tensor], passes: int
    ) -> None:
        with torch.random.fork_rng(devices=[]):
            super().__init__(head.config, head.inputs)
        self.load_state_dict(head.state_dict())
        self.eval().requires_grad_(False)
        self._noise = with_dropout_on(nn.Sequential(head.model.dropout))
        self._logits_of, self._passes = logits_of, passes

    def run(self, pixels: Tensor, indices: Indices) -> ForwardResult:
        own, outputs, depths = super().run(pixels, indices)
        logits_of = self._logits_of if self.classifier is None else self.classifier
        logits = [logits_of(self._noise(outputs["features"])) for _ in range(self._passes)]
        bald = mutual_information(torch.stack(logits).softmax(2))[:, None]
        return ForwardResult(own, outputs | {"bald": bald}, depths)


def with_bald(backbone: Backbone, weight: Tensor, bias: Tensor, passes: int = 50) -> Backbone:
    """The same backbone with a `bald` output: of its own head, or else of this linear one."""
    # Fold BatchNorms first: folding compares outputs, which dropout would make random.
    folded: Any = folded_copy(backbone, test_pattern(backbone.spec.preprocessing))
    with torch.random.fork_rng(devices=[]):
        network = _Bald(folded.network, weight, bias, passes)
        return Backbone(network, "bald", backbone.spec.preprocessing)
