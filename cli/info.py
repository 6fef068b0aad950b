"""`info`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tau_probe
from tau_probe.core.errors import some
from . import options as o
from .summaries import CLASSES_SHOWN, false_alarm_rate, rates_by_class
from .terminal import print_json, print_table


def info(
    folder: Annotated[Path | None, typer.Argument(metavar="[PROBE]", help="As --probe.")] = None,
    probe: o.ProbeFolder = Path("probe"),
    as_json: o.Json = False,
) -> None:
    """Describe a probe, and say what would improve it. --json gives every detail."""
    if folder is not None and probe != Path("probe"):
        raise typer.BadParameter("Name one probe.")
    loaded = tau_probe.Probe.load(folder or probe)
    described = loaded.info()
    if as_json:
        print_json(described)
        return
    no_rate = "nothing" if described["threshold"] is None else "a share that is not known"
    rows = [
        ("Backbone", _backbone(described)),
        ("Weights", _weights(described)),
        ("Fitted on", _images(described)),
        ("Left out", _counts(described["left_out"])),
        ("Scorers", ", ".join(described["scorers"])),
        ("Flags", false_alarm_rate(described) or no_rate),
        ("By class", rates_by_class(described)),
        ("Sets", _rule("hold the true class {:g}% of the time", described["coverage"])),
        ("Abstains", _rule("so that at most {:g}% of labels are wrong", described["max_error"])),
        *(("To check", str(diagnostic)) for diagnostic in loaded.detector.diagnostics()),
    ]
    print_table(["", ""], [(name, text) for name, text in rows if text])


def _backbone(info: dict[str, Any]) -> str:
    if info["backbone"] is None:
        return f"none: it scores features of width {max(info['inputs'].values())}"
    parts = [info["backbone"], "{} x {} pixels".format(*info["image_size"]), info["resize"]]
    if "precision" in info:
        parts.append(info["precision"])
    if info["window"]:
        parts.append("window {:g},{:g}".format(*info["window"]))
    if info["bands"]:
        parts.append("bands " + ",".join(map(str, info["bands"])))
    return ", ".join(parts)


def _weights(info: dict[str, Any]) -> str:
    if info["backbone"] is None:
        return ""
    if info["bundled"] or info["int8"]:
        return "inside the probe"
    return "not in the probe. To load it on a machine that lacks them, fit with --bundle."


def _images(info: dict[str, Any]) -> str:
    if not info["images"]:
        return f"class names alone: {some(info['classes'], CLASSES_SHOWN)}"
    if not info["class_counts"]:
        return f"{info['images']:,} images with no labels"
    return f"{info['images']:,} images: {_counts(info['class_counts'])}"


def _counts(counts: dict[str, int]) -> str:
    return some([f"{name} ({count:,})" for name, count in counts.items()], CLASSES_SHOWN)


def _rule(template: str, rate: float | None) -> str:
    return "" if rate is None else template.format(100 * rate)
