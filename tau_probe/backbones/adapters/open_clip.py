"""open_clip models as backbones."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tau_probe.backbones.checkpoint_file import read_checkpoint
from tau_probe.backbones.checkpoints import load_checkpoint
from tau_probe.backbones.depths import Depth
from tau_probe.backbones.network import (
    ForwardResult,
    Indices,
    Network,
    Size,
    copy_sharing_weights,
    find_stage,
    pool,
)
from tau_probe.backbones.origin import Loaded, Origin
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, warn
from .timm import has_prefix_tokens, pool_timm_stage, timm_stage

_RESNET_STRIDE = 32  # pixels across a cell of the last map, in CLIP's ResNets


class OpenClipNetwork(Network):
    library = "open_clip"

    def __init__(self, model: nn.Module, name: str = "", config: Any = None) -> None:
        super().__init__(model)
        self.name, self.config = name, config
        if self.trunk is None:
            stage = find_stage(self.model.visual)
            self.stage = f"visual.{stage}" if stage else None
        else:
            stage = timm_stage(self.trunk)
            self.stage = f"visual.trunk.{stage}" if stage else None

    @property
    def trunk(self) -> Any:
        """The timm model inside the image tower, if it has one."""
        return getattr(self.model.visual, "trunk", None)

    def run(self, pixels: Tensor, indices: Indices) -> ForwardResult:
        if indices is None or indices:
            found = self._intermediates(pixels, indices)
        else:
            found = {"image_features": self.model.encode_image(pixels, normalize=False)}
        outputs = {"features": found["image_features"].float()}
        return ForwardResult(found["image_features"], outputs, _depths(found))

    def pool_stage(self, output: Any) -> Tensor:
        return pool(output) if self.trunk is None else pool_timm_stage(self.trunk, output)

    def run_until(self, pixels: Tensor, indices: Sequence[int]) -> Sequence[Depth]:
        return _depths(
            self._intermediates(pixels, indices, stop_early=True, intermediates_only=True)
        )

    def _intermediates(self, pixels: Tensor, indices: Indices, **options: bool) -> Any:
        return self.model.visual.forward_intermediates(
            pixels,
            indices=None if indices is None else list(indices),
            normalize_intermediates=True,
            output_extra_tokens=self.trunk is None or has_prefix_tokens(self.trunk),
            **options,
        )

    def at(self, size: Size) -> Network:
        from timm.layers import resample_abs_pos_embed

        sized = copy_sharing_weights(self)
        visual = sized.model.visual
        if self.trunk is not None:
            visual.set_input_size(size)
            return sized
        holder = getattr(visual, "attnpool", visual)
        steps = getattr(visual, "patch_size", (_RESNET_STRIDE, _RESNET_STRIDE))
        grid = [side // step for side, step in zip(size, steps, strict=True)]
        before = getattr(visual, "grid_size", None)
        positions = resample_abs_pos_embed(holder.positional_embedding[None], grid, before)
        holder.positional_embedding = nn.Parameter(positions[0], requires_grad=False)
        return sized

    def preprocessing(self, image_size: int | None) -> Preprocessing:
        config = self.model.visual.preprocess_cfg
        return Preprocessing(
            size=config["size"],
            resize=config["size"],
            mode=config["resize_mode"],
            interpolation="bilinear" if config["interpolation"] == "bilinear" else "bicubic",
            mean=config["mean"],
            std=config["std"],
            fill=config["fill_color"],
        ).at(image_size)

    def image_parameters(self) -> Iterator[Tensor]:
        return self.model.visual.parameters()

    def encode_text(self, texts: list[str]) -> tuple[Tensor, float]:
        import open_clip

        if not self.name:
            raise TauProbeError("Class names need the backbone's name, to find its tokenizer.")
        with torch.no_grad():
            embedded = self.model.encode_text(open_clip.get_tokenizer(self.name)(texts))
            return embedded.float(), float(self.model.logit_scale.exp())

    def write(self, folder: Path) -> None:
        from safetensors.torch import save_model

        if self.config is None:
            super().write(folder)
        folder.mkdir(parents=True)
        stored = {"model_cfg": self.config, "preprocess_cfg": self.model.visual.preprocess_cfg}
        (folder / "open_clip_config.json").write_text(json.dumps(stored))
        save_model(self.model, str(folder / "open_clip_model.safetensors"))


def _depths(found: dict[str, Any]) -> list[Depth]:
    maps = found.get("image_intermediates", [])
    prefixes = found.get("image_intermediates_prefix", [None] * len(maps))
    return [Depth.of_map(*pair) for pair in zip(maps, prefixes, strict=True)]


def load(origin: Origin) -> Loaded:
    import open_clip

    name, checkpoint, image_size = origin.name, origin.checkpoint, origin.image_size
    has_source = name.startswith(("hf-hub:", "local-dir:"))
    architecture, _, tag = (name, "", "") if has_source else name.partition(".")
    config = open_clip.get_model_config(architecture)
    if config is None:
        raise TauProbeError(f"open_clip has no model {architecture!r}.")
    if "audio_cfg" in config:
        raise TauProbeError(f"open_clip:{architecture} is an audio model.")
    tagged = {} if has_source else _tag_config(architecture, tag, checkpoint)
    if tagged.get("quick_gelu"):
        config["quick_gelu"] = True
    if image_size:
        config["vision_cfg"]["image_size"] = image_size
    model = open_clip.create_model(
        architecture,
        pretrained=(tag or None) if checkpoint is None else None,
        load_weights=checkpoint is None,
        require_pretrained=checkpoint is None,
        pretrained_text=False,
        force_quick_gelu=config.get("quick_gelu", False),
        force_image_size=image_size,
        force_preprocess_cfg=tagged,
    )
    if checkpoint is not None:
        load_checkpoint(model, read_checkpoint(checkpoint), weights=origin.weights)
    return Loaded(OpenClipNetwork(model, architecture, config), name)


def _tag_config(architecture: str, tag: str, checkpoint: str | None) -> dict[str, Any]:
    import open_clip

    tags = open_clip.list_pretrained_tags_by_model(architecture)
    if tag in tags:
        return open_clip.get_pretrained_cfg(architecture, tag)
    if tag or checkpoint is None:
        raise TauProbeError(
            f"Name the weights, as in open_clip:{architecture}.TAG, or pass "
            f"{argument('checkpoint')}. Its tags: {', '.join(tags) or 'none'}."
        )
    warn(
        "A checkpoint holds no preprocessing, so open_clip's default is used. If it was "
        f"fine-tuned from a tag, name that tag, as in open_clip:{architecture}.TAG."
    )
    return {}
