"""What a backbone makes of images: the only thing that scorers and strategies ever see."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .errors import TauProbeError
from .labels import as_stored
from .patches import PATCHES, Patches, joined
from .rows import PLURALS, RowIndex, Rows, row_numbers

JUNK = "_junk"  # the label of an image that is outside every class
VIEWS = "view_"  # prefix of an output computed on augmented views, shaped [N, views, width]
SCRAMBLED = "scrambled_"  # prefix of an output computed on the image with its tiles shuffled

Outputs = Mapping[str, Tensor]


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
    # The columns of `Row` that have no field above. Read them through `rows`.
    other_columns: dict[str, list[Any]] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        self.features = _as_floats(self.features, "features")
        if self.features.ndim != 2 or (len(self) and not self.features.shape[1]):
            shape = list(self.features.shape)
            raise TauProbeError(f"Features must be shaped [images, width], not {shape}.")
        self.extras = {
            name: Patches.of(value).as_output() if name == PATCHES else _as_floats(value, name)
            for name, value in self.extras.items()
        }
        if "logits" in self.extras and self.extras["logits"].ndim == 1:  # a binary classifier's
            self.extras["logits"] = self.extras["logits"][:, None]
        count = len(self)
        for name, value in _as_fields(Rows.from_columns(count, self.rows.columns)).items():
            setattr(self, name, value)
        for name, output in self.extras.items():
            if len(output) != count:
                raise TauProbeError(f"There are {count:,} feature rows but {len(output):,} {name}.")

    @classmethod
    def of(
        cls,
        features: Any,
        rows: Rows,
        extras: Mapping[str, Any] | None = None,
        backbone: dict[str, Any] | None = None,
    ) -> "Embeddings":
        return cls(features, extras=dict(extras or {}), backbone=backbone, **_as_fields(rows))

    @property
    def rows(self) -> Rows:
        """Every column as one table. It shares these lists, so it costs nothing to take."""
        own = {name: getattr(self, plural) for name, plural in _COLUMN_FIELDS.items()}
        return Rows(own | self.other_columns)

    def __len__(self) -> int:
        return len(self.features)

    def __repr__(self) -> str:
        return f"Embeddings({list(self.features.shape)}, extras={sorted(self.extras)})"

    def __getitem__(self, rows: RowIndex) -> "Embeddings":
        index = row_numbers(rows, len(self))
        extras = {name: value[index] for name, value in self.extras.items()}
        return Embeddings.of(self.features[index], self.rows[index], extras, self.backbone)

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
        return replace(self, labels=self.rows.labelled(labels).labels)

    def matched_to(self, classes: Iterable[str]) -> "Embeddings":
        """With each label spelled as the one of a probe's or a model's `classes` that it names."""
        return replace(self, labels=as_stored(self.labels, classes))

    def non_finite(self) -> Tensor:
        """Which rows hold a NaN or an infinity in any output."""
        totals = [
            value.totals() if isinstance(value, Patches) else value.flatten(1).sum(1)
            for value in self.outputs.values()
        ]
        return ~torch.stack(totals).isfinite().all(0)

    def name(self, row: int) -> str:
        return self.rows.name(row)

    @staticmethod
    def concatenate(parts: Iterable["Embeddings"]) -> "Embeddings":
        filled = [part for part in parts if len(part)]
        if len(filled) <= 1:
            return filled[0] if filled else Embeddings(torch.empty(0, 0))
        first = filled[0]
        if any(part.features.shape[1] != first.features.shape[1] for part in filled):
            raise TauProbeError("These features differ in width: they come from two backbones.")
        shared = [name for name in first.extras if all(name in part.extras for part in filled)]
        return Embeddings.of(
            torch.cat([part.features for part in filled]),
            Rows.concatenate([part.rows for part in filled]),
            {name: joined(part.extras[name] for part in filled) for name in shared},
            first.backbone,
        )


# The columns that Embeddings has a field for, and that field's name.
_COLUMN_FIELDS = {
    name: plural for name, plural in PLURALS.items() if plural in Embeddings.__dataclass_fields__
}


def _as_fields(rows: Rows) -> dict[str, Any]:
    others = dict(rows.columns)
    own = {plural: others.pop(name) for name, plural in _COLUMN_FIELDS.items()}
    return {**own, "other_columns": others}


Features = Embeddings | Tensor | ArrayLike
Labels = Iterable[object]


def as_embeddings(features: Features, labels: Labels | None = None) -> Embeddings:
    if isinstance(features, str | os.PathLike):
        raise TauProbeError("Pass an array or Embeddings here; a Probe's fit and score take files.")
    if not isinstance(features, Embeddings):
        values = _as_floats(features, "features")
        features = Embeddings(values[None] if values.ndim == 1 else values)
    return features if labels is None else features.labelled(labels)


def _as_floats(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to("cpu", torch.float32)
    try:
        return torch.from_numpy(np.require(values, np.float32, ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise TauProbeError(f"The {name} must be an array of numbers.") from error
