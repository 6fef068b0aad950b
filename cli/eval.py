"""`eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tau_probe
from tau_probe.report.eval_tables import evaluation_tables, units
from tau_probe.report.tables import percent
from . import options as o
from .terminal import print_json, print_table, printable, say


@o.shared(o.deciding, o.loading)
def evaluate(
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help="As --id, or an MVTec or VisA object.")
    ] = None,
    known: Annotated[
        str | None, typer.Option("--id", metavar="DATA", help="Known images that were not fitted.")
    ] = None,
    backbone: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,C", help="Compare these on DATA instead, by leaving classes out."
        ),
    ] = None,
    ood: o.Ood = None,
    shift: Annotated[
        list[str] | None,
        typer.Option(metavar="DATA", help="Known classes under a shift. Repeatable."),
    ] = None,
    masks: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The --ood images' masks, to measure maps.")
    ] = None,
    probe: Annotated[
        list[Path] | None,
        typer.Option(show_default="probe", help="The probe's folder. Give two to compare them."),
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="Figures for each value of a column, or of `label` or `folder`."
        ),
    ] = None,
    mistakes: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A table of the wrong, missed and flagged images."),
    ] = None,
    as_json: o.Json = False,
    report: o.Report = None,
    root: o.Root = None,
    fps: o.Fps = None,
    seed: o.Seed = 0,
    **options: Any,
) -> None:
    """Measure a probe on your own images, and see where it fails."""
    images = data or known
    if images is None or (data and known):
        raise typer.BadParameter("Give the known images once: as DATA, or with --id.")
    if backbone is not None:
        of_a_probe = ood, shift, masks, report, by, mistakes
        if any(of_a_probe) or any(map(options.pop, o.names(o.deciding))):
            raise typer.BadParameter("--backbone takes DATA alone, with no probe's options.")
        rows = tau_probe.compare_backbones(
            images, backbone, root=root, fps=fps, seed=seed, **options
        )
        return print_json(rows) if as_json else _print_backbones(rows)
    folders = probe or [Path("probe")]
    if len(folders) > 2:
        raise typer.BadParameter("Give --probe once, or twice to compare two probes.")
    first, *second = (tau_probe.Probe.load(folder, **options) for folder in folders)
    result = tau_probe.evaluate(
        first,
        images,
        ood,
        shift=shift,
        masks=masks,
        by=by,
        against=second[0] if second else None,
        mistakes=mistakes,
        report=report,
        root=root,
        fps=fps,
        seed=seed,
    )
    if as_json:
        print_json(result)
    else:
        named = f" A is {folders[0]}, and B is {folders[1]}." if second else ""
        print(printable(result["verdict"] + named))
        for title, (header, cells) in evaluation_tables(result).items():
            print(f"\n{printable(title)}")
            print_table(header, cells)
        say(f"\n{units(result)}")
    for written in filter(None, (mistakes, report)):
        say(f"Wrote {written}.")
    return None


def _print_backbones(rows: list[dict[str, Any]]) -> None:
    cells = [
        [
            row["backbone"],
            percent(row["accuracy"]),
            f"{percent(row['auroc'])} ± {percent(row['auroc_spread'])}",
            f"{row['images_a_second']:,.0f}",
        ]
        for row in rows
    ]
    print_table(["backbone", "accuracy", "AUROC of classes left out", "images a second"], cells)
