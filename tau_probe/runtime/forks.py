"""Surviving a fork, as `gunicorn --preload` makes. A child has none of its parent's threads."""

import ctypes
import os
from typing import Any

_OMP_PAUSE_SOFT = 1


def abandon(value: Any) -> None:
    """Never free it, even at exit: an engine's destructor waits for its threads to end."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _end_torchs_threads() -> None:
    """GNU OpenMP would wait in the child for threads that are gone. Both sides start new ones."""
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if pause is not None:
        pause(_OMP_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(before=_end_torchs_threads)
