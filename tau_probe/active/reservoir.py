"""A uniform sample of distinct images from a stream of any length."""

import hashlib

import numpy as np

from tau_probe.core.embeddings import Embeddings

_SLACK = 1.25  # how far past its limit it grows before compacting, which copies every row


class Reservoir:
    """Bottom-k sampling: it keeps the rows whose salted content hashes are the smallest.

    Copies of an image share a hash, so they count once.
    """

    def __init__(self, limit: int, seed: int) -> None:
        self._limit, self._salt = limit, f"{seed}/".encode()
        self._parts: list[Embeddings] = []
        self._keys = np.empty(0, np.uint64)
        self._places = np.empty(0, np.int64)
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []
        self._rows = 0
        self.copies = 0  # among the rows that were kept
        self.sampled = False  # whether any distinct image has been dropped

    def add(self, images: Embeddings, identities: list[str], places: np.ndarray) -> None:
        digests = (hashlib.sha256(self._salt + key.encode()).digest()[:8] for key in identities)
        keys = np.frombuffer(b"".join(digests), "<u8")
        if self.sampled:
            wanted = np.flatnonzero(keys < self._keys[-1])
            images, keys, places = images[wanted], keys[wanted], places[wanted]
        self._parts.append(images)
        self._waiting.append((keys, places))
        self._rows += len(images)
        if self._rows > _SLACK * self._limit:
            self._compact()

    def result(self) -> tuple[Embeddings, np.ndarray]:
        """The sample in random order, and each row's place in the stream."""
        self._compact()
        return self._parts[0], self._places

    def _compact(self) -> None:
        keys = np.concatenate([self._keys, *(keys for keys, _ in self._waiting)])
        places = np.concatenate([self._places, *(places for _, places in self._waiting)])
        first = np.unique(keys, return_index=True)[1]
        self.copies += len(keys) - len(first)
        self.sampled |= len(first) > self._limit
        kept = first[: self._limit]
        self._parts = [Embeddings.concatenate(self._parts)]  # Frees the parts before the next copy.
        self._parts = [self._parts[0][kept]]
        self._keys, self._places = keys[kept], places[kept]
        self._waiting, self._rows = [], len(kept)
