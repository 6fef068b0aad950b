"""An evaluation in one line."""

from typing import Any

from tau_probe.core.errors import some

_FEWEST_TO_BE_WORST = 5  # images of a class; of fewer, one mistake would make it the worst
# How a line names each compared figure, and whether more of it is better.
FIGURES = {
    "accuracy": ("accuracy", True),
    "auroc": ("AUROC", True),
    "detected": ("caught", True),
    "flagged": ("false alarms", False),
}


def verdict(result: dict[str, Any]) -> str:
    known, *shifted = result["classification"]
    parts = [*_accuracy(known, shifted), *_detection(result)]
    if known["flagged"] is not None:
        parts.append(f"{known['flagged']:.1%} false alarms at alpha {result['alpha']:g}")
    else:
        parts.append("no threshold, so nothing is flagged")
    line = "; ".join(parts)
    line = f"{line[0].upper()}{line[1:]}."
    if new := result["new_classes"]:
        line += f" Counted as unfamiliar, as the probe lacks them: {some(new)}."
    return line


def _accuracy(known: dict[str, Any], shifted: list[dict[str, Any]]) -> list[str]:
    parts = []
    if known["accuracy"] is not None:
        accuracies = {
            name: each["accuracy"]
            for name, each in known["by_class"].items()
            if each["images"] >= _FEWEST_TO_BE_WORST and each["accuracy"] < known["accuracy"]
        }
        parts.append(f"accuracy {known['accuracy']:.1%}")
        if accuracies:
            worst = min(accuracies, key=accuracies.__getitem__)
            parts[0] += f", lowest on {worst} ({accuracies[worst]:.0%})"
    if labelled := [row for row in shifted if row["accuracy"] is not None]:
        row = min(labelled, key=lambda row: row["accuracy"])
        parts.append(f"{row['accuracy']:.1%} right on {row['data']}")
    return parts


def _detection(result: dict[str, Any]) -> list[str]:
    """Of the first scorer, on the unfamiliar set where it does worst."""
    every = result["detection"]
    rows = [row for row in every if row["scorer"] == every[0]["scorer"]]
    if not rows:
        return []
    row = min(rows, key=lambda row: row["auroc"])
    name = row["ood"] + (", the hardest set" if len(rows) > 1 else "")
    auroc = f"AUROC {100 * row['auroc']:.1f}"
    if row["detected"] is None:
        return [f"{auroc} on {name}"]
    return [f"catches {row['detected']:.0%} of {name} ({auroc})"]


def comparison_verdict(differences: list[dict[str, Any]]) -> str:
    """Only differences whose interval excludes zero are named."""
    if not differences:
        return "The two probes cannot be compared: they share no figure on the same images."
    leads: dict[str, list[str]] = {"B": [], "A": []}
    for row in differences:
        if row["low"] > 0 or row["high"] < 0:
            title, more_is_better = FIGURES[row["figure"]]
            better = "B" if (row["difference"] > 0) == more_is_better else "A"
            leads[better].append(f"{title} on {row['data']} by {100 * abs(row['difference']):.1f}")
    said = [f"{name} is better in {', '.join(each)}" for name, each in leads.items() if each]
    if not said:
        return "No clear difference between A and B: every 95% interval includes zero."
    return "; ".join(said) + " (points)."
