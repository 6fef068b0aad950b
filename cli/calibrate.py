"""`calibrate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tau_probe
from . import options as o
from .summaries import say_threshold
from .terminal import say

_Data = Annotated[
    list[str], typer.Argument(metavar="DATA...", help="Class folders, a table or embeddings.")
]
_Out = Annotated[Path | None, typer.Option(help="The folder to write.", show_default="--probe")]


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
    say_threshold(loaded)


def _to_change(probe: Path, out: Path | None, options: dict[str, Any]) -> "tau_probe.Probe":
    from tau_probe.probe.storage import check_destination

    loaded = tau_probe.Probe.load(probe, **options)
    check_destination(out or probe)
    return loaded
