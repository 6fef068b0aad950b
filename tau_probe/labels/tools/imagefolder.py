"""Hugging Face's imagefolder: images beside a `metadata.csv`."""

from dataclasses import asdict
from pathlib import Path

from tau_probe.core.rows import metadata_columns
from tau_probe.data.tables.writer import write_table
from tau_probe.labels.records import ToolBatch

TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_COLUMNS = {"file_name": str, "label": str, "rank": int, "predicted": str, "reason": str}


def write(folder: Path, batch: ToolBatch) -> None:
    rows = (
        {
            **asdict(copy.pick),
            "file_name": copy.name,
            "label": copy.pick.predicted if batch.suggest else None,
        }
        for copy in batch.copies
    )
    used = metadata_columns(copy.pick for copy in batch.copies)
    write_table(folder / TABLES[0], _COLUMNS | dict.fromkeys(used, str), rows)
