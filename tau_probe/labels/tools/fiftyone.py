"""FiftyOne's image classification data set: `data/` and `labels.json`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tau_probe.labels.records import Annotation, ToolBatch

LABELS = "labels.json"


def write(folder: Path, batch: ToolBatch) -> None:
    numbers = {name: index for index, name in enumerate(batch.classes)}
    labels = {
        Path(copy.name).stem: numbers.get(copy.pick.predicted or "") if batch.suggest else None
        for copy in batch.copies
    }
    (folder / LABELS).write_text(json.dumps({"classes": batch.classes, "labels": labels}, indent=1))


def read(stored: dict[str, Any]) -> Iterator[Annotation]:
    def name(value: Any) -> str:
        value = value["label"] if isinstance(value, dict) else value
        is_class_number = isinstance(value, int) and value >= 0 and stored["classes"]
        return stored["classes"][value] if is_class_number else str(value)

    for key, value in stored["labels"].items():
        if value is None:
            value = []
        values = value if isinstance(value, list) else [value]
        yield Annotation(key, tuple(map(name, values)))
