"""Diagnosing a pool. Its features wait on disk, so memory grows only with the table's columns."""

import tempfile
from pathlib import Path

import torch

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError
from tau_probe.core.files import (
    PathLike,
    check_apart,
    check_not_an_input,
    check_report_output,
    expanded,
)
from tau_probe.data.input_types import Images
from tau_probe.data.tables.writer import check_table_output, write_table
from tau_probe.detect.model_fit import full_precision_gradients
from tau_probe.diagnosis.groups import nearest_known
from tau_probe.diagnosis.known_images import KnownImages
from tau_probe.diagnosis.result import Diagnosis
from tau_probe.encode.reader import Reader
from tau_probe.probe.probe import Probe
from .diagnose_pool import ScoredPool
from .diagnose_verdicts import diagnosis_of
from .next_command import after_diagnosis
from .score_spool import spooled

_KNOWN_BESIDE_A_GROUP = 2


def diagnose(
    probe: Probe,
    pool: Images,
    out: PathLike | None = None,
    *,
    report: PathLike | None = None,
    strict: bool = False,
    root: PathLike | None = None,
    fps: float | None = None,
) -> Diagnosis:
    """Say which images of a pool are new, and which are known ones whose look has changed.

    Unlike a score, an image's result depends on the rest of the pool.

    Args:
        probe: The probe to compare with.
        pool: The images, or their stored embeddings.
        out: A .csv, .tsv, .parquet or .jsonl file to write.
        report: An HTML file to write.
        strict: Fail at the first unreadable image, instead of giving its `error`.
        root: What paths in tables are relative to.
        fps: Frames to take from each second of a video; 2 by default.

    Returns:
        A verdict on each image, the groups, and what holds for the pool as a whole.

    Examples:
        >>> found = diagnose(probe, ["test/", "novel/"])
        >>> found.verdict[-1], found.shifted, found.groups[0].size
        ('new', False, 20)
    """
    calibration = probe.detector.calibration
    if not calibration.can_flag:
        reason = str(calibration.flag_diagnostics()[0]).replace(" Scores still rank the pool.", "")
        raise TauProbeError(f"Cannot diagnose. {reason}")
    if out is not None:
        check_table_output(out := expanded(out))
        check_not_an_input(out, [pool])
    check_report_output(report)
    check_apart(out, report)
    reader = Reader(pool, labelled=False, root=root, fps=fps, strict=strict).require_images()
    preprocessing = probe.encoder.spec.preprocessing if probe.encoder else Preprocessing()
    beside = Path(out or Path(tempfile.gettempdir(), "diagnosis"))
    with full_precision_gradients(torch.device("cpu")), torch.no_grad(), spooled(beside) as spool:
        known = KnownImages.of(probe.detector)
        scored = ScoredPool(probe, known, reader, spool)
        found, centres = diagnosis_of(probe.detector, known, scored, preprocessing)
    found.passed_over = reader.left_out()
    found.next = after_diagnosis(found, probe, pool, out, root, fps)
    if out is not None:
        write_table(out, found.columns, found.records(), root)
    if report is not None:
        from tau_probe.report.diagnosis import write_diagnosis_report

        def near(group: int) -> Embeddings:
            label = found.groups[group - 1].label
            return nearest_known(known, centres[group], label, _KNOWN_BESIDE_A_GROUP)

        write_diagnosis_report(report, probe, found, near, out)
    return found
