"""Hugging Face transformers models as backbones."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tau_probe.backbones.backbone import weights_hash
from tau_probe.backbones.checkpoint_file import State, file_and_choice, read_checkpoint
from tau_probe.backbones.checkpoints import load_checkpoint
from tau_probe.backbones.depths import Depth, grid_shape
from tau_probe.backbones.network import (
    ForwardResult,
    Indices,
    Network,
    copy_sharing_weights,
    find_stack,
    find_stage,
    pool,
    real_names,
    tapped,
)
from tau_probe.backbones.origin import Loaded, Origin, cached_revision
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.errors import TauProbeError, some
from .processors import preprocessing_of, quiet

_CACHED_SIZES = 8  # a bound on memory: each input size has its own position embeddings


class TransformersNetwork(Network):
    library = "transformers"

    def __init__(self, model: nn.Module, revision: str | None = None) -> None:
        super().__init__(model)
        if getattr(self.model.config, "mask_ratio", 0):  # ViT-MAE hides patches even in eval mode.
            self.model = copy_sharing_weights(model)
            self.model.config.mask_ratio = 0.0
        if "spatial_shapes" in _arguments(model):
            raise TauProbeError(
                f"{type(model).__name__} is a NaFlex model, which takes packed patches and not "
                "images. Use one of a fixed resolution, such as google/siglip2-base-patch16-224, "
                "or timm's naflexvit version."
            )
        self.revision = revision
        self.has_text = hasattr(model, "get_image_features") and hasattr(model, "vision_model")
        self.tower = _tower_name(self.model)
        tower: Any = self.model.get_submodule(self.tower)
        if stage := find_stage(tower):
            self.stage = f"{self.tower}.{stage}".lstrip(".")
        norms = [n for n, m in tower.named_children() if isinstance(m, nn.LayerNorm | nn.RMSNorm)]
        self.norm = f"{self.tower}.{norms[-1]}".lstrip(".") if norms else None
        patch = getattr(tower.config, "patch_size", None)
        self.patch = patch if isinstance(patch, int) else None
        self._shortened: dict[int, TransformersNetwork] = {}

    def run(self, pixels: Tensor, indices: Indices) -> ForwardResult:
        options = self._options(pixels)
        if indices is None or indices:
            options["output_hidden_states"] = True
        call = self.model.get_image_features if self.has_text else self.model
        # CLIP and SigLIP classifiers read the mean patch, so their pooled token was not trained.
        is_clip_classifier = self.tower == "vision_model" and not self.has_text
        head = "classifier" if is_clip_classifier and hasattr(self.model, "classifier") else None
        with (
            tapped(self.model, self.tower) as towers,
            tapped(self.model, self.norm) as normed,
            tapped(self.model, head, inputs=True) as head_inputs,
        ):
            own = call(pixel_values=pixels, **options)
        if head_inputs:
            outputs = {"features": pool(head_inputs[0])}
        else:
            outputs = {"features": self._features(own if self.has_text else towers[0], pixels)}
        if getattr(own, "logits", None) is not None and own.logits.ndim == 2:
            outputs["logits"] = own.logits.float()
        if "output_hidden_states" not in options:
            return ForwardResult(own, outputs)
        return ForwardResult(own, outputs, self._depths(towers[0], normed, pixels, indices))

    def run_until(self, pixels: Tensor, indices: Sequence[int]) -> Sequence[Depth]:
        count, stack = max(indices) + 1, find_stack(self.model.get_submodule(self.tower))
        if stack is None or self.plan.pyramid:  # A pyramid's head needs every stage.
            return super().run_until(pixels, indices)
        if count not in self._shortened:
            self._shortened[count] = short = copy_sharing_weights(self)
            del short.model.get_submodule(self.tower).get_submodule(stack[0])[count:]
        return self._shortened[count].run(pixels, indices).depths

    def _options(self, pixels: Tensor) -> dict[str, Any]:
        options: dict[str, Any] = {}
        accepted = _arguments(self.model) | _arguments(self.model.get_submodule(self.tower))
        if "interpolate_pos_encoding" in accepted:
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
                module.interpolate_pos_encoding = _cached_by_size(resample)

    def preprocessing(self, image_size: int | None) -> Preprocessing:
        if not self.model.name_or_path:
            raise TauProbeError("This model names no image processor. Pass `preprocessing=`.")
        grey = getattr(self.model.config, "num_channels", 3) == 1
        return preprocessing_of(self.model.name_or_path, self.revision, grey=grey).at(image_size)

    def image_parameters(self) -> Iterator[Tensor]:
        return self.model.get_submodule(self.tower).parameters()

    def write(self, folder: Path) -> None:
        with quiet():
            self.model.save_pretrained(folder)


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


def _cached_by_size(resample: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The library resamples its position embeddings on every call; once a size is enough."""
    kept: dict[object, Tensor] = {}

    def cached(embeddings: Tensor, *size: int, **named: int) -> Tensor:
        key = (embeddings.shape[1:], size, *named.items())
        if (found := kept.get(key)) is None:
            if len(kept) >= _CACHED_SIZES:
                kept.clear()
            kept[key] = found = resample(embeddings, *size, **named)
        return found

    return cached


