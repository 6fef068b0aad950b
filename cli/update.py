"""`update`."""

from pathlib import Path
from typing import Any

import tau_probe
from . import options as o
from .summaries import say_fitted, say_what_next


@o.shared(o.loading)
def update(
    data: o.LabelledData,
    probe: o.ProbeFolder = Path("probe"),
    out: o.ChangedProbe = None,
    strict: o.Strict = False,
    root: o.Root = None,
    fps: o.Fps = None,
    **options: Any,
) -> None:
    """Add images, classes or _junk to a probe, without its old files, unless it inspects."""
    from tau_probe.probe.storage import check_destination, check_updatable

    loaded = tau_probe.Probe.load(probe, **options)
    check_destination(out or probe)
    if out is None or out.resolve() == probe.resolve():
        check_updatable(probe, loaded.detector)
    loaded.update(data, root=root, fps=fps, strict=strict)
    loaded.save(out or probe)
    say_fitted(loaded, out or probe)
    say_what_next(loaded, out or probe)
