"""Going through the findings of an audit."""

from collections.abc import Collection
from dataclasses import replace

from tau_probe.audits.findings import DOUBTFUL
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.arguments import argument
from tau_probe.core.errors import require, some, warn
from tau_probe.core.files import PathLike, expanded
from tau_probe.core.image_ref import ImageRef
from tau_probe.core.labels import normalise_label
from tau_probe.core.rows import Row, Rows
from tau_probe.data.fetch import hash_or_empty
from tau_probe.data.items import Item, absolute
from tau_probe.data.sources import Source, read_ahead
from tau_probe.data.tables.paths import locate
from tau_probe.data.tables.reader import read_table
from tau_probe.labels.merge import fill_metadata
from tau_probe.labels.table import LabelRow, LabelTable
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
        self, audit: PathLike, pool: Source, preprocessing: Preprocessing, root: PathLike | None
    ) -> None:
        folder = expanded(audit).parent if root is None else root
        found = [cells for _, cells in read_table(audit)]
        is_audit = all(cells.get("issue") in _REASONS for cells in found)
        require(is_audit, f"{audit} is not a table that `tau-probe audit` or `diagnose` wrote.")
        require(found, f"{audit} lists nothing to review.")
        found.sort(key=_has_low_severity)

        def located(cells: dict[str, str], column: str) -> str:
            return absolute(locate(cells[column], folder)) if cells.get(column) else ""

        named = {located(cells, column) for cells in found for column in ("path", "related")}
        # A remote stack is listed as one file until it has been read.
        named |= {str(ImageRef.parse(path).without_region()) for path in named}
        listed = read_ahead(item for item in pool if absolute(item.path) in named)
        images = {row.path: row for row in map(_as_row, listed)}
        self.pool, self.preprocessing = Rows.of(list(images.values())), preprocessing
        place = {path: number for number, path in enumerate(images)}
        self._questions = [
            Question(
                place[path],
                _REASONS[cells["issue"]].format(cells.get("related")),
                None if cells.get("related") else normalise_label(cells.get("suggested")),
                issue=cells["issue"],
                label=normalise_label(cells.get("label")),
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
        """Copy the audited labels into a new table, or it would hold the corrections alone.

        Return how many. A table that has labels only gains the cells that it lacks.
        """
        if any(row.label for row in table.rows()):
            if any(image.metadata() for image in self.pool):
                with table.editing() as rows:
                    fill_metadata(rows, data)
            return 0
        given = [LabelRow(**_as_row(item).values()) for item in data if item.label]
        labels = {row.path: row.label for row in given}
        require(
            all(labels.get(self.pool.paths[each.image]) == each.label for each in self._questions),
            f"The pool's labels are not those that were audited, and {table.path} has none. Give "
            f"the audited data as the pool, or the audited table as {argument('out')}.",
        )
        with table.editing() as rows:
            fill_metadata(given, rows)
            rows[:] = [row for row in rows if row.path not in labels] + given
        return len(given)

    def next_batch(
        self, rows: list[LabelRow], skipped: Collection[tuple[int, str]]
    ) -> list[Question]:
        done = {(row.path, issue) for row in rows for issue in row.reviewed.split()}
        return [
            each
            for each in self._questions
            if (self.pool.paths[each.image], each.issue) not in done
            and (each.image, each.issue) not in skipped
        ]


def _as_row(item: Item) -> Row:
    return replace(Row(**item.values()), path=absolute(item.path), hash=hash_or_empty(item))


def _has_low_severity(cells: dict[str, str]) -> bool:
    try:
        return float(cells.get("severity", "")) < DOUBTFUL
    except ValueError:  # A spreadsheet may have written a decimal comma.
        return False
