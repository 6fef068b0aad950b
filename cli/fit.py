"""`fit`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tau_probe import TauProbeError
from . import options as o
from .summaries import say_fitted, say_what_next


def _fitting(
    scorer: Annotated[
        str, typer.Option(help="One scorer or several, with any settings, as in knn:k=5,fre.")
    ] = "auto",
    alpha: o.Alpha = 0.05,
    calibration: o.Calibration = None,
    trained_on: Annotated[
        bool | None,
        typer.Option(
            "--trained-on/--not-trained-on",
            help="Whether the backbone learned from these images, which then cannot calibrate.",
            show_default="assumed for your own weights",
        ),
    ] = None,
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
    strict: o.Strict = False,
) -> None:
    """Passed on to `Probe.fit` by name."""


@o.shared(_fitting, o.choosing, o.loading)
def fit(
    data: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[DATA]...",
            help="Class folders, a flat folder, a table or embeddings.",
            show_default="train",
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="The probe folder to write.")] = Path("probe"),
    bundle: Annotated[
        bool, typer.Option("--bundle", help="Store the backbone's weights too.")
    ] = False,
    **options: Any,
) -> None:
    """Learn what known images look like, and save a probe."""
    if not data and (options["classes"] is None or options["classifier"] == "model"):
        if not Path("train").is_dir():
            raise TauProbeError(
                "There is no train/ folder here. Pass your known images, as in `tau-probe fit "
                "photos/` (one sub-folder for each class, or a flat folder), or try "
                "`tau-probe demo`."
            )
        data = ["train"]
    from tau_probe.jobs.fit import fit_and_save

    probe = fit_and_save(data or [], out, bundle=bundle, **options)
    say_fitted(probe, out)
    say_what_next(probe, out)
