"""How a picture becomes a network's input. It is data, so it travels with the probe."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError
from tau_probe.data.decode import images
from tau_probe.data.decode.images import Content, Result

Resize = Literal["squash", "pad", "crop"]

MAX_SIDE = 4096  # a bound on memory
MAX_ASPECT = 16  # In mode `area`, a longer picture is squashed to this ratio.
_MODES = ("shortest", "longest", "squash", "area")
_CHANNELS = ("rgb", "bgr", "grey")
_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601-2, as in Pillow's mode L
_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}


class Span(NamedTuple):
    """One axis: resized to `length`, of which `start` to `stop` is kept, after `padding`."""

    length: int
    start: int
    stop: int
    padding: int


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `resize`, take the centre `size`, then normalise.

    The defaults are the usual ImageNet ones. Sizes are (height, width), or one number for both.

    Attributes:
        size: The network's input.
        resize: What the picture is resized to, before the centre `size` of it is taken.
        mode: How the picture meets `resize`: by its `shortest` side, by its `longest` with `fill`
            around it, or by a `squash` of both. With `area`, the whole picture keeps its shape
            at about the area of `size`, so the output's shape varies.
        interpolation: `nearest`, `bilinear`, `bicubic` or `lanczos`.
        mean: Subtracted from each channel, on a scale of 0 to 1.
        std: Then each channel is divided by this.
        fill: The colour of padding, from 0 to 255.
        multiple: In mode `area`, both sides are a multiple of this.
        window: The values shown as black and white, in images of more than 8 bits.
        bands: The one or three bands to show, counted from 1.
        channels: What the network takes: `rgb`, `bgr`, or one channel of `grey`. `mean` and `std`
            are in that order, and for `grey` each is averaged.

    Examples:
        >>> from PIL import Image
        >>> Preprocessing(224, 224, "squash")(Image.new("RGB", (640, 480))).shape
        (224, 224, 3)
    """

    size: tuple[int, int] = (224, 224)
    resize: tuple[int, int] = (256, 256)
    mode: str = "shortest"
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    fill: tuple[int, ...] = (0, 0, 0)
    round_crop: bool = True  # torchvision rounds an odd margin to even; transformers floors it
    multiple: int = 1
    window: tuple[float, float] | None = None
    bands: tuple[int, ...] | None = None
    channels: str = "rgb"

    def __post_init__(self) -> None:
        for name, kind, count in (
            ("size", int, 2),
            ("resize", int, 2),
            ("mean", float, 3),
            ("std", float, 3),
            ("fill", int, 3),
        ):
            values = np.broadcast_to(getattr(self, name), count)
            object.__setattr__(self, name, tuple(map(kind, values)))
        if not all(1 <= side <= MAX_SIDE for side in (*self.size, *self.resize, self.multiple)):
            raise TauProbeError(f"Image sizes must be between 1 and {MAX_SIDE} pixels.")
        if self.mode not in _MODES or self.interpolation not in _FILTERS:
            raise TauProbeError(f"Unsupported resizing: {self.mode}, {self.interpolation}.")
        if self.channels not in _CHANNELS:
            raise TauProbeError(f"`channels` must be rgb, bgr or grey, not {self.channels!r}.")
        if self.window is not None:
            object.__setattr__(self, "window", checked_window(self.window))
        if self.bands is not None:
            object.__setattr__(self, "bands", checked_bands(self.bands))

    def at(self, side: int | None) -> "Preprocessing":
        """The same crop fraction at another input size."""
        if side is None:
            return self
        height, width = (r * side // s for r, s in zip(self.resize, self.size, strict=True))
        return replace(self, size=(side, side), resize=(height, width))

    def framed(self, resize: Resize) -> "Preprocessing":
        """The same, but showing the network the whole picture squashed or padded, or its centre."""
        if check_resize(resize) == "crop":
            return replace(self, mode="shortest")
        return replace(self, resize=self.size, mode="squash" if resize == "squash" else "longest")

    @property
    def framing(self) -> Resize:
        """The word for `mode` that `framed` and the `resize` option take."""
        if self.mode == "shortest" or self.resize != self.size:
            return "crop"
        return "pad" if self.mode == "longest" else "squash"

    @property
    def mean_and_std(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """One value of each for every channel that the network takes."""
        if self.channels == "grey":
            return (sum(self.mean) / 3,), (sum(self.std) / 3,)
        return self.mean, self.std

    def in_channels(self, planes: Tensor) -> Tensor:
        """RGB floats [N, 3, H, W], as the channels that the network takes."""
        if self.channels == "grey":
            red, green, blue = planes.split(1, dim=1)
            return _LUMA[0] * red + _LUMA[1] * green + _LUMA[2] * blue
        return planes.flip(1) if self.channels == "bgr" else planes

    def normalised(self, planes: Tensor) -> Tensor:
        """RGB floats [N, 3, H, W] from 0 to 1, as the network's input."""
        mean, std = (planes.new_tensor(values)[:, None, None] for values in self.mean_and_std)
        return (self.in_channels(planes) - mean) / std

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        """The height and width that a picture comes out at: `size`, except in mode `area`."""
        if self.mode != "area":
            return self.size
        area = self.size[0] * self.size[1]
        ratio = min(max(height / width, 1 / MAX_ASPECT), MAX_ASPECT)
        sides = math.sqrt(area * ratio), math.sqrt(area / ratio)
        tall, wide = (max(1, math.floor(side / self.multiple + 0.5)) for side in sides)
        return tall * self.multiple, wide * self.multiple

    def pixels(self, content: Content) -> np.ndarray:
        """A file's bytes, or a PIL image, as uint8 [height, width, 3] for the network."""
        return self.decode(content, self, max(self.resize))

    def decode(
        self, content: Content, shrink: Callable[[Image.Image], Result], side: int | None = None
    ) -> Result:
        """`shrink` of the RGB picture that `window` and `bands` give, before any resizing.

        With `side`, a large photo may arrive reduced to no less than twice that each way.
        """
        trim = self.mode != "area"  # That mode's maps must line up with the file's own pixels.
        return images.decode(content, shrink, side, window=self.window, bands=self.bands, trim=trim)

    @property
    def rounding(self) -> float:
        """Added before flooring the resized sides, to match each library's own transform."""
        return 0.0 if self.mode == "shortest" and self.resize[0] == self.resize[1] else 0.5

    @property
    def filter(self) -> Image.Resampling:
        return _FILTERS[self.interpolation]

    def __call__(self, image: Image.Image) -> np.ndarray:
        """An RGB picture as uint8 [height, width, 3]."""
        rows, columns = self.spans(image.height, image.width)
        # Resizing only the part that is kept bounds memory, however thin the picture is.
        box = (
            columns.start * image.width / columns.length,
            rows.start * image.height / rows.length,
            columns.stop * image.width / columns.length,
            rows.stop * image.height / rows.length,
        )
        kept = image.resize(
            (columns.stop - columns.start, rows.stop - rows.start), self.filter, box
        )
        if self.mode != "area" and kept.size != self.size[::-1]:
            canvas = Image.new("RGB", self.size[::-1], self.fill)
            canvas.paste(kept, (columns.padding, rows.padding))
            kept = canvas
        return np.asarray(kept)

    def spans(self, height: int, width: int) -> tuple[Span, Span]:
        """How a picture's rows, and its columns, are resized, cropped and padded."""
        wanted = self.output_size(height, width)
        resized = wanted if self.mode == "area" else self._resized(height, width)
        return self._span(resized[0], wanted[0]), self._span(resized[1], wanted[1])

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if self.mode == "squash":
            return self.resize
        is_wide = height * self.resize[1] <= width * self.resize[0]
        by_height = is_wide == (self.mode == "shortest")
        target, side = (self.resize[0], height) if by_height else (self.resize[1], width)
        return (
            max(1, int(height * target / side + self.rounding)),
            max(1, int(width * target / side + self.rounding)),
        )

    def _span(self, length: int, wanted: int) -> Span:
        if length <= wanted:
            return Span(length, 0, length, (wanted - length) // 2)
        start = round((length - wanted) / 2) if self.round_crop else (length - wanted) // 2
        return Span(length, start, start + wanted, 0)


def network_view(settings: Preprocessing, image: Image.Image) -> np.ndarray:
    """A picture as floats [H, W, C] from 0 to 255, to compare with a library's own transform."""
    planes = torch.tensor(settings(image)).permute(2, 0, 1)[None].float()
    return settings.in_channels(planes)[0].permute(1, 2, 0).numpy()


def check_resize(resize: Resize) -> Resize:
    if resize not in get_args(Resize):
        raise TauProbeError(f"{argument('resize')} must be squash, pad or crop, not {resize!r}.")
    return resize


def checked_window(window: object) -> tuple[float, float]:
    ends = _numbers(window)
    if len(ends) != 2 or not ends[0] < ends[1]:
        raise TauProbeError(
            f"{argument('window')} takes a low and a high value, as in "
            f"{argument('window', (0, 4095))}, not {window!r}."
        )
    return ends[0], ends[1]


def checked_bands(bands: object) -> tuple[int, ...]:
    numbers = _numbers(bands)
    if len(numbers) not in (1, 3) or not all(n >= 1 and n.is_integer() for n in numbers):
        raise TauProbeError(
            f"{argument('bands')} takes one or three bands, counted from 1, as in "
            f"{argument('bands', (3, 2, 1))}, not {bands!r}."
        )
    return tuple(map(int, numbers))


def _numbers(given: object) -> list[float]:
    """From a sequence, one number, or text with commas. Empty if any is not a finite number."""
    try:
        values = np.array(given.split(",") if isinstance(given, str) else given, float).ravel()
    except (TypeError, ValueError):
        return []
    return values.tolist() if np.isfinite(values).all() else []
