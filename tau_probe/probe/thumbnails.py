"""Thumbnails of the rows that a probe scored, for a notebook."""

from contextlib import suppress
from itertools import islice

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.errors import ImageError
from tau_probe.data.fetch import read_content
from tau_probe.data.pictures import as_shown
from tau_probe.data.thumbnails import SIDE, data_url, thumbnail
from tau_probe.encode.reader import Reader


def thumbnails(reader: Reader, preprocessing: Preprocessing, rows: list[int]) -> list[str]:
    """Data URLs; empty where the image cannot be read again."""
    found = dict.fromkeys(rows, "")
    for row, item in enumerate(islice(reader.items(), max(rows, default=-1) + 1)):
        if row in found:
            with suppress(ImageError):
                picture = preprocessing.decode(as_shown(read_content(item)), thumbnail, SIDE)
                found[row] = data_url("jpeg", picture)
    return list(found.values())
