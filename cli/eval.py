"""`eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tau_probe
from tau_probe.report.classification import answer_tables
from tau_probe.report.tables import classification_table, detection_table, percent
from . import options as o
from .terminal import print_json, print_table, say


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
    probe: o.ProbeFolder = Path("probe"),
    as_json: o.Json = False,
    report: o.Report = None,
    root: o.Root = None,
    seed: o.Seed = 0,
    **options: Any,
) -> None:
    """Measure detection and calibration on your own images."""
    images = data or known
    if images is None or (data and known):
        raise typer.BadParameter("Give the known images once: as DATA, or with --id.")
    if backbone is not None:
        if ood or shift or masks or report or any(map(options.pop, o.names(o.deciding))):
            raise typer.BadParameter("--backbone takes DATA alone, with no probe's options.")
        rows = tau_probe.compare_backbones(images, backbone, root=root, seed=seed, **options)
        return print_json(rows) if as_json else _print_backbones(rows)
    loaded = tau_probe.Probe.load(probe, **options)
    result = tau_probe.evaluate(
        loaded, images, ood, shift=shift, masks=masks, report=report, root=root, seed=seed
    )
    if as_json:
        print_json(result)
    else:
        tables = (
            detection_table(result),
            classification_table(result),
            *answer_tables(result).values(),
        )
        for header, cells in tables:
            if cells:
                print_table(header, cells)
                print()
        say(f"All in percent but NLL, Brier and set size. Alpha is {loaded.alpha:g}.")
    if report is not None:
        say(f"Wrote {report}.")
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
