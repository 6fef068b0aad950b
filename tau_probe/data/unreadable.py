"""What an unreadable image does: it stops a strict run, and any other run goes on without it."""

from collections.abc import Sequence

from tau_probe.core.errors import TauProbeError, some, warn

_MAX_NAMED = 200  # a bound on memory; the rest are only counted


class Unreadable:
    """The images that a pass has left out. An image's error is empty if it was read."""

    def __init__(self, *, strict: bool = False) -> None:
        self._strict = strict
        self.count = 0
        self.first: list[tuple[str, str]] = []  # paths and reasons

    def check(self, paths: Sequence[str], errors: Sequence[str]) -> None:
        """For a job that gives each unreadable image a row, and so leaves none out."""
        if self._strict and any(errors):
            path, error = failures_in(paths, errors)[0]
            raise TauProbeError(f"Cannot use {path or 'an image'}: {error}.")

    def leave_out(self, paths: Sequence[str], errors: Sequence[str]) -> None:
        self.check(paths, errors)
        self.add(failures_in(paths, errors))

    def add(self, failures: Sequence[tuple[str, str]], count: int | None = None) -> None:
        """`count` is how many there were, if `failures` names only some."""
        self.count += len(failures) if count is None else count
        self.first += failures[: _MAX_NAMED - len(self.first)]

    def warn(self) -> None:
        if self.count:
            named = [f"{path} ({error})" for path, error in self.first]
            warn(f"{self.count:,} unreadable images are left out: {some(named, total=self.count)}.")


def failures_in(paths: Sequence[str], errors: Sequence[str]) -> list[tuple[str, str]]:
    return [(path, error) for path, error in zip(paths, errors, strict=True) if error]
