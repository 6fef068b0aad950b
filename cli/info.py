"""`info`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tau_probe
from . import options as o
from .terminal import print_json, print_table

_SHOWN = 20


def info(
    folder: Annotated[Path | None, typer.Argument(metavar="[PROBE]", help="As --probe.")] = None,
    probe: o.ProbeFolder = Path("probe"),
    as_json: o.Json = False,
) -> None:
    """Describe a probe."""
    if folder is not None and probe != Path("probe"):
        raise typer.BadParameter("Name one probe.")
    described = tau_probe.Probe.load(folder or probe).info()
    if as_json:
        print_json(described)
    else:
        rows = [(key.replace("_", " "), _plain(value)) for key, value in described.items()]
        print_table(["", ""], rows)


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key} {_plain(entry)}" for key, entry in value.items()]
    if isinstance(value, list):
        return ", ".join(map(_plain, value[:_SHOWN])) + ", ..." * (len(value) > _SHOWN) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
