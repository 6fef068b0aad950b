"""When each frame of a video is shown, from its packets alone, and which frames to sample."""

import os
import re
from array import array
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tau_probe.core.errors import ImageError, brief
from .extras import library
from .orientation import Size

MAX_FRAMES = 10_000_000  # a bound on memory: over three days at 30 frames a second

_SUFFIX = re.compile(r"\.(mp4|m4v|mov|mkv|webm|avi|wmv|flv|mpe?g|m2ts|mts|ts|3gp|ogv|mxf)$", re.I)
# FFmpeg's other formats include playlists, which would make it open other files and URLs.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,asf,flv,mpeg,mpegts,ogg,mxf,h264,hevc"}
_TRANSPORT_PACKET = 188  # bytes, of which the first is always "G"
_MOST_SECONDS_MISSING = 1.0  # A file that ends earlier than it says by more than this is cut off.
_NO_STAMP = -(1 << 63)
_CUT_OFF = "the video is cut off here"


def is_video(path: str) -> bool:
    """By its name. Only `.ts` is looked into, as TypeScript has that suffix too."""
    if not path.lower().endswith(".ts"):
        return _SUFFIX.search(path) is not None
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(3 * _TRANSPORT_PACKET)[::_TRANSPORT_PACKET] == b"GGG"
    return False


def open_video(path: str) -> Any:
    av = library("av", "video", "Video")
    try:
        # With `file:`, no name can pass for another protocol.
        return av.open(f"file:{path}", container_options=_OPTIONS, metadata_errors="ignore")
    except av.FFmpegError as error:
        raise ImageError(f"damaged, cut off or not a video: {brief(error)}") from error


def picture_stream(container: Any) -> Any:
    if (stream := container.streams.best("video")) is None or stream.codec_context is None:
        raise ImageError("the file holds no video that can be decoded")
    return stream


@dataclass(frozen=True, eq=False)
class VideoIndex:
    """Frames are numbered from 0, in the order that they are shown.

    Attributes:
        times: Each frame's seconds since the first.
        stamps: Each frame's timestamp, in the stream's own unit. None where the file has none that
            tell its frames apart. They are then counted from the start, at the stated rate.
        key_frames: The numbers of the frames that decoding can start from.
        damage: Why there is no frame after the last, if there should be.
        is_deep: Whether it is grey and of more than 8 bits, as a thermal camera's is.
    """

    times: np.ndarray
    stamps: np.ndarray | None
    key_frames: np.ndarray
    damage: str
    size: Size
    is_deep: bool

    @classmethod
    def of(cls, path: str) -> "VideoIndex":
        with closing(open_video(path)) as container:
            stream = picture_stream(container)
            packets = _Packets(container, stream)
            codec = stream.codec_context
            damage = packets.damage or (_CUT_OFF if _ends_early(container, stream, packets) else "")
            if _orders_its_frames(container, stream, packets):
                stamps = np.sort(packets.shown)
                if damage:  # A frame that is lost may be shown before the last ones that came.
                    stamps = stamps[stamps <= packets.last_decoded]
                times = (stamps - stamps[:1]) * float(stream.time_base)
                keys = np.searchsorted(stamps, np.sort(packets.keys))
            else:
                times = np.arange(len(packets.shown)) / float(stream.guessed_rate or 25)
                stamps, keys = None, np.zeros(1, np.int64)
            if not len(times) or codec.format is None:
                raise ImageError("damaged or cut off: the video has no frames")
            parts = codec.format.components
            is_deep = len(parts) == 1 and parts[0].bits > 8
            return cls(times, stamps, keys, damage, (codec.width, codec.height), is_deep)

    def __len__(self) -> int:
        return len(self.times)

    def number_at(self, stamp: int | None) -> int | None:
        """None for a frame that is never shown, such as one that an edit has cut."""
        if stamp is None or self.stamps is None:
            return None
        number = int(np.searchsorted(self.stamps, stamp))
        return number if number < len(self) and self.stamps[number] == stamp else None

    def sampled(self, fps: float) -> list[int]:
        """The first frame in each 1 / `fps` of a second. None is repeated where there is a gap."""
        steps = np.diff(self.times)
        # Timestamps are rounded, often to milliseconds, so a frame may be a little early.
        if not len(steps) or steps.min() * fps > 0.9:
            return list(range(len(self)))
        slack = min(np.median(steps), 1 / fps) / 4
        return np.unique(np.floor((self.times + slack) * fps), return_index=True)[1].tolist()


class _Packets:
    """One pass over a stream, with nothing decoded."""

    def __init__(self, container: Any, stream: Any) -> None:
        from av.error import FFmpegError

        self.shown, self.keys = array("q"), array("q")  # the timestamps, in the file's order
        self.count, self.damage = 0, ""
        self.last_decoded, self.runs_forward = _NO_STAMP, True
        try:
            for packet in container.demux(stream):
                if packet.size:
                    self._add(packet)
        except FFmpegError as error:
            self.damage = f"damaged video: {brief(error)}"

    def _add(self, packet: Any) -> None:
        if self.count >= MAX_FRAMES:
            raise ImageError(f"over the limit of {MAX_FRAMES:,} frames a video")
        self.count += 1
        self.damage = _CUT_OFF if packet.is_corrupt else ""  # It counts only for the last packet.
        if packet.dts is not None and not packet.is_corrupt:
            self.runs_forward &= packet.dts >= self.last_decoded
            self.last_decoded = packet.dts
        stamp = _NO_STAMP if packet.pts is None else packet.pts
        if packet.is_keyframe:
            self.keys.append(stamp)
        # A recording may begin between key frames, and an edit may hide its first frames.
        if self.keys and not packet.is_discard:
            self.shown.append(stamp)


def _orders_its_frames(container: Any, stream: Any, packets: _Packets) -> bool:
    """AVI stores the order of decoding alone, which B-frames are not shown in."""
    if container.format.name == "avi" and stream.codec_context.has_b_frames:
        return False
    stamps = np.asarray(packets.shown)
    are_distinct = len(np.unique(stamps)) == len(stamps) and _NO_STAMP not in stamps
    return are_distinct and packets.runs_forward


def _ends_early(container: Any, stream: Any, packets: _Packets) -> bool:
    if container.format.name.startswith("mov"):  # Its table lists every packet.
        return bool(stream.index_entries) and packets.count < len(stream.index_entries)
    if not packets.shown or stream.time_base is None:
        return False
    reached = max(packets.shown) * stream.time_base + 1 / (stream.guessed_rate or 1)
    return _stated_end(container, stream) - reached > _MOST_SECONDS_MISSING


def _stated_end(container: Any, stream: Any) -> float:
    """In seconds, or 0. The container's own duration would be the sound's, if that is longer."""
    if container.format.name == "avi":
        return float(stream.frames * stream.time_base)
    if found := re.fullmatch(r"(\d+):(\d+):([\d.]+)", stream.metadata.get("DURATION", "")):
        return 3600 * int(found[1]) + 60 * int(found[2]) + float(found[3])
    return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0
