"""The libraries that only some files need."""

import importlib
from types import ModuleType

from tau_probe.core.errors import ImageError


def library(module: str, extra: str, files: str) -> ModuleType:
    """Import it. If it is missing, that file gets an error and the run goes on."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImageError(
            f"{files} needs the `{extra}` extra: install tau-probe[{extra}]"
        ) from error
