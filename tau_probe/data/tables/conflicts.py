"""A table that lists one path under two labels is an error, except to those who look for that."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_allowed = ContextVar("conflicts_allowed", default=False)


@contextmanager
def allowing_conflicts() -> Iterator[None]:
    """A table that is listed within this gives both rows, each with its own label."""
    token = _allowed.set(True)
    try:
        yield
    finally:
        _allowed.reset(token)


def are_conflicts_allowed() -> bool:
    return _allowed.get()
