"""An evaluation's prediction sets and abstention, as tables and curves."""

from typing import Any

from .tables import Table, percent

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
    return {
        "Sets and abstention": ([*header, "set size", "abstained", "error if accepted"], sets),
        "Risk and coverage": (
            ["error among the most confident", *(f"{at:.0%}" for at in _ACCEPTED)],
            risks,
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


def risk_curves(result: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """For each labelled set, the shares accepted and the error among them."""
    curves = {row["data"]: row["risk_coverage"] for row in result["classification"]}
    return {
        name: ([share for share, _ in curve], [risk for _, risk in curve])
        for name, curve in curves.items()
        if curve
    }
