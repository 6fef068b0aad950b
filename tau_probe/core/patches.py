"""Grids of patch features, which differ in shape from image to image and are too large to hold."""

import tempfile
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from .arguments import argument
from .errors import TauProbeError, brief, require

PATCHES = "patches"
_BYTES_IN_MEMORY = 128 * 2**20  # Beyond this, a spill file moves to the disk.

Size = tuple[int, int]  # height and width


def needs_images_message() -> str:
    return (
        "Patch scorers need the images themselves, not stored or pooled features. Pass the images, "
        f"without {argument('pooled_only', True)}."
    )


class SpillFile:
    """Holds grids as float16: in memory while they are few, and then in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._lock = threading.Lock()

    def __del__(self) -> None:
        self._file.close()

    def put(self, grid: Tensor) -> "Spilled":
        try:
            with self._lock:
                start = self._file.seek(0, 2)
                self._file.write(grid.half().contiguous().numpy().data)
                self._file.flush()
        except OSError as error:
            raise TauProbeError(
                f"Cannot keep the patch features in {tempfile.gettempdir()}: {brief(error)}. Free "
                "some space there, or set TMPDIR to a folder with more."
            ) from error
        return Spilled(self, start, grid.shape)

    def get(self, start: int, shape: torch.Size) -> Tensor:
        grid = torch.empty(shape, dtype=torch.half)
        with self._lock:
            self._file.seek(start)
            self._file.readinto(grid.numpy().data)
        return grid


class Spilled(NamedTuple):
    """Where one grid lies in a spill file."""

    spill_file: SpillFile
    start: int
    shape: torch.Size


@dataclass(frozen=True, eq=False)
class Patches:
    """A grid [h, w, C] for each image, with the image's own size in pixels.

    Among a batch's outputs it acts like a tensor [N, C]: it has that `shape`, and is indexed by
    rows. A fit on many images has no grid for some of them.
    """

    grids: Sequence[Tensor | Spilled | None]
    sizes: Sequence[Size]
    width: int
    device: torch.device | str = "cpu"

    @classmethod
    def of(cls, values: Any, sizes: Sequence[Size] = ()) -> "Patches":
        """From [N, h, w, C], or a list of [h, w, C]. Without `sizes`, a patch is one pixel."""
        if isinstance(values, Patches):
            return values
        grids = [torch.as_tensor(grid).detach().cpu() for grid in values]
        require(
            all(grid.ndim == 3 and grid.numel() for grid in grids)
            and len({grid.shape[2] for grid in grids}) <= 1,
            "Patches must be shaped [rows, columns, width] for each image, with one width for all.",
        )
        sizes = sizes or [(grid.shape[0], grid.shape[1]) for grid in grids]
        return cls(grids, sizes, width=grids[0].shape[2] if grids else 0)

    def as_output(self) -> Tensor:
        """Itself, typed as the other outputs are."""
        return cast(Tensor, self)

    def __len__(self) -> int:
        return len(self.grids)

    def __getitem__(self, rows: Sequence[int] | np.ndarray | Tensor | slice) -> "Patches":
        index = np.arange(len(self))[rows.numpy() if isinstance(rows, Tensor) else rows]
        grids, sizes = [self.grids[i] for i in index], [self.sizes[i] for i in index]
        return replace(self, grids=grids, sizes=sizes)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def present(self) -> Tensor:
        """Which rows have a grid."""
        return torch.tensor([grid is not None for grid in self.grids], dtype=torch.bool)

    def grid(self, row: int) -> Tensor:
        """One image's patches, float32 [h, w, C]."""
        kept = self.grids[row]
        if kept is None:
            raise TauProbeError("This image's patches were not kept. Embed it again to score it.")
        grid = kept.spill_file.get(kept.start, kept.shape) if isinstance(kept, Spilled) else kept
        return grid.to(self.device).float()

    def to(self, device: torch.device | str) -> "Patches":
        return replace(self, device=device)

    def cpu(self) -> "Patches":
        return self.to("cpu")

    def totals(self) -> Tensor:
        """Each grid's sum, which is finite only if all its values are."""
        rows = enumerate(self.present.tolist())
        return torch.tensor([float(self.grid(row).sum()) if kept else 0 for row, kept in rows])


def joined(parts: Iterable[Any]) -> Any:
    """The rows of several tensors, or of several `Patches`."""
    parts = list(parts)
    if not isinstance(parts[0], Patches):
        return torch.cat(parts)
    require(len({part.width for part in parts}) == 1, "These patches come from two backbones.")
    grids = [grid for part in parts for grid in part.grids]
    sizes = [size for part in parts for size in part.sizes]
    return replace(parts[0], grids=grids, sizes=sizes)
