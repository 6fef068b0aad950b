"""How a message names an argument: as a Python caller writes it, or as a flag of the command."""

from collections.abc import Iterator
from contextlib import contextmanager

# Process-wide and not a ContextVar, because decoding threads write messages too.
_as_flags = False


def argument(name: str, value: object = None, *, flag: str | None = None) -> str:
    """`argument("image_size", 224)` is "`image_size=224`", or "--image-size 224" in a command.

    `flag` is for the few options whose flag is not their Python name.
    """
    if not _as_flags:
        return f"`{name}`" if value is None else f"`{name}={value!r}`"
    flag = flag or "--" + name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return flag
    if isinstance(value, tuple | list):
        value = ",".join(map(str, value))
    return f"{flag} {value}"


@contextmanager
def named_as_flags() -> Iterator[None]:
    """For the command line, which owns its process."""
    global _as_flags
    before, _as_flags = _as_flags, True
    try:
        yield
    finally:
        _as_flags = before
