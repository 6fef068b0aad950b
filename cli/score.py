"""`score`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tau_probe
from . import options as o
from .summaries import say_read
from .terminal import say, say_counts


@o.shared(o.deciding, o.loading)
def score(
    pool: o.Pool,
    probe: o.ProbeFolder = Path("probe"),
    out: Annotated[
        Path | None,
        typer.Option(help="A .csv, .tsv, .parquet or .jsonl table.", show_default="scores.csv"),
    ] = None,
    report: o.Report = None,
    maps: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each image's heat map here.")
    ] = None,
    events: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A table of the stretches of video that are flagged."),
    ] = None,
    alpha: Annotated[
        float | None, typer.Option(callback=o.fraction, help="Flag at this alpha, not the probe's.")
    ] = None,
    fdr: Annotated[
        float | None,
        typer.Option(
            metavar="Q", callback=o.fraction, help="Flag at this false discovery rate instead."
        ),
    ] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add every class's probability.")
    ] = False,
    words: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Name flagged groups from these words, with CLIP."),
    ] = None,
    strict: o.Strict = False,
    root: o.Root = None,
    fps: o.Fps = None,
    ray: o.Ray = None,
    **options: Any,
) -> None:
    """Say how unfamiliar each image in a pool is."""
    out = out or Path("scores" if ray else "scores.csv")
    if alpha is not None and fdr is not None:
        raise typer.BadParameter("Give --alpha or --fdr, not both.")
    loaded = tau_probe.Probe.load(probe, alpha=alpha, **options)
    summary = tau_probe.score_pool(
        loaded,
        pool,
        out,
        fdr=fdr,
        report=report,
        maps=maps,
        events=events,
        words=words,
        strict=strict,
        root=root,
        fps=fps,
        ray=ray,
        probabilities=probabilities,
    )
    say_read("Scored", summary, out)
    scored = summary.images - summary.unreadable
    if not scored:
        raise tau_probe.TauProbeError("No image could be read.")
    if summary.flagged is None:
        say("Nothing could have been flagged, so `is_ood` is empty and drift is unknown.", "yellow")
    else:
        rule = f"alpha {loaded.alpha:g}" if fdr is None else f"a false discovery rate of {fdr:g}"
        say(
            f"{summary.flagged:,} ({summary.flagged / scored:.1%}) are flagged as unfamiliar "
            f"at {rule}."
        )
    if events is not None:
        count = len(summary.events)
        say(f"Wrote {count:,} {'event' if count == 1 else 'events'} to {events}.")
    say_counts("Flagged groups", summary.named_groups)
    if summary.fdr_floor is not None:
        say(
            f"With {loaded.detector.calibration.size:,} calibration images, this rate flags "
            f"either none or at least {summary.fdr_floor:,} of this pool, so a smaller group "
            "cannot show. More calibration images lower that floor; --alpha has none."
        )
    if summary.drifted is None and summary.flagged is not None:
        say("Drift: unknown. The pool or the calibration set is too small to show it.")
    elif summary.drifted is not None:
        verdict = "yes. Chance cannot explain" if summary.drifted else "no. Chance can explain"
        say(f"Drift: {verdict} this many unfamiliar images.")
    if summary.drifted:
        say("To tell a new class from a new camera, run `tau-probe diagnose` on the same pool.")
    if maps is not None:
        say(f"Wrote a map of each image to {maps}: black wherever nothing is flagged.")
    if report is not None:
        say(f"Wrote {report}.")
