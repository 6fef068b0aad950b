"""A run's folder: `run.json`, a label table for each round, and the latest probe."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from tau_probe.core.errors import TauProbeError, brief
from tau_probe.core.files import PathLike, check_writable, replacing, write_text
from tau_probe.data.items import Item
from tau_probe.data.tables.items import table_items

FORMAT = "tau-probe-run"
VERSION = 1
MANIFEST = "run.json"

Map = tuple[Tensor, list[str], np.ndarray]  # features, predicted classes, and which were picked


@dataclass
class Run:
    """`rounds` holds the record of each finished round, and `waiting` a table to fill in."""

    folder: Path
    recipe: dict[str, Any]
    seed: int
    rounds: list[dict[str, Any]] = field(default_factory=list)
    # For each batch: the query's `seconds` and `cpu_seconds`, and the hashes `withheld`.
    queries: list[dict[str, Any]] = field(default_factory=list)
    waiting: Path | None = None


def is_run(folder: PathLike) -> bool:
    return (Path(folder) / MANIFEST).is_file()


def check_destination(folder: Path) -> None:
    check_writable(folder, folder=True)
    others = [p for p in folder.glob("*") if p.name != "labels.csv" and p.name[0] != "."]
    if others and not is_run(folder):
        raise TauProbeError(f"{folder} exists and is not a run, so it is kept. Choose another.")


def read_run(folder: PathLike) -> Run:
    path = Path(folder) / MANIFEST
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT or stored["version"] > VERSION:
            raise TauProbeError(f"{path} is from another program, or a newer tau-probe.")
        rounds, queries = (list(map(dict, stored[name])) for name in ("rounds", "queries"))
        return Run(Path(folder), dict(stored["recipe"]), int(stored["seed"]), rounds, queries)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TauProbeError(
            f"{path} is damaged: {brief(error)}. The labels are safe in the round-*.csv tables."
        ) from error


def write_run(run: Run) -> None:
    stored = {k: v for k, v in asdict(run).items() if k not in ("folder", "waiting")}
    manifest = {"format": FORMAT, "version": VERSION, **stored}
    write_text(run.folder / MANIFEST, json.dumps(manifest, indent=1))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise TauProbeError(f"Another process is working in {folder}.") from error
    with lock:
        yield


def round_table(run: Run, number: int) -> Path:
    return run.folder / f"round-{number:02d}.csv"


def offered(run: Run, rounds: int) -> list[Item]:
    """The rows of the first `rounds` tables, and of `labels.csv` if the user put one there."""
    tables = [*run.folder.glob("labels.csv"), *(round_table(run, n + 1) for n in range(rounds))]
    return [item for table in tables for item in table_items(table, labelled=True)]


def write_map(run: Run, drawn: Map) -> None:
    features, groups, picked = drawn
    about = {"groups": json.dumps(groups), "picked": json.dumps(picked.tolist())}
    with replacing(run.folder / "map.safetensors") as scratch:
        scratch.write_bytes(save({"features": features.contiguous()}, about))


def read_map(run: Run) -> Map | None:
    path = run.folder / "map.safetensors"
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            groups, picked = (json.loads(file.metadata()[name]) for name in ("groups", "picked"))
            return file.get_tensor("features"), groups, np.array(picked, bool)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise TauProbeError(f"{path} is damaged. It only feeds a plot: remove it.") from error
