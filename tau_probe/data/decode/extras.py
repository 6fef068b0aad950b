"""The libraries that only some files need."""

from types import ModuleType

from tau_probe.core.errors import ImageError, import_extra


def library(module: str, extra: str, files: str) -> ModuleType:
    """Import it. If it is missing, that file gets an error and the run goes on."""
    return import_extra(module, extra, files, ImageError)
