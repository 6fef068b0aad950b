"""How long jobs report progress. The library is silent until a caller installs a display."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Advance = Callable[[int], None]
Display = Callable[[str, int | None, str], AbstractContextManager[Advance]]

display: ContextVar[Display | None] = ContextVar("display", default=None)
# Is told what a backbone runs on, each time that a pass over images or a training begins.
announcer: ContextVar[Callable[[str], None] | None] = ContextVar("announcer", default=None)


@contextmanager
def announcing_to(listener: Callable[[str], None] | None) -> Iterator[None]:
    token = announcer.set(listener)
    try:
        yield
    finally:
        announcer.reset(token)


def announce(line: Callable[[], str]) -> None:
    """The line is made only if there is someone to tell."""
    if (listener := announcer.get()) is not None:
        listener(line())


@contextmanager
def task(description: str, total: int | None, unit: str = "images") -> Iterator[Advance]:
    show = display.get()
    if show is None:
        yield lambda steps: None
    else:
        with show(description, total, unit) as advance:
            yield advance
