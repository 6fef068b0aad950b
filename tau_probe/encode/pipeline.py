"""The streaming loop: threads read, hash and decode ahead while the network runs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from PIL import Image

from tau_probe.backbones.feature_head import head_inputs
from tau_probe.backbones.spec import with_fallback
from tau_probe.core import progress
from tau_probe.core.embeddings import SCRAMBLED as SCRAMBLED_PREFIX
from tau_probe.core.embeddings import VIEWS, Embeddings
from tau_probe.core.errors import ImageError
from tau_probe.core.patches import PATCHES, Patches, Size
from tau_probe.core.rows import Place, Row, Rows
from tau_probe.data.decode.images import DECODER_VERSION, Content
from tau_probe.data.fetch import content_hash, read_content
from tau_probe.data.items import Item
from tau_probe.runtime.runner import Pending
from .cache import FeatureCache, entry_key
from .encoder_protocol import EncoderLike
from .threads import batched, one_behind, ordered_map
from .views import PLAIN, SCRAMBLED, augmented_names, render

VIEW_COUNT = 3  # augmented views of each image; each costs one more pass through the network
# Bounds on the memory of a chunk.
_ROWS_PER_CHUNK = 256
_ROWS_PER_CHUNK_WITH_PATCHES = 16


@dataclass(frozen=True)
class Request:
    """The outputs wanted beside `features`, and whether those of augmented views are too.

    With `sampled`, a reader that holds every row may keep the patches of only some. `view`
    names what is embedded in the image's place.
    """

    outputs: frozenset[str] = frozenset()
    views: bool = False
    seed: int = 0
    sampled: bool = False
    view: str = PLAIN


@dataclass
class Chunk:
    """Consecutive rows. `embeddings` holds those whose error is empty, in order."""

    paths: list[str]
    errors: list[str]
    embeddings: Embeddings
    unread: list[Row] = field(default_factory=list)  # the other rows, where more is known of them

    @classmethod
    def of(cls, embeddings: Embeddings) -> "Chunk":
        return cls(embeddings.paths, [""] * len(embeddings), embeddings)

    def places(self) -> list[Place]:
        """Each row's `Row.place`."""
        read, unread = iter(self.embeddings.rows.places()), iter(self.unread)
        return [next(unread, Row()).place() if error else next(read) for error in self.errors]


@dataclass
class _Image:
    """One item on its way through. Once it has been read, `item.hash` is that of its content."""

    item: Item
    error: str = ""
    vectors: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)  # by view and output
    patches: torch.Tensor | None = None
    size: Size = (0, 0)


@dataclass
class _Batch:
    """Views of one shape that the cache lacks, as the network takes them."""

    views: list[tuple[_Image, str]]  # the image and view of each entry of `pixels`
    pixels: torch.Tensor


