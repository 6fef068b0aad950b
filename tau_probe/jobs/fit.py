"""Fitting into a folder that already holds a probe."""

from collections.abc import Iterable

from tau_probe.core.errors import TauProbeError, require, some, warn
from tau_probe.core.files import PathLike, expanded
from tau_probe.encode.reader import open_stored
from tau_probe.probe import storage
from tau_probe.probe.encoder_options import EncoderOptions, probe_folder, shaping


def keeping_backbone(out: PathLike, data: Iterable[str], options: EncoderOptions) -> EncoderOptions:
    """With no backbone named, a probe that is fitted again keeps the one that it has."""
    storage.check_destination(out)
    if options.get("backbone") is not None or not storage.is_probe(out):
        return options
    try:
        saved = storage.read_backbone(out)
    except TauProbeError:  # Fitting again is how a damaged probe is replaced.
        return options
    if saved is None or any(map(open_stored, data)):
        return options
    title, plain = saved.spec.title, saved.spec.preprocessing.mode != "area"
    if (
        saved.spec.name
        and plain
        and not shaping(options) - {"resize", "window", "bands", "root", "seed"}
    ):
        warn(f"The probe at {out} keeps its backbone, {title}. --backbone changes it.")
        return {**options, "backbone": str(expanded(out).absolute())}
    require(
        not saved.spec.trained,
        f"The probe at {out} holds trained weights, so it is kept. Choose another --out.",
    )
    warn(f"The probe at {out} used {title}. It is replaced by one with the default backbone.")
    return options


def check_classes_kept(out: PathLike, classes: list[str], backbone: str | None) -> None:
    """Borrowing a probe's backbone is no wish to replace that probe."""
    folder = probe_folder(backbone)
    if folder is not None and expanded(folder).resolve() == expanded(out).resolve():
        lost = [name for name in storage.outline(folder)["classes"] if name not in classes]
        require(
            not lost,
            f"This would replace the probe at {folder}, and lose its classes {some(lost)}. Choose "
            "another --out, or add to it with `tau-probe update`.",
        )
