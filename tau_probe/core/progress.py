"""How long jobs report progress. The library is silent until a caller installs a display."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Advance = Callable[[int], None]
Display = Callable[[str, int | None, str], AbstractContextManager[Advance]]

display: ContextVar[Display | None] = ContextVar("display", default=None)


@contextmanager
def task(description: str, total: int | None, unit: str = "images") -> Iterator[Advance]:
    show = display.get()
    if show is None:
        yield lambda steps: None
    else:
        with show(description, total, unit) as advance:
            yield advance
