"""`events.csv`."""

from collections.abc import Sequence
from dataclasses import asdict

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, warn
from tau_probe.core.files import PathLike, check_not_an_input, expanded
from tau_probe.data.tables.writer import check_table_output, write_table
from tau_probe.detect.calibration import Calibration
from tau_probe.detect.events import Event

_COLUMNS = {"path": str} | dict.fromkeys(("start", "end", "peak_time", "peak_score"), float)


def check_events_output(path: PathLike, calibration: Calibration, others: list[object]) -> None:
    """`others` are the run's inputs and its other outputs."""
    if not calibration.can_flag:  # An empty table would say that nothing happened.
        reason = str(calibration.flag_diagnostics()[0]).replace(" Scores still rank the pool.", "")
        raise TauProbeError(f"Cannot find events. {reason}")
    check_table_output(expanded(path))
    try:
        check_not_an_input(path, others)
    except TauProbeError:
        raise TauProbeError(
            f"{path} is in use already. Choose another {argument('events')}."
        ) from None


def write_events(
    path: PathLike, events: Sequence[Event], root: PathLike | None, *, has_video: bool
) -> None:
    if not has_video:
        warn(f"The pool holds no frame of a video that could be read, so {path} lists no event.")
    write_table(expanded(path), _COLUMNS, map(asdict, events), root)
