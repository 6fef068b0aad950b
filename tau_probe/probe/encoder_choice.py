"""`choose_encoder`: the one place where settings and a sample of the data become an Encoder."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from tau_probe.backbones import loader
from tau_probe.backbones.backbone import Backbone
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.backbones.spec import BackboneSpec
from tau_probe.backbones.transforms import restated
from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, require, warn
from tau_probe.core.patches import PATCHES
from tau_probe.encode.bf16_check import in_safe_precision
from tau_probe.encode.encoder import Encoder
from tau_probe.encode.pipeline import Request
from tau_probe.encode.quantised import quantised_encoder
from tau_probe.encode.reader import Reader
from tau_probe.encode.sample import ImageSample
from . import storage
from .encoder_options import PICTURE_OPTIONS, EncoderSettings

# For patches: the input's side, for images whose own side is below each limit. Every usual patch
# size divides these, and small images are enlarged so that a defect covers a patch.
_PATCH_SIDES = ((160, 224), (1100, 448))
_LARGEST_PATCH_SIDE = 672
# Small boxes need no more than this many of the network's cells a side. With four, as a CNN has at
# 112 pixels, new objects were found less well.
_CELLS_FOR_BOXES = 8


def choose_encoder(
    reader: Reader | None, settings: EncoderSettings, *, to_fit: Request | None = None
) -> Encoder | None:
    """Stored embeddings bring their own backbone, or none, unless one is named.

    `to_fit` is what a probe is about to be fitted on. It may settle the size and the precision.
    """
    stored = reader.stored() if reader else []
    described = next((part.backbone for part in stored if part.backbone), None)
    of_stored = BackboneSpec.from_json(described) if described else None
    sources = reader.sources() if reader else []
    sample = ImageSample(sources, spread=settings.precision == "int8")
    for_patches = bool(sources) and to_fit is not None and PATCHES in to_fit.outputs
    if for_patches:
        settings = _sized_for_patches(settings, sample)

    if stored and settings.given() <= PICTURE_OPTIONS:
        if of_stored is None:
            _refuse_picture_options(settings)
            return None
        encoder = Encoder(_as_asked(of_stored, settings), settings.runtime, settings.cache)
    elif settings.probe_folder is not None:
        fitting = None if stored or not sources else to_fit
        encoder = _of_probe(settings.probe_folder, settings, sample, fitting)
    else:
        encoder = _new(settings, sample, of_stored, has_stored=bool(stored))

    if for_patches:  # Patches differ far more than whole images do, so bf16 is safe for them.
        return _showing_whole_images(encoder)
    chose_bf16 = (encoder.runtime.precision, encoder.runtime.resolved_precision()) == (
        "auto",
        "bf16",
    )
    if reader and to_fit is not None and not stored and chose_bf16:
        reader.warm_up(encoder)  # The check must see the runtime that will be used.
        return in_safe_precision(encoder, sample.items(), to_fit.outputs)
    return encoder


def _refuse_picture_options(settings: EncoderSettings) -> None:
    if given := sorted(settings.given()):
        raise TauProbeError(f"{argument(given[0])} applies to images, not to features.")


def _of_probe(
    folder: str, settings: EncoderSettings, sample: ImageSample, to_fit: Request | None
) -> Encoder:
    """The backbone of a probe. A new one that is fitted on images may run it in another way."""
    saved = storage.read_backbone(folder)
    if saved is None:
        raise TauProbeError(f"The probe at {folder} was fitted on features: it has no backbone.")
    frozen = _of_saved(folder, replace(saved, spec=saved.spec.frozen), settings, sample, to_fit)
    frozen.spec, frozen.head = frozen.spec.with_head_of(saved.spec), saved.head
    return frozen


def _of_saved(
    folder: str,
    saved: storage.SavedBackbone,
    settings: EncoderSettings,
    sample: ImageSample,
    to_fit: Request | None,
) -> Encoder:
    require(
        settings.given() - PICTURE_OPTIONS <= {"backbone", "image_size"},
        "A probe as the backbone keeps its own weights and preprocessing.",
    )
    spec, usual, side = saved.spec, saved.spec.preprocessing, settings.image_size
    for_patches = to_fit is not None and PATCHES in to_fit.outputs
    leaves_patches = to_fit is not None and not for_patches and usual.mode == "area"
    backbone = None
    if leaves_patches or (side is not None and (side, side) != usual.size):
        backbone = _at_size(saved, side)
        spec = backbone.spec
    spec = _with_window(folder, _as_asked(spec, settings), sample, learn=to_fit is not None)

    runtime, cache = settings.runtime.for_probe(saved.precision), settings.cache
    was_int8 = saved.spec.graph is not None
    int8 = settings.precision == "int8" or (
        settings.precision == "auto" and was_int8 and not for_patches
    )
    if backbone is None and (to_fit is None or int8 == was_int8):
        return Encoder(spec, runtime, cache, bundle=saved.bundle, graph=saved.graph)
    in_floats = replace(runtime, precision="fp32") if int8 else runtime
    encoder = Encoder(spec.in_floats(), in_floats, cache, backbone=backbone, bundle=saved.bundle)
    if int8:
        backbone = encoder.backbone()
        backbone.spec = encoder.spec  # Its own would name the bundle's folder.
        encoder = quantised_encoder(backbone, sample.items(), settings.runtime, cache)
        encoder.bundle = saved.bundle
    return encoder


def _at_size(saved: storage.SavedBackbone, side: int | None) -> Backbone:
    """A probe's backbone for inputs of another side. None is its usual one."""
    spec, seen = saved.spec.in_floats(), saved.spec.preprocessing
    if saved.bundle is None and spec.name:
        backbone = loader.from_name(spec.title, spec.checkpoint, side)
        framed = backbone.spec.preprocessing.framed(seen.framing)
        preprocessing = replace(framed, window=seen.window, bands=seen.bands)
        backbone.spec = replace(backbone.spec, preprocessing=preprocessing)
        return backbone
    preprocessing = replace(seen.at(side).framed(seen.framing), multiple=1)
    spec = replace(spec, image_size=side or spec.image_size, preprocessing=preprocessing)
    backbone = loader.from_spec(spec, saved.bundle)
    found = backbone.spec
    backbone.spec = replace(
        spec, weights=found.weights, signature=found.signature, widths=found.widths
    )
    return backbone


