"""open_clip models as backbones."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tau_probe.core.errors import TauProbeError, warn
from .checkpoints import load_checkpoint
from .from_timm import timm_stage
from .network import Network, find_stage, pool, tapped
from .preprocessing import Preprocessing


class OpenClipNetwork(Network):
    library = "open_clip"

    def __init__(self, model: nn.Module, name: str = "", config: Any = None) -> None:
        super().__init__(model)
        self.name, self.config = name, config
        trunk = getattr(self.model.visual, "trunk", None)
        if trunk is None:
            self.stage = find_stage(self.model.visual)
        else:
            self.stage = (stage := timm_stage(trunk)) and f"trunk.{stage}"
        self.channels_last = getattr(trunk, "output_fmt", None) == "NHWC"

    def forward(self, pixels: Tensor) -> tuple[Any, dict[str, Tensor]]:
        with tapped(self.model.visual, self.stage) as seen:
            own = self.model.encode_image(pixels, normalize=False)
        outputs = {"features": own.float()}
        if seen:
            outputs["stages"] = pool(seen[0], channels_last=self.channels_last)
        return own, outputs

    def encode_text(self, texts: list[str]) -> tuple[Tensor, float]:
        import open_clip

        if not self.name:
            raise TauProbeError("Class names need the backbone's name, to find its tokenizer.")
        with torch.no_grad():
            embedded = self.model.encode_text(open_clip.get_tokenizer(self.name)(texts))
            return embedded.float(), float(self.model.logit_scale.exp())

    def save(self, folder: Path) -> None:
        from safetensors.torch import save_model

        if self.config is None:
            super().save(folder)
        folder.mkdir(parents=True)
        stored = {"model_cfg": self.config, "preprocess_cfg": self.model.visual.preprocess_cfg}
        (folder / "open_clip_config.json").write_text(json.dumps(stored))
        save_model(self.model, str(folder / "open_clip_model.safetensors"))


def load(
    name: str, checkpoint: str | None, image_size: int | None
) -> tuple[Network, str, Preprocessing]:
    import open_clip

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
        load_checkpoint(model, checkpoint)
    return OpenClipNetwork(model, architecture, config), name, preprocessing_of(model, None)


def preprocessing_of(model: Any, image_size: int | None) -> Preprocessing:
    config = model.visual.preprocess_cfg
    return Preprocessing(
        size=config["size"],
        resize=config["size"],
        mode=config["resize_mode"],
        interpolation="bilinear" if config["interpolation"] == "bilinear" else "bicubic",
        mean=config["mean"],
        std=config["std"],
        fill=config["fill_color"],
    ).at(image_size)


def _tag_config(architecture: str, tag: str, checkpoint: str | None) -> dict[str, Any]:
    import open_clip

    tags = open_clip.list_pretrained_tags_by_model(architecture)
    if tag in tags:
        return open_clip.get_pretrained_cfg(architecture, tag)
    if tag or checkpoint is None:
        raise TauProbeError(
            f"Name the weights, as in open_clip:{architecture}.TAG, or pass --checkpoint. "
            f"Its tags: {', '.join(tags) or 'none'}."
        )
    warn(
        "A checkpoint holds no preprocessing, so open_clip's default is used. If it was "
        f"fine-tuned from a tag, name that tag, as in open_clip:{architecture}.TAG."
    )
    return {}
