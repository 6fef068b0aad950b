"""Which members of a tar or zip file are images, and what their labels are."""

import posixpath
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from tau_probe.core.errors import brief
from tau_probe.core.image_ref import ImageRef
from tau_probe.data.folders import reason_to_pass_over
from tau_probe.data.items import Item, size_error

_MAX_LABEL_BYTES = 1024  # A larger `.cls` member is not a class name.
# `cat.1.jpg` to `cat.9999.jpg` share a key but are not one sample, and must not all be held.
_MAX_IMAGES_PER_SAMPLE = 64


@dataclass(slots=True)
class Member:
    """A file in an archive. In a stream, `read` works only until the next member is taken."""

    name: str
    size: int
    position: Any  # what its container needs to find it again
    read: Callable[[], bytes]
    content: bytes | None = None
    error: str = ""
    label: str | None = None

    def load(self) -> None:
        self.error = size_error(self.size)
        if not self.error:
            try:
                self.content = self.read()
            except (zipfile.BadZipFile, RuntimeError) as error:  # a bad checksum, or a password
                self.error = brief(error)

    def as_item(self, archive: ImageRef) -> Item:
        ref = archive.of_member(self.name)
        return Item.at(ref, label=self.label, content=self.content, error=self.error)


def stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def samples(
    members: Iterator[Member], key: Callable[[str], str], passed_over: Counter[str], *, load: bool
) -> Iterator[list[Member]]:
    """Yield the images of each sample, which is a run of members whose names share a `key`.

    An image's label is in its sample's `.cls` member, or else is the name of its folder. Without
    `load`, neither images nor `.cls` members are read.
    """
    images: list[Member] = []
    labels: dict[str, str] = {}

    def take_sample() -> list[Member]:
        sample = list(images)
        for image in sample:
            folder = posixpath.basename(posixpath.dirname(image.name)).removeprefix(".")
            in_cls = labels.get(stem(image.name)) or labels.get(key(image.name))
            image.label = in_cls or folder or None
        images.clear()
        labels.clear()
        return sample

    try:
        for _, neighbours in groupby(members, key=lambda member: key(member.name)):
            yield take_sample()
            previous_stem = ""
            for member in neighbours:
                if len(images) >= _MAX_IMAGES_PER_SAMPLE and stem(member.name) != previous_stem:
                    yield take_sample()
                previous_stem = stem(member.name)
                if member.name.endswith(".cls") and member.size <= _MAX_LABEL_BYTES:
                    if load:
                        labels[stem(member.name)] = member.read().decode(errors="replace").strip()
                elif why := reason_to_pass_over(member.name):
                    passed_over[why] += 1
                else:
                    if load:
                        member.load()
                    images.append(member)
    except tarfile.ReadError:
        yield take_sample()  # The images before the damage are whole.
        raise
    yield take_sample()
