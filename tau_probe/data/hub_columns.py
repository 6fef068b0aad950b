"""Hugging Face's columns of images and class labels, in Parquet or in a `Dataset`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tau_probe.core.errors import TauProbeError
from tau_probe.core.rows import label_text

UNLABELLED = ""  # Unlike None, it keeps a row from taking the name of its archive's folder.


class LabelError(TauProbeError):
    """The images can be read, but their labels do not give one class for each."""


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

    def of(self, row: Mapping[str, Any], *, from_hub: bool = True) -> str:
        """The row's label. The hub writes -1 for a hidden label, as in its test splits."""
        value = row[self.name]
        if isinstance(value, list) and len(value) <= 1:
            value = value[0] if value else None
        if isinstance(value, list | dict):
            raise LabelError(f"{self.where}: `{self.name}` holds {value}, not one class an image.")
        if value == -1 and (from_hub or self.classes):
            return UNLABELLED
        if self.classes and isinstance(value, int):
            if not 0 <= value < len(self.classes):
                raise LabelError(f"{self.where}: the label {value} has no class name.")
            return self.classes[value]
        return label_text(value) or UNLABELLED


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