class Pipeline:
    """One pass over some items. A trained head comes last, so its backbone's cache serves it."""

    def __init__(self, encoder: EncoderLike, request: Request) -> None:
        self._encoder = encoder
        widths = encoder.spec.widths
        wanted = with_fallback(request.outputs, widths)
        self._returned = ["features", *sorted(wanted & widths.keys() - {"features"})]
        self._outputs = self._returned  # of the frozen backbone
        if encoder.spec.head is not None:
            widths = encoder.spec.frozen.widths
            self._outputs = list(head_inputs(widths))
        # The other outputs are kept even when not wanted now, as a later probe will want them.
        unwanted = {"logits", "stages"} - set(self._outputs)
        self._cached = [name for name in widths if name not in unwanted]
        # Patches are too large to cache, and the pass that makes them makes the rest.
        self._with_patches = PATCHES in request.outputs
        self._augmented = augmented_names(request.seed, VIEW_COUNT) if request.views else []
        self._view = request.view
        self._views = [self._view, *self._augmented, SCRAMBLED] if request.views else [self._view]
        self._batch_size = encoder.runtime.batch_for(encoder.spec.preprocessing)
        self._description = encoder.spec.to_json()
        self._cache: FeatureCache | None = None

    def run(self, items: Iterable[Item], advance: Callable[[int], None]) -> Iterator[Chunk]:
        progress.announce(lambda: self._encoder.description(patches=self._with_patches))
        spec, precision = self._encoder.spec.frozen, self._encoder.runtime.resolved_precision()
        if self._encoder.cache_folder is not None and not self._with_patches:
            self._cache = FeatureCache(
                self._encoder.cache_folder,
                f"{spec.fingerprint}/{precision}/{DECODER_VERSION}/{Image.__version__}",
                f"{spec.title}, {spec.preprocessing.size[0]} px, {precision}",
            )
        chunk_size = _ROWS_PER_CHUNK_WITH_PATCHES if self._with_patches else _ROWS_PER_CHUNK
        rows: list[_Image] = []
        groups = batched(items, max(1, self._batch_size // len(self._views)))
        try:
            started = (
                (prepared, [(batch, self._start(batch)) for batch in batches])
                for prepared, batches in ordered_map(self._prepare, groups)
            )
            # The next batch is started first, so it runs while this one is cached and scored.
            for prepared, running in one_behind(started):
                for batch, pending in running:
                    self._record(batch, pending())
                advance(len(prepared))
                rows += prepared
                if len(rows) >= chunk_size:
                    yield self._chunk(rows)
                    rows = []
            if rows:
                yield self._chunk(rows)
        finally:
            if self._cache is not None:
                self._cache.close()

    def empty_chunk(self) -> Chunk:
        return self._chunk([])

    def _prepare(self, items: list[Item]) -> tuple[list[_Image], list[_Batch]]:
        rows = []
        by_shape: dict[tuple[int, ...], list[tuple[_Image, str, np.ndarray]]] = {}
        for item in items:
            try:
                content = read_content(item)
            except ImageError as error:
                rows.append(_Image(replace(item, content=None), error=str(error)))
                continue
            row = _Image(replace(item, content=None, hash=content_hash(content, item.ref)))
            rows.append(row)
            try:
                if views := self._fill_from_cache(row):
                    for view, pixels in zip(views, self._render(content, row, views), strict=True):
                        by_shape.setdefault(tuple(pixels.shape), []).append((row, view, pixels))
            except ImageError as error:
                row.error = str(error)
        return rows, [self._batch(each) for each in by_shape.values()]

    def _batch(self, same_shape: list[tuple[_Image, str, np.ndarray]]) -> _Batch:
        views = [(row, view) for row, view, _ in same_shape]
        return _Batch(views, torch.from_numpy(np.stack([pixels for _, _, pixels in same_shape])))

    def _fill_from_cache(self, row: _Image) -> list[str]:
        """Return the views that must still be computed."""
        if self._cache is None:
            return self._views
        keys = {entry_key(row.item.hash, v, o): (v, o) for v in self._views for o in self._outputs}
        found = self._cache.get(list(keys))
        row.vectors = {keys[key]: vector for key, vector in found.items()}
        return list(dict.fromkeys(view for key, (view, _) in keys.items() if key not in found))

    def _render(self, content: Content, row: _Image, views: list[str]) -> list[np.ndarray]:
        preprocessing = self._encoder.spec.preprocessing

        def rendered(image: Image.Image) -> list[np.ndarray]:
            row.size = image.height, image.width
            return [render(image, view, row.item.hash, preprocessing) for view in views]

        # A map is in the image's own pixels, so its true size must be seen.
        side = None if self._with_patches else max(preprocessing.resize)
        return preprocessing.decode(content, rendered, side)

    @property
    def _computed(self) -> list[str]:
        return self._outputs if self._cache is None else self._cached

    def _start(self, batch: _Batch) -> Pending:
        wanted = set(self._computed)
        if self._with_patches:
            wanted.add(PATCHES)
        return self._encoder.frozen_runner().start(batch.pixels, wanted)

    def _record(self, batch: _Batch, found: dict[str, torch.Tensor]) -> None:
        outputs = {name: found[name].numpy() for name in self._computed}
        for index, (row, view) in enumerate(batch.views):
            row.vectors |= {(view, name): outputs[name][index] for name in self._outputs}
            if self._with_patches and view == self._view:
                row.patches = found[PATCHES][index].half()
        if self._cache is not None:
            self._cache.put(
                {
                    entry_key(row.item.hash, view, name): outputs[name][index]
                    for index, (row, view) in enumerate(batch.views)
                    for name in self._cached
                }
            )

    def _chunk(self, rows: list[_Image]) -> Chunk:
        good = [row for row in rows if not row.error]

        def stacked(view: str) -> dict[str, torch.Tensor]:
            if not good:
                widths = self._encoder.spec.widths
                return {name: torch.empty(0, widths[name]) for name in self._returned}
            frozen = {
                name: torch.from_numpy(np.stack([row.vectors[view, name] for row in good]))
                for name in self._outputs
            }
            found = self._encoder.through_head(frozen)
            return {name: found[name] for name in self._returned}

        outputs = stacked(self._view)
        if self._augmented:
            views, scrambled = [stacked(view) for view in self._augmented], stacked(SCRAMBLED)
            for name in self._returned:
                outputs[VIEWS + name] = torch.stack([view[name] for view in views], dim=1)
                outputs[SCRAMBLED_PREFIX + name] = scrambled[name]
        if self._with_patches and good:
            grids, sizes = [row.patches for row in good], [row.size for row in good]
            outputs[PATCHES] = Patches.of(grids, sizes).as_output()
        features = outputs.pop("features")
        about = Rows.of([row.item for row in good])
        embeddings = Embeddings.of(features, about, outputs, self._description)
        paths, errors = [row.item.path for row in rows], [row.error for row in rows]
        return Chunk(paths, errors, embeddings, [row.item for row in rows if row.error])
