"""The streaming loop: threads read, hash and decode ahead while the network runs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image

from tau_probe.core.embeddings import SCRAMBLED as SCRAMBLED_PREFIX
from tau_probe.core.embeddings import VIEWS, Embeddings
from tau_probe.core.errors import ImageError
from tau_probe.core.patches import PATCHES, Patches, Size
from tau_probe.data.decode.images import DECODER_VERSION
from tau_probe.data.fetch import content_hash, read_content
from tau_probe.data.items import Item
from tau_probe.runtime.runner import Pending
from .cache import FeatureCache, entry_key
from .threads import batched, one_behind, ordered_map
from .views import PLAIN, SCRAMBLED, augmented_names, render

if TYPE_CHECKING:
    from .encoder import Encoder

VIEW_COUNT = 3
_ROWS_A_CHUNK, _ROWS_WITH_PATCHES = 256, 16


@dataclass(frozen=True)
class Request:
    """The outputs wanted beside `features`, and whether altered views of them are too.

    With `sampled`, a reader that holds every row may keep the patches of only some.
    """

    outputs: frozenset[str] = frozenset()
    views: bool = False
    seed: int = 0
    sampled: bool = False


@dataclass
class Chunk:
    """Consecutive rows. `embeddings` holds those whose error is empty, in order."""

    paths: list[str]
    errors: list[str]
    embeddings: Embeddings
    from_images: bool = False

    @classmethod
    def of(cls, embeddings: Embeddings) -> "Chunk":
        return cls(embeddings.paths, [""] * len(embeddings), embeddings)

    def failures(self) -> list[tuple[str, str]]:
        return [(path, error) for path, error in zip(self.paths, self.errors, strict=True) if error]


@dataclass
class _Row:
    item: Item
    content: str = ""
    error: str = ""
    vectors: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)  # by view and output
    patches: torch.Tensor | None = None
    size: Size = (0, 0)


@dataclass
class _Stack:
    """Pictures of one shape."""

    missing: list[tuple[_Row, str]]  # the row and view of each entry of `pixels`
    pixels: torch.Tensor


class Pipeline:
    """One pass over some items."""

    def __init__(self, encoder: "Encoder", request: Request) -> None:
        self._encoder = encoder
        widths = encoder.spec.widths
        self._outputs = ["features", *sorted(request.outputs & widths.keys() - {"features"})]
        # Kept even when not wanted now, since a probe fitted later will probably want them.
        self._cached = [name for name in widths if name in self._outputs or name != "logits"]
        # Patches are too large to cache, and the pass that makes them makes the rest.
        self._with_patches = PATCHES in request.outputs
        self._augmented = augmented_names(request.seed, VIEW_COUNT) if request.views else []
        self._views = [PLAIN, *self._augmented, SCRAMBLED] if request.views else [PLAIN]
        self._batch_size = encoder.runtime.batch_for(encoder.spec.preprocessing)
        self._description = encoder.spec.to_json()
        self._cache: FeatureCache | None = None

    def run(self, items: Iterable[Item], advance: Callable[[int], None]) -> Iterator[Chunk]:
        spec, precision = self._encoder.spec, self._encoder.runtime.resolved_precision()
        if self._encoder.cache_folder is not None and not self._with_patches:
            self._cache = FeatureCache(
                self._encoder.cache_folder,
                f"{spec.fingerprint}/{precision}/{DECODER_VERSION}/{Image.__version__}",
                f"{spec.title}, {spec.preprocessing.size[0]} px, {precision}",
            )
        rows: list[_Row] = []
        groups = batched(items, max(1, self._batch_size // len(self._views)))
        try:
            started = (
                (prepared, [(stack, self._start(stack)) for stack in stacks])
                for prepared, stacks in ordered_map(self._prepare, groups)
            )
            # A graph's cores take up the next batch while this one is finished, cached and scored.
            for prepared, batches in one_behind(started):
                for stack, pending in batches:
                    self._record(stack, pending())
                advance(len(prepared))
                rows += prepared
                if len(rows) >= (_ROWS_WITH_PATCHES if self._with_patches else _ROWS_A_CHUNK):
                    yield self._chunk(rows)
                    rows = []
            if rows:
                yield self._chunk(rows)
        finally:
            if self._cache is not None:
                self._cache.close()

    def empty_chunk(self) -> Chunk:
        return self._chunk([])

    def _prepare(self, items: list[Item]) -> tuple[list[_Row], list[_Stack]]:
        rows = []
        by_shape: dict[tuple[int, ...], list[tuple[_Row, str, np.ndarray]]] = {}
        for item in items:
            row = _Row(replace(item, content=None) if item.content is not None else item)
            rows.append(row)
            try:
                content = read_content(item)
                row.content = content_hash(content)
                if views := self._fill_from_cache(row):
                    for view, pixels in zip(views, self._render(content, row, views), strict=True):
                        by_shape.setdefault(tuple(pixels.shape), []).append((row, view, pixels))
            except ImageError as error:
                row.error = str(error)
        return rows, [self._stack(alike) for alike in by_shape.values()]

    def _stack(self, alike: list[tuple[_Row, str, np.ndarray]]) -> _Stack:
        pictures = [each for _, _, each in alike]
        missing = [(row, view) for row, view, _ in alike]
        return _Stack(missing, torch.from_numpy(np.stack(pictures)))

    def _fill_from_cache(self, row: _Row) -> list[str]:
        """Return the views that must still be computed."""
        if self._cache is None:
            return self._views
        keys = {entry_key(row.content, v, o): (v, o) for v in self._views for o in self._outputs}
        found = self._cache.get(list(keys))
        row.vectors = {keys[key]: vector for key, vector in found.items()}
        return list(dict.fromkeys(view for key, (view, _) in keys.items() if key not in found))

    def _render(
        self, content: bytes | Image.Image, row: _Row, views: list[str]
    ) -> list[np.ndarray]:
        preprocessing = self._encoder.spec.preprocessing

        def rendered(image: Image.Image) -> list[np.ndarray]:
            row.size = image.height, image.width
            return [render(image, view, row.content, preprocessing) for view in views]

        # A map is in the image's own pixels, so its true size must be seen.
        side = None if self._with_patches else max(preprocessing.resize)
        return preprocessing.decode(content, rendered, side)

    @property
    def _computed(self) -> list[str]:
        return self._outputs if self._cache is None else self._cached

    def _start(self, stack: _Stack) -> Pending:
        wanted = {*self._computed, *[PATCHES] * self._with_patches}
        return self._encoder.runner().start(stack.pixels, wanted)

    def _record(self, stack: _Stack, found: dict[str, torch.Tensor]) -> None:
        outputs = {name: found[name].numpy() for name in self._computed}
        for index, (row, view) in enumerate(stack.missing):
            row.vectors |= {(view, name): outputs[name][index] for name in self._outputs}
            if self._with_patches and view == PLAIN:
                row.patches = found[PATCHES][index].half()
        if self._cache is not None:
            self._cache.put(
                {
                    entry_key(row.content, view, name): outputs[name][index]
                    for index, (row, view) in enumerate(stack.missing)
                    for name in self._cached
                }
            )

    def _chunk(self, rows: list[_Row]) -> Chunk:
        good = [row for row in rows if not row.error]

        def stacked(view: str, name: str) -> torch.Tensor:
            if not good:
                return torch.empty(0, self._encoder.spec.widths[name])
            return torch.from_numpy(np.stack([row.vectors[view, name] for row in good]))

        outputs = {name: stacked(PLAIN, name) for name in self._outputs}
        for name in self._outputs if self._augmented else []:
            outputs[VIEWS + name] = torch.stack([stacked(v, name) for v in self._augmented], dim=1)
            outputs[SCRAMBLED_PREFIX + name] = stacked(SCRAMBLED, name)
        if self._with_patches and good:
            grids, sizes = [row.patches for row in good], [row.size for row in good]
            outputs[PATCHES] = Patches.of(grids, sizes).as_output()
        embeddings = Embeddings(
            outputs.pop("features"),
            paths=[row.item.path for row in good],
            labels=[row.item.label for row in good],
            hashes=[row.content for row in good],
            picked=[row.item.picked for row in good],
            groups=[row.item.group for row in good],
            extras=outputs,
            backbone=self._description,
        )
        paths, errors = [row.item.path for row in rows], [row.error for row in rows]
        return Chunk(paths, errors, embeddings, from_images=True)
