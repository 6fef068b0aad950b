"""`fit`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import tau_probe
from tau_probe import TauProbeError
from . import options as o
from .summaries import say_fitted, say_what_next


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
    from tau_probe.jobs.fit import check_classes_kept, keeping_backbone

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
    say_what_next(probe)
