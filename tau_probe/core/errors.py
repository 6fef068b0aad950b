"""The failures and warnings that a user can act on."""

import importlib
import warnings
from types import ModuleType


class TauProbeError(Exception):
    """Bad input or a failed step. The message says what to do; the CLI shows nothing else.

    Examples:
        >>> try:
        ...     Probe.load("nowhere")
        ... except TauProbeError as error:
        ...     print(error)
        There is no probe at nowhere. Make one with `tau-probe fit`.
    """


class ImageError(TauProbeError):
    """One image cannot be used. A run over many images records it and goes on."""


class TauProbeWarning(UserWarning):
    """The result stands, but is weaker than the user may assume.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always", TauProbeWarning)
        ...     _ = Detector().fit(features[:5])
        >>> "no image can be flagged" in str(caught[-1].message)
        True
    """


def warn(message: str) -> None:
    warnings.warn(message, TauProbeWarning, stacklevel=3)


def brief(error: BaseException) -> str:
    """The first line of another library's error, for use inside one of our messages."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def require(holds: object, message: str) -> None:
    if not holds:
        raise TauProbeError(message)


def some(names: list[str], limit: int = 3, *, total: int | None = None) -> str:
    """The first few names. `total` is how many there are, if `names` holds only some."""
    total = len(names) if total is None else total
    more = f" and {total - limit:,} more" if total > limit else ""
    return ", ".join(names[:limit]) + more


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise TauProbeError(
            f"{purpose} needs the `{extra}` extra: install tau-probe[{extra}]."
        ) from error
