"""Images as a frozen backbone's outputs, which a head trains on in place of pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from tau_probe.backbones.feature_head import head_inputs, join
from tau_probe.core import progress
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.rows import Rows, row_numbers
from tau_probe.data.fetch import with_members
from tau_probe.data.items import Item
from tau_probe.data.unreadable import Unreadable
from tau_probe.detect.model import ROWS_AT_ONCE
from tau_probe.encode.encoder import Encoder
from tau_probe.encode.pipeline import Pipeline, Request
from tau_probe.encode.reader import warm_up_for
from tau_probe.encode.views import PLAIN

_MAX_REMEMBERED = 30_000  # vectors: a bound on memory


def _address(item: Item) -> str:
    """The path of an image in memory is only a name, which another may share."""
    return item.path if item.is_unread else ""


class FrozenBackbone:
    """Embeds through the feature cache, and remembers the latest vectors for the next rounds."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.inputs = encoder, head_inputs(encoder.spec.widths)
        # By view, and by the image's hash or its path: that hash, and the vector.
        self._remembered: dict[tuple[str, str], tuple[str, np.ndarray]] = {}

    def load(
        self, items: Sequence[Item], view: str = PLAIN, *, strict: bool = False
    ) -> "FeatureSet":
        """Unreadable images are left out, with a warning."""
        found = [self._remembered.get((view, item.hash or _address(item))) for item in items]
        if missing := [row for row, each in enumerate(found) if each is None]:
            embedded = self._embed([items[row] for row in missing], view, strict)
            for row, each in zip(missing, embedded, strict=True):
                found[row] = each
        read = [(item, *each) for item, each in zip(items, found, strict=True) if each]
        vectors = np.array([vector for _, _, vector in read], np.float32)
        vectors = vectors.reshape(len(read), sum(self.inputs.values()))
        about = Rows.of([item for item, _, _ in read]).replace(hash=[h for _, h, _ in read])
        sources = [item for item, _, _ in read]
        return FeatureSet(self, sources, [view] * len(read), torch.from_numpy(vectors), about)

    def _embed(
        self, items: list[Item], view: str, strict: bool
    ) -> list[tuple[str, np.ndarray] | None]:
        """Each image's hash and vector, or None if it cannot be read."""
        warm_up_for(self.encoder, len(items))
        pipeline = Pipeline(self.encoder, Request(frozenset(self.inputs), view=view))
        unreadable = Unreadable(strict=strict)
        found: list[tuple[str, np.ndarray] | None] = []
        with progress.task("Embedding" if view == PLAIN else "Embedding views", len(items)) as step:
            for chunk in pipeline.run(with_members(items), step):
                unreadable.leave_out(chunk.paths, chunk.errors)
                vectors = join(chunk.embeddings.outputs, self.inputs).numpy()
                read = zip(chunk.embeddings.hashes, vectors, strict=True)
                found += [None if error else next(read) for error in chunk.errors]
        unreadable.warn()
        for item, each in zip(items, found, strict=True):
            if each is not None:
                self._remembered |= {(view, key): each for key in (each[0], _address(item)) if key}
        excess = max(len(self._remembered) - 2 * _MAX_REMEMBERED, 0)  # Each has two keys.
        for oldest in list(islice(self._remembered, excess)):
            del self._remembered[oldest]
        return found


@dataclass(frozen=True)
class FeatureSet:
    """What an `ImageSet` is to a whole network. `vectors` are of `items`, each in its view."""

    frozen: FrozenBackbone
    items: list[Item]
    views: list[str]
    vectors: Tensor
    about: Rows

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, rows: Sequence[int] | np.ndarray | slice) -> "FeatureSet":
        index = row_numbers(rows, len(self))
        items, views = [self.items[row] for row in index], [self.views[row] for row in index]
        return FeatureSet(self.frozen, items, views, self.vectors[index], self.about[index])

    @staticmethod
    def concatenate(parts: Sequence["FeatureSet"]) -> "FeatureSet":
        return FeatureSet(
            parts[0].frozen,
            [item for part in parts for item in part.items],
            [view for part in parts for view in part.views],
            torch.cat([part.vectors for part in parts]),
            Rows.concatenate([part.about for part in parts]),
        )

    def miniatures(self) -> Tensor:
        """What tells which images are frames of one clip. The backbone has not trained on them."""
        return self.vectors[:, : self.frozen.inputs["features"]]

    def seen_as(self, view: str, frozen: FrozenBackbone | None = None) -> "FeatureSet":
        """The same images in another view. One that has changed since it was read is an error."""
        pairs = zip(self.items, self.about.hashes, strict=True)
        items = [item if item.hash else replace(item, hash=content) for item, content in pairs]
        return replace((frozen or self.frozen).load(items, view, strict=True), about=self.about)

    def with_views(self, views: Sequence[str]) -> Tensor:
        """[N, 1 + views, width], the image itself first."""
        return torch.stack([self.vectors, *(self.seen_as(view).vectors for view in views)], dim=1)

    def embed(self, encoder: Encoder) -> Embeddings:
        """Only the encoder's head runs."""
        assert encoder.head is not None
        vectors = self.vectors
        # An earlier call may have learned another window, or found other weights under the name.
        if encoder.spec.frozen.fingerprint != self.frozen.encoder.spec.fingerprint:
            other, vectors = FrozenBackbone(encoder.with_head(None)), vectors.clone()
            for view in set(self.views):
                rows = [row for row, own in enumerate(self.views) if own == view]
                vectors[rows] = self[rows].seen_as(view, other).vectors
        parts = [encoder.head.outputs(part) for part in vectors.split(ROWS_AT_ONCE)]
        outputs = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return Embeddings.of(outputs.pop("features"), self.about, outputs, encoder.spec.to_json())
