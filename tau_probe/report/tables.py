"""Results as rows of text, for the terminal and the reports alike."""

from typing import Any

Table = tuple[list[str], list[list[str]]]


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {noun(count, singular, plural)}"


def noun(count: int, singular: str, plural: str = "") -> str:
    return singular if count == 1 else plural or f"{singular}s"


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{100 * value:.1f}"


def number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def detection_table(result: dict[str, Any]) -> Table:
    rates = {"aupr": "AUPR", "fpr95": "FPR95", "false_alarm": "false alarms", "detected": "caught"}
    if any("pro" in row for row in result["detection"]):
        rates |= {"pixel_auroc": "pixel AUROC", "pro": "PRO"}
    return ["scorer", "OOD set", "AUROC", "95% interval", *rates.values()], [
        [
            row["scorer"],
            row["ood"],
            percent(row["auroc"]),
            f"{percent(row['auroc_low'])}-{percent(row['auroc_high'])}",
            *(percent(row.get(key)) for key in rates),
        ]
        for row in result["detection"]
    ]


def classification_table(result: dict[str, Any]) -> Table:
    return ["data", "images", "accuracy", "ECE", "NLL", "Brier", "flagged"], [
        [
            row["data"],
            f"{row['images']:,}",
            *(percent(row[key]) for key in ("accuracy", "ece")),
            *(number(row[key]) for key in ("nll", "brier")),
            percent(row["flagged"]),
        ]
        for row in result["classification"]
    ]
