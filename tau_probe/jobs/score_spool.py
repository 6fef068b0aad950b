"""Rows that wait on disk for what only the whole pool can settle."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from tau_probe.core.errors import TauProbeError, brief

Records = list[dict[str, Any]]


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def add(self, records: Records, rows: np.ndarray, features: Tensor) -> None:
        """`rows` numbers the images whose `features` these are."""
        head = [records, rows.tolist(), features.shape]
        self._file.write(json.dumps(head).encode() + b"\n" + features.numpy().tobytes())

    def __iter__(self) -> Iterator[tuple[Records, list[int], Tensor]]:
        self._file.seek(0)
        while line := self._file.readline():
            records, marked, (rows, width) = json.loads(line)
            values = np.frombuffer(self._file.read(4 * rows * width), np.float32)
            yield records, marked, torch.tensor(values).view(rows, width)


@contextmanager
def spooled(out: Path) -> Iterator[Spool]:
    """Beside the output, which needs as much room, since the temporary folder may be memory."""
    nearest = next(folder for folder in out.resolve().parents if folder.exists())
    try:
        with tempfile.TemporaryFile(dir=nearest) as file:
            yield Spool(file)
    except OSError as error:
        raise TauProbeError(f"Cannot write {out}: {brief(error)}.") from error
