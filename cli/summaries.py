"""The closing lines that several commands print."""

import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tau_probe
from tau_probe.core.errors import some
from .terminal import print_table, say, say_counts

if TYPE_CHECKING:
    from tau_probe.jobs.score import PoolSummary

CLASSES_SHOWN = 20
_MOST_FOR_A_CURVE = 3000  # labels; each point of the curve costs a cross-validation


def say_fitted(probe: "tau_probe.Probe", out: Path) -> None:
    info = probe.info()
    classes = f"in {len(probe.classes)} classes" if probe.classes else "with no labels"
    if probe.classes and (unlabelled := info["images"] - sum(info["class_counts"].values())) > 0:
        classes += f", {unlabelled:,} of them with no label"
    say(
        f"Fitted {', '.join(probe.scorers)} on {info['images']:,} images {classes} "
        f"({info['backbone'] or 'given features'}). Saved to {out}."
    )
    say_counts("Left out", info["left_out"])
    if info["classifier"] == "model":
        say(f"The model's classes, in its order: {some(probe.classes, CLASSES_SHOWN)}.")
    say_threshold(probe)


def say_what_next(probe: "tau_probe.Probe", out: Path) -> None:
    from tau_probe.active.accuracy import estimate_accuracy
    from tau_probe.probe.inspection import inspection_advice

    model = probe.detector.model
    if advice := inspection_advice(probe.detector, probe.encoder):
        say(advice)
    sample = model.fitted_images.sample
    learns_from_labels = not (probe.detector.settings.uses_model_head or model.trained_on)
    if any(sample.picked) and learns_from_labels:
        found = estimate_accuracy(sample, seed=model.seed, curve=len(sample) <= _MOST_FOR_A_CURVE)
        if found:
            say("\n".join(found.lines()))
    where = [] if out == Path("probe") else ["--probe", str(out)]
    say(f"Next: {shlex.join(['tau-probe', 'score', 'POOL', *where, '--report', 'report.html'])}")


def say_threshold(probe: "tau_probe.Probe") -> None:
    info = probe.info()
    if rate := false_alarm_rate(info):
        say(f"It flags {rate}.")
        _say_what_picks_cannot_show(probe)
    if by_class := rates_by_class(info):
        say(f"Flagged by class: {by_class}.")


def _say_what_picks_cannot_show(probe: "tau_probe.Probe") -> None:
    from tau_probe.detect.diagnostics import label_more

    chosen, random = probe.detector.model.fitted_images.latest_picks()
    missing = probe.detector.calibration.images_needed - random
    if chosen and missing > 0:
        say(
            "That holds for images like the earlier ones. If the latest picks come from a new "
            f"camera or source, too few are random to show its rate. {label_more(missing)}"
        )


def false_alarm_rate(info: dict[str, Any]) -> str:
    """Empty if the probe has no threshold, or none whose rate is known."""
    if info["false_alarm_interval"] is None:
        return ""
    low, high = (100 * end for end in info["false_alarm_interval"])
    alpha, images, units = (info[k] for k in ("alpha", "calibration_images", "calibration_units"))
    basis = f"{images:,} {info['calibration']} calibration images"
    if units < (needed := math.ceil(1 / alpha - 1 - 1e-9)):
        return (
            f"{low:.0f} to {high:.0f}% of known images: its {basis} come from just {units} "
            f"independent clips or groups. To hold {100 * alpha:g}% takes {needed:,}; "
            "fit again with others, or add them with `tau-probe update DATA`"
        )
    basis += f" in {units:,} independent units"
    if sources := info["calibration_sources"]:
        basis += f"; {min(sources):,} set it for the hardest source"
    bound = "at most" if info["calibration"] == "separate" and not sources else "about"
    return (
        f"{bound} {100 * alpha:g}% of known images on average ({basis}). The 95% interval for this "
        f"probe is {low:.1f} to {high:.1f}%"
    )


def rates_by_class(info: dict[str, Any]) -> str:
    """The most often flagged class first. Empty without a rate, or with one class."""
    counts = info["flagged_by_class"]
    if info["false_alarm_interval"] is None or not counts or len(info["classes"]) < 2:
        return ""
    rates = [(name, flagged / total, total) for name, (flagged, total) in counts.items()]
    rates.sort(key=lambda each: each[1], reverse=True)
    text = some([f"{name} {rate:.0%} of {n:,}" for name, rate, n in rates], CLASSES_SHOWN)
    if unmeasured := [name for name in info["class_counts"] if name not in counts]:
        text += f"; not measured for {some(unmeasured, CLASSES_SHOWN)}"
    return text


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
