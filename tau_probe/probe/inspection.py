"""Setting a probe up to inspect: its scorer, and the whole image in its own shape."""

from contextlib import suppress
from dataclasses import replace
from statistics import median
from typing import Unpack

from torch.nn import functional as F

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.errors import ImageError, require, warn
from tau_probe.data.fetch import read_content
from tau_probe.detect.detector import Detector
from tau_probe.detect.scorers import SCORERS, Inspection, ScorerChoice
from tau_probe.encode.encoder import Encoder
from tau_probe.encode.reader import Reader
from . import storage
from .encoder_options import EncoderOptions, choose_encoder, probe_folder

_ALIKE = 0.55  # the mean correlation of two images' features
_IMAGES_SAMPLED = 9
# The input's side, by the side of a square with the images' area. Every usual patch divides each.
_SIDES = ((160, 224), (1100, 448))
_LARGEST_SIDE = 672


def inspecting(scorer: ScorerChoice) -> ScorerChoice:
    """`inspect` first, in place of the default scorer or before the chosen ones."""
    chosen = [] if scorer == "auto" else SCORERS.build_all(scorer)
    own = [each for each in chosen if isinstance(each, Inspection)]
    return [*(own or [Inspection()]), *(each for each in chosen if each not in own)]


def inspection_advice(detector: Detector, encoder: Encoder | None) -> str:
    """For unlabelled images that all show nearly the same, as a production line's do."""
    features = detector.model.fitted_images.sample.features
    if encoder is None or len(detector.classes) > 1 or detector.model.locates or len(features) < 2:
        return ""
    # Correlations, since the features of a ReLU network all lie in one orthant anyway.
    total = F.normalize(features - features.mean(1, keepdim=True)).sum(0)
    count = len(features)
    if (total.square().sum() - count) / (count * (count - 1)) < _ALIKE:
        return ""
    return (
        "These images look much alike. If what may be wrong with one is small, or a part of it, "
        "fit with --inspect: it examines every patch, and shows where to look."
    )


def patch_encoder(reader: Reader, **options: Unpack[EncoderOptions]) -> Encoder | None:
    if not reader.sources():
        return choose_encoder(reader, **options)
    require(
        options.get("resize") is None,
        "Patch scorers see the whole image in its own shape, so they take no --resize.",
    )
    require(options.get("precision") != "int8", "Patch scorers do not run in int8. Use bf16.")
    options = _resizable(options)
    sized = options.get("image_size") or options.get("preprocessing")
    if not sized and not probe_folder(options.get("backbone")):
        options["image_size"] = side_for(reader, Preprocessing(bands=options.get("bands")))  # type: ignore[arg-type]
    encoder = choose_encoder(reader, **options)
    assert encoder is not None
    backbone, settings = encoder.backbone(), encoder.spec.preprocessing
    whole = replace(settings, mode="area", resize=settings.size, multiple=backbone.patch_multiple)
    encoder.spec = backbone.spec = replace(encoder.spec, preprocessing=whole)
    return encoder


def _resizable(options: EncoderOptions) -> EncoderOptions:
    """A probe lent as the backbone keeps its size, which is too coarse: name its model instead."""
    folder = probe_folder(options.get("backbone"))
    saved = storage.read_backbone(folder) if folder else None
    if saved is None or saved.spec.preprocessing.mode == "area":
        return options
    spec, settings = saved.spec, saved.spec.preprocessing
    if saved.bundle or not spec.name:
        warn(
            f"The probe at {folder} holds its own weights, which run at {settings.size[0]} pixels."
        )
        return options
    return options | {
        "backbone": spec.title,
        "checkpoint": spec.checkpoint,
        "window": options.get("window") or settings.window,
        "bands": options.get("bands") or settings.bands,
    }


def side_for(reader: Reader, settings: Preprocessing) -> int:
    sides = []
    for source in reader.sources():
        for item in source.sample(_IMAGES_SAMPLED, lambda _: False):
            with suppress(ImageError):  # The embedding pass reports it.
                width, height = settings.decode(read_content(item), lambda image: image.size)
                sides.append((width * height) ** 0.5)
    usual = median(sides or [_SIDES[0][0]])
    return next((side for below, side in _SIDES if usual < below), _LARGEST_SIDE)
