"""The first pass of `diagnose`: the probe's own answers, and a sample of the pool."""

from collections.abc import Iterator

import numpy as np
import torch

from tau_probe.active.reservoir import Reservoir
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.rows import Place
from tau_probe.detect.batches import Batch
from tau_probe.diagnosis.known_images import KnownImages
from tau_probe.encode.reader import Reader
from tau_probe.probe.probe import Probe, scored_chunks
from .score_spool import Spool

_SAMPLE = 1500  # distinct images to learn from. The time to learn grows with its cube.


class ScoredPool:
    """Each column has an entry for every image, as in `Scores`.

    Attributes:
        is_fitted: Which images the probe holds as known ones.
        sample: Some of the other readable images, in the pool's order.
        sample_rows: Their places in the pool.
    """

    def __init__(self, probe: Probe, known: KnownImages, reader: Reader, spool: Spool) -> None:
        model = probe.detector.model
        names = ["features", *known.images.extras]
        self._widths, self._spool = {name: model.widths[name] for name in names}, spool
        fitted = model.fitted_images.identities() | set(known.images.identities())
        fitted -= set(known.junk.identities())
        self.path: list[str] = []
        self.error: list[str] = []
        self.label: list[str | None] = []
        self.places: dict[int, Place] = {}  # of the rows that are frames or boxes
        reservoir, numbers = Reservoir(_SAMPLE, model.seed), []
        for chunk, scores in scored_chunks(probe, reader):
            is_read = np.array([not error for error in scores.error], bool)
            is_fitted = np.zeros(len(scores), bool)
            if is_read.any():
                images = chunk.embeddings[is_read[[not error for error in chunk.errors]]]
                images.extras = {name: images.extras[name] for name in names[1:]}
                keys = images.identities()
                is_fitted[is_read] = [key in fitted for key in keys]
                is_fresh = is_read & ~is_fitted
                images = images[is_fresh[is_read]]
                rows = len(self.path) + np.flatnonzero(is_fresh)
                reservoir.add(images, [key for key in keys if key not in fitted], rows)
                spool.add([], rows, torch.cat(list(images.outputs.values()), 1))
            numbers.append(np.stack([scores.score, scores.p_value, scores.confidence, is_fitted]))
            self.places |= {n: at for n, at in enumerate(chunk.places(), len(self.path)) if at}
            self.path += scores.path
            self.error += scores.error
            self.label += scores.label
        if all(self.error):
            reader.unreadable.leave_out(self.path, self.error)
            raise reader.nothing_found()
        self.score, self.p_value, self.confidence, flags = np.concatenate(numbers, 1).astype(float)
        self.is_fitted = flags > 0
        self.sample, self.sample_rows = Embeddings.concatenate([]), np.empty(0, int)
        if any(not (error or seen) for error, seen in zip(self.error, self.is_fitted, strict=True)):
            sample, places = reservoir.result()
            self.sample, self.sample_rows = sample[places.argsort()], np.sort(places)

    def __iter__(self) -> Iterator[tuple[np.ndarray, Batch]]:
        """The readable images that the probe has not seen, with their places, a part at a time."""
        for _, rows, values in self._spool:
            if rows:
                outputs = values.split(list(self._widths.values()), 1)
                yield np.array(rows), Batch(dict(zip(self._widths, outputs, strict=True)))
