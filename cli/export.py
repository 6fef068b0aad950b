"""`export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tau_probe
from . import options as o
from .terminal import say


@o.shared(o.deciding)
def export(
    out: Annotated[Path, typer.Option(metavar="FILE.onnx|FILE.pt2", help="The graph to write.")],
    probe: o.ProbeFolder = Path("probe"),
    check: Annotated[
        str | None,
        typer.Option(metavar="DATA", help="Images to compare the graph with the probe on."),
    ] = None,
    checkpoint: o.Checkpoint = None,
    **options: Any,
) -> None:
    """Write the probe as one graph, from pixels to verdict."""
    loaded = tau_probe.Probe.load(probe, checkpoint=checkpoint, **options)
    found = tau_probe.export(loaded, out, check=check)
    say(
        f"Wrote {out}. On {found['images']} images, its scores are within "
        f"{found['largest_difference']:.4f} standard deviations of the probe's."
    )
