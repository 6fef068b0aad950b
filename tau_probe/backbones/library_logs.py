"""Keeping other libraries' logging from changing the calling program's."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def root_logger_spared() -> Iterator[None]:
    """Drop what this thread logs straight to the root logger, as some libraries do.

    Such a call also configures a root logger that has no handler, after which the program's own
    `basicConfig` does nothing. Python's handler of last resort stands in, and prints as before.
    """
    thread = threading.get_ident()

    def is_another_threads(record: logging.LogRecord) -> bool:
        return record.thread != thread

    stand_in = None if logging.root.handlers else logging.lastResort
    logging.root.addFilter(is_another_threads)
    if stand_in is not None:
        logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeFilter(is_another_threads)
        if stand_in is not None:
            logging.root.removeHandler(stand_in)


@contextmanager
def errors_only(*libraries: str) -> Iterator[None]:
    """Raise the level of these libraries' loggers for the block. No other logger is touched."""
    below = tuple(f"{library}." for library in libraries)
    names = {*libraries, *(n for n in list(logging.root.manager.loggerDict) if n.startswith(below))}
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
