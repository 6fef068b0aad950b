"""Hugging Face image processors, translated to a Preprocessing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from tau_probe.backbones.preprocessing import Preprocessing, network_view
from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError

_MEAN_PIXEL_TOLERANCE = 0.02  # of the full scale; resampling libraries differ by less
_CONVNEXT_SQUASHES_FROM = 384  # pixels; below this, its processor crops


def preprocessing_of(source: str, revision: str | None, *, grey: bool) -> Preprocessing:
    import transformers

    with quiet():
        try:
            processor = transformers.AutoImageProcessor.from_pretrained(
                source, revision=revision or "main", trust_remote_code=False
            )
        except OSError as error:
            raise TauProbeError(
                f"{source} has no image processor that loads. Save it beside the model, with "
                "processor.save_pretrained. Or name the model that it was fine-tuned from, and "
                f"give this one as {argument('checkpoint')}. Or pass the module and "
                "`preprocessing=` in Python."
            ) from error
        return _translate(processor, grey=grey)


def _translate(processor: Any, *, grey: bool) -> Preprocessing:
    """Read the processor's settings, and check the result against the processor itself."""
    settings = processor.to_dict()
    wanted, fraction = settings["size"], settings.get("crop_pct")
    shortest = wanted.get("shortest_edge")
    resize = size = (shortest, shortest) if shortest else (wanted["height"], wanted["width"])
    if shortest and fraction and shortest < _CONVNEXT_SQUASHES_FROM:
        resize = (int(shortest / fraction),) * 2
    elif fraction:
        shortest = None
    elif settings.get("do_center_crop"):
        size = (settings["crop_size"]["height"], settings["crop_size"]["width"])
    normalises = settings.get("do_normalize")
    colours = "bgr" if settings.get("do_flip_channel_order") else "rgb"
    preprocessing = Preprocessing(
        size=size,
        resize=resize,
        mode="shortest" if shortest else "squash",
        interpolation=Image.Resampling(settings["resample"]).name.lower(),
        mean=settings["image_mean"] if normalises else (0,),
        std=settings["image_std"] if normalises else (1,),
        round_crop=False,
        channels="grey" if grey else colours,
    )
    blotches = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    pattern = Image.fromarray(blotches).resize((400, 300), Image.Resampling.BICUBIC)
    given = pattern.convert("L") if grey else pattern
    theirs = processor(given, return_tensors="np")["pixel_values"][0].transpose(1, 2, 0)
    mean, std = preprocessing.mean_and_std
    theirs = theirs * std + mean
    ours = network_view(preprocessing, pattern) / 255
    if ours.shape != theirs.shape or np.abs(ours - theirs).mean() > _MEAN_PIXEL_TOLERANCE:
        raise TauProbeError(
            f"{type(processor).__name__} does more than resize, crop and normalise, which is not "
            "supported. Use the model's timm version, if it has one."
        )
    return preprocessing


@contextmanager
def quiet() -> Iterator[None]:
    """Hide transformers' logs and progress bars during the block."""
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
