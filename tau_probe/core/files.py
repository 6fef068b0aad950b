"""Atomic writes, and checks that an output path is safe to write."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from .arguments import argument
from .errors import TauProbeError, brief

PathLike = str | os.PathLike[str]

_HTML_HEAD_BYTES = 256  # enough for the first tag, after any blank lines


def expanded(path: PathLike) -> Path:
    """Expand a leading `~`, as a shell would have done for a command."""
    return Path(os.path.expanduser(path))


def cache_folder() -> Path:
    return expanded(os.environ.get("TAU_PROBE_CACHE") or platformdirs.user_cache_dir("tau-probe"))


def file_hash(path: PathLike) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_writable(path: PathLike, *, folder: bool = False) -> None:
    """Fail now, before the work, if `path` could not be written later."""
    path = expanded(path).absolute()
    folders = [path, *path.parents] if folder else path.parents
    try:
        if path.exists() and path.is_dir() != folder:
            raise TauProbeError(f"Cannot write {path}: it is a {'file' if folder else 'folder'}.")
        _try_writing(next(each for each in folders if each.exists()))
    except OSError as error:
        raise TauProbeError(f"Cannot write {path}: {brief(error)}.") from error


def can_write_in(folder: Path) -> bool:
    """`os.access` ignores the permissions of Windows."""
    try:
        _try_writing(folder)
    except OSError:
        return False
    return True


def _try_writing(folder: Path) -> None:
    # Not tempfile: denied on Windows, it tries two billion other names (CPython issue 66305).
    trial = folder / f".{secrets.token_hex(8)}.partial"
    trial.touch(exist_ok=False)
    trial.unlink()


def check_report_output(path: PathLike | None) -> None:
    """Refuse to replace any file but an HTML page with a report: it may hold labels."""
    if path is None:
        return
    check_writable(path)
    if expanded(path).is_file():
        with open(expanded(path), "rb") as file:
            start = file.read(_HTML_HEAD_BYTES).lstrip().lower()
        if start and not start.startswith((b"<!doctype html", b"<html")):
            raise TauProbeError(
                f"{path} is not a report and may hold labels, so it is kept. Choose another."
            )


def check_apart(out: PathLike | None, report: PathLike | None) -> None:
    if out and report and expanded(out).resolve() == expanded(report).resolve():
        raise TauProbeError(f"The report would replace {out}. Choose another {argument('report')}.")


def check_not_an_input(out: PathLike, inputs: object) -> None:
    if isinstance(inputs, list | tuple):
        for entry in inputs:
            check_not_an_input(out, entry)
    elif isinstance(inputs, str | Path) and expanded(inputs).resolve() == expanded(out).resolve():
        raise TauProbeError(
            f"{out} is an input too, so it is kept. Choose another {argument('out')}."
        )


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds.

    The block may make a file or a folder there. A folder can only replace an empty one.
    """
    target = expanded(path).resolve()
    scratch = target.with_name(f".{secrets.token_hex(4)}.partial{target.suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        for written in [scratch] if scratch.is_file() else scratch.rglob("*"):
            if written.is_file():
                with open(written, "rb+") as file:
                    os.fsync(file.fileno())
        if scratch.is_dir() and target.is_dir():
            target.rmdir()
        os.replace(scratch, target)
    except OSError as error:
        raise TauProbeError(f"Cannot write {path}: {brief(error)}.") from error
    finally:
        remove(scratch)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")
