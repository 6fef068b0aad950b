"""`fit`, `calibrate` and `update`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import tau_probe
from tau_probe import TauProbeError
from tau_probe.core.errors import some
from . import options as o
from .terminal import say, say_counts

_SHOWN, _MOST_FOR_A_CURVE = 20, 3000
_Data = Annotated[
    list[str], typer.Argument(metavar="DATA...", help="Class folders, a table or embeddings.")
]
_Out = Annotated[Path | None, typer.Option(help="The folder to write.", show_default="--probe")]


@o.shared(o.choosing, o.loading)
def fit(
    data: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[DATA]...",
            help="Class folders, a flat folder, a table or embeddings.",
            show_default="train",
        ),
    ] = None,
    scorer: Annotated[
        str, typer.Option(help="One scorer or several, with any settings, as in knn:k=5,fre.")
    ] = "auto",
    alpha: o.Alpha = 0.05,
    calibration: o.Calibration = None,
    out: Annotated[Path, typer.Option(help="The probe folder to write.")] = Path("probe"),
    classes: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,C",
            help="Your model's classes in order. With no DATA, fit from these names, with CLIP.",
        ),
    ] = None,
    negatives: Annotated[
        str | None,
        typer.Option(metavar="X,Y", help="With --classes alone, names of what does not belong."),
    ] = None,
    classifier: Annotated[
        Literal["linear", "model"], typer.Option(help="Fit one, or keep the backbone's own.")
    ] = "linear",
    per_class: Annotated[
        bool, typer.Option("--per-class", help="Hold alpha and coverage within each class.")
    ] = False,
    keep_strays: Annotated[
        bool, typer.Option("--keep-strays", help="Fit on images that look like strays too.")
    ] = False,
    inspect: Annotated[
        bool, typer.Option("--inspect", help="Look for small defects and wrong parts; map them.")
    ] = False,
    pooled_only: o.PooledOnly = False,
    bundle: Annotated[
        bool, typer.Option("--bundle", help="Store the backbone's weights too.")
    ] = False,
    strict: o.Strict = False,
    **options: Any,
) -> None:
    """Learn what known images look like, and save a probe."""
    if not data and (classes is None or classifier == "model"):
        if not Path("train").is_dir():
            raise TauProbeError(
                "There is no train/ folder here. Pass your known images, as in `tau-probe fit "
                "photos/` (one sub-folder for each class, or a flat folder), or try "
                "`tau-probe demo`."
            )
        data = ["train"]
    from tau_probe.jobs.refitting import check_classes_kept, keeping_backbone

    given: Any = options
    probe = tau_probe.Probe.fit(
        data[0] if data and len(data) == 1 else data or None,  # It may be an inspection set.
        scorer=scorer,
        alpha=alpha,
        calibration=calibration,
        classes=classes,
        negatives=negatives,
        classifier=classifier,
        per_class=per_class,
        keep_strays=keep_strays,
        inspect=inspect,
        pooled_only=pooled_only,
        strict=strict,
        **keeping_backbone(out, data or [], given),
    )
    check_classes_kept(out, probe.classes, options["backbone"])
    probe.save(out, bundle=bundle)
    say_fitted(probe, out)
    _say_what_next(probe)


@o.shared(o.loading)
def calibrate(
    data: _Data,
    probe: o.ProbeFolder = Path("probe"),
    out: _Out = None,
    strict: o.Strict = False,
    root: o.Root = None,
    **options: Any,
) -> None:
    """Reset a probe's thresholds on new known images, without refitting."""
    loaded = _to_change(probe, out, options).calibrate(data, root=root, strict=strict)
    loaded.save(out or probe)
    say(f"Calibrated {out or probe}.")
    _say_threshold(loaded)


@o.shared(o.loading)
def update(
    data: _Data,
    probe: o.ProbeFolder = Path("probe"),
    out: _Out = None,
    strict: o.Strict = False,
    root: o.Root = None,
    **options: Any,
) -> None:
    """Add images, classes or _junk to a probe, without its old files."""
    loaded = _to_change(probe, out, options).update(data, root=root, strict=strict)
    loaded.save(out or probe)
    say_fitted(loaded, out or probe)
    _say_what_next(loaded)


def _to_change(probe: Path, out: Path | None, options: dict[str, Any]) -> "tau_probe.Probe":
    from tau_probe.probe.storage import check_destination

    loaded = tau_probe.Probe.load(probe, **options)
    check_destination(out or probe)
    return loaded


def say_fitted(probe: "tau_probe.Probe", out: Path) -> None:
    info = probe.info()
    classes = f"in {len(probe.classes)} classes" if probe.classes else "with no labels"
    say(
        f"Fitted {', '.join(probe.scorers)} on {info['images']:,} images {classes} "
        f"({info['backbone'] or 'given features'}). Saved to {out}."
    )
    say_counts("Left out", info.get("left_out", {}))
    if info["classifier"] == "model":
        say(f"The model's classes, in its order: {some(probe.classes, _SHOWN)}.")
    _say_threshold(probe)


def _say_what_next(probe: "tau_probe.Probe") -> None:
    from tau_probe.active.accuracy import estimate_accuracy
    from tau_probe.probe.inspecting import inspection_advice

    detector, sample = probe.detector, probe.detector.fitted_images.sample
    if advice := inspection_advice(detector, probe.encoder):
        say(advice)
    in_rounds = any(sample.picked) and not detector.own_head and "training" not in detector.details
    curve = len(sample) <= _MOST_FOR_A_CURVE
    if in_rounds and (found := estimate_accuracy(sample, seed=detector.seed, curve=curve)):
        say("\n".join(found.lines()))


def _say_threshold(probe: "tau_probe.Probe") -> None:
    info = probe.info()
    if info["threshold"] is not None:
        bound = "at most" if info["calibration"] == "separate" else "about"
        say(
            f"It flags {bound} {100 * probe.alpha:g}% of known images on average "
            f"({info['calibration_images']:,} {info['calibration']} calibration images)."
        )
        rates = sorted(info.get("flagged_by_class", {}).items(), key=lambda p: -p[1][0] / p[1][1])
        if len(rates) > 1:
            each = [f"{name} {count / total:.0%} of {total:,}" for name, (count, total) in rates]
            say(f"Flagged by class: {some(each, _SHOWN)}.")