def load(origin: Origin) -> Loaded:
    name, revision = origin.name, origin.revision
    source = name.removeprefix("local-dir:")
    model = _pretrained(source, revision, name)
    if origin.checkpoint is not None:
        saved = _saved_by_trainer(origin.checkpoint, model)
        # Some stored probes hold only the part of such a file that the named backbone has.
        if saved is not None and origin.weights in (None, weights_hash(saved)):
            model = saved
        else:
            _load_own_weights(model, origin.checkpoint, origin.weights)
    if source == name and not revision:
        revision = cached_revision(source, "config.json")
    return Loaded(TransformersNetwork(model, revision), name, revision)


def _saved_by_trainer(checkpoint: str, named: Any) -> Any:
    """The checkpoint as a model of its own, if `save_pretrained` wrote it with its config.

    That config has its classes, and only `from_pretrained` knows the keys that such a file has.
    """
    file = Path(file_and_choice(checkpoint)[0])
    if file.name != "model.safetensors" or not file.with_name("config.json").is_file():
        return None
    model = _pretrained(str(file.parent), None, str(file.parent))
    if model.config.model_type != named.config.model_type:
        return None
    if not file.with_name("preprocessor_config.json").is_file():
        model.name_or_path = named.name_or_path  # The Trainer was given no image processor.
    return model


def _load_own_weights(model: Any, checkpoint: str, weights: str | None) -> None:
    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    head = linears[-1] if linears and linears[-1].startswith("classifier") else None

    def fit_classifier(state: State) -> None:
        weight = state.get(f"{head}.weight")
        if weight is not None and len(weight) != model.config.num_labels:
            layer = nn.Linear(model.get_submodule(head).in_features, len(weight))
            model.set_submodule(head, layer)
            model.config.num_labels = len(weight)  # This also drops the other classes' names.

    read = read_checkpoint(checkpoint)
    read = read._replace(state=_with_current_keys(read.state, model))
    load_checkpoint(model, read, weights=weights, head=head, adapt=fit_classifier)


def _with_current_keys(state: State, model: Any) -> State:
    """transformers has renamed many keys. Its files, and earlier versions' models, have the old."""
    from transformers.core_model_loading import revert_weight_conversion

    current = model.state_dict()
    names = {id(tensor): name for name, tensor in current.items()}
    as_saved = revert_weight_conversion(model, current)
    renamed = {old: names[id(tensor)] for old, tensor in as_saved.items() if id(tensor) in names}

    def current_key(key: str) -> str:
        old = max((each for each in renamed if key.endswith(each)), key=len, default="")
        return key.removesuffix(old) + renamed.get(old, "")

    return {current_key(key): value for key, value in state.items()}


def _pretrained(source: str, revision: str | None, name: str) -> Any:
    # Without this, transformers asks the hub to convert a model that has no safetensors.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    import transformers

    common = {"revision": revision or "main", "trust_remote_code": False}
    with quiet():
        config = transformers.AutoConfig.from_pretrained(source, **common)
        classifies = any("ForImageClassification" in a for a in config.architectures or [])
        auto = "AutoModelForImageClassification" if classifies else "AutoModel"
        model, report = getattr(transformers, auto).from_pretrained(
            source, dtype="float32", use_safetensors=True, output_loading_info=True, **common
        )
    if "pixel_values" not in _arguments(model):
        raise TauProbeError(f"transformers:{name} is not an image model.")
    # transformers fills in missing weights at random, and only logs it.
    missing = sorted(report["missing_keys"])
    if any(key.startswith("pooler.") for key in missing):
        model.pooler = None
    if missing := [key for key in missing if not key.startswith("pooler.")]:
        raise TauProbeError(f"transformers:{name} has no weights for {some(missing)}.")
    return model
