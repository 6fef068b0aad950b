"""`fit`: `Probe.fit`, into a folder that may already hold a probe."""

from collections.abc import Sequence
from typing import Any

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, warn
from tau_probe.core.files import PathLike, expanded
from tau_probe.encode.reader import open_stored
from tau_probe.probe import storage
from tau_probe.probe.encoder_options import LoadSettings
from tau_probe.probe.probe import Probe


def fit_and_save(data: Sequence[str], out: PathLike, *, bundle: bool, **options: Any) -> Probe:
    """`options` are those of `Probe.fit`."""
    storage.check_destination(out)
    if options.get("backbone") is None and not any(map(open_stored, data)):
        options["backbone"] = _kept_backbone(out, options.get("checkpoint"))
    folder = LoadSettings(options.get("backbone")).probe_folder
    storage.check_weights_kept(out, storage.read_backbone(folder) if folder else None)
    # One path alone may be an inspection set, whose layout says which part to fit on.
    probe = Probe.fit(data[0] if len(data) == 1 else data or None, **options)
    probe.save(out, bundle=bundle)
    return probe


def _kept_backbone(out: PathLike, checkpoint: PathLike | None) -> str | None:
    """With no backbone named, a probe that is fitted again keeps the one that it has."""
    try:
        saved = storage.read_backbone(out)
    except TauProbeError:  # There is none, or it is damaged.
        return None
    if saved is None or (checkpoint and saved.spec.trained):
        return None
    title = saved.spec.title
    if not saved.spec.name:
        warn(f"The probe at {out} used {title}. It is replaced by one with the default backbone.")
        return None
    warn(f"The probe at {out} keeps its backbone, {title}. {argument('backbone')} changes it.")
    return title if checkpoint else str(expanded(out).absolute())
