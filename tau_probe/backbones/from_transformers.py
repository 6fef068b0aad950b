"""Hugging Face transformers models as backbones."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from tau_probe.core.errors import TauProbeError, some
from .checkpoints import load_checkpoint
from .network import Network, find_stage, pool, tapped
from .preprocessing import Preprocessing

_MEAN_PIXEL_TOLERANCE = 0.02  # of the full scale; resampling libraries differ by less


class TransformersNetwork(Network):
    library = "transformers"

    def __init__(self, model: nn.Module, processor: Any = None) -> None:
        super().__init__(model)
        self.processor = processor
        self.has_text = hasattr(model, "get_image_features") and hasattr(model, "vision_model")
        wrapped = self.model.base_model is not model
        self.trunk = self.model.base_model_prefix if wrapped and not self.has_text else None
        within = "vision_model" if self.has_text else self.trunk or ""
        stage = find_stage(model.get_submodule(within))
        self.stage = stage and f"{within}.{stage}".lstrip(".")
        accepted = inspect.signature(model.forward).parameters
        self.options = {name: True for name in ["interpolate_pos_encoding"] if name in accepted}

    def forward(self, pixels: Tensor) -> tuple[Any, dict[str, Tensor]]:
        run = self.model.get_image_features if self.has_text else self.model
        with tapped(self.model, self.stage) as stages, tapped(self.model, self.trunk) as trunk:
            own = run(pixel_values=pixels, **self.options)
        outputs = {"features": _features(trunk[0] if trunk else own)}
        if stages:
            outputs["stages"] = pool(stages[0])
        if getattr(own, "logits", None) is not None and own.logits.ndim == 2:
            outputs["logits"] = own.logits.float()
        return own, outputs

    def save(self, folder: Path) -> None:
        with _quiet():
            self.model.save_pretrained(folder)
            (self.processor or _processor(self.model.name_or_path)).save_pretrained(folder)


def _features(output: Any) -> Tensor:
    if getattr(output, "pooler_output", None) is not None:
        return output.pooler_output.flatten(1).float()
    hidden = output.last_hidden_state
    return pool(hidden[:, 0] if hidden.ndim == 3 else hidden)


def load(
    name: str, checkpoint: str | None, image_size: int | None
) -> tuple[Network, str, Preprocessing]:
    import transformers

    source = name.removeprefix("local-dir:")
    with _quiet():
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        classifies = any("ForImageClassification" in a for a in config.architectures or [])
        auto = (
            transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
        )
        model, report = auto.from_pretrained(
            source,
            dtype="float32",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if "pixel_values" not in inspect.signature(model.forward).parameters:
            raise TauProbeError(f"transformers:{name} is not an image model.")
        processor = _processor(source)
    # transformers fills in missing weights at random, and only logs it.
    missing = sorted(report["missing_keys"])
    if any(key.startswith("pooler.") for key in missing):
        model.pooler = None
    if missing := [key for key in missing if not key.startswith("pooler.")]:
        raise TauProbeError(f"transformers:{name} has no weights for {some(missing)}.")
    if checkpoint is not None:
        load_checkpoint(model, checkpoint)
    return TransformersNetwork(model, processor), name, _translate(processor).at(image_size)


def preprocessing_of(model: Any, image_size: int | None) -> Preprocessing:
    if not model.name_or_path:
        raise TauProbeError("This model names no image processor. Pass `preprocessing=`.")
    with _quiet():
        return _translate(_processor(model.name_or_path)).at(image_size)


def _processor(source: str) -> Any:
    import transformers

    return transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)


def _translate(processor: Any) -> Preprocessing:
    """Restate the processor as data, and check the result against the processor itself."""
    settings = processor.to_dict()
    wanted, fraction = settings["size"], settings.get("crop_pct")
    shortest = wanted.get("shortest_edge")
    resize = size = (shortest, shortest) if shortest else (wanted["height"], wanted["width"])
    if shortest and fraction and shortest < 384:
        resize = (int(shortest / fraction),) * 2
    elif fraction:
        shortest = None  # ConvNeXt's processor squashes at 384 pixels and above.
    elif settings.get("do_center_crop"):
        size = (settings["crop_size"]["height"], settings["crop_size"]["width"])
    normalises = settings.get("do_normalize")
    preprocessing = Preprocessing(
        size=size,
        resize=resize,
        mode="shortest" if shortest else "squash",
        interpolation=Image.Resampling(settings["resample"]).name.lower(),
        mean=settings["image_mean"] if normalises else (0,),
        std=settings["image_std"] if normalises else (1,),
        round_crop=False,
    )
    colours = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    pattern = Image.fromarray(colours).resize((400, 300), Image.Resampling.BICUBIC)
    theirs = processor(pattern, return_tensors="np")["pixel_values"][0].transpose(1, 2, 0)
    theirs = theirs * preprocessing.std + preprocessing.mean
    ours = preprocessing(pattern) / 255
    if ours.shape != theirs.shape or np.abs(ours - theirs).mean() > _MEAN_PIXEL_TOLERANCE:
        raise TauProbeError(
            f"{type(processor).__name__} does more than resize, crop and normalise, which is not "
            "supported. Use the model's timm version, if it has one."
        )
    return preprocessing


@contextmanager
def _quiet() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
