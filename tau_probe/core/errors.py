"""The failures and warnings that a user can act on."""

import importlib
import re
import warnings
from functools import cache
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


def import_extra(
    module: str, extra: str, purpose: str, failure: type[TauProbeError] = TauProbeError
) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise failure(missing_extra(extra, purpose)) from error


def missing_extra(extra: str, purpose: str) -> str:
    """The command names the extra's own packages, because tau-probe is not on PyPI."""
    packages = " ".join(f'"{package}"' for package in _packages_of(extra))
    command = f"`pip install {packages}`" if packages else f'`pip install ".[{extra}]"` in a clone'
    return f"{purpose} needs the `{extra}` extra. Run {command}."


@cache  # Each image of a pool may ask.
def _packages_of(extra: str) -> tuple[str, ...]:
    """Empty if tau-probe runs from a source tree that was never installed."""
    from importlib.metadata import PackageNotFoundError, requires

    try:
        declared = requires("tau-probe") or []
    except PackageNotFoundError:
        return ()
    packages: list[str] = []
    for line in declared:
        package, _, marker = line.partition(";")
        if marker.strip() != f'extra == "{extra}"':
            continue
        if ours := re.fullmatch(r"tau[-_]probe\[(.*)\]", package):
            packages += [each for name in ours[1].split(",") for each in _packages_of(name)]
        else:
            packages.append(package)
    return tuple(dict.fromkeys(packages))
