"""An evaluation's prediction sets, abstention and classes, as tables and report blocks."""

from typing import TYPE_CHECKING, Any

from .tables import Table, percent

if TYPE_CHECKING:
    from .page import Block

_SHOWN_CLASSES = 30  # those with the most false alarms
_ACCEPTED = (0.25, 0.5, 0.75, 0.9, 1.0)  # the shares of the images at which the risk is shown


def answer_tables(result: dict[str, Any]) -> dict[str, Table]:
    rows = [row for row in result["classification"] if row["set_size"] is not None]
    header = ["data", "estimated accuracy", f"coverage of {result['coverage']:.0%} sets"]
    sets = [
        [
            row["data"],
            _estimate(row),
            percent(row["coverage"]),
            f"{row['set_size']:.2f}",
            *(percent(row[key]) for key in ("abstained", "accepted_error")),
        ]
        for row in rows
    ]
    risks = [
        [row["data"], *(percent(_risk_at(row["risk_coverage"], share)) for share in _ACCEPTED)]
        for row in rows
        if row["risk_coverage"]
    ]
    flags = result["classification"][0]["flagged_by_class"]
    worst = sorted(flags.items(), key=lambda pair: -pair[1][0] / pair[1][1])[:_SHOWN_CLASSES]
    return {
        "Sets and abstention": ([*header, "set size", "abstained", "error if accepted"], sets),
        "Risk and coverage": (
            ["error among the most confident", *(f"{at:.0%}" for at in _ACCEPTED)],
            risks,
        ),
        "False alarms by class": (
            ["class", "images", "flagged"],
            [[name, f"{total:,}", percent(count / total)] for name, (count, total) in worst],
        ),
    }


def _estimate(row: dict[str, Any]) -> str:
    if row["estimated_accuracy"] is None:
        return "needs labels" if row["accuracy"] is None else "n/a"
    low, high = (percent(row[f"estimated_accuracy_{end}"]) for end in ("low", "high"))
    return f"{percent(row['estimated_accuracy'])} ({low}-{high})"


def _risk_at(curve: list[tuple[float, float]], accepted: float) -> float:
    """The error rate at the first point of the curve that accepts at least this share."""
    return next(risk for share, risk in curve if share >= accepted)


def answer_blocks(result: dict[str, Any]) -> list["Block"]:
    from . import plots
    from .page import Block

    tables = answer_tables(result).items()
    blocks = [Block(title, header=header, rows=rows) for title, (header, rows) in tables if rows]
    series = {}
    for row in result["classification"]:
        if row["risk_coverage"]:
            shares, risks = zip(*row["risk_coverage"], strict=True)
            series[row["data"]] = (shares, risks)
    if series:
        chart = plots.curves("Error among the accepted images", "share accepted", series)
        blocks.append(Block("Risk-coverage curve", plots=[chart], minor=True))
    return blocks
