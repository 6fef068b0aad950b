"""From the options that name a backbone and say how to run it, to an Encoder."""

import os
from typing import TypedDict, Unpack

from torch import nn

from tau_probe.backbones import loading
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.backbones.runtime import Runtime
from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.catalogue import aliases
from tau_probe.core.errors import require
from tau_probe.core.files import PathLike
from tau_probe.encode.encoder import CacheChoice, Encoder
from tau_probe.encode.quantised import quantised_encoder
from tau_probe.encode.reader import Reader
from . import storage

BackboneLike = PathLike | nn.Module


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
        preprocessing: How a picture becomes the input, for a module.
    """

    image_size: int | None
    layer: str | None
    preprocessing: Preprocessing | None


def running(options: LoadOptions, known: type = EncoderOptions) -> tuple[Runtime, CacheChoice]:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    device, precision = options.get("device", "auto"), options.get("precision", "auto")
    return Runtime(device, precision, options.get("batch_size")), options.get("cache", False)


def shaping(options: EncoderOptions) -> set[str]:
    """The options that were given and that change the features."""
    given = {name for name, value in options.items() if value is not None}
    return given - {"device", "precision", "batch_size", "cache"}


def choose_encoder(reader: Reader | None, **options: Unpack[EncoderOptions]) -> Encoder | None:
    """Stored embeddings bring their own backbone, or none, unless one is named."""
    runtime, cache = running(options)
    if reader and reader.stored() and not shaping(options):
        described = next(filter(None, (part.backbone for part in reader.stored())), None)
        return Encoder(BackboneSpec.from_json(described), runtime, cache) if described else None
    if (folder := probe_folder(options.get("backbone"))) is not None:
        saved = storage.read_backbone(folder)
        require(saved, f"The probe at {folder} was fitted on features: it has no backbone.")
        require(
            shaping(options) == {"backbone"},
            "A probe as the backbone keeps its own weights and image size.",
        )
        assert saved is not None
        return Encoder(saved.spec, runtime, cache, bundle=saved.bundle, graph=saved.graph)
    backbone = _load(options)
    if runtime.precision == "int8":
        return quantised_encoder(backbone, reader.items() if reader else [], runtime, cache)
    return Encoder(backbone.spec, runtime, cache, backbone=backbone)


def probe_folder(backbone: BackboneLike | None) -> str | None:
    if backbone is None or isinstance(backbone, nn.Module):
        return None
    name = os.fspath(backbone)
    return name if storage.is_probe(name) and name not in aliases() else None


def _load(options: EncoderOptions) -> loading.Backbone:
    backbone, checkpoint = options.get("backbone"), options.get("checkpoint")
    size, layer, own = options.get("image_size"), options.get("layer"), options.get("preprocessing")
    if isinstance(backbone, nn.Module):
        require(checkpoint is None, "Load the checkpoint into the module yourself, then pass it.")
        return loading.from_module(backbone, size, layer, own)
    require(
        not (layer or own), "`layer` and `preprocessing` apply to a module, not a named backbone."
    )
    require(backbone or not checkpoint, "Name the checkpoint's architecture with --backbone.")
    return loading.from_name(os.fspath(backbone or loading.DEFAULT_BACKBONE), checkpoint, size)
