"""Scoring a pool into a table, in memory that does not grow with the pool."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tau_probe.core.errors import TauProbeError, warn
from tau_probe.core.files import PathLike, check_not_an_input, check_report_output
from tau_probe.data.kinds import Images
from tau_probe.data.table_writer import Record, check_table_output, write_table
from tau_probe.detect.tally import PoolTally
from tau_probe.encode.reader import Reader
from tau_probe.probe.probe import Probe, scored_chunks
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

    summary, tally = PoolSummary(passed_over=passed_over), probe and PoolTally(probe.detector)
    for part in parts:
        table = pq.read_table(part, columns=["error", "p_value"] if tally else ["error"])
        summary.images += len(table)
        summary.unreadable += sum(map(bool, table["error"].to_pylist()))
        if tally:
            tally.add(table["p_value"].to_numpy())
    if probe and (shortfall := probe.detector.shortfall()):
        warn(shortfall)
    if tally:
        summary.flagged, summary.drifted = tally.flagged(), tally.has_drifted()
    return summary


def score_pool(
    probe: Probe,
    pool: Images,
    out: PathLike,
    *,
    fdr: float | None = None,
    report: PathLike | None = None,
    strict: bool = False,
    root: PathLike | None = None,
    ray: str | None = None,
) -> PoolSummary:
    """Write one row for every image in `pool` to the table `out`.

    Args:
        probe: The probe to score with.
        pool: The images, or their stored embeddings.
        out: A .csv, .tsv, .parquet or .jsonl file.
        fdr: Flag by Benjamini-Hochberg at this rate, instead of at the probe's alpha.
        report: An HTML file to write.
        strict: Fail at the first unreadable image.
        root: What paths in tables are relative to.
        ray: A cluster's address. `out` is then a folder of Parquet parts.

    Returns:
        `images`, `unreadable`, `flagged`, `drifted`, `fdr_floor` and `passed_over`.

    Example:
        >>> summary = score_pool(probe, "novel/", "scores.csv")
        >>> summary.images, summary.flagged, summary.drifted
        (20, 20, True)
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
    detector = probe.detector
    if fdr is not None and not (0 < fdr < 1 and detector.calibration_size):
        raise TauProbeError("--fdr needs a rate between 0 and 1, and a calibrated probe.")
    check_table_output(out)
    check_not_an_input(out, [pool])
    check_report_output(report)
    reader = Reader(pool, labelled=False, root=root, strict=strict).require_images()
    if fdr is None and (shortfall := detector.shortfall()):
        warn(shortfall)
    summary, tally, alpha = PoolSummary(), PoolTally(detector), detector.alpha
    digest = PoolDigest() if report is not None else None

    def scored() -> Iterator[Record]:
        for chunk, scores in scored_chunks(probe, reader):
            summary.images += len(scores)
            summary.unreadable += sum(map(bool, scores.error))
            tally.add(scores.p_value)
            if digest is not None:
                digest.add(scores, chunk)
            yield from scores.records()
        if not summary.images:
            raise reader.nothing_found()

    def flagged_by_fdr(rate: float) -> Iterator[Record]:
        nonlocal alpha
        Path(out).resolve().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile("w+", dir=Path(out).resolve().parent) as spool:
            spool.writelines(json.dumps(record) + "\n" for record in scored())
            alpha, summary.fdr_floor = (
                tally.benjamini_hochberg(rate),
                tally.fewest_discoveries(rate),
            )
            spool.seek(0)
            for record in map(json.loads, spool):
                flag = None if record["error"] else detector.flags(record["p_value"], alpha)
                yield {**record, "is_ood": flag}

    write_table(out, detector.columns, scored() if fdr is None else flagged_by_fdr(fdr), root)
    summary.flagged, summary.drifted = tally.flagged(alpha), tally.has_drifted()
    summary.passed_over = reader.left_out()
    if digest is not None and report is not None:
        from .report.pool import write_pool_report

        rule = f"alpha {alpha:g}" if fdr is None else f"a false discovery rate of {fdr:g}"
        write_pool_report(report, probe, digest, alpha, summary.flagged, rule)
    return summary
