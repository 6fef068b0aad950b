"""timm models as backbones."""

import difflib
import inspect
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tau_probe.backbones.checkpoint_file import State, WeightsFile, read_checkpoint
from tau_probe.backbones.checkpoints import load_checkpoint
from tau_probe.backbones.depths import Depth
from tau_probe.backbones.library_logs import errors_only
from tau_probe.backbones.network import (
    ForwardResult,
    Indices,
    Network,
    Size,
    copy_sharing_weights,
    pool,
    real_names,
    stage_index,
)
from tau_probe.backbones.origin import Loaded, Origin, cached_revision
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.errors import TauProbeError

_HUB = ("hf-hub:", "hf_hub:")
# The options of timm's training script that say how its images were prepared.
_DATA_OPTIONS = ("img_size", "input_size", "mean", "std", "crop_pct", "interpolation")


class TimmNetwork(Network):
    library = "timm"

    def __init__(self, model: nn.Module, data_options: dict[str, Any] | None = None) -> None:
        super().__init__(model)
        self.data_options = data_options or {}
        self.stage = timm_stage(model)

    def run(self, pixels: Tensor, indices: Indices) -> ForwardResult:
        if indices is None or indices:
            maps, inner = self._intermediates(pixels, indices)
        else:
            maps, inner = self.model.forward_features(pixels), []
        own = self.model.forward_head(maps)
        outputs = {"features": pool(self.model.forward_head(maps, pre_logits=True))}
        if self.model.num_classes:
            outputs["logits"] = own.float()
        return ForwardResult(own, outputs, _depths(inner))

    def pool_stage(self, output: Any) -> Tensor:
        return pool_timm_stage(self.model, output)

    def run_until(self, pixels: Tensor, indices: Sequence[int]) -> Sequence[Depth]:
        return _depths(
            self._intermediates(pixels, indices, stop_early=True, intermediates_only=True)
        )

    def _intermediates(self, pixels: Tensor, indices: Indices, **options: bool) -> Any:
        if has_prefix_tokens(self.model):
            options["return_prefix_tokens"] = True
        listed = None if indices is None else list(indices)
        return self.model.forward_intermediates(pixels, indices=listed, norm=True, **options)

    def at(self, size: Size) -> Network:
        if not hasattr(self.model, "set_input_size"):
            return self
        sized = copy_sharing_weights(self)
        sized.model.set_input_size(img_size=size)
        return sized

    def class_names(self) -> list[str] | None:
        names = self.model.pretrained_cfg.get("label_names")
        if isinstance(names, dict):
            names = [names[key] for key in sorted(names, key=int)]
        return real_names(names, self.model.num_classes)

    def preprocessing(self, image_size: int | None) -> Preprocessing:
        from timm.data import resolve_input_data_config

        options = _with_size(self.data_options, image_size)
        with errors_only("timm"):  # It logs that it averages the mean for one channel.
            config = resolve_input_data_config(self.model, options)
        channels, height, width = config["input_size"]
        if channels not in (1, 3):
            raise TauProbeError(f"The backbone takes {channels} channels, not one or three.")
        fraction = config["crop_pct"]
        return Preprocessing(
            size=(height, width),
            resize=(math.floor(height / fraction), math.floor(width / fraction)),
            mode={"squash": "squash", "border": "longest"}.get(config["crop_mode"], "shortest"),
            interpolation=config["interpolation"],
            mean=config["mean"],
            std=config["std"],
            fill=tuple(round(255 * value) for value in config["mean"]),
            channels="grey" if channels == 1 else "rgb",
        )

    def write(self, folder: Path) -> None:
        from timm.models import save_for_hf

        def unshare(module: nn.Module, state: dict[str, Tensor], *_: object) -> None:
            # safetensors refuses tied weights, and those that are laid out channels-last.
            state.update({key: value.contiguous().clone() for key, value in state.items()})

        model = copy_sharing_weights(self.model)
        head = model.get_classifier()
        if isinstance(head, nn.Linear):  # `model.fc = Linear(...)` leaves the old count behind.
            model.num_classes = head.out_features
        elif model.num_classes and type(head) in (nn.Sequential, nn.Identity):
            super().write(folder)  # timm could not rebuild that head from a config.
        model.register_state_dict_post_hook(unshare)
        save_for_hf(model, str(folder), safe_serialization=True)


def _depths(intermediates: Sequence[Any]) -> list[Depth]:
    """Each is a map, or a map and its prefix tokens."""
    return [Depth.of_map(*v) if isinstance(v, tuple) else Depth.of_map(v) for v in intermediates]


def has_prefix_tokens(model: Any) -> bool:
    return "return_prefix_tokens" in inspect.signature(model.forward_intermediates).parameters


def timm_stage(model: Any) -> str | None:
    """The name of the sub-module that gives `stages`, if the model lists its stages."""
    stages = list(getattr(model, "feature_info", []))
    name = stages[stage_index(len(stages))]["module"] if len(stages) > 1 else None
    return name if name in dict(model.named_modules()) else None


def pool_timm_stage(model: Any, output: Any) -> Tensor:
    """Pool that sub-module's output. Its declared channel count tells which axis to keep."""
    stages = list(model.feature_info)
    channels = stages[stage_index(len(stages))]["num_chs"]
    if isinstance(output, tuple) and channels not in output[0].shape[1:]:
        output = output[-1][:, model.num_prefix_tokens :]  # TNT gives pixels, then patches.
    is_map = isinstance(output, Tensor) and output.ndim == 4
    looks_channels_last = is_map and output.shape[3] == channels != output.shape[1]
    says_channels_last = getattr(model, "output_fmt", None) == "NHWC"
    return pool(output, channels_last=looks_channels_last or says_channels_last)


