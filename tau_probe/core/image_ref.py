"""Where an image is: a file, and perhaps an archive's member, a frame and a box within that."""

import hashlib
import os
import re
from dataclasses import dataclass, field, replace

SEPARATOR = "::"
ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".zip", ".parquet")

Box = tuple[int, int, int, int]  # x, y, width and height, in pixels

_URL = re.compile(r"[a-z][a-z0-9+]+://")
_ANY_ARCHIVE_SUFFIX = "|".join(map(re.escape, ARCHIVE_SUFFIXES))
_NUMBER = "(0|[1-9][0-9]*)"  # With no leading zeros, a reference prints as it was written.
_WITH_MEMBER = re.compile(f"(.*?(?:{_ANY_ARCHIVE_SUFFIX}))::(.+)", re.IGNORECASE | re.DOTALL)
_WITH_FRAME = re.compile(f"(.+)::{_NUMBER}", re.DOTALL)
_WITH_BOX = re.compile(f"(.+)::xywh={_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}", re.DOTALL)


@dataclass(frozen=True, slots=True)
class ImageRef:
    """Its text is `FILE[::MEMBER][::FRAME][::xywh=X,Y,W,H]`, which is the `path` of every output.

    Attributes:
        file: A local path, or a URL without its password or signature.
        member: A name in a tar or zip file, or a row number in a Parquet file.
        frame: A video's frame or a file's page, from 0.
        box: A rectangle of the image.
        url: A web address as it was given, with any secret. It goes to the server and nowhere else.
    """

    file: str
    member: str = ""
    frame: int | None = None
    box: Box | None = None
    url: str = field(default="", repr=False, compare=False)

    @classmethod
    def parse(cls, text: str, *, folder: str | os.PathLike[str] = "", url: str = "") -> "ImageRef":
        """A local file that really has this name, looked for from `folder`, is that file."""
        if SEPARATOR not in text:
            return cls(text, url=url)
        if not is_url(text) and os.path.lexists(os.path.join(folder, text)):
            return cls(text)
        file, member, frame, box = text, "", None, None
        if found := _WITH_BOX.fullmatch(file):
            file, box = found[1], (int(found[2]), int(found[3]), int(found[4]), int(found[5]))
        # The member is split off before the frame, so that `shard.parquet::17` names a row.
        if found := _WITH_MEMBER.fullmatch(file):
            file, member = found[1], found[2]
            if found := _WITH_FRAME.fullmatch(member):
                member, frame = found[1], int(found[2])
        elif found := _WITH_FRAME.fullmatch(file):
            file, frame = found[1], int(found[2])
        return cls(file, member, frame, box, url)

    def __str__(self) -> str:
        member = SEPARATOR + self.member if self.member else ""
        return self.file + member + self.region

    @property
    def region(self) -> str:
        """The frame and box as the text ends with them. It is empty for a whole image."""
        text = ""
        if self.frame is not None:
            text += f"{SEPARATOR}{self.frame}"
        if self.box is not None:
            text += f"{SEPARATOR}xywh={','.join(map(str, self.box))}"
        return text

    @property
    def is_remote(self) -> bool:
        return is_url(self.file)

    @property
    def is_archive(self) -> bool:
        """Whether it names a whole archive, and not one image."""
        return is_archive(self.file) and not self.member and not self.region

    def whole_file(self) -> "ImageRef":
        return ImageRef(self.file, url=self.url)

    def without_region(self) -> "ImageRef":
        """The file, or the archive's member, that holds the frame or box."""
        return ImageRef(self.file, self.member, url=self.url)

    def without_box(self) -> "ImageRef":
        return replace(self, box=None)

    def hash_within(self, whole: str) -> str:
        """The SHA-256 that identifies this frame or box of content whose own is `whole`."""
        return hashlib.sha256((whole + self.region).encode()).hexdigest() if self.region else whole

    def of_member(self, member: str) -> "ImageRef":
        return ImageRef(self.file, member, url=self.url)

    def absolute(self) -> "ImageRef":
        if self.is_remote or not self.file:
            return self
        return replace(self, file=os.path.abspath(self.file))


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)
