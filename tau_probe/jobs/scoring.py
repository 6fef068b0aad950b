"""Scoring a pool into a table, in memory that does not grow with the pool."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tau_probe.core.errors import TauProbeError, warn
from tau_probe.core.files import PathLike, check_not_an_input, check_writable
from tau_probe.data.table_writer import Record, check_table_output, write_table
from tau_probe.detect.pool_statistics import PValueCounts
from tau_probe.detect.scores import table_columns
from tau_probe.encode.reader import Reader
from tau_probe.probe.probe import Probe

from .cluster.jobs import ScoreJob
from .cluster.running import run_on_ray
from .report.digest import PoolDigest


@dataclass
class PoolSummary:
    """`flagged` is None for a probe with no threshold, and `drifted` likewise.

    With a false discovery rate, `fdr_floor` is the fewest images that could have been flagged.
    """

    images: int = 0
    unreadable: int = 0
    flagged: int | None = None
    drifted: bool | None = None
    fdr_floor: int | None = None
    passed_over: dict[str, int] = field(default_factory=dict)


def summarise_parts(
    parts: list[Path], passed_over: dict[str, int], probe: Probe | None = None
) -> PoolSummary:
    import pyarrow.parquet as pq

    summary = PoolSummary(passed_over=passed_over)
    size = probe._state.head.calibration_size if probe else 0
    counts = PValueCounts(size)
    for part in parts:
        table = pq.read_table(part, columns=["error", "p_value"] if size else ["error"])
        summary.images += len(table)
        summary.unreadable += sum(map(bool, table["error"].to_pylist()))
        if size:
            counts.add(table["p_value"].to_numpy())
    if probe and (shortfall := probe._state.shortfall(probe.alpha)):
        warn(shortfall)
    if probe and size:
        cutoff = probe._state.head.highest_flagged_rank(probe.alpha) / (size + 1)
        summary.flagged, summary.drifted = counts.at_most(cutoff), counts.has_drifted()
    return summary


def score_pool(
    probe: Probe,
    pool: Any,
    out: PathLike,
    *,
    fdr: float | None = None,
    report: PathLike | None = None,
    strict: bool = False,
    root: PathLike | None = None,
    ray: str | None = None,
) -> PoolSummary:
    """Write one row for every image in `pool` to the table `out`.

    With `fdr`, `is_ood` follows Benjamini-Hochberg at that rate instead of the probe's alpha.
    With `ray`, a cluster's address, `out` is a folder of Parquet parts.
    """
    if ray is not None:
        if fdr is not None or report is not None:
            raise TauProbeError(
                "--fdr and --report need one process. Run them on `embed --ray`'s output."
            )
        parts, passed_over = run_on_ray(
            ScoreJob(probe, root and Path(root).absolute()), pool, out, ray, root, strict
        )
        return summarise_parts(parts, passed_over, probe)
    state = probe._state
    calibration = state.head.calibration_size
    if fdr is not None and not (0 < fdr < 1 and calibration):
        raise TauProbeError("--fdr needs a rate between 0 and 1, and a calibrated probe.")
    check_table_output(out)
    check_not_an_input(out, [pool])
    if report is not None:
        check_writable(report)
    reader = Reader(pool, labelled=False, root=root, strict=strict).require_images()
    if fdr is None and (shortfall := state.shortfall(state.alpha)):
        warn(shortfall)
    summary, counts = PoolSummary(), PValueCounts(calibration)
    digest = PoolDigest() if report is not None else None
    cutoff = state.head.highest_flagged_rank(state.alpha) / (calibration + 1)

    def scored() -> Iterator[Record]:
        for chunk, scores in probe._stream(reader):
            summary.images += len(scores)
            summary.unreadable += sum(map(bool, scores.error))
            counts.add(scores.p_value)
            if digest is not None:
                digest.add(scores, chunk)
            yield from scores.records()
        if not summary.images:
            raise reader.nothing_found()

    def flagged_by_fdr(rate: float) -> Iterator[Record]:
        nonlocal cutoff
        Path(out).resolve().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile("w+", dir=Path(out).resolve().parent) as spool:
            spool.writelines(json.dumps(record) + "\n" for record in scored())
            cutoff, summary.fdr_floor = (
                counts.benjamini_hochberg(rate),
                counts.fewest_discoveries(rate),
            )
            spool.seek(0)
            for record in map(json.loads, spool):
                yield (
                    record if record["error"] else {**record, "is_ood": record["p_value"] <= cutoff}
                )

    write_table(out, table_columns(state), scored() if fdr is None else flagged_by_fdr(fdr), root)
    summary.flagged = counts.at_most(cutoff) if calibration else None
    summary.drifted, summary.passed_over = counts.has_drifted(), reader.left_out()
    if digest is not None and report is not None:
        from .report.pool import write_pool_report

        rule = f"alpha {state.alpha:g}" if fdr is None else f"a false discovery rate of {fdr:g}"
        write_pool_report(report, probe, digest, cutoff, summary.flagged, rule)
    return summary
