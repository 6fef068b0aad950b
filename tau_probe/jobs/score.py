"""Scoring a pool into a table, in memory that does not grow with the pool."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, require
from tau_probe.core.files import (
    PathLike,
    check_apart,
    check_not_an_input,
    check_report_output,
    expanded,
)
from tau_probe.core.rows import TIME, place_columns
from tau_probe.data.input_types import Images
from tau_probe.data.tables.writer import Record, check_table_output, write_table
from tau_probe.detect.diagnostics import warn_of
from tau_probe.detect.events import Event, FrameLog
from tau_probe.detect.pool_tally import PoolTally
from tau_probe.detect.scorers.words import Vocabulary
from tau_probe.encode.reader import Reader
from tau_probe.probe.probe import Probe, scored_chunks
from tau_probe.report.digest import PoolDigest, flagged_groups
from .ray_cluster.driver import run_on_ray
from .ray_cluster.tasks import ScoreJob
from .score_events import check_events_output, write_events
from .score_maps import MapWriter
from .score_rows import ScoreRows
from .score_spool import spooled


@dataclass
class PoolSummary:
    """`flagged` is None if nothing could have been flagged, and `drifted` likewise.

    With a false discovery rate, `fdr_floor` is the fewest images that could have been flagged.
    """

    images: int = 0
    unreadable: int = 0
    flagged: int | None = None
    drifted: bool | None = None
    fdr_floor: int | None = None
    passed_over: dict[str, int] = field(default_factory=dict)
    named_groups: dict[str, int] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)


def summarise_parts(
    parts: list[Path], passed_over: dict[str, int], probe: Probe | None = None
) -> PoolSummary:
    import pyarrow.parquet as pq

    summary = PoolSummary(passed_over=passed_over)
    for part in parts:
        errors = pq.read_table(part, columns=["error"])["error"].to_pylist()
        summary.images += len(errors)
        summary.unreadable += sum(map(bool, errors))
    if probe is not None:
        warn_of(probe.detector.calibration.flag_diagnostics())
        tally = PoolTally(probe.detector.calibration)
        for part in parts:
            table = pq.read_table(part)
            times = table[TIME].to_pylist() if TIME in table.column_names else [None] * len(table)
            places = [{} if time is None else {TIME: time} for time in times]
            tally.add(table["p_value"].to_numpy(), table["path"].to_pylist(), places)
        summary.flagged, summary.drifted = tally.flagged(), tally.has_drifted()
    return summary


def score_pool(
    probe: Probe,
    pool: Images,
    out: PathLike,
    *,
    fdr: float | None = None,
    report: PathLike | None = None,
    maps: PathLike | None = None,
    events: PathLike | None = None,
    words: PathLike | None = None,
    strict: bool = False,
    root: PathLike | None = None,
    fps: float | None = None,
    ray: str | None = None,
    probabilities: bool = False,
) -> PoolSummary:
    """Write one row for every image in `pool` to the table `out`.

    Args:
        probe: The probe to score with.
        pool: The images, or their stored embeddings.
        out: A .csv, .tsv, .parquet or .jsonl file.
        fdr: Flag by Benjamini-Hochberg at this rate, instead of at the probe's alpha.
        report: An HTML file to write.
        maps: A folder for each image's heat map, as a grey PNG. It needs `inspect=True`.
        events: A table to write, with a row for each stretch of a video whose frames are flagged.
        words: With a CLIP backbone, a file of words, one a line, to name flagged groups from.
        strict: Fail at the first unreadable image.
        root: What paths in tables are relative to.
        fps: Frames to take from each second of a video; 2 by default.
        ray: A cluster's address. `out` is then a folder of Parquet parts.
        probabilities: Add a column with every class's probability.

    Returns:
        `images`, `unreadable`, `flagged`, `drifted`, `fdr_floor`, `passed_over`, the sizes of
            `named_groups`, and `events`, each with the columns of that table.

    Examples:
        >>> summary = score_pool(probe, "novel/", "scores.csv")
        >>> summary.images, summary.flagged, summary.drifted
        (20, 20, True)
    """
    out, detector, calibration = expanded(out), probe.detector, probe.detector.calibration
    require(
        detector.classes or not probabilities,
        f"{argument('probabilities')} needs a probe with classes.",
    )
    if ray is not None:
        _check_suits_ray(maps=maps, words=words, fdr=fdr, report=report, events=events)
        job = ScoreJob(probe, expanded(root).absolute() if root else None, probabilities)
        parts, passed_over = run_on_ray(job, pool, out, ray, root, fps, strict)
        return summarise_parts(parts, passed_over, probe)
    if fdr is not None and not (0 < fdr < 1 and calibration.size):
        raise TauProbeError(
            f"{argument('fdr')} needs a rate between 0 and 1, and a calibrated probe."
        )
    if fdr is not None and calibration.units < min(calibration.size, calibration.images_needed):
        raise TauProbeError(
            f"{argument('fdr')} cannot be held on {calibration.units} independent clips or groups. "
            "Add others with `tau-probe update DATA`."
        )
    rows = ScoreRows(detector, root or out.parent, probabilities)
    check_table_output(out)
    check_not_an_input(out, [pool])
    check_report_output(report)
    check_apart(out, report)
    if events is not None:
        check_events_output(events, calibration, [pool, out, report])
    map_writer = None if maps is None else MapWriter(maps, detector, pool)
    reader = Reader(pool, labelled=False, root=root, fps=fps, strict=strict).require_images()
    vocabulary = None if words is None else _vocabulary(probe, words)
    if fdr is None:
        warn_of(calibration.flag_diagnostics() + calibration.source_diagnostics())
    summary, tally, digest = PoolSummary(), PoolTally(calibration), PoolDigest()
    frames, placed = FrameLog(), dict[str, type]()
    with spooled(out) as spool:
        for chunk, scores in scored_chunks(probe, reader):
            places = chunk.places()
            placed |= place_columns(places)
            tally.add(scores.p_value, scores.path, places)
            frames.add(scores, places)
            digest.add(scores, chunk)
            if map_writer is not None:
                map_writer.write(scores)
            # No false discovery rate flags a p-value above the rate itself.
            suspect = calibration.flags(scores.p_value, fdr)
            embedded = np.array([not error for error in chunk.errors])
            features = chunk.embeddings.features[suspect[embedded]]
            spool.add(list(rows(chunk, scores)), np.flatnonzero(suspect), features)
        if not digest.images:
            raise reader.nothing_found()
        alpha = None if fdr is None else tally.benjamini_hochberg(fdr)
        grouper, top = flagged_groups(digest, calibration, alpha, rows.nearest.features)
        names = {}
        if vocabulary:
            features = digest.highest.images.features
            names = {number: vocabulary.name(features[top[number]]) for number in top}
        named = Counter[str]()

        def finished() -> Iterator[Record]:
            for records, suspects, features in spool:
                if alpha is not None:
                    for record in records:
                        rows.flag_at(alpha, record)
                for row, group in zip(suspects, grouper(features).tolist(), strict=True):
                    if group in top and records[row]["is_ood"]:
                        records[row].update(group=group, group_name=names.get(group))
                        if names:
                            named[names[group]] += 1
                yield from records

        columns = rows.columns | placed | ({"group_name": str} if vocabulary else {})
        write_table(out, columns, finished(), root)
    summary.images, summary.unreadable = digest.images, digest.unreadable.count
    summary.flagged, summary.drifted = tally.flagged(alpha), tally.has_drifted()
    summary.fdr_floor = None if fdr is None else tally.fewest_discoveries(fdr)
    summary.passed_over, summary.named_groups = reader.left_out(), dict(named.most_common())
    timelines = list(frames.timelines(calibration, alpha))
    summary.events = [event for timeline in timelines for event in timeline.events()]
    if events is not None:
        write_events(events, summary.events, root, has_video=bool(timelines))
    if report is not None:
        from tau_probe.report.score import write_pool_report

        alpha = detector.alpha if alpha is None else alpha
        rule = f"alpha {alpha:g}" if fdr is None else f"a false discovery rate of {fdr:g}"
        write_pool_report(
            report, probe, digest, alpha, summary.flagged, rule, summary.drifted, timelines
        )
    return summary


def _check_suits_ray(*, maps: object, **need_whole_pool: object) -> None:
    require(
        maps is None,
        f"{argument('maps')} needs one process. With {argument('ray')}, the table has the boxes.",
    )
    for name, value in need_whole_pool.items():
        require(
            value is None,
            f"{argument(name)} needs one process. Use it on the output of `tau-probe embed --ray`.",
        )


def _vocabulary(probe: Probe, words: PathLike) -> Vocabulary:
    if probe.encoder is None:
        raise TauProbeError(f"{argument('words')} needs a probe with a CLIP backbone.")
    return Vocabulary.read(words, probe.encoder.backbone().network.encode_text)