def _with_window(
    folder: str, spec: BackboneSpec, sample: ImageSample, *, learn: bool
) -> BackboneSpec:
    """Only a new probe may learn a window: features for the old one must be made as its were."""
    preprocessing = spec.preprocessing
    if preprocessing.window is not None or not (window := sample.window(preprocessing.bands)):
        return spec
    if learn:
        return replace(spec, preprocessing=replace(preprocessing, window=window))
    warn(
        f"The probe at {folder} has no intensity window, so each image of more than 8 bits is "
        f"scaled by its own range. For a new probe, pass {argument('window', window)}."
    )
    return spec


def _new(
    settings: EncoderSettings,
    sample: ImageSample,
    of_stored: BackboneSpec | None,
    *,
    has_stored: bool,
) -> Encoder:
    _with_picture_options(Preprocessing(), settings)  # Find a mistake in them before a download.
    backbone = _load(settings)
    if not has_stored and (side := _side_for_boxes(backbone, settings, sample)):
        with suppress(TauProbeError):  # Some networks take one size alone.
            backbone = _load(replace(settings, image_size=side))
    preprocessing = backbone.spec.preprocessing
    # Features with no description are the user's own, made with the library's usual transform.
    keeps_framing = settings.preprocessing is not None or (has_stored and of_stored is None)
    if not keeps_framing:
        if of_stored is not None and not backbone.spec.differs_from(of_stored):
            preprocessing = of_stored.preprocessing  # New images must be seen as those were.
        else:
            preprocessing = preprocessing.framed(settings.resize or "squash")
    preprocessing = _with_picture_options(preprocessing, settings)
    if of_stored is None:
        if preprocessing.window is None:
            preprocessing = replace(preprocessing, window=sample.window(preprocessing.bands))
        elif settings.window is not None and sample.items() and not sample.deep:
            warn(
                f"{argument('window')} applies to images of more than 8 bits, and few or none of "
                "these have."
            )
    backbone.spec = replace(backbone.spec, preprocessing=preprocessing)
    if settings.precision == "int8":
        return quantised_encoder(backbone, sample.items(), settings.runtime, settings.cache)
    return Encoder(backbone.spec, settings.runtime, settings.cache, backbone=backbone)


