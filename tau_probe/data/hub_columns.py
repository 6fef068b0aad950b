"""Hugging Face's columns of images and class labels, in Parquet or in a `Dataset`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tau_probe.core.labels import LabelError as LabelError
from tau_probe.core.labels import normalise_label

UNLABELLED = ""  # Unlike None, it keeps a row from taking the name of its archive's folder.


@dataclass(frozen=True)
class LabelColumn:
    """The column of labels in the data set that `where` names, and its class names if any."""

    where: str
    name: str
    classes: list[str] | None

    @classmethod
    def find(
        cls, where: str, columns: list[str], features: Mapping[str, Any]
    ) -> "LabelColumn | None":
        """`features` describes the columns, as `datasets.Features.to_dict` does."""
        classes = {
            name: about["names"]
            for name, about in features.items()
            if isinstance(about, dict) and "names" in about and name in columns
        }
        usual = [name for name in ("label", "labels") if name in columns]
        if not usual and len(classes) > 1:
            raise LabelError(
                f"{where} has several class columns: {', '.join(classes)}. Name one `label`."
            )
        names = [*usual, *classes]
        return cls(where, names[0], classes.get(names[0])) if names else None

    def of(self, row: Mapping[str, Any]) -> str:
        value = row[self.name]
        if self.classes and isinstance(value, int) and not -1 <= value < len(self.classes):
            raise LabelError(f"{self.where}: the label {value} has no class name.")
        return class_name(value, self.classes, self.where) or UNLABELLED


def class_name(target: Any, classes: Sequence[Any] | None, where: str) -> str | None:
    """A number is a place in `classes`, if the data set has those."""
    label = normalise_label(target, where)
    if label is None or classes is None or isinstance(target, str) or not label.isdecimal():
        return label
    return normalise_label(classes[int(label)], where) if int(label) < len(classes) else label


def image_column(schema: Any) -> str | None:
    """The Parquet column of encoded images: plain bytes, or Hugging Face's {bytes, path}."""
    import pyarrow as pa

    found = [
        column.name
        for column in schema
        if column.type in (pa.binary(), pa.large_binary())
        or (pa.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0)
    ]
    return next((name for name in ("image", "img", *found) if name in found), None)
