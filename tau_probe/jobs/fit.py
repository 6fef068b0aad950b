"""`fit`: `Probe.fit`, into a folder that may already hold a probe."""

from collections.abc import Sequence
from typing import Any

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, require, some, warn
from tau_probe.core.files import PathLike, expanded
from tau_probe.encode.reader import open_stored
from tau_probe.probe import storage
from tau_probe.probe.encoder_options import LoadSettings
from tau_probe.probe.probe import Probe


def fit_and_save(data: Sequence[str], out: PathLike, *, bundle: bool, **options: Any) -> Probe:
    """`options` are those of `Probe.fit`."""
    storage.check_destination(out)
    named = options.get("backbone")
    if named is None and _keeps_backbone(out, data, options):
        options["backbone"] = str(expanded(out).absolute())
    # One path alone may be an inspection set, whose layout says which part to fit on.
    probe = Probe.fit(data[0] if len(data) == 1 else data or None, **options)
    _check_classes_kept(out, probe.classes, named)
    probe.save(out, bundle=bundle)
    return probe


def _keeps_backbone(out: PathLike, data: Sequence[str], options: dict[str, Any]) -> bool:
    """With no backbone named, a probe that is fitted again keeps the one that it has."""
    if not storage.is_probe(out):
        return False
    try:
        saved = storage.read_backbone(out)
    except TauProbeError:  # Fitting again is how a damaged probe is replaced.
        return False
    if saved is None or any(map(open_stored, data)):
        return False
    spec = saved.spec
    asks_for_another = options.get("checkpoint") or options.get("image_size")
    if spec.name and spec.preprocessing.mode != "area" and not asks_for_another:
        warn(
            f"The probe at {out} keeps its backbone, {spec.title}. {argument('backbone')} "
            "changes it."
        )
        return True
    require(
        not spec.trained,
        f"The probe at {out} holds trained weights, so it is kept. Choose another "
        f"{argument('out')}.",
    )
    warn(f"The probe at {out} used {spec.title}. It is replaced by one with the default backbone.")
    return False


def _check_classes_kept(out: PathLike, classes: list[str], backbone: str | None) -> None:
    """Refuse to overwrite the probe that `backbone` names if classes would be lost."""
    folder = LoadSettings(backbone).probe_folder
    if folder is not None and expanded(folder).resolve() == expanded(out).resolve():
        lost = [name for name in storage.read_description(folder)["classes"] if name not in classes]
        require(
            not lost,
            f"This would replace the probe at {folder}, and lose its classes {some(lost)}. Choose "
            f"another {argument('out')}, or add to it with `tau-probe update`.",
        )