def load(origin: Origin) -> Loaded:
    import timm

    name, revision = origin.name, origin.revision
    if not origin.stored:
        name = _quickgelu_name(name)
    if not name.startswith((*_HUB, "local-dir:")):
        name = _resolve_name(name, need_weights=origin.checkpoint is None)
    checkpoint, options = None, {}
    if origin.checkpoint is not None:
        checkpoint = read_checkpoint(origin.checkpoint)
        options = _data_options(checkpoint.arguments)
    source, repository = name, _repository(name)
    pinned = f"{repository.partition('@')[0]}@{revision}" if repository and revision else None
    if pinned and name.startswith(_HUB):
        source = f"hf-hub:{pinned}"
    arguments = timm.models.resolve_model_input_args(source, _with_size(options, origin.image_size))
    if pinned and not name.startswith(_HUB):
        arguments["pretrained_cfg_overlay"] = {"hf_hub_id": pinned}
    if checkpoint is not None and checkpoint.arguments.get("gp"):
        arguments["global_pool"] = checkpoint.arguments["gp"]
    model = timm.create_model(**arguments, pretrained=checkpoint is None)
    if checkpoint is not None:
        if _has_grey_stem(checkpoint, model):
            model = timm.create_model(**arguments | {"in_chans": 1})
        _load_own_weights(model, checkpoint, origin.weights)
    elif repository and not revision:
        revision = cached_revision(repository, "model.safetensors")
    return Loaded(TimmNetwork(model, options), name, revision)


def _data_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """How a training script of timm's or of torchvision's prepared its images, in timm's words."""
    options = {key: value for key in _DATA_OPTIONS if (value := arguments.get(key))}
    crop, resize = arguments.get("val_crop_size"), arguments.get("val_resize_size")
    if crop and resize:
        # The half keeps the resized side from being rounded down to one less.
        options |= {"img_size": crop, "crop_pct": crop / (resize + 0.5)}
    return options


def _has_grey_stem(checkpoint: WeightsFile, model: Any) -> bool:
    stem = model.pretrained_cfg.get("first_conv")
    weight = model.state_dict().get(f"{stem}.weight")
    if weight is None or weight.ndim != 4:
        return False
    grey = (len(weight), 1, *weight.shape[2:])
    stems = [value for key, value in checkpoint.state.items() if key.endswith(f"{stem}.weight")]
    return any(value.shape == grey for value in stems)


def _with_size(options: dict[str, Any], image_size: int | None) -> dict[str, Any]:
    if not image_size:
        return options
    return {key: options[key] for key in options.keys() - {"input_size"}} | {"img_size": image_size}


def _repository(name: str) -> str | None:
    """The hub repository that holds these weights, if one does."""
    import timm

    if name.startswith((*_HUB, "local-dir:")):
        return name.partition(":")[2] if name.startswith(_HUB) else None
    tagged = name in timm.list_pretrained(f"{name.partition('.')[0]}.*")
    return timm.get_pretrained_cfg(name).hf_hub_id if tagged else None


def _quickgelu_name(name: str) -> str:
    """timm's hub repositories of OpenAI's CLIP name an architecture with the wrong activation."""
    import timm

    owner, _, own = name.partition(":")[2].partition("/")
    listed = name.startswith(_HUB) and owner == "timm" and own in timm.list_pretrained()
    return own if listed and "QuickGELU" in str(timm.get_pretrained_cfg(own).notes) else name


def _resolve_name(name: str, *, need_weights: bool) -> str:
    import timm

    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        close = difflib.get_close_matches(architecture, timm.list_models(), n=3, cutoff=0.7)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise TauProbeError(
            f"Unknown backbone {name!r}.{hint} Other libraries need a prefix, `open_clip:` or "
            "`transformers:`; `tau-probe zoo` lists the aliases."
        )
    tagged = timm.list_pretrained(f"{architecture}.*")
    if tag and name not in tagged and need_weights:
        raise TauProbeError(f"timm has no weights {name!r}. It has: {', '.join(tagged) or 'none'}.")
    config = timm.get_pretrained_cfg(name)
    if config is None or not config.tag:
        return name
    if "QuickGELU" in str(config.notes) and "quickgelu" not in architecture:
        architecture = architecture.replace("_clip_", "_clip_quickgelu_")
    return f"{architecture}.{config.tag}"


def _load_own_weights(model: Any, checkpoint: WeightsFile, weights: str | None) -> None:
    model.pretrained_cfg.pop("label_names", None)  # They named the classes of other weights.
    heads = model.pretrained_cfg.get("classifier") or ()
    heads = (heads,) if isinstance(heads, str) else tuple(heads)

    def fit_classifier(state: State) -> None:
        weight = state.get(f"{heads[0]}.weight") if heads else None
        classes = 0 if weight is None else len(weight)
        if classes != model.num_classes:
            model.reset_classifier(classes)

    head = heads[0] if len(heads) == 1 else None
    load_checkpoint(model, checkpoint, weights=weights, head=head, adapt=fit_classifier)
