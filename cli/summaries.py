"""The closing lines that several commands print."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import tau_probe
from tau_probe.core.errors import some
from .terminal import print_table, say, say_counts

if TYPE_CHECKING:
    from tau_probe.jobs.score import PoolSummary

_SHOWN, _MOST_FOR_A_CURVE = 20, 3000


def say_fitted(probe: "tau_probe.Probe", out: Path) -> None:
    info = probe.info()
    classes = f"in {len(probe.classes)} classes" if probe.classes else "with no labels"
    say(
        f"Fitted {', '.join(probe.scorers)} on {info['images']:,} images {classes} "
        f"({info['backbone'] or 'given features'}). Saved to {out}."
    )
    say_counts("Left out", info.get("left_out", {}))
    if info["classifier"] == "model":
        say(f"The model's classes, in its order: {some(probe.classes, _SHOWN)}.")
    say_threshold(probe)


def say_what_next(probe: "tau_probe.Probe") -> None:
    from tau_probe.active.accuracy import estimate_accuracy
    from tau_probe.probe.inspection import inspection_advice

    detector, sample = probe.detector, probe.detector.fitted_images.sample
    if advice := inspection_advice(detector, probe.encoder):
        say(advice)
    in_rounds = any(sample.picked) and not detector.own_head and "training" not in detector.details
    curve = len(sample) <= _MOST_FOR_A_CURVE
    if in_rounds and (found := estimate_accuracy(sample, seed=detector.seed, curve=curve)):
        say("\n".join(found.lines()))


def say_threshold(probe: "tau_probe.Probe") -> None:
    info = probe.info()
    if info["threshold"] is not None:
        bound = "at most" if info["calibration"] == "separate" else "about"
        say(
            f"It flags {bound} {100 * probe.alpha:g}% of known images on average "
            f"({info['calibration_images']:,} {info['calibration']} calibration images)."
        )
        rates = sorted(info.get("flagged_by_class", {}).items(), key=lambda p: -p[1][0] / p[1][1])
        if len(rates) > 1:
            each = [f"{name} {count / total:.0%} of {total:,}" for name, (count, total) in rates]
            say(f"Flagged by class: {some(each, _SHOWN)}.")


def say_read(verb: str, summary: "PoolSummary", out: Path) -> None:
    say(f"{verb} {summary.images - summary.unreadable:,} images into {out}.")
    if summary.unreadable:
        say(f"{summary.unreadable:,} more could not be read; the reasons are in {out}.", "yellow")
    say_counts("Passed over", summary.passed_over)


def print_last_round(rows: list[dict[str, Any]]) -> None:
    from tau_probe.jobs.compare import shown_columns
    from tau_probe.report.curves import last_round_table

    print_table(*last_round_table(rows, shown_columns(rows)))
    if sources := sorted({row["shift_source"] for row in rows if "shift_source" in row}):
        say(f"Shifted images: {', '.join(sources)}.")
