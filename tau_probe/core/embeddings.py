"""What a backbone makes of images: the only thing that scorers and strategies ever see."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .errors import TauProbeError
from .patches import PATCHES, Patches, joined

JUNK = "_junk"
VIEWS = "view_"  # prefix of an output computed on augmented views, shaped [N, views, width]
SCRAMBLED = "scrambled_"  # prefix of an output computed on the image with its tiles shuffled

Outputs = Mapping[str, Tensor]
_COLUMNS = ("paths", "labels", "hashes", "picked", "groups")


@dataclass(eq=False)
class Embeddings:
    """Raw float32 features [N, D], with what is known about each row.

    `extras` holds the backbone's other outputs by name, such as `stages` and `logits`. Its
    `patches` are given as [N, h, w, C] or a list of [h, w, C], and read with `.grid(row)`.
    `labels` has None for an unlabelled row. `hashes` identify image content. `picked` says how an
    image came to be labelled. `backbone` describes the network and its preprocessing, if known.
    Rows that share one of `groups`, such as a patient or a video, stay together in a fold.
    Each list has N entries, and may be left out. Indexing takes rows.

    Examples:
        >>> images = Embeddings(np.eye(3), labels=["cat", "dog", None])
        >>> len(images), images[[1, 2]].labels
        (3, ['dog', None])
    """

    features: Tensor
    paths: list[str] = field(default_factory=list)
    labels: list[str | None] = field(default_factory=list)
    hashes: list[str] = field(default_factory=list)
    picked: list[str] = field(default_factory=list)
    extras: dict[str, Tensor] = field(default_factory=dict)
    backbone: dict[str, Any] | None = None
    groups: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.features = _as_floats(self.features, "features")
        if self.features.ndim != 2 or (len(self) and not self.features.shape[1]):
            shape = list(self.features.shape)
            raise TauProbeError(f"Features must be shaped [images, width], not {shape}.")
        self.extras = {
            name: Patches.of(value).as_output() if name == PATCHES else _as_floats(value, name)
            for name, value in self.extras.items()
        }
        count = len(self)
        self.paths = list(self.paths) or [""] * count
        self.labels = [label_text(label) for label in _listed(self.labels)] or [None] * count
        self.hashes = list(self.hashes) or [""] * count
        self.picked = list(self.picked) or [""] * count
        self.groups = [label_text(group) or "" for group in _listed(self.groups)] or [""] * count
        columns = {name: getattr(self, name) for name in _COLUMNS} | self.extras
        for name, column in columns.items():
            if len(column) != count:
                raise TauProbeError(f"There are {count:,} feature rows but {len(column):,} {name}.")

    def __len__(self) -> int:
        return len(self.features)

    def __repr__(self) -> str:
        return f"Embeddings({list(self.features.shape)}, extras={sorted(self.extras)})"

    def __getitem__(self, rows: Sequence[int] | np.ndarray | Tensor | slice) -> "Embeddings":
        index = np.arange(len(self))[rows.numpy() if isinstance(rows, Tensor) else rows]
        return Embeddings(
            self.features[index],
            **{name: [getattr(self, name)[i] for i in index] for name in _COLUMNS},
            extras={name: value[index] for name, value in self.extras.items()},
            backbone=self.backbone,
        )

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {"features": self.features, **self.extras}

    def pooled(self) -> "Embeddings":
        """The same rows without their patches, which are too large to keep."""
        return replace(self, extras={k: v for k, v in self.extras.items() if k != PATCHES})

    def identities(self) -> list[str]:
        """A key that two copies of one image share: its content hash, or else its features'."""
        rows = self.features.numpy()
        return [
            known or hashlib.sha256(row.tobytes()).hexdigest()
            for known, row in zip(self.hashes, rows, strict=True)
        ]

    def labelled(self, labels: Iterable[object]) -> "Embeddings":
        listed = _listed(labels)
        if len(listed) != len(self):
            raise TauProbeError(f"There are {len(self):,} images but {len(listed):,} labels.")
        return replace(self, labels=listed)

    def non_finite(self) -> Tensor:
        """Which rows hold a NaN or an infinity in any output."""
        totals = [
            value.totals() if isinstance(value, Patches) else value.flatten(1).sum(1)
            for value in self.outputs.values()
        ]
        return ~torch.stack(totals).isfinite().all(0)

    def name(self, row: int) -> str:
        return self.paths[row] or f"row {row}"

    @staticmethod
    def concatenate(parts: Iterable["Embeddings"]) -> "Embeddings":
        filled = [part for part in parts if len(part)]
        if len(filled) <= 1:
            return filled[0] if filled else Embeddings(torch.empty(0, 0))
        first = filled[0]
        if any(part.features.shape[1] != first.features.shape[1] for part in filled):
            raise TauProbeError("These features differ in width: they come from two backbones.")
        shared = [name for name in first.extras if all(name in part.extras for part in filled)]
        return Embeddings(
            torch.cat([part.features for part in filled]),
            **{name: [v for part in filled for v in getattr(part, name)] for name in _COLUMNS},
            extras={name: joined(part.extras[name] for part in filled) for name in shared},
            backbone=first.backbone,
        )


Features = Embeddings | Tensor | ArrayLike
Labels = Iterable[object]


def as_embeddings(features: Features, labels: Labels | None = None) -> Embeddings:
    if isinstance(features, str | os.PathLike):
        raise TauProbeError("Pass an array or Embeddings here; a Probe's fit and score take files.")
    if not isinstance(features, Embeddings):
        values = _as_floats(features, "features")
        features = Embeddings(values[None] if values.ndim == 1 else values)
    return features if labels is None else features.labelled(labels)


def label_text(label: Any) -> str | None:
    """A label of any type as text; None, NaN, pandas' NA and "" mean unlabelled."""
    label = label.item() if isinstance(label, Tensor | np.generic) else label
    if label is None or (label == label) is not True:  # NA equals nothing, not even False.
        return None
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    return str(label) or None


def _listed(values: Any) -> list[Any]:
    if getattr(values, "shape", ())[1:] == (1,):  # a column
        values = np.asarray(values)[:, 0]
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _as_floats(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to("cpu", torch.float32)
    try:
        return torch.from_numpy(np.require(values, np.float32, ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise TauProbeError(f"The {name} must be an array of numbers.") from error
