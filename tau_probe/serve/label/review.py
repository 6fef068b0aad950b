"""Going through the findings of an audit, with one question for each image and its copies."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import cache

import torch

from tau_probe.audits.findings import LIKELY, Finding
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.clusters import connected_components
from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import require
from tau_probe.core.rows import Row, Rows
from tau_probe.data.items import Item
from tau_probe.labels.table import LabelRow
from .audit_table import CONFLICT, COPY, LEAK, STRAY, WRONG_LABEL, in_words, is_long_shot
from .quality import Quality, best
from .questions import Card, Progress, Question, Questions
from .verdicts import KEPT, OUT, Verdict

# A larger set of copies is asked about in parts, each beside a few that are settled.
_MAX_OPEN, _MAX_SETTLED = 20, 4
_MAX_LEAKS_SHOWN = 2

_Table = dict[int, list[LabelRow]]  # the label table's rows, by their image's place in the pool


class Review(Questions):
    """`images` are those that the `findings` name, by path."""

    kind = "audit"

    def __init__(
        self, findings: list[Finding], images: dict[str, Row], preprocessing: Preprocessing
    ) -> None:
        self.pool, self.preprocessing = Rows.of(list(images.values())), preprocessing
        self._place = {path: number for number, path in enumerate(images)}
        self._findings: dict[int, list[Finding]] = defaultdict(list)
        for each in sorted(findings, key=is_long_shot):
            self._findings[self._place[each.path]].append(each)
        self._findings = dict(self._findings)
        self._cases = self._sets_of_copies(findings)
        self._with_long_shots = False
        self._quality = cache(lambda image: Quality.of(Item(self.pool.paths[image]), preprocessing))
        self.classes = []

    def next_batch(self, rows: list[LabelRow], skipped: Collection[int]) -> list[Question]:
        questions = self._questions(self._table(rows), self._with_long_shots)
        return [each for each in questions if each.image not in skipped]

    def include_long_shots(self) -> None:
        self._with_long_shots = True

    def progress(self, rows: list[LabelRow], skipped: Collection[int]) -> Progress:
        found = super().progress(rows, skipped)
        every = len(self._questions(self._table(rows), with_long_shots=True))
        return replace(found, long_shots=every - found.left - found.skipped)

    def in_full(self, question: Question, rows: list[LabelRow]) -> Question:
        table, members = self._table(rows), question.members
        findings = {image: self._open(image, members, table) for image in members}
        # Of equally good copies, one whose label is not in doubt stays.
        ranked = sorted(members, key=lambda image: _doubt(findings[image]))
        chosen = {ranked[best([self._quality(image) for image in ranked])]}
        # So does any that an earlier answer kept.
        chosen |= {m for m in members if any(COPY in r.reviewed.split() for r in table.get(m, []))}
        cards = [
            Card(
                image,
                self._labels(image, table),
                tuple(map(in_words, findings[image])),
                str(self._quality(image)),
                image in chosen,
            )
            for image in members
        ]
        leaks = (each for image in members for each in findings[image] if each.issue == LEAK)
        theirs = dict.fromkeys(self._place[each.related] for each in leaks if each.related)
        for image in [image for image in theirs if image not in members][:_MAX_LEAKS_SHOWN]:
            cards.append(Card(image, size=str(self._quality(image))))
        labels = {label for card in cards for label in card.labels}
        suggested = _suggestion(findings, chosen, labels)
        return replace(question, suggested=suggested, cards=tuple(cards))

    def verdicts(
        self, asked: Question, label: str | None, chosen: list[int], rows: list[LabelRow]
    ) -> list[Verdict]:
        """The `chosen` images stay, and their other copies are taken out."""
        table, members = self._table(rows), asked.members
        stay = set() if label == "" else set(members if len(members) == 1 else chosen)
        require(label == "" or (stay and stay <= set(members)), "Choose one or more to keep.")
        if label is None:
            labels_of_file: dict[object, set[str]] = defaultdict(set)
            for image in stay:
                labels_of_file[self.pool.hashes[image] or image].update(self._labels(image, table))
            require(
                all(len(labels) < 2 for labels in labels_of_file.values()),
                "One file cannot keep two labels. Choose its class.",
            )
        verdicts = []
        for image in members:
            issues = tuple(each.issue for each in self._findings.get(image, []))
            if image not in stay:
                verdicts.append(Verdict(image, "", reviewed=issues or (OUT,)))
            elif given := label or "".join(self._labels(image, table)):
                verdicts.append(Verdict(image, given, reviewed=issues))
            elif issues:
                verdicts.append(Verdict(image, "", reviewed=(*issues, KEPT)))
        return verdicts

    def _sets_of_copies(self, findings: list[Finding]) -> list[list[int]]:
        """In the order of the findings. An image with no copy is a set of one."""
        copies = [each for each in findings if each.issue == COPY and each.related in self._place]
        edges = [(self._place[each.path], self._place[each.related or ""]) for each in copies]
        pairs = torch.tensor(edges, dtype=torch.long).reshape(-1, 2)
        first = connected_components(len(self.pool), pairs).tolist()
        sets: dict[int, list[int]] = {first[image]: [] for image in self._findings}
        repeats = {image for image, _ in edges}
        # The image that the others repeat comes first, and so wins a tie.
        for image in sorted(range(len(first)), key=lambda image: image in repeats):
            if first[image] in sets:
                sets[first[image]].append(image)
        return list(sets.values())

    def _questions(self, table: _Table, with_long_shots: bool) -> list[Question]:
        questions = []
        for case in self._cases:
            live = self._live(case, table)
            findings = {image: self._open(image, live, table) for image in live}
            to_ask = [
                image
                for image in live
                if any(with_long_shots or not is_long_shot(each) for each in findings[image])
            ][:_MAX_OPEN]
            if to_ask:
                settled = [i for i in live if all(map(is_long_shot, findings[i]))][:_MAX_SETTLED]
                has_copies = any(each.issue == COPY for i in to_ask for each in findings[i])
                members = dict.fromkeys([*settled, *to_ask] if has_copies else to_ask[:1])
                questions.append(Question(to_ask[0], members=tuple(members)))
        return questions

    def _live(self, case: list[int], table: _Table) -> list[int]:
        """Not those taken out, nor junk, unless the same file has a class too."""
        kept = [i for i in case if not (i in table and all(r.is_taken_out for r in table[i]))]
        hashes, junk = self.pool.hashes, {i for i in kept if self._labels(i, table) == (JUNK,)}
        with_class = {hashes[image] for image in kept if image not in junk} - {""}
        return [image for image in kept if image not in junk or hashes[image] in with_class]

    def _open(self, image: int, live: Collection[int], table: _Table) -> list[Finding]:
        """Its findings that no answer has settled, and no other change has made moot."""
        settled = {word for row in table.get(image, []) for word in row.reviewed.split()}
        labels = self._labels(image, table)

        def is_open(finding: Finding) -> bool:
            if finding.issue == CONFLICT and image in table:  # It stops a fit while it is there.
                return len(labels) > 1
            if finding.issue == COPY and finding.related in self._place and len(live) < 2:
                return False
            is_corrected = finding.issue == WRONG_LABEL and labels == (finding.suggested,)
            return finding.issue not in settled and not is_corrected

        return list(filter(is_open, self._findings.get(image, [])))

    def _labels(self, image: int, table: _Table) -> tuple[str, ...]:
        about = table.get(image) or self._findings.get(image, [])
        return tuple(dict.fromkeys(each.label for each in about if each.label))

    def _table(self, rows: list[LabelRow]) -> _Table:
        table = defaultdict(list)
        for row in rows:
            if row.path in self._place:
                table[self._place[row.path]].append(row)
        return dict(table)


def _doubt(findings: list[Finding]) -> float:
    return max((each.severity for each in findings if each.issue == WRONG_LABEL), default=0)


def _suggestion(
    findings: dict[int, list[Finding]], chosen: set[int], labels: set[str]
) -> str | None:
    """`labels` are those that the copies have between them."""
    every = [each for of_image in findings.values() for each in of_image]
    # A poor copy may look odd where its original does not.
    of_chosen = [each for image in chosen for each in findings[image]]
    if any(each.issue == LEAK for each in every):
        return ""
    if any(each.issue == STRAY for each in of_chosen):
        return JUNK
    wrong = [
        each for each in (every if len(labels) > 1 else of_chosen) if each.issue == WRONG_LABEL
    ]
    if len(every) > len(wrong):
        # The question is about copies. Enter relabels only if that is likely, or settles a dispute.
        wrong = [each for each in wrong if each.severity > LIKELY or each.suggested in labels]
    return max(wrong, key=lambda each: each.severity).suggested if wrong else None
