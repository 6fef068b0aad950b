"""Decoding any frame of a video, through PyAV."""

import threading
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any

import numpy as np
from PIL import Image

from tau_probe.core.errors import ImageError
from .orientation import orientation_of_matrix, upright
from .raster import Raster, Undecoded
from .video_index import VideoIndex, open_video, picture_stream

_own = threading.local()  # Each thread keeps its place in one video, so that it seldom seeks.


class Video:
    """A local file's frames, numbered in the order that they are shown. Threads may share it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.index = VideoIndex.of(path)
        self._orientation: int | None = None

    def page(self, number: int, side: int | None = None) -> Undecoded:
        """A large frame is converted at a reduced size that leaves twice `side` pixels each way."""
        index = self.index
        if number >= len(index):
            raise ImageError(
                index.damage or f"no frame {number}: the video has {len(index):,}, counted from 0"
            )
        return Undecoded(*index.size, lambda: self._picture(number, side), index.is_deep)

    def _picture(self, number: int, side: int | None) -> Image.Image | Raster:
        cursor = vars(_own).pop("cursor", None)  # After a failure, it is not used again.
        if cursor is None or cursor.video is not self:
            cursor = _Cursor(self)
        frame = cursor.frame(number)
        _own.cursor = cursor
        if self._orientation is None:
            self._orientation = _orientation_of(frame)
        if self.index.is_deep:
            raster = Raster.of(frame.to_ndarray(format="gray16le"))
            raster.orientation = self._orientation
            return raster
        shrink = max(min(frame.width, frame.height) // (2 * side), 1) if side else 1
        converted = cursor.converter.reformat(
            frame, frame.width // shrink, frame.height // shrink, "rgb24", interpolation="AREA"
        )
        return upright(Image.fromarray(converted.to_ndarray()), self._orientation)


@dataclass
class _Goal:
    """The frame that a decoder is heading for."""

    number: int = 0


class _Cursor:
    """One decoder. It goes on from its last frame, or from a key frame if that is nearer."""

    def __init__(self, video: Video) -> None:
        from av.video.reformatter import VideoReformatter

        self.video, self.converter, self._goal = video, VideoReformatter(), _Goal()
        self._frames: Iterator[tuple[int, Any]] = iter(())
        self._last: tuple[int, Any] | None = None

    def frame(self, number: int) -> Any:
        self._goal.number = number
        keys = self.video.index.key_frames
        nearest_first = [*keys[: np.searchsorted(keys, number, "right")][:-3:-1].tolist(), 0]
        if self._last is None or not nearest_first[0] - 1 <= self._last[0] <= number:
            for key in nearest_first:  # Some containers seek past their mark.
                self._frames = _decoded(self.video, key, self._goal)
                self._last = next(self._frames, None)
                if self._last is not None and self._last[0] <= number:
                    break
        while self._last is not None and self._last[0] < number:
            self._last = next(self._frames, None)
        if self._last is None or self._last[0] != number or self._last[1] is None:
            raise ImageError("damaged video: this frame cannot be decoded")
        return self._last[1]


def _decoded(video: Video, key: int, goal: _Goal) -> Iterator[tuple[int, Any]]:
    """The numbered frames from a key frame on. They are None from any damage to the next one."""
    from av.error import InvalidDataError

    stamps = video.index.stamps
    with closing(open_video(video.path)) as container:
        stream = picture_stream(container)
        if key and stamps is not None:
            container.seek(int(stamps[key]), stream=stream)
        count, is_damaged = 0, False
        for packet in dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream)):
            if stamps is not None:
                # A frame that is passed over need not be decoded, unless another builds on it.
                is_passed = packet.pts is not None and packet.pts < stamps[goal.number]
                stream.codec_context.skip_frame = "NONREF" if is_passed else "DEFAULT"
            try:
                frames = packet.decode()
            except InvalidDataError:
                frames, is_damaged = [], True
            for frame in frames:
                is_damaged = frame.is_corrupt or (is_damaged and not frame.key_frame)
                number = count if stamps is None else video.index.number_at(frame.pts)
                count += 1
                if number is not None:
                    yield number, None if is_damaged else frame


def _orientation_of(frame: Any) -> int:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
    return orientation_of_matrix(a, b, c, d)
