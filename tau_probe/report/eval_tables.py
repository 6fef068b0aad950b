"""Every table of an evaluation by its title, for the terminal and the report alike."""

from typing import Any

from .classification import answer_tables
from .tables import Table, classification_table, detection_table, percent
from .verdict import FIGURES

_SHOWN_CLASSES = 30  # the least accurate
_MAX_MATRIX_CLASSES = 12  # A wider matrix fits no screen, so its largest cells are listed instead.
_SHOWN_CONFUSIONS = 15
_NO_VALUE = "(none)"


def evaluation_tables(result: dict[str, Any]) -> dict[str, Table]:
    """Those with rows. Of two probes: their differences, and then the main tables of each."""
    if "against" not in result:
        tables = _main_tables(result) | _class_tables(result) | answer_tables(result)
    else:
        tables = {"A and B on the same images": _difference_table(result["differences"])}
        for name, each in (("A", result), ("B", result["against"])):
            own = _main_tables(each) | _class_tables(each)
            tables |= {f"{name}: {title}": table for title, table in own.items()}
    return {title: table for title, table in tables.items() if table[1]}


def _main_tables(result: dict[str, Any]) -> dict[str, Table]:
    tables = {"Detection": detection_table(result), "Classification": classification_table(result)}
    if "by" not in result:
        return tables
    by = result["by"]
    header, rows = classification_table(by)
    for cells, row in zip(rows, by["classification"], strict=True):
        cells += [percent(row["coverage"]), percent(row["abstained"])]
    sliced = {
        "detection": detection_table(by),
        "classification": ([*header, "coverage", "abstained"], rows),
    }
    for kind, (header, rows) in sliced.items():
        values = [row["value"] or _NO_VALUE for row in by[kind]]
        tables[f"{kind.capitalize()} by {by['column']}"] = (
            [by["column"], *header],
            [[value, *cells] for value, cells in zip(values, rows, strict=True)],
        )
    return tables


def _class_tables(result: dict[str, Any]) -> dict[str, Table]:
    tables = {}
    for row in result["classification"]:
        on = f" on {row['data']}" if len(result["classification"]) > 1 else ""
        worst = sorted(row["by_class"].items(), key=lambda pair: pair[1]["accuracy"])
        flags = row["flagged_by_class"]
        cells = [
            [
                name,
                f"{each['images']:,}",
                percent(each["accuracy"]),
                percent(each["precision"]),
                percent(flags[name][0] / flags[name][1] if name in flags else None),
            ]
            for name, each in worst[:_SHOWN_CLASSES]
        ]
        which = f", the {_SHOWN_CLASSES} least accurate" if len(worst) > _SHOWN_CLASSES else ""
        header = ["class", "images", "accuracy", "precision", "flagged"]
        tables[f"By class{on}{which}"] = header, cells
        tables[f"Confusion{on}, in images"] = _confusion_table(row["confusion"])
    return tables


def _confusion_table(cells: list[dict[str, Any]]) -> Table:
    counts = {(cell["label"], cell["predicted"]): cell["images"] for cell in cells}
    names = sorted({name for pair in counts for name in pair})
    if len(names) <= _MAX_MATRIX_CLASSES:
        tested = sorted({label for label, _ in counts})
        return ["label \\ predicted", *names], [
            [label, *(f"{counts[label, n]:,}" if (label, n) in counts else "." for n in names)]
            for label in tested
        ]
    wrong = sorted((pair for pair in counts if pair[0] != pair[1]), key=lambda p: -counts[p])
    rows = [[*pair, f"{counts[pair]:,}"] for pair in wrong[:_SHOWN_CONFUSIONS]]
    return ["label", "predicted", "images"], rows


def _difference_table(rows: list[dict[str, Any]]) -> Table:
    return ["figure", "data", "images", "A", "B", "B - A", "95% interval"], [
        [
            FIGURES[row["figure"]][0],
            row["data"],
            f"{row['images']:,}",
            percent(row["a"]),
            percent(row["b"]),
            f"{100 * row['difference']:+.1f}",
            f"{100 * row['low']:+.1f} to {100 * row['high']:+.1f}",
        ]
        for row in rows
    ]


def units(result: dict[str, Any]) -> str:
    return f"Rates are in percent; NLL, Brier and set size are not. Alpha is {result['alpha']:g}."
