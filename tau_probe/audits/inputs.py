"""Reading what an audit needs of each image, in little memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import require, warn
from tau_probe.core.linear_algebra import centred_on, principal_axes
from tau_probe.core.rows import Place, Row
from tau_probe.core.spellings import Spellings
from tau_probe.data.boxes import is_box_error
from tau_probe.detect.row_checks import check_finite
from tau_probe.encode.encoder import Encoder
from tau_probe.encode.pipeline import Request
from tau_probe.encode.reader import Reader
from .duplicates import Descriptors
from .image_files import ImageFiles

# Bounds on memory and time. Features are projected on this many axes, found from a sample.
_DIMENSIONS = 256
_PCA_SAMPLE = 5000
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class AuditInputs:
    """The first `audited` rows are the data, and the rest are the set it is checked against."""

    audited: int
    names: list[str]
    labels: list[str | None]
    identities: list[str]
    features: Tensor  # bfloat16, to halve the memory
    descriptors: Descriptors
    places: dict[str, Place]  # by path, of the rows that are frames or boxes
    bad_boxes: list[Row]  # of the data, which gave no features


def gather(
    readers: list[Reader], encoder: Encoder | None, generator: torch.Generator
) -> AuditInputs:
    """`readers` are the data, and then any set that it is checked against."""
    blocks: list[Tensor] = []
    paths, names, labels, identities, hashes, ends = [], [], [], [], [], []
    spell, located, bad_boxes = Spellings(), dict[str, Place](), list[Row]()
    for reader, prefix in zip(readers, ("row", "against, row"), strict=False):
        for part, places in _parts(reader, encoder, bad_boxes if reader is readers[0] else []):
            same = not blocks or part.features.shape[1] == blocks[0].shape[1]
            require(same, "These features differ in width: they come from two backbones.")
            blocks.append(part.features.bfloat16())
            for path, place in zip(part.paths, places, strict=True):
                names.append(path or f"{prefix} {place}")
            labels += [spell(label, part.name(row)) for row, label in enumerate(part.labels)]
            pairs = zip(part.paths, part.rows.places(), strict=True)
            located |= {path: place for path, place in pairs if place}
            paths += part.paths
            hashes += part.hashes
            identities += part.identities()
        ends.append(len(paths))
    features = _concatenated(blocks)
    projected = _projected(features, generator)
    files = ImageFiles(readers, paths, hashes, encoder)
    descriptors = Descriptors(projected, files.miniatures(), files)
    if unread := int((~descriptors.miniatures.readable).sum()):
        warn(
            f"{unread:,} images have features but no file to read, so their copies are found from "
            "features alone, which misses more."
        )
    located |= {row.path: row.place() for row in bad_boxes}
    return AuditInputs(
        ends[0], names, labels, identities, features, descriptors, located, bad_boxes
    )


def _concatenated(blocks: list[Tensor]) -> Tensor:
    """Like `torch.cat`, but it empties `blocks` as it goes, so that no row is held twice."""
    end = sum(len(block) for block in blocks)
    rows = blocks[0].new_empty(end, blocks[0].shape[1])
    while blocks:
        block = blocks.pop()
        rows[end - len(block) : end] = block
        end -= len(block)
    return rows


def _projected(features: Tensor, generator: torch.Generator) -> Tensor:
    """Centred unit vectors on their principal axes, the strongest first."""
    sample = features[torch.randperm(len(features), generator=generator)[:_PCA_SAMPLE]].float()
    centred = centred_on(sample)
    axes = principal_axes(centred(sample)).leading(_DIMENSIONS)
    parts = features.split(_ROWS_AT_ONCE)
    return torch.cat([F.normalize(centred(part.float()) @ axes) for part in parts])


def _parts(
    reader: Reader, encoder: Encoder | None, bad_boxes: list[Row]
) -> Iterator[tuple[Embeddings, list[int]]]:
    """The readable images, with their places in the data. It adds to `bad_boxes`."""
    start = 0
    for chunk in reader.chunks(encoder, Request()):
        reader.unreadable.leave_out(chunk.paths, chunk.errors)
        failures = zip(chunk.unread, filter(None, chunk.errors), strict=False)
        bad_boxes += [row for row, error in failures if is_box_error(error)]
        if len(chunk.embeddings):
            check_finite(chunk.embeddings)
            yield chunk.embeddings, [start + at for at, bad in enumerate(chunk.errors) if not bad]
        start += len(chunk.errors)
    if reader.unreadable.count == start:
        raise reader.nothing_found()
    reader.unreadable.warn()
