"""`fit`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tau_probe
from tau_probe import TauProbeError
from . import options as o
from .terminal import say, say_counts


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
        typer.Option(metavar="A,B,C", help="Fit from class names alone, with a CLIP backbone."),
    ] = None,
    pooled_only: o.PooledOnly = False,
    bundle: Annotated[
        bool, typer.Option("--bundle", help="Store the backbone's weights too.")
    ] = False,
    strict: o.Strict = False,
    **options: Any,
) -> None:
    """Learn what known images look like, and save a probe."""
    if not data and classes is None:
        if not Path("train").is_dir():
            raise TauProbeError(
                "There is no train/ folder here. Pass your known images, as in `tau-probe fit "
                "photos/` (one sub-folder for each class, or a flat folder), or try "
                "`tau-probe demo`."
            )
        data = ["train"]
    from tau_probe.probe.storage import check_destination

    check_destination(out)
    probe = tau_probe.Probe.fit(
        data or None,
        scorer=scorer,
        alpha=alpha,
        calibration=calibration,
        classes=classes,
        pooled_only=pooled_only,
        strict=strict,
        **options,
    )
    probe.save(out, bundle=bundle)
    say_fitted(probe, out)


def say_fitted(probe: "tau_probe.Probe", out: Path) -> None:
    info = probe.info()
    classes = f"in {len(probe.classes)} classes" if probe.classes else "with no labels"
    say(
        f"Fitted {', '.join(probe.scorers)} on {info['images']:,} images {classes} "
        f"({info['backbone'] or 'given features'}). Saved to {out}."
    )
    say_counts("Left out", info.get("left_out", {}))
    if info["threshold"] is not None:
        bound = "at most" if info["calibration"] == "separate" else "about"
        say(
            f"It flags {bound} {100 * probe.alpha:g}% of known images on average "
            f"({info['calibration_images']:,} {info['calibration']} calibration images)."
        )
