"""`export`."""

from pathlib import Path
from typing import Annotated

import typer

import tau_probe
from . import options as o
from .terminal import say


def export(
    out: Annotated[Path, typer.Option(metavar="FILE.onnx|FILE.pt2", help="The graph to write.")],
    probe: o.ProbeFolder = Path("probe"),
    check: Annotated[
        str | None,
        typer.Option(metavar="DATA", help="Images to compare the graph with the probe on."),
    ] = None,
    checkpoint: o.Checkpoint = None,
) -> None:
    """Write the probe as one graph, from pixels to verdict."""
    found = tau_probe.export(tau_probe.Probe.load(probe, checkpoint=checkpoint), out, check=check)
    say(
        f"Wrote {out}. On {found['images']} images, its scores are within "
        f"{found['largest_difference']:.4f} standard deviations of the probe's."
    )
