"""A video as rows, one for each sampled frame."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tau_probe.core.arguments import argument
from tau_probe.core.errors import ImageError, brief, require
from tau_probe.core.files import file_hash
from tau_probe.core.image_ref import SEPARATOR, ImageRef
from tau_probe.core.rows import TIME
from .decode.images import Page
from .decode.video import Video
from .decode.video_index import is_video
from .items import Item
from .open_files import OpenFiles, key_of
from .stacks import part_of

DEFAULT_FPS = 2.0  # Anything that is in view for half a second is seen.

_BYTES_A_FRAME = 16  # of a video's index
_videos = OpenFiles[Video](1024, lambda video: _BYTES_A_FRAME * len(video.index))
_hashes = OpenFiles[str](1024, len)


def checked_fps(fps: float | None) -> float:
    require(fps is None or fps > 0, f"{argument('fps')} must be above 0, not {fps}.")
    return DEFAULT_FPS if fps is None else fps


def names_video(ref: ImageRef) -> bool:
    return is_video(ref.member or ref.file)


def with_frames(items: Iterable[Item], fps: float) -> Iterator[Item]:
    """Put the sampled frames of each video in its place. A frame that is named is always taken."""
    for item in items:
        may_be_video = SEPARATOR in item.path or is_video(item.path)
        if not (may_be_video and item.is_unread and names_video(ref := item.ref)):
            yield item
            continue
        try:
            index = _open(ref).index
        except ImageError as error:
            yield replace(item, error=str(error))
            continue
        if ref.region:
            frame = len(index) if ref.frame is None else ref.frame
            yield _timed(item, index.times[frame]) if frame < len(index) else item
            continue
        for number in index.sampled(fps):
            yield _timed(part_of(item, replace(ref, frame=number)), index.times[number])
        if index.damage:
            yield replace(part_of(item, replace(ref, frame=len(index))), error=index.damage)


def read_frame(ref: ImageRef) -> Page:
    if ref.frame is None:
        raise ImageError(f"a whole video, where one frame was expected, such as {ref.file}::0")
    video, whole = _open(ref), ref.without_region()
    try:
        whole_hash = _hashes.get(key_of(whole), lambda: file_hash(ref.file))
    except OSError as error:
        raise ImageError(f"cannot read the file: {brief(error)}") from error
    return Page(video, ref.frame, whole_hash, ref.hash_within(whole_hash))


def _open(ref: ImageRef) -> Video:
    if ref.is_remote or ref.member:
        raise ImageError("a video must be a local file: download or unpack it")
    if not os.path.isfile(ref.file):
        raise ImageError("cannot read the file: it is missing, or not a regular file")
    return _videos.get(key_of(ref.without_region()), lambda: Video(os.path.abspath(ref.file)))


def _timed(item: Item, seconds: float) -> Item:
    return item.with_cell(TIME, str(round(float(seconds), 3)))
