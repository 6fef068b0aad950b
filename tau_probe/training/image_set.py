"""Images decoded once, at the network's size, for many epochs."""

import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core import progress
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import ImageError, TauProbeError
from tau_probe.core.rows import Rows
from tau_probe.data.fetch import content_hash, read_content, with_members
from tau_probe.data.items import Item, absolute
from tau_probe.data.unreadable import Unreadable
from tau_probe.detect.clips import find_clips
from tau_probe.encode.encoder import Encoder
from tau_probe.encode.threads import batched, ordered_map
from .feature_set import FeatureSet

_MAX_RESIDENT_BYTES = 2 << 30  # a bound on memory; a larger set goes in a temporary file
_IMAGES_PER_JOB = 64  # for a decoding thread; a round number, not tuned
_MINIATURE_SIDE = 12  # a bound on memory


def allocate(shape: tuple[int, ...]) -> np.ndarray:
    if np.prod(shape) <= _MAX_RESIDENT_BYTES:
        return np.empty(shape, np.uint8)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.uint8, "w+", shape=shape)


@dataclass(frozen=True)
class ImageSet:
    """`rows` index `store`, uint8 [N, H, W, 3], which is a file on disk when it is large."""

    store: np.ndarray
    rows: np.ndarray
    about: Rows

    @classmethod
    def load(
        cls, items: Sequence[Item], preprocessing: Preprocessing, *, strict: bool = False
    ) -> "ImageSet":
        items = with_members(items)
        store = allocate((len(items), *preprocessing.size, 3))

        def read(row: int) -> tuple[str, str]:
            """Decode one image into the store. Return its hash, or else what went wrong."""
            try:
                content = read_content(items[row])
                store[row] = preprocessing.pixels(content)
                return content_hash(content, items[row].ref), ""
            except ImageError as error:
                return "", str(error)

        results: list[tuple[str, str]] = []
        with progress.task("Loading", len(items)) as advance:
            for part in ordered_map(
                lambda rows: list(map(read, rows)), batched(range(len(items)), _IMAGES_PER_JOB)
            ):
                results += part
                advance(len(part))
        unreadable = Unreadable(strict=strict)
        unreadable.leave_out([item.path for item in items], [error for _, error in results])
        unreadable.warn()
        rows = [row for row, (content, _) in enumerate(results) if content]
        about = Rows.of([replace(items[row], hash=results[row][0]) for row in rows])
        return cls(store, np.array(rows, np.int64), about)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Sequence[int] | np.ndarray | slice) -> "ImageSet":
        return ImageSet(self.store, self.rows[rows], self.about[rows])

    def pixels(self, rows: np.ndarray | slice = slice(None)) -> Tensor:
        return torch.from_numpy(np.asarray(self.store[self.rows[rows]]))

    def miniatures(self) -> Tensor:
        """[N, values]: enough to tell which images are frames of one clip."""
        found = torch.empty(len(self), 3, _MINIATURE_SIDE, _MINIATURE_SIDE)
        for start in range(0, len(self), _IMAGES_PER_JOB):
            rows = slice(start, start + _IMAGES_PER_JOB)
            pixels = self.pixels(rows).permute(0, 3, 1, 2).float()
            found[rows] = F.adaptive_avg_pool2d(pixels, _MINIATURE_SIDE)
        return found.flatten(1)

    def embed(self, encoder: Encoder) -> Embeddings:
        run, size = encoder.runner(), encoder.runtime.batch_for(encoder.spec.preprocessing)
        parts = [
            run(self.pixels(slice(start, start + size))) for start in range(0, len(self), size)
        ]
        outputs = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        features = outputs.pop("features")
        return Embeddings.of(features, self.about, outputs, encoder.spec.to_json())


AnySet = ImageSet | FeatureSet


class Feeder:
    """Serves batches on the device: a small set lives there, and a large one is read ahead."""

    def __init__(self, store: np.ndarray, rows: np.ndarray, device: torch.device) -> None:
        self._store, self._rows, self._device = store, rows, device
        streamed = isinstance(store, np.memmap) or store.nbytes > _MAX_RESIDENT_BYTES
        self._resident = None if streamed else torch.from_numpy(store[rows]).to(device)

    def __call__(self, batches: Tensor) -> Iterator[Tensor]:
        """`batches` holds the rows of each batch, [steps, B], on the CPU."""
        if self._resident is not None:
            yield from (self._resident[rows] for rows in batches.to(self._device))
            return
        with ThreadPoolExecutor(1) as reader:
            waiting = reader.submit(self._read, batches[0])
            for rows in [*batches[1:], None]:
                ready = waiting.result()
                if rows is not None:
                    waiting = reader.submit(self._read, rows)
                yield ready.to(self._device, non_blocking=ready.is_pinned())

    def _read(self, rows: Tensor) -> Tensor:
        batch = torch.from_numpy(np.asarray(self._store[self._rows[rows.numpy()]]))
        return batch.pin_memory() if self._device.type == "cuda" else batch


def with_clips_as_groups(*sets: AnySet) -> Rows:
    """Their rows, with a group for each clip. It is found before anything is trained."""
    about = Rows.concatenate([each.about for each in sets])
    rows = np.flatnonzero([not name for name in about.groups])
    miniatures, unnamed = torch.cat([each.miniatures() for each in sets])[rows], about[rows]
    paths = list(map(absolute, unnamed.paths))
    first = find_clips(miniatures, paths, unnamed.class_numbers())
    groups = list(about.groups)
    for place in (first.bincount()[first] > 1).nonzero()[:, 0].tolist():
        groups[rows[place]] = f"clip {unnamed.hashes[int(first[place])]}"
    return about.replace(group=groups)


def check_calibration(images: AnySet, calibration: AnySet) -> None:
    """Fail before training on mistakes that fitting the probe would only find after it."""
    trained = set(images.about.hashes)
    if 2 * (shared := len(trained & set(calibration.about.hashes))) > len(calibration):
        raise TauProbeError(f"{shared:,} calibration images are also training images. Remove them.")
    if strangers := set(calibration.about.labels) - {*images.about.labels, None, JUNK}:
        raise TauProbeError(
            f"The calibration class {strangers.pop()} is not among the training ones."
        )
