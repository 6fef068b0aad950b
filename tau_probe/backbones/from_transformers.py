"""Hugging Face transformers models as backbones."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from tau_probe.core.errors import TauProbeError, some
from .checkpoints import load_checkpoint
from .depths import Depth, grid_shape
from .network import Indices, Network, Pass, find_stack, find_stage, pool, real_names, tapped, twin
from .preprocessing import Preprocessing

_MEAN_PIXEL_TOLERANCE = 0.02  # of the full scale; resampling libraries differ by less
_SIZES_KEPT = 8


class TransformersNetwork(Network):
    library = "transformers"

    def __init__(self, model: nn.Module, processor: Any = None) -> None:
        super().__init__(model)
        if getattr(self.model.config, "mask_ratio", 0):  # ViT-MAE hides patches even in eval mode.
            self.model = twin(model)
            self.model.config.mask_ratio = 0.0
        self.processor = processor
        self.has_text = hasattr(model, "get_image_features") and hasattr(model, "vision_model")
        self.tower = _tower_name(self.model)
        tower: Any = self.model.get_submodule(self.tower)
        stage = find_stage(tower)
        self.stage = stage and f"{self.tower}.{stage}".lstrip(".")
        norms = [n for n, m in tower.named_children() if isinstance(m, nn.LayerNorm | nn.RMSNorm)]
        self.norm = f"{self.tower}.{norms[-1]}".lstrip(".") if norms else None
        patch = getattr(tower.config, "patch_size", None)
        self.patch = patch if isinstance(patch, int) else None
        self._shortened: dict[int, TransformersNetwork] = {}

    def run(self, pixels: Tensor, indices: Indices) -> Pass:
        options = self._options(pixels)
        if indices is None or indices:
            options["output_hidden_states"] = True
        call = self.model.get_image_features if self.has_text else self.model
        head = "classifier" if self.tower == "vision_model" and not self.has_text else None
        with (
            tapped(self.model, self.stage) as stages,
            tapped(self.model, self.tower) as towers,
            tapped(self.model, self.norm) as normed,
            tapped(
                self.model, head if hasattr(self.model, "classifier") else None, inputs=True
            ) as fed,
        ):
            own = call(pixel_values=pixels, **options)
        # CLIP and SigLIP classifiers read the mean patch, so their pooled token was not trained.
        pooled = own if self.has_text else towers[0]
        outputs = {"features": pool(fed[0]) if fed else self._features(pooled, pixels)}
        if stages:
            outputs["stages"] = pool(stages[0])
        if getattr(own, "logits", None) is not None and own.logits.ndim == 2:
            outputs["logits"] = own.logits.float()
        if "output_hidden_states" not in options:
            return Pass(own, outputs)
        return Pass(own, outputs, self._depths(towers[0], normed, pixels, indices))

    def run_until(self, pixels: Tensor, indices: Sequence[int]) -> Sequence[Depth]:
        count, stack = max(indices) + 1, find_stack(self.model.get_submodule(self.tower))
        if stack is None or self.plan.pyramid:  # A pyramid's head needs it all.
            return super().run_until(pixels, indices)
        if count not in self._shortened:
            self._shortened[count] = short = twin(self)
            del short.model.get_submodule(self.tower).get_submodule(stack[0])[count:]
        return self._shortened[count].run(pixels, indices).depths

    def _options(self, pixels: Tensor) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if "interpolate_pos_encoding" in _arguments(self.model) | _arguments(
            self.model.get_submodule(self.tower)
        ):
            options["interpolate_pos_encoding"] = True
        if "noise" in _arguments(self.model) and self.patch:  # ViT-MAE sorts its patches by this.
            count = (pixels.shape[2] // self.patch) * (pixels.shape[3] // self.patch)
            options["noise"] = torch.arange(count, device=pixels.device).expand(pixels.shape[0], -1)
        return options

    def _features(self, output: Any, pixels: Tensor) -> Tensor:
        if getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1).float()
        hidden = output.last_hidden_state
        if hidden.ndim == 3 and not _only_patches(hidden.shape[1], pixels, self.patch):
            hidden = hidden[:, 0]
        return pool(hidden)

    def _depths(
        self, output: Any, normed: list[Tensor], pixels: Tensor, indices: Indices
    ) -> list[Depth]:
        every = getattr(output, "reshaped_hidden_states", None) or output.hidden_states
        depths = []
        for index in range(len(every) - 1) if indices is None else indices:
            values = every[index + 1]  # The first is the embedding.
            if values.ndim == 4:
                depths.append(Depth.of_map(values))
                continue
            # Some families give their last state already normed.
            if self.norm is not None and not any(values is done for done in normed):
                values = self.model.get_submodule(self.norm)(values)
            depths.append(Depth.of_tokens(values, pixels.shape[2:], self.patch))
        return depths

    def class_names(self) -> list[str] | None:
        names = getattr(self.model.config, "id2label", None) or {}
        return real_names([names[key] for key in sorted(names, key=int)], len(names))

    def tune(self) -> None:
        for module in self.model.modules():
            if callable(resample := getattr(module, "interpolate_pos_encoding", None)):
                module.interpolate_pos_encoding = _remembered(resample)

    def save(self, folder: Path) -> None:
        with _quiet():
            self.model.save_pretrained(folder)
            (self.processor or _processor(self.model.name_or_path)).save_pretrained(folder)


def _arguments(module: nn.Module) -> set[str]:
    return set(inspect.signature(module.forward).parameters)


def _tower_name(model: Any) -> str:
    """The sub-module that takes pixels to hidden states; empty if the model is that itself."""
    if hasattr(model, "vision_model"):
        return "vision_model"
    # DINOv3's `base_model` is only its stack of blocks, without the embedding or the final norm.
    wraps = model.base_model is not model and "pixel_values" in _arguments(model.base_model)
    return model.base_model_prefix if wraps else ""


def _only_patches(count: int, pixels: Tensor, patch: int | None) -> bool:
    """Whether the tokens lack a class token, as I-JEPA's do."""
    try:
        rows, columns = grid_shape(count, pixels.shape[2:], patch)
    except ValueError:
        return False
    return rows * columns == count


def _remembered(resample: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The library resamples its position embeddings on every call; once a size is enough."""
    kept: dict[object, Tensor] = {}

    def remembered(embeddings: Tensor, *size: int, **named: int) -> Tensor:
        key = (embeddings.shape[1:], size, *named.items())
        if (found := kept.get(key)) is None:
            if len(kept) >= _SIZES_KEPT:
                kept.clear()
            kept[key] = found = resample(embeddings, *size, **named)
        return found

    return remembered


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
        if "pixel_values" not in _arguments(model):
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