def _side_for_boxes(
    backbone: Backbone, settings: EncoderSettings, sample: ImageSample
) -> int | None:
    """A smaller input than the backbone's own, where the data is boxes that fit in it."""
    is_as_published = backbone.spec.name and not settings.checkpoint  # Yours has its own size.
    if settings.image_size or not is_as_published or (usual := sample.usual_box_side()) is None:
        return None
    with suppress(TauProbeError):
        side = _CELLS_FOR_BOXES * backbone.patch_multiple
        if usual <= side < min(backbone.spec.preprocessing.size):
            return side
    return None


def _load(settings: EncoderSettings) -> Backbone:
    backbone, own = settings.backbone, settings.preprocessing
    if isinstance(backbone, nn.Module):
        require(
            settings.checkpoint is None,
            "Load the checkpoint into the module yourself, then pass it.",
        )
        preprocessing = own if own is None or isinstance(own, Preprocessing) else restated(own)
        return loader.from_module(backbone, settings.image_size, settings.layer, preprocessing)
    require(
        not (settings.layer or own),
        "`layer` and `preprocessing` apply to a module, not a named backbone.",
    )
    require(
        backbone or not settings.checkpoint,
        f"Name the checkpoint's architecture with {argument('backbone')}.",
    )
    name = os.fspath(backbone or loader.DEFAULT_BACKBONE)
    return loader.from_name(name, settings.checkpoint, settings.image_size)


def _as_asked(spec: BackboneSpec, settings: EncoderSettings) -> BackboneSpec:
    return replace(spec, preprocessing=_with_picture_options(spec.preprocessing, settings))


def _with_picture_options(preprocessing: Preprocessing, settings: EncoderSettings) -> Preprocessing:
    if settings.resize is not None and settings.resize != preprocessing.framing:
        preprocessing = preprocessing.framed(settings.resize)
    asked: dict[str, Any] = {"window": settings.window, "bands": settings.bands}
    return replace(preprocessing, **{name: v for name, v in asked.items() if v is not None})


def _sized_for_patches(settings: EncoderSettings, sample: ImageSample) -> EncoderSettings:
    require(
        settings.resize is None,
        f"Patch scorers see each image in its own shape, so they take no {argument('resize')}.",
    )
    require(settings.precision != "int8", "Patch scorers do not run in int8. Use bf16.")
    if settings.image_size or settings.preprocessing or _keeps_its_size(settings.probe_folder):
        return settings
    bands: Any = settings.bands
    usual = sample.usual_side(Preprocessing(bands=bands)) or _PATCH_SIDES[0][0]
    side = next((side for limit, side in _PATCH_SIDES if usual < limit), _LARGEST_PATCH_SIDE)
    return replace(settings, image_size=side)


def _keeps_its_size(folder: str | None) -> bool:
    """Whether a probe's own image size should serve for patches. Most are too coarse."""
    saved = storage.read_backbone(folder) if folder else None
    if saved is None:
        return False
    preprocessing = saved.spec.preprocessing
    if saved.spec.trained and preprocessing.mode != "area":
        warn(
            f"The weights at {folder} run at {preprocessing.size[0]} pixels, as they were trained. "
            f"{argument('image_size')} changes that."
        )
    return saved.spec.trained or preprocessing.mode == "area"


def _showing_whole_images(encoder: Encoder) -> Encoder:
    """The same network, on each whole image in its own aspect ratio, as patch scorers need."""
    backbone, usual = encoder.backbone(), encoder.spec.preprocessing
    whole = replace(usual, mode="area", resize=usual.size, multiple=backbone.patch_multiple)
    return Encoder(
        replace(encoder.spec, preprocessing=whole),
        encoder.runtime,
        encoder.cache_folder or False,
        backbone=backbone,
        bundle=encoder.bundle,
        graph=encoder.graph,
    )
