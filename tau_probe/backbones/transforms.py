"""A torchvision transform, translated to a `Preprocessing` so that a probe can store it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from tau_probe.core.errors import TauProbeError, brief
from .preprocessing import Preprocessing, network_view

# They change the type or the scale to 0..1, which the check against the transform confirms.
_CONVERSIONS = {
    *("ToTensor", "MaybeToTensor", "PILToTensor", "ToImage", "ToPILImage", "ToPureTensor"),
    *("ToDtype", "ConvertImageDtype", "RGB", "MaybeConvertMode", "Identity"),
}
_CHECKED_SIZES = ((400, 300), (211, 523), (90, 90))  # wide, tall and small
# The differences allowed, in levels of 255, as libraries round differently.
_MAX_MEAN_DIFFERENCE = 1.0
_MAX_PIXEL_DIFFERENCE = 24
_REMEDY = "Pass the transform that you evaluate with, or a Preprocessing."


def restated(transform: Callable[..., Any]) -> Preprocessing:
    """The same `Preprocessing`. Any step but a resize, centre crop or normalisation is refused."""
    settings: dict[str, Any] = {"mean": 0, "std": 1}
    for step in _steps(transform):
        settings |= _settings(step)
    if "resize" not in settings:
        raise TauProbeError(f"The transform has no Resize, so no input size. {_REMEDY}")
    if "size" not in settings and settings["mode"] == "shortest":
        raise TauProbeError(
            "The transform resizes the shorter side and does not crop, so its output's shape "
            "varies. Use Resize((height, width)), or add a CenterCrop."
        )
    preprocessing = Preprocessing(**{"size": settings["resize"], **settings})
    for size in _CHECKED_SIZES:
        _check(preprocessing, transform, size)
    return preprocessing


def _steps(transform: Any) -> Iterator[Any]:
    if type(transform).__name__ == "Compose" or isinstance(transform, nn.Sequential):
        for step in getattr(transform, "transforms", transform):
            yield from _steps(step)
    else:
        yield transform


def _settings(step: Any) -> dict[str, Any]:
    name = type(step).__name__
    if name == "Resize" and step.size is not None and not step.max_size:
        return _resizing(step.size, step.interpolation)
    if name == "CenterCrop":
        return {"size": step.size}
    if name == "Grayscale" and step.num_output_channels == 1:
        return {"channels": "grey"}
    if name == "Normalize":
        return {"mean": np.ravel(step.mean), "std": np.ravel(step.std)}
    if name == "ImageClassification":  # what `weights.transforms()` gives
        own = {"size": step.crop_size, "mean": step.mean, "std": step.std}
        return _resizing(step.resize_size, step.interpolation) | own
    if name in _CONVERSIONS or getattr(step, "__name__", "").endswith("to_rgb"):
        return {}
    raise TauProbeError(
        f"The transform's step {getattr(step, '__name__', name)} cannot be stored with a probe, "
        f"which can only resize, crop the centre and normalise. {_REMEDY}"
    )


def _resizing(size: Any, interpolation: Any) -> dict[str, Any]:
    if isinstance(interpolation, int):
        interpolation = Image.Resampling(interpolation).name.lower()
    return {
        "resize": size,
        "mode": "shortest" if np.size(size) == 1 else "squash",
        "interpolation": getattr(interpolation, "value", interpolation).removesuffix("-exact"),
    }


def _check(ours: Preprocessing, transform: Callable[..., Any], size: tuple[int, int]) -> None:
    """Refuse the transform unless it gives what `ours` does, on a random picture of `size`."""
    random = np.random.default_rng(0)
    blotches = Image.fromarray(random.integers(30, 226, (9, 12, 3), dtype=np.uint8))
    grain = random.integers(-30, 31, (*size[::-1], 3))  # Noise reveals a lack of antialiasing.
    values = np.asarray(blotches.resize(size, Image.Resampling.BILINEAR)) + grain
    pattern = Image.fromarray(values.clip(0, 255).astype(np.uint8))
    theirs = _applied(transform, pattern).permute(1, 2, 0).numpy()
    expected, (mean, std) = network_view(ours, pattern), ours.mean_and_std
    if theirs.shape == expected.shape:
        difference = np.abs(255 * (theirs * std + mean) - expected)
        if difference.mean() <= _MAX_MEAN_DIFFERENCE and difference.max() <= _MAX_PIXEL_DIFFERENCE:
            return
    raise TauProbeError(
        "The transform does not give what its Resize, CenterCrop and Normalize would, in that "
        f"order, with antialiasing and on pixels from 0 to 1, so it cannot be stored. {_REMEDY}"
    )


def _applied(transform: Callable[..., Any], picture: Image.Image) -> Tensor:
    """On a PIL image; or, if it is written for tensors, on one as `decode_image` gives it."""
    planes = torch.from_numpy(np.array(picture)).permute(2, 0, 1)
    problem = "it gives no tensor of floats"
    for image in (picture, planes, planes / 255):
        try:
            output = transform(image)
        except (TypeError, ValueError, RuntimeError) as error:
            problem = brief(error)
        else:
            if isinstance(output, Tensor) and output.is_floating_point() and output.ndim == 3:
                return output.float()
    raise TauProbeError(f"The transform does not run on an image: {problem}. {_REMEDY}")
