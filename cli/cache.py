"""`cache`."""

from typing import Annotated, Literal

import typer

from .terminal import print_table, say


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
