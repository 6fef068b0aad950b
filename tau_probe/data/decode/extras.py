"""The libraries that only some files need."""

import importlib
from types import ModuleType

from tau_probe.core.errors import ImageError


def library(module: str, extra: str, files: str) -> ModuleType:
    """A missing one costs that file's row, not the run."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImageError(
            f"{files} needs the `{extra}` extra: install tau-probe[{extra}]"
        ) from error
