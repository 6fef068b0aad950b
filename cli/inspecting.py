"""`info`, `zoo` and `cache`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import tau_probe
from tau_probe.core import catalogue
from . import options as o
from .terminal import print_json, print_table, say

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


def zoo() -> None:
    """List the backbone aliases and training recipes."""
    aliases = [
        (name, entry["backbone"], entry["about"]) for name, entry in catalogue.aliases().items()
    ]
    print_table(["alias", "backbone", ""], aliases)
    print()
    print_table(
        ["recipe", ""], [(name, entry["about"]) for name, entry in catalogue.recipes().items()]
    )


def cache(action: Annotated[Literal["size", "clear"], typer.Argument()] = "size") -> None:
    """Show the feature cache's size, or clear it. TAU_PROBE_CACHE moves it."""
    from tau_probe.core.files import cache_folder
    from tau_probe.encode import cache as feature_cache

    folder = cache_folder()
    files = feature_cache.describe(folder)
    total = f"{sum(file.size for file in files) / 1e6:,.1f} MB"
    if action == "clear":
        feature_cache.clear(folder)
        say(f"Cleared {total} from {folder}.")
    else:
        rows = [
            (file.description, f"{file.entries:,}", f"{file.size / 1e6:,.1f} MB") for file in files
        ]
        print_table(["backbone", "vectors", "size"], [*rows, (f"all, in {folder}", "", total)])
