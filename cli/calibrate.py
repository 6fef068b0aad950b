"""`calibrate`."""

from pathlib import Path
from typing import Any

import tau_probe
from . import options as o
from .summaries import say_threshold
from .terminal import say


@o.shared(o.loading)
def calibrate(
    data: o.LabelledData,
    probe: o.ProbeFolder = Path("probe"),
    out: o.ChangedProbe = None,
    strict: o.Strict = False,
    root: o.Root = None,
    fps: o.Fps = None,
    **options: Any,
) -> None:
    """Reset a probe's thresholds on new known images, without refitting."""
    from tau_probe.probe.storage import check_destination

    loaded = tau_probe.Probe.load(probe, **options)
    check_destination(out or probe)
    loaded.calibrate(data, root=root, fps=fps, strict=strict)
    loaded.save(out or probe)
    say(f"Calibrated {out or probe}.")
    say_threshold(loaded)
