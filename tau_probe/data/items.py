"""One image to be read, wherever it is stored."""

from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from tau_probe.core.image_ref import ImageRef, is_archive
from tau_probe.core.rows import Row

MAX_FILE_BYTES = 1 << 30  # a bound on memory, as a file is read whole


@dataclass(frozen=True, slots=True, kw_only=True)
class Item(Row):
    """A row whose image is still to be decoded. If it has a `hash`, the content must match it."""

    content: bytes | Image.Image | None = None  # set when listing has already read the image
    error: str = ""  # set when listing already knows that it cannot be read
    url: str = field(default="", repr=False)  # as in `ImageRef`: it may hold a secret

    @classmethod
    def at(cls, ref: ImageRef, **fields: Any) -> "Item":
        return cls(str(ref), url=ref.url, **fields)

    @property
    def ref(self) -> ImageRef:
        return ImageRef.parse(self.path, url=self.url)

    @property
    def is_unread(self) -> bool:
        return self.content is None and not self.error

    @property
    def is_archive(self) -> bool:
        """Whether it stands for all the images of an archive."""
        return self.content is None and is_archive(self.path) and self.ref.is_archive


def absolute(path: str) -> str:
    return str(ImageRef.parse(path).absolute())


def size_error(size: int) -> str:
    if size <= MAX_FILE_BYTES:
        return ""
    return f"{size:,} bytes is over the limit of {MAX_FILE_BYTES >> 30} GiB a file"
