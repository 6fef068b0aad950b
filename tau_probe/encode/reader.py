"""Any DATA or POOL as chunks of Embeddings, whether it holds images or stored features."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
from torch import Tensor

from tau_probe.backbones.spec import with_fallback
from tau_probe.core import progress
from tau_probe.core.embeddings import SCRAMBLED, VIEWS, Embeddings, as_embeddings
from tau_probe.core.errors import TauProbeError
from tau_probe.core.files import PathLike
from tau_probe.core.image_ref import ImageRef
from tau_probe.core.labels import normalise_labels
from tau_probe.core.patches import PATCHES
from tau_probe.data.items import Item
from tau_probe.data.sources import Source, entries
from tau_probe.data.unreadable import Unreadable
from .compatibility import check_same_backbone
from .encoder_protocol import EncoderLike
from .patch_spill import PatchSpiller
from .pipeline import Chunk, Pipeline, Request
from .stored.base import InMemory, StoredEmbeddings
from .stored.npz import NpzEmbeddings
from .stored.parquet import ParquetEmbeddings, embedding_files

# Building a graph takes some seconds, which a smaller job would not win back. A round number.
MIN_IMAGES_FOR_GRAPH = 100
_MIN_IMAGES_WITH_NO_CACHE = 1000  # Then no later job shares the cost.
_MAX_NAMED_INPUTS = 3  # in a message; more are called "the data"


class Reader:
    """Lists the data when it is made, so that a mistake in it is found before a backbone loads.

    Args:
        data: Images or stored embeddings, or a list that mixes them.
        labelled: Whether to read labels.
        root: What paths in tables are relative to, if not their own folder.
        fps: Frames to take from each second of a video; 2 by default.
        strict: Whether an unreadable image is an error.
        warm_up: Whether a large job may build the encoder's graph.
    """

    def __init__(
        self,
        data: Any,
        *,
        labelled: bool,
        root: PathLike | None = None,
        fps: float | None = None,
        strict: bool = False,
        warm_up: bool = True,
    ) -> None:
        self._labelled, self._may_warm_up = labelled, warm_up
        self._parts: list[Source | StoredEmbeddings] = []
        self._name = "the data"
        self._is_bare_array = _is_features(data)
        if self._is_bare_array:
            data = as_embeddings(data)
        if isinstance(data, Iterator):  # It can be read only once, so it is not looked at yet.
            self._parts.append(Source(data, labelled=labelled, root=root, fps=fps))
        else:
            listed = [(entry, open_stored(entry)) for entry in entries(data)]
            are_paths = all(isinstance(entry, str) for entry, _ in listed)
            if are_paths and 0 < len(listed) <= _MAX_NAMED_INPUTS:
                self._name = ", ".join(entry for entry, _ in listed)
            for is_images, group in groupby(listed, key=lambda pair: pair[1] is None):
                if is_images:
                    found = [entry for entry, _ in group]
                    images = found[0] if isinstance(data, str | os.PathLike) else found
                    self._parts.append(Source(images, labelled=labelled, root=root, fps=fps))
                else:
                    self._parts += [stored for _, stored in group if stored is not None]
        for stored in self.stored():
            if labelled and stored.label_problem:
                raise TauProbeError(f"{stored.name} holds no labels. {stored.label_problem}")
        self._image_count = _total([source.count() for source in self.sources()])
        self.total = _total([self._image_count, *(stored.count() for stored in self.stored())])
        self.unreadable = Unreadable(strict=strict)

    def stored(self) -> list[StoredEmbeddings]:
        return [part for part in self._parts if isinstance(part, StoredEmbeddings)]

    def sources(self) -> list[Source]:
        return [part for part in self._parts if isinstance(part, Source)]

    def items(self) -> Iterator[Item]:
        """A preview of the images. An iterator's are left alone, as it can be read only once."""
        return (item for source in self.sources() if source.is_rereadable for item in source)

    def require_images(self) -> "Reader":
        if self.total == 0:
            raise self.nothing_found()
        return self

    def nothing_found(self) -> TauProbeError:
        message = f"There are no readable images in {self._name}."
        if left_out := self.left_out():
            counts = ", ".join(f"{count:,} {reason}" for reason, count in left_out.items())
            message += f" Found: {counts}."
        if self.unreadable.count:
            path, error = self.unreadable.first[0]
            message += f" {path or 'The first'}: {error}."
        return TauProbeError(message)

    def left_out(self) -> dict[str, int]:
        """The files that were passed over, by reason."""
        counts = sum((source.passed_over for source in self.sources()), Counter[str]())
        return dict(counts + Counter(unreadable=self.unreadable.count))

    def warm_up(self, encoder: EncoderLike | None) -> None:
        if encoder is not None and self._may_warm_up:
            warm_up_for(encoder, self._image_count)

    def chunks(self, encoder: EncoderLike | None, request: Request) -> Iterator[Chunk]:
        """Every row in order, a chunk at a time. Images are embedded as they are reached."""
        if self._is_bare_array and encoder and encoder.spec.preprocessing.window:
            raise TauProbeError(
                "A 2-D array of floats could be features or one frame. Pass a frame in a list, or "
                "features as Embeddings."
            )
        if PATCHES not in request.outputs:  # Only torch gives patches.
            self.warm_up(encoder)
        request = self._with_fallback(request, encoder)
        with progress.task("Embedding" if self.sources() else "Reading", self.total) as advance:
            for part in self._parts:
                if isinstance(part, StoredEmbeddings):
                    check_same_backbone(encoder.spec if encoder else None, part.backbone, part.name)
                    for chunk in part.chunks(_output_names(request), labelled=self._labelled):
                        advance(len(chunk.paths))
                        yield chunk
                elif encoder is None:
                    raise TauProbeError(
                        "Features with no known backbone cannot be compared with images. Pass "
                        "features instead, or fit on images."
                    )
                else:
                    yield from Pipeline(encoder, request).run(part.stream(), advance)

    def _with_fallback(self, request: Request, encoder: EncoderLike | None) -> Request:
        """If any part lacks `layers`, ask every part for `stages`, so that they can be joined."""
        outputs = request.outputs
        if encoder is not None:
            outputs = with_fallback(outputs, encoder.spec.widths)
        for stored in self.stored():
            outputs = with_fallback(outputs, (stored.backbone or {}).get("widths", {}))
        return replace(request, outputs=outputs)

    def read(
        self, encoder: EncoderLike | None, request: Request, labels: Iterable[Any] | None = None
    ) -> Embeddings:
        """Everything at once. Unreadable images and their labels are left out, with a warning."""
        given = None if labels is None else normalise_labels(labels)
        parts, paths, errors = [], [], []
        spill_patches = PatchSpiller(self.total, sampled=request.sampled)
        for chunk in self.chunks(encoder, request):
            self.unreadable.leave_out(chunk.paths, chunk.errors)
            parts.append(spill_patches(chunk.embeddings))
            paths += chunk.paths
            errors += chunk.errors
        embeddings = Embeddings.concatenate(parts)
        self.unreadable.warn()
        if not len(embeddings):
            raise self.nothing_found()
        if given is not None:
            given = _one_for_each_row(given, paths)
            of_readable = [label for label, error in zip(given, errors, strict=True) if not error]
            embeddings = embeddings.labelled(of_readable)
        return embeddings


