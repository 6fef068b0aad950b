"""From the options that name a backbone and say how to run it, to an Encoder."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypedDict, Unpack

import torch
from torch import nn

from tau_probe.backbones import loader
from tau_probe.backbones.preprocessing import Preprocessing, Resize
from tau_probe.backbones.spec import BackboneSpec
from tau_probe.backbones.transforms import restated
from tau_probe.core.errors import require, warn
from tau_probe.core.files import PathLike
from tau_probe.core.zoo import aliases
from tau_probe.data.intensity import deep_sample, learn_window
from tau_probe.encode.encoder import CacheChoice, Encoder
from tau_probe.encode.quantised import quantised_encoder
from tau_probe.encode.reader import Reader
from tau_probe.runtime.settings import Runtime
from . import storage

BackboneLike = PathLike | nn.Module
_PICTURE_OPTIONS = {"resize", "window", "bands"}  # They change no weights, so suit any backbone.


class LoadOptions(TypedDict, total=False):
    """Where a backbone's weights are, and how to run it.

    Attributes:
        backbone: A name, a probe's folder or an `nn.Module`. The default is `dinov2-small`.
        checkpoint: A file of your own weights for a named backbone.
        device: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`.
        precision: `auto`, `fp32`, `bf16` or `int8`.
        batch_size: Images a forward pass. The default suits the device and the image size.
        cache: True or a folder keeps features between calls. It is off by default.
    """

    backbone: BackboneLike | None
    checkpoint: PathLike | None
    device: str
    precision: str
    batch_size: int | None
    cache: CacheChoice


class EncoderOptions(LoadOptions, total=False):
    """`LoadOptions`, and how images become a new probe's features.

    Attributes:
        image_size: The input's side in pixels, if not the backbone's own.
        layer: The name of the sub-module whose output is the features, for a module.
        preprocessing: How a picture becomes the input, for a module: a `Preprocessing`, or a
            torchvision transform that resizes, crops the centre and normalises.
        resize: `squash` (the default) and `pad` show the network the whole image; `crop`, only
            its centre. A `preprocessing` or a probe as the backbone keeps its own by default.
        window: The values shown as black and white, in images of more than 8 bits. By default
            it is learned from the images.
        bands: The one or three bands to show, counted from 1.
    """

    image_size: int | None
    layer: str | None
    preprocessing: Preprocessing | Callable[..., object] | None
    resize: Resize | None
    window: tuple[float, float] | str | None
    bands: Sequence[int] | str | None


def running(options: LoadOptions, known: type = EncoderOptions) -> tuple[Runtime, CacheChoice]:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    device, precision = options.get("device", "auto"), options.get("precision", "auto")
    return Runtime(device, precision, options.get("batch_size")), options.get("cache", False)


def device_of(options: LoadOptions) -> torch.device:
    return running(options)[0].torch_device()


def shaping(options: EncoderOptions) -> set[str]:
    """The options that were given and that change the features."""
    given = {name for name, value in options.items() if value is not None}
    return given - {"device", "precision", "batch_size", "cache"}


def choose_encoder(reader: Reader | None, **options: Unpack[EncoderOptions]) -> Encoder | None:
    """Stored embeddings bring their own backbone, or none, unless one is named."""
    runtime, cache = running(options)
    stored = reader.stored() if reader else []
    described = next(filter(None, (part.backbone for part in stored)), None)
    of_features = BackboneSpec.from_json(described) if described else None
    if stored and not shaping(options) - _PICTURE_OPTIONS:
        require(
            of_features or not shaping(options),
            "--resize, --window and --bands apply to images, not to features.",
        )
        return Encoder(_as_asked(of_features, options), runtime, cache) if of_features else None
    if (folder := probe_folder(options.get("backbone"))) is not None:
        saved = storage.read_backbone(folder)
        require(saved, f"The probe at {folder} was fitted on features: it has no backbone.")
        require(
            shaping(options) - _PICTURE_OPTIONS == {"backbone"},
            "A probe as the backbone keeps its own weights and image size.",
        )
        assert saved is not None
        spec = _as_asked(saved.spec, options)
        if spec.preprocessing.window is None and (window := _window(reader, spec.preprocessing)):
            warn(
                f"The probe at {folder} has no intensity window, so each image of more than 8 bits "
                f"is scaled by its own range. For a new probe, pass "
                f"--window {window[0]:g},{window[1]:g}."
            )
        runtime = runtime.for_probe(saved.precision)
        return Encoder(spec, runtime, cache, bundle=saved.bundle, graph=saved.graph)
    _as_asked_of(Preprocessing(), options)  # A mistake in these is found before a download.
    backbone = _load(options)
    backbone.spec = _for_new_probe(backbone.spec, of_features, reader, options)
    if runtime.precision == "int8":
        return quantised_encoder(backbone, reader.items() if reader else [], runtime, cache)
    return Encoder(backbone.spec, runtime, cache, backbone=backbone)


def _for_new_probe(
    spec: BackboneSpec,
    of_features: BackboneSpec | None,
    reader: Reader | None,
    options: EncoderOptions,
) -> BackboneSpec:
    are_users_own = reader is not None and reader.stored() and of_features is None
    if options.get("preprocessing") is not None or are_users_own:
        settings = spec.preprocessing  # A user's features came from the library's own transform.
    elif of_features is not None and not spec.differs_from(of_features):
        settings = of_features.preprocessing  # New images must be seen as the stored ones were.
    else:
        settings = spec.preprocessing.framed(options.get("resize") or "squash")
    settings = _as_asked_of(settings, options)
    if settings.window is None and of_features is None:
        settings = replace(settings, window=_window(reader, settings))
    elif (
        options.get("window") is not None
        and reader
        and not (of_features or deep_sample(reader.sources()))
    ):
        warn("--window applies to images of more than 8 bits, and few or none of these have.")
    return replace(spec, preprocessing=settings)


def _window(reader: Reader | None, settings: Preprocessing) -> tuple[float, float] | None:
    return learn_window(deep_sample(reader.sources()), settings.bands) if reader else None


def _as_asked(spec: BackboneSpec, options: EncoderOptions) -> BackboneSpec:
    return replace(spec, preprocessing=_as_asked_of(spec.preprocessing, options))


def _as_asked_of(settings: Preprocessing, options: EncoderOptions) -> Preprocessing:
    if (resize := options.get("resize")) is not None and resize != settings.framing:
        settings = settings.framed(resize)
    given: dict[str, Any] = {"window": options.get("window"), "bands": options.get("bands")}
    return replace(settings, **{name: value for name, value in given.items() if value is not None})


def probe_folder(backbone: BackboneLike | None) -> str | None:
    if backbone is None or isinstance(backbone, nn.Module):
        return None
    name = os.fspath(backbone)
    return name if storage.is_probe(name) and name not in aliases() else None


def _load(options: EncoderOptions) -> loader.Backbone:
    backbone, checkpoint = options.get("backbone"), options.get("checkpoint")
    size, layer, own = options.get("image_size"), options.get("layer"), options.get("preprocessing")
    if isinstance(backbone, nn.Module):
        require(checkpoint is None, "Load the checkpoint into the module yourself, then pass it.")
        settings = own if own is None or isinstance(own, Preprocessing) else restated(own)
        return loader.from_module(backbone, size, layer, settings)
    require(
        not (layer or own), "`layer` and `preprocessing` apply to a module, not a named backbone."
    )
    require(backbone or not checkpoint, "Name the checkpoint's architecture with --backbone.")
    return loader.from_name(os.fspath(backbone or loader.DEFAULT_BACKBONE), checkpoint, size)
