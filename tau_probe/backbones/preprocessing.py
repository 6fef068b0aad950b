"""How a picture becomes a network's input. It is data, so it travels with the probe."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from tau_probe.core.errors import TauProbeError

MAX_SIDE = 4096
_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `resize`, take the centre `size`, then normalise. Sizes are (height, width).

    `mode` says how the picture meets `resize`: by its `shortest` side, by its `longest` with
    `fill` around it, or by a `squash` of both. The defaults are the usual ImageNet ones.
    """

    size: tuple[int, int] = (224, 224)
    resize: tuple[int, int] = (256, 256)
    mode: str = "shortest"
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    fill: tuple[int, ...] = (0, 0, 0)
    round_crop: bool = True  # torchvision rounds an odd margin to even; transformers floors it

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
        if not all(1 <= side <= MAX_SIDE for side in (*self.size, *self.resize)):
            raise TauProbeError(f"Image sizes must be between 1 and {MAX_SIDE} pixels.")
        if self.mode not in ("shortest", "longest", "squash") or self.interpolation not in _FILTERS:
            raise TauProbeError(f"Unsupported resizing: {self.mode}, {self.interpolation}.")

    def at(self, side: int | None) -> "Preprocessing":
        """The same crop fraction at another input size."""
        if side is None:
            return self
        height, width = (r * side // s for r, s in zip(self.resize, self.size, strict=True))
        return replace(self, size=(side, side), resize=(height, width))

    @property
    def rounding(self) -> float:
        """Added before flooring the resized sides, to match each library's own transform."""
        return 0.0 if self.mode == "shortest" and self.resize[0] == self.resize[1] else 0.5

    @property
    def filter(self) -> Image.Resampling:
        return _FILTERS[self.interpolation]

    def __call__(self, image: Image.Image) -> np.ndarray:
        """An RGB picture as uint8 [height, width, 3]."""
        height, width = self._resized(image.height, image.width)
        top, bottom, above = self._window(height, self.size[0])
        left, right, beside = self._window(width, self.size[1])
        # Resizing only the window that is kept bounds memory, however thin the picture is.
        box = (
            left * image.width / width,
            top * image.height / height,
            right * image.width / width,
            bottom * image.height / height,
        )
        window = image.resize((right - left, bottom - top), self.filter, box)
        if window.size != self.size[::-1]:
            canvas = Image.new("RGB", self.size[::-1], self.fill)
            canvas.paste(window, (beside, above))
            window = canvas
        return np.asarray(window)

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

    def _window(self, length: int, wanted: int) -> tuple[int, int, int]:
        """Where the kept span starts and ends, and how much padding comes before it."""
        if length <= wanted:
            return 0, length, (wanted - length) // 2
        start = round((length - wanted) / 2) if self.round_crop else (length - wanted) // 2
        return start, start + wanted, 0
