"""An encoder that was trained here: a trunk, and the heads whose outputs a probe can use."""

import importlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from tau_probe.backbones.depths import Depth
from tau_probe.backbones.network import (
    ForwardResult,
    Indices,
    Network,
    Size,
    copy_sharing_weights,
    pool,
)
from tau_probe.backbones.origin import Loaded, Origin
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.backbones.resnet import ResNet18
from tau_probe.core.errors import TauProbeError

_LOSS_WIDTH = 128  # of each stage's layer in the loss prediction module
_TRUNKS = ("timm", "open_clip", "transformers", "encoder")


@dataclass(frozen=True)
class EncoderConfig:
    features: int
    trunk: str | None = None  # a pretrained trunk's library; otherwise our own ResNet-18
    image_size: int = 32
    dropout: float = 0.0
    projection: int = 0  # width of the contrastive embedding; 0 for no projection head
    head_batchnorm: bool = False
    temperature_head: bool = False
    min_temperature: float = 0.1
    loss_head: bool = False
    projection_bias: bool = True
    classes: Sequence[str] = ()  # of the classifier that it was trained with, if it was


class EncoderNetwork(Network):
    library = "encoder"

    def __init__(self, config: EncoderConfig, trunk: Network | None = None) -> None:
        width = config.features
        super().__init__(trunk or ResNet18(width // 8, config.image_size, config.dropout))
        self.config = config
        if trunk is None:
            self.stage = "stages.2"  # the third of the ResNet's four
        elif trunk.stage is not None:
            self.stage = f"model.{trunk.stage}"
        self.projector = self.loss_head = None
        if config.projection:
            # With a temperature head, one more output is the certainty u.
            outputs = config.projection + 1 if config.temperature_head else config.projection
            self.projector = nn.Sequential(
                nn.Linear(width, width),
                nn.BatchNorm1d(width) if config.head_batchnorm else nn.Identity(),
                nn.ReLU(inplace=True),
                nn.Linear(width, outputs, config.projection_bias),
            )
        if config.loss_head:
            self.loss_head = LossHead(self.model.widths)
        self.classifier = nn.Linear(width, len(config.classes)) if config.classes else None

    def classify_into(self, classes: Sequence[str]) -> None:
        """Keep the classifier if it has these classes. Otherwise start a new one."""
        if list(classes) != list(self.config.classes):
            self.config = replace(self.config, classes=list(classes))
            self.classifier = nn.Linear(self.config.features, len(classes))

    def class_names(self) -> list[str] | None:
        return list(self.config.classes) or None

    def pooled(self, pixels: Tensor) -> list[Tensor]:
        """The built-in ResNet's pooled stages, or a pretrained trunk's last. Features last."""
        return self._trunk(pixels, ())[0]

    def _trunk(self, pixels: Tensor, indices: Indices) -> tuple[list[Tensor], Sequence[Depth]]:
        if self.config.trunk is None:
            maps = self.model(pixels)
            kept = maps if indices is None else [maps[index] for index in indices]
            return [each.mean((2, 3)) for each in maps], [Depth.of_map(each) for each in kept]
        _, outputs, depths = self.model.run(pixels, indices)
        return [outputs["features"]], depths

    def pool_stage(self, output: Any) -> Tensor:
        return pool(output) if self.config.trunk is None else self.model.pool_stage(output)

    def survey(self, pixels: Tensor) -> dict[str, Tensor]:
        outputs = super().survey(pixels)
        if self.config.trunk is not None:
            self.model.plan = self.plan
        return outputs

    def run_until(self, pixels: Tensor, indices: Sequence[int]) -> Sequence[Depth]:
        if self.config.trunk is not None:
            return self.model.run_until(pixels, indices)
        maps = self.model(pixels, stages=max(indices) + 1)
        return [Depth.of_map(maps[index]) for index in indices]

    def at(self, size: Size) -> Network:
        if self.config.trunk is None:
            return self
        sized = copy_sharing_weights(self)
        sized.model = self.model.at(size)
        return sized

    def project(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """The contrastive embedding and, with a temperature head, each image's u."""
        assert self.projector is not None
        # In bf16, u would take so few values that scores tie.
        with torch.autocast(features.device.type, enabled=False):
            projected = self.projector(features.float())
        if self.config.temperature_head:
            return projected[:, :-1], projected[:, -1]
        return projected, None

    def preprocessing(self, image_size: int | None) -> Preprocessing:
        return scratch_preprocessing(self.config.image_size)

    def set_precision(self, dtype: torch.dtype) -> None:
        """The projector and the classifier stay in float32."""
        self.model.to(dtype)
        if self.loss_head is not None:
            self.loss_head.to(dtype)

    def run(self, pixels: Tensor, indices: Indices) -> ForwardResult:
        pooled, depths = self._trunk(pixels, indices)
        outputs = {"features": pooled[-1].float()}
        if self.classifier is not None:
            outputs["logits"] = self.classifier(outputs["features"])
        if self.config.temperature_head:
            certainty = self.project(pooled[-1])[1]
            assert certainty is not None
            floor = torch.full_like(certainty, self.config.min_temperature)
            outputs["certainty"] = torch.stack([certainty, floor], dim=1)
        if self.loss_head is not None:
            outputs["predicted_loss"] = self.loss_head(pooled).float()
        return ForwardResult(outputs["features"], outputs, depths)

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(asdict(self.config)))
        if self.config.trunk is not None:
            self.model.save(folder / "trunk")
        state = {name: value.contiguous() for name, value in self.own_state().items()}
        save_file(state, folder / "model.safetensors")

    def own_state(self) -> dict[str, Tensor]:
        """The weights that a pretrained trunk does not save itself."""
        state = self.state_dict()
        if self.config.trunk is None:
            return state
        return {name: value for name, value in state.items() if not name.startswith("model.")}


class LossHead(nn.Module):
    """The loss prediction module of "Learning Loss for Active Learning"."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(nn.Linear(width, _LOSS_WIDTH) for width in widths)
        self.output = nn.Linear(_LOSS_WIDTH * len(widths), 1)

    def forward(self, pooled: list[Tensor]) -> Tensor:
        parts = [layer(stage).relu() for layer, stage in zip(self.stages, pooled, strict=True)]
        return self.output(torch.cat(parts, dim=1))


def load(origin: Origin) -> Loaded:
    name = origin.name
    if not name.startswith("local-dir:"):
        raise TauProbeError("A trained encoder's weights are in its probe: name that folder.")
    folder = Path(name.removeprefix("local-dir:"))
    config = EncoderConfig(**json.loads((folder / "config.json").read_text()))
    trunk = None
    if config.trunk in _TRUNKS:
        adapter = importlib.import_module(f".{config.trunk}", __package__)
        trunk = adapter.load(replace(origin, name=f"local-dir:{folder / 'trunk'}")).network
    network = EncoderNetwork(config, trunk)
    stored = load_file(folder / "model.safetensors")
    if stored.keys() != network.own_state().keys():
        raise TauProbeError(f"The weights in {folder} do not fit their encoder.")
    network.load_state_dict(stored, strict=False)
    return Loaded(network, name)


def scratch_preprocessing(side: int) -> Preprocessing:
    return Preprocessing(size=(side, side), resize=(side, side), interpolation="bicubic")
