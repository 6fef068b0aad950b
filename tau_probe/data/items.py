"""One image to be read, wherever it is stored."""

import os
import re
from dataclasses import dataclass

from PIL import Image

from .urls import SignedUrl, signed

MEMBER = "::"  # joins an archive's path to a member's name or a row number
ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".zip", ".parquet")
MAX_FILE_BYTES = 1 << 30

_MEMBER_PATH = re.compile(
    f"(.*?(?:{'|'.join(map(re.escape, ARCHIVE_SUFFIXES))})){MEMBER}(.+)", re.IGNORECASE | re.DOTALL
)


@dataclass(frozen=True, slots=True)
class Item:
    path: str
    label: str | None = None
    picked: str = ""
    content: bytes | Image.Image | None = None  # set when listing has already read the image
    error: str = ""  # set when listing already knows that it cannot be read
    group: str = ""  # images of one group, such as a patient or a video, are not independent
    hash: str = ""  # of the content that `label` was given to, if the table says


def is_url(path: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://", path) is not None


def is_archive(path: str) -> bool:
    return path.lower().endswith(ARCHIVE_SUFFIXES)


def split_member(path: str) -> tuple[str, str]:
    """`shard.tar::a.jpg` as (`shard.tar`, `a.jpg`); an ordinary path has no member."""
    match = _MEMBER_PATH.fullmatch(path) if MEMBER in path else None
    return (_like(path, match[1]), match[2]) if match else (path, "")


def join_member(file: str, member: str) -> str:
    return _like(file, f"{file}{MEMBER}{member}") if member else file


def _like(original: str, path: str) -> str:
    """A member's path keeps the signature that opens its archive."""
    return signed(path, original.full) if isinstance(original, SignedUrl) else path


def absolute(path: str) -> str:
    file, member = split_member(path)
    return path if is_url(path) or not path else join_member(os.path.abspath(file), member)


def size_error(size: int) -> str:
    too_large = f"{size:,} bytes is over the limit of {MAX_FILE_BYTES >> 30} GiB a file"
    return too_large if size > MAX_FILE_BYTES else ""
