"""Going through the findings of an audit."""

from collections.abc import Collection

from tau_probe.audits.findings import DOUBTFUL
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.errors import require, some, warn
from tau_probe.core.files import PathLike, expanded
from tau_probe.data.fetch import hash_or_empty
from tau_probe.data.items import absolute
from tau_probe.data.sources import Source
from tau_probe.data.tables.paths import locate
from tau_probe.data.tables.reader import read_table
from tau_probe.labels.table import LabelTable, Row
from .questions import Question, Questions

_REASONS = {
    "wrong_label": "The label may be wrong.",
    "stray": "It looks like no class.",
    "copy": "It is a copy of {}.",
    "leak": "It is also in the other set, as {}.",
}


class Review(Questions):
    is_review = True

    def __init__(
        self, audit: PathLike, pool: Source, reading: Preprocessing, root: PathLike | None
    ) -> None:
        folder = expanded(audit).parent if root is None else root
        found = [cells for _, cells in read_table(audit)]
        is_audit = all(cells.get("issue") in _REASONS for cells in found)
        require(is_audit, f"{audit} is not a table that `tau-probe audit` wrote.")
        require(found, f"{audit} lists nothing to review.")
        found.sort(key=_is_long_shot)

        def located(cells: dict[str, str], column: str) -> str:
            return absolute(locate(cells[column], folder)) if cells.get(column) else ""

        named = {located(cells, column) for cells in found for column in ("path", "related")}
        hashes = {p: hash_or_empty(item) for item in pool if (p := absolute(item.path)) in named}
        self.paths, self.hashes, self.reading = list(hashes), list(hashes.values()), reading
        place = {path: number for number, path in enumerate(self.paths)}
        self._questions = [
            Question(
                place[path],
                _REASONS[cells["issue"]].format(cells.get("related")),
                cells.get("suggested") or None if not cells.get("related") else None,
                issue=cells["issue"],
                label=cells.get("label") or None,
                related=place.get(located(cells, "related")),
            )
            for cells in found
            if (path := located(cells, "path")) in place
        ]
        missing = [cells["path"] for cells in found if located(cells, "path") not in place]
        require(self._questions, f"None of the images in {audit} is in the pool: {some(missing)}.")
        if missing:
            warn(f"{len(missing):,} findings are about images outside the pool: {some(missing)}.")
        named_classes = (name for each in self._questions for name in (each.label, each.suggested))
        self.classes = sorted(set(filter(None, named_classes)))

    def start_table(self, table: LabelTable, data: Source) -> int:
        """Copy the audited labels into a new table, or it would hold the corrections alone."""
        if any(row.label for row in table.rows()):
            return 0
        given = [
            Row(absolute(item.path), item.label, item.picked, hash_or_empty(item))
            for item in data
            if item.label
        ]
        labels = {row.path: row.label for row in given}
        require(
            all(labels.get(self.paths[each.image]) == each.label for each in self._questions),
            f"The pool's labels are not those that were audited, and {table.path} has none. Give "
            "the audited data as the pool, or the audited table as --out.",
        )
        with table.editing() as rows:
            rows[:] = [row for row in rows if row.path not in labels] + given
        return len(given)

    def next_batch(self, rows: list[Row], passed: Collection[tuple[int, str]]) -> list[Question]:
        done = {(row.path, issue) for row in rows for issue in row.reviewed.split()}
        return [
            each
            for each in self._questions
            if (self.paths[each.image], each.issue) not in done
            and (each.image, each.issue) not in passed
        ]


def _is_long_shot(cells: dict[str, str]) -> bool:
    try:
        return float(cells.get("severity", "")) < DOUBTFUL
    except ValueError:  # A spreadsheet may have written a decimal comma.
        return False
