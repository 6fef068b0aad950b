"""The commands that follow a diagnosis or an audit, spelled so that they run as printed."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tau_probe.core.files import PathLike
from tau_probe.core.patches import PATCHES
from tau_probe.data.input_types import Images
from tau_probe.diagnosis.result import Diagnosis
from tau_probe.probe.probe import Probe

_PICKS = "30"  # enough to see what scattered new images are


def after_diagnosis(
    found: Diagnosis,
    probe: Probe,
    pool: Images,
    out: PathLike | None,
    root: PathLike | None,
    fps: float | None,
) -> str:
    """Empty where a command could not name the pool or the probe."""
    entries = pool if isinstance(pool, list | tuple) else [pool]
    words = [_as_argument(entry) for entry in entries if isinstance(entry, str | os.PathLike)]
    if probe.revision is None or len(words) < len(entries):
        return ""
    sampling = {} if fps is None else {"fps": f"{fps:g}"}
    if any(not group.doubtful for group in found.groups) and out is not None and all(found.path):
        return _command(["label", *words], probe, root, review=out, **sampling)
    if found.needs_labels:
        return _command(["select", *words], probe, root, budget=_PICKS, **sampling)
    return _command(["score", *words], probe, root, **sampling)


def update_advice(probe: Probe, labels: PathLike, root: PathLike | None) -> str:
    model = probe.detector.model
    kept = model.fitted_images.sample
    if not len(kept) or not model.widths.keys() - {PATCHES} <= kept.outputs.keys():
        return f"This probe cannot be updated. Fit it again, on its own images and {labels}."
    return f"Next: {_command(['update', _as_argument(labels)], probe, root)}"


def review_command(data: list[str], audit: PathLike, options: Mapping[str, Any]) -> str:
    """Of the audit's `options`, it repeats those that find the images and decide how they look."""
    looks = [f"--{name}={options[name]}" for name in ("window", "bands", "fps") if options[name]]
    return _command(
        ["label", *map(_as_argument, data), *looks], None, options["root"], review=audit
    )


def fit_advice(labels: PathLike, root: PathLike | None) -> str:
    return f"Next: {_command(['fit', _as_argument(labels)], None, root)}"


def _command(
    words: list[str], probe: Probe | None, root: PathLike | None, **options: PathLike
) -> str:
    if probe and probe.revision is not None and probe.revision.folder != Path("probe").resolve():
        folder, here = probe.revision.folder, Path.cwd()
        options["probe"] = folder.relative_to(here) if here in folder.parents else folder
    if root is not None:
        options["root"] = root
    flags = [word for name, value in options.items() for word in (f"--{name}", _as_argument(value))]
    return shlex.join(["tau-probe", *words, *flags])


def _as_argument(path: PathLike) -> str:
    """A name that starts with a dash would be taken for an option."""
    text = os.fspath(path)
    return f"./{text}" if text.startswith("-") else text
