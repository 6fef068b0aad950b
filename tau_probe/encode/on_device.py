"""Resizing decoded pictures on a GPU, which Pillow on the host could not keep fed."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from tau_probe.backbones.preprocessing import Preprocessing, Span

Pixels = np.ndarray | Tensor  # uint8 [H, W, 3]

_MAX_PIXELS = 4_000_000  # Each decoding thread holds one picture on the device, in floats.


class DeviceResizer:
    """Each thread works in a CUDA stream of its own, so its copies overlap the network's pass."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        self._preprocessing, self._device = preprocessing, device
        self._thread = threading.local()

    def __call__(self, image: Image.Image) -> Pixels:
        """`preprocessing(image)` to within a level, to be passed to `stack` by the same thread."""
        settings = self._preprocessing
        rows, columns = settings.spans(image.height, image.width)
        if not self._suits(image, rows, columns):
            return settings(image)
        # For want of memory, the picture must not pass for an unreadable one.
        with suppress(torch.OutOfMemoryError), self._own_stream():
            planes = self._sent(np.array(image)).permute(2, 0, 1)[None].float()
            # Pillow rounds and clips after each axis, and scores would show the difference.
            for size in ((image.height, columns.length), (rows.length, columns.length)):
                planes = functional.interpolate(
                    planes, size, mode=settings.interpolation, antialias=True
                )
                planes = planes.add_(0.5).floor_().clamp_(0, 255)
            kept = planes[0, :, rows.start : rows.stop, columns.start : columns.stop]
            kept = kept.permute(1, 2, 0).to(torch.uint8)
            size = settings.output_size(image.height, image.width)
            if kept.shape[:2] == size:
                return kept
            canvas = self._sent(np.array(settings.fill, np.uint8)).repeat(*size, 1)
            canvas[rows.padding :, columns.padding :][: kept.shape[0], : kept.shape[1]] = kept
            return canvas
        return settings(image)

    def stack(self, pictures: Sequence[Pixels]) -> Tensor:
        """[N, H, W, 3], which any stream may read; on the host if the device has no room."""
        with self._own_stream():
            try:
                stacked = torch.stack(
                    [p if isinstance(p, Tensor) else self._sent(np.array(p)) for p in pictures]
                )
            except torch.OutOfMemoryError:
                on_host = [p.cpu().numpy() if isinstance(p, Tensor) else p for p in pictures]
                stacked = torch.from_numpy(np.stack(on_host))
        if self._device.type == "cuda":
            self._thread.stream.synchronize()
        return stacked

    def _suits(self, image: Image.Image, rows: Span, columns: Span) -> bool:
        # Where the height shrinks most, Pillow's versions differ in which axis they take first.
        lost_rows = image.height - (rows.stop - rows.start)
        return (
            lost_rows <= max(0, image.width - (columns.stop - columns.start))
            and self._preprocessing.interpolation in ("bilinear", "bicubic")
            and max(image.height, rows.length) * max(image.width, columns.length) <= _MAX_PIXELS
            and columns.length > 1  # torch resizes a single column wrongly.
        )

    def _own_stream(self) -> AbstractContextManager[object]:
        if self._device.type != "cuda":
            return nullcontext()
        if not hasattr(self._thread, "stream"):
            self._thread.stream = torch.cuda.Stream(self._device)
        return torch.cuda.stream(self._thread.stream)

    def _sent(self, pixels: np.ndarray) -> Tensor:
        """From pinned memory, so that the thread goes on decoding while the copy is made."""
        host = torch.from_numpy(pixels)
        if self._device.type != "cuda":
            return host.to(self._device)
        return host.pin_memory().to(self._device, non_blocking=True)
