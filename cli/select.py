"""`select`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

import tau_probe
from . import options as o
from .terminal import say, say_counts

_MAX_CLASSES_LISTED = 50  # so that the summary fits a screen
_LABELS = Path("labels.csv")


@o.shared(o.choosing, o.loading)
def select(
    pool: o.Pool,
    budget: Annotated[int, typer.Option(min=1, help="How many images to choose.")],
    probe: Annotated[
        Path | None, typer.Option(help="The probe's folder.", show_default="probe, if there is one")
    ] = None,
    strategy: Annotated[
        str,
        typer.Option(
            help="auto, herding, featuresim, fre, tau, margin, entropy, badge, coreset or random. "
            "Settings follow a colon, as in herding:dimensions=32."
        ),
    ] = "auto",
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="TABLE", help="Images never to offer. Repeatable.")
    ] = None,
    labels: Annotated[
        Path | None,
        typer.Option(
            metavar="TABLE",
            help="Labels so far, whose images are not offered.",
            show_default="labels.csv, if there is one",
        ),
    ] = None,
    explore: Annotated[
        float | None,
        typer.Option(
            min=0, max=1, help="auto's share for unfamiliar clusters.", show_default="0.05"
        ),
    ] = None,
    random_share: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1,
            help="The share drawn at random, to calibrate on.",
            show_default="what a threshold for this pool needs",
        ),
    ] = None,
    whole_images: Annotated[
        bool, typer.Option("--whole-images", help="In a pool of boxes, choose images, not boxes.")
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(help="A table, or a folder.", show_default="selected.csv or selected"),
    ] = None,
    format: o.Format = "csv",
    suggest: Annotated[
        bool,
        typer.Option("--suggest", help="Fill in labels for CVAT, FiftyOne and imagefolder too."),
    ] = False,
    report: o.Report = None,
    strict: o.Strict = False,
    **options: Any,
) -> None:
    """Choose the images to label next."""
    loaded = load_probe_if_any(probe, options)
    if loaded is None:
        say("Starting cold, with no probe.")
    labels = labels or _labels_here(options["root"])
    out = out or Path("selected.csv" if format == "csv" else "selected")
    selection = tau_probe.select(
        pool,
        budget,
        probe=loaded,
        strategy=strategy,
        exclude=exclude,
        labels=labels,
        explore=explore,
        random_share=random_share,
        whole_images=whole_images,
        out=out,
        format=format,
        suggest=suggest,
        report=report,
        strict=strict,
        **options,
    )
    say(
        f"Wrote {len(selection.picks):,} picks to {out}, from {selection.candidates:,} candidates "
        f"in a pool of {selection.images:,}."
    )
    say_counts("Left out", selection.left_out)
    drawn = sum(pick.picked == "random" for pick in selection.picks)
    if 0 < drawn < len(selection.picks):
        say(f"{drawn:,} are drawn at random, so that they can set the threshold. Label them all.")
    balance = Counter(pick.predicted for pick in selection.picks if pick.predicted)
    say_counts("By suggested label", dict(balance.most_common(_MAX_CLASSES_LISTED)))
    if format == "label-studio":
        say(
            f"In Label Studio, set {out.absolute().parent} as the local files document root, add "
            f"{out.absolute()} as Local Files storage, paste config.xml and import tasks.json."
        )
    if report is not None:
        say(f"Wrote {report}.")


def load_probe_if_any(folder: Path | None, options: dict[str, Any]) -> "tau_probe.Probe | None":
    """The probe named, or else ./probe. It takes the options that it uses out of `options`."""
    if folder is not None and options["backbone"] is not None:
        raise typer.BadParameter("Give --probe or --backbone, not both.")
    if folder is None and (options["backbone"] is not None or not Path("probe").exists()):
        return None
    loading = {name: options.pop(name) for name in o.names(o.loading)}
    return tau_probe.Probe.load(folder or Path("probe"), **loading)


def _labels_here(root: Path | None) -> Path | None:
    """./labels.csv, if it holds labels. One that cannot be read may be another program's."""
    from tau_probe.labels.table import LabelTable

    try:
        count = sum(bool(row.label) for row in LabelTable(_LABELS, root).rows())
    except tau_probe.TauProbeError as error:
        say(f"Warning: the images in {_LABELS} may be offered again. {error}", "yellow")
        return None
    if count:
        say(f"The {count:,} images that have a label in {_LABELS} are not offered.")
    return _LABELS if count else None
