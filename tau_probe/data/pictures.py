"""Reading images again by their paths, to show or to measure. Any may have gone since."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from tau_probe.core.errors import ImageError
from tau_probe.core.image_ref import is_url
from .decode.images import Content, Crop
from .fetch import content_hash, read_content, with_members
from .items import Item


def may_read(path: str, content: str, from_probe: bool) -> bool:
    """A probe may be untrusted, so it may name only local files, and only with a `content` hash."""
    return bool(path) and not (from_probe and (is_url(path) or not content))


def as_shown(content: Content) -> Content:
    """A person sees a box in its surroundings, and any other image as it is."""
    return replace(content, in_surroundings=True) if isinstance(content, Crop) else content


def contents(paths: Sequence[str], hashes: Sequence[str]) -> Iterator[tuple[int, Content]]:
    """The place and content of each file that can be read, and has its hash if one is given."""
    for row, item in enumerate(with_members(map(Item, paths))):
        with suppress(ImageError):
            content = read_content(item)
            if hashes[row] in ("", content_hash(content)):
                yield row, content
