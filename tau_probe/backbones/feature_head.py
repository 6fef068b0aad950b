"""A small network that is trained on a frozen backbone's outputs, and gives new ones."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tau_probe.core.embeddings import Outputs
from tau_probe.core.patches import PATCHES
from .adapters.trained import EncoderConfig, EncoderNetwork
from .backbone import Backbone, PixelsToOutputs, weights_hash
from .network import Indices, Network, Size, Wanted
from .spec import BackboneSpec


def head_inputs(widths: Mapping[str, int]) -> dict[str, int]:
    """Of a backbone's outputs: the pooled features, and the richest inner one that it has."""
    inner = [name for name in ("layers", "stages") if name in widths]
    return {name: widths[name] for name in ["features", *inner[:1]]}


def join(outputs: Outputs, inputs: Mapping[str, int]) -> Tensor:
    """The vectors that a head reads: each of its inputs at unit length, end to end."""
    return torch.cat([F.normalize(outputs[name].float()) for name in sorted(inputs)], dim=1)


class _HiddenLayer(Network):
    centre: Tensor
    scale: Tensor

    def __init__(self, inputs: int, width: int, dropout: float) -> None:
        layers = nn.Linear(inputs, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()
        super().__init__(nn.Sequential(*layers))
        self.dropout = nn.Dropout(dropout)
        self.widths = [inputs, width]
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("scale", torch.ones(inputs))


class FeatureHead(EncoderNetwork):
    """An encoder whose trunk is one hidden layer. It takes `join`ed vectors in place of pixels.

    So it has the same projection, classifier and other heads, and every objective can train it.
    """

    def __init__(self, config: EncoderConfig, inputs: Mapping[str, int]) -> None:
        trunk = _HiddenLayer(sum(inputs.values()), config.features, config.dropout)
        super().__init__(config, trunk)
        self.inputs = dict(sorted(inputs.items()))

    def standardise_on(self, vectors: Tensor) -> None:
        """Centre the inputs, and give each an equal share of the variance."""
        variances, centre = torch.var_mean(vectors, 0, correction=0)
        parts = variances.split(list(self.inputs.values()))
        scales = [part.sum().clamp(min=1e-8).rsqrt().expand(len(part)) for part in parts]
        self.model.centre.copy_(centre)
        self.model.scale.copy_(torch.cat(scales))

    def _trunk(self, pixels: Tensor, indices: Indices) -> tuple[list[Tensor], list[Any]]:
        # At one length. Far images would otherwise give the longest features, which `featuresim`
        # and a classifier both take for the most familiar.
        direction = F.normalize((pixels - self.model.centre) * self.model.scale)
        standard = direction * pixels.shape[1] ** 0.5
        return [standard, self.model.dropout(self.model.model(standard))], []

    @torch.no_grad()
    def outputs(self, vectors: Tensor) -> dict[str, Tensor]:
        with torch.autocast(vectors.device.type, enabled=False):
            return self.run(vectors, ()).outputs

    def after(self, frozen: Outputs) -> dict[str, Tensor]:
        """Its outputs, from the frozen backbone's. Patches pass through."""
        patches = {PATCHES: frozen[PATCHES]} if PATCHES in frozen else {}
        if "features" not in frozen:
            return patches
        return self.outputs(join(frozen, self.inputs).to(self.model.centre.device)) | patches

    def asks_for(self, wanted: Wanted) -> set[str]:
        """What the frozen backbone must give for the `wanted` outputs."""
        patches = {PATCHES} & set(wanted or ())
        return patches if patches and patches == set(wanted or ()) else patches | set(self.inputs)

    def described(self, frozen: BackboneSpec, objective: str) -> BackboneSpec:
        """The spec of `frozen` with this head on it."""
        outputs = self.outputs(self.model.centre[None])
        head = {
            "objective": objective,
            "weights": weights_hash(self),
            "config": asdict(self.config) | {"classes": list(self.config.classes)},
            "frozen_widths": frozen.widths,
        }
        widths = {name: value.shape[1] for name, value in outputs.items()}
        return replace(frozen, widths=widths, head=head, classes=self.class_names())

    @classmethod
    def restored(cls, spec: BackboneSpec, state: Mapping[str, Tensor]) -> "FeatureHead":
        assert spec.head is not None
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            head = cls(EncoderConfig(**spec.head["config"]), head_inputs(spec.frozen.widths))
            head.load_state_dict(state)
        return head.eval().requires_grad_(False)


class _HeadedNetwork(Network):
    def __init__(self, frozen: Network, head: FeatureHead) -> None:
        super().__init__(frozen)
        self.head, self.plan, self.library = head, frozen.plan, frozen.library

    def forward(self, pixels: Tensor, wanted: Wanted = None) -> tuple[Any, dict[str, Tensor]]:
        outputs = self.head.after(self.model(pixels, self.head.asks_for(wanted))[1])
        return outputs.get("features"), outputs

    def at(self, size: Size) -> Network:
        return _HeadedNetwork(self.model.at(size), self.head)

    def class_names(self) -> list[str] | None:
        return self.head.class_names()

    def write(self, folder: Path) -> None:
        """Only the frozen weights are bundled. A probe stores its head in any case."""
        self.model.write(folder)


class HeadedBackbone(Backbone):
    """A frozen backbone and its head as one module, as `export` needs them."""

    def __init__(self, frozen: Backbone, head: FeatureHead, spec: BackboneSpec) -> None:
        # Both parts are identified already, so there is nothing to survey or hash.
        PixelsToOutputs.__init__(self, _HeadedNetwork(frozen.network, head), spec.preprocessing)
        self.spec, self.parts = spec, (frozen, head)