def warm_up_for(encoder: EncoderLike, images: int | None) -> None:
    """Build the encoder's graph, unless the job is known to be too small to gain from it.

    The size of a stream or a compressed archive is not known beforehand, so they get a graph.
    """
    fewest = MIN_IMAGES_FOR_GRAPH if encoder.cache_folder else _MIN_IMAGES_WITH_NO_CACHE
    if images is None or images >= fewest:
        encoder.build_graph()


def open_stored(entry: Any) -> StoredEmbeddings | None:
    """None if the entry is not stored embeddings, and so is images."""
    if isinstance(entry, Embeddings):
        return InMemory(entry)
    if not isinstance(entry, str):
        return None
    if entry.lower().endswith(".npz"):
        return NpzEmbeddings(entry)
    files = embedding_files(entry) if os.path.exists(entry) else []
    return ParquetEmbeddings(entry, files) if files else None


def _one_for_each_row(labels: list[str | None], paths: list[str]) -> list[str | None]:
    """There is a label for each row already, or one for each file, which its parts then share."""
    if len(labels) == len(paths):
        return labels
    refs = [ImageRef.parse(path) for path in paths]
    starts_a_file = [True, *(not _continues(earlier, ref) for earlier, ref in pairwise(refs))]
    if sum(starts_a_file) != len(labels):
        raise TauProbeError(f"There are {len(paths):,} images but {len(labels):,} labels.")
    return [labels[files - 1] for files in accumulate(starts_a_file)]


def _continues(earlier: ImageRef, ref: ImageRef) -> bool:
    """Whether it is a later page or frame of the same file."""
    if earlier.frame is None or ref.frame is None:
        return False
    return ref.frame > earlier.frame and ref.without_region() == earlier.without_region()


def _total(counts: list[int | None]) -> int | None:
    """Their sum, or None if any is unknown."""
    known = [count for count in counts if count is not None]
    return sum(known) if len(known) == len(counts) else None


def _is_features(data: Any) -> bool:
    if isinstance(data, Tensor):
        return data.ndim == 2 and data.is_floating_point()
    return isinstance(data, np.ndarray) and data.ndim == 2 and data.dtype.kind == "f"


def _output_names(request: Request) -> set[str]:
    prefixes = ("", VIEWS, SCRAMBLED) if request.views else ("",)
    return {prefix + name for prefix in prefixes for name in request.outputs | {"features"}}
