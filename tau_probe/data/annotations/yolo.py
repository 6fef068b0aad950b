"""YOLO: a text file for each image, with a line for each box or polygon."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from tau_probe.core.labels import normalise_label
from tau_probe.data.boxes import GivenBox, around, numbers
from .base import AnnotatedImage, Changes, first_text, read_text
from .sidecars import NAME_FILES, Sidecars, annotation_files

_LINE = re.compile(r"\s*\d{1,6}(\.0*)?(\s+[-+\d.,eE]+){4,}\s*")


@dataclass
class Yolo(Sidecars):
    """A box's id is its line's number. With no `names`, a class is named by its number."""

    suffix = ".txt"

    names: dict[int, str] = field(default_factory=dict)
    has_key_points: bool = False

    @staticmethod
    def recognises(file: Path) -> bool:
        return _LINE.fullmatch(first_text(file).strip().partition("\n")[0]) is not None

    def read(self, file: Path, image: str) -> AnnotatedImage:
        found = AnnotatedImage(image, str(file))
        for number, line in enumerate(read_text(file).splitlines(), 1):
            if not (words := line.split()):
                continue
            if not _LINE.fullmatch(line):
                box = GivenBox.unreadable(str(number), None, "the line is not a class and a box")
            else:
                shape = self._shape_in(words[1:])
                found.is_predicted |= len(shape) < len(words) - 1 and not self.has_key_points
                box = self._box(str(number), int(float(words[0])), shape)
            found.boxes.append(box)
        return found

    def _shape_in(self, words: list[str]) -> list[str]:
        """Without key points, or the confidence and the track that a detector adds."""
        is_tracked_box = len(words) == 6 and words[-1].isdigit() and words[-1] != "0"
        if self.has_key_points or is_tracked_box:
            return words[:4]
        return words[: len(words) // 2 * 2]

    def _box(self, key: str, index: int, shape: list[str]) -> GivenBox:
        if self.names and index not in self.names:
            return GivenBox.unreadable(key, None, f"its class {index} has no name")
        label = self.names.get(index, str(index))
        try:
            values = numbers(shape)
        except ValueError:
            return GivenBox.unreadable(key, label, "the line is not a class and a box")
        if len(values) > 4:
            return GivenBox(key, label, around(values), is_relative=True)
        x, y, width, height = values
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return GivenBox(key, label, corners, is_relative=True)

    def write_corrected(self, changes: Changes, out: Path) -> None:
        """A new class takes the next number. The copy then has all the names in `classes.txt`."""
        names = self.names or self._unnamed_classes()
        by_label = {normalise_label(name): number for number, name in names.items()}
        labels = {label for own in changes.values() for label in own.values() if label}
        new = dict(enumerate(sorted(labels - by_label.keys()), max(names, default=-1) + 1))
        by_label |= {label: number for number, label in new.items()}
        for file, copy in self.copied(changes, out):
            own, lines = changes[str(file)], []
            for number, line in enumerate(read_text(file).splitlines(keepends=True), 1):
                if str(number) not in own:
                    lines.append(line)
                elif (label := own[str(number)]) is not None:
                    lines.append(re.sub(r"\S+", str(by_label[label]), line, count=1))
            copy.write_bytes("".join(lines).encode(errors="surrogateescape"))
        if new:
            listed = ((names | new).get(number, str(number)) for number in range(max(new) + 1))
            text = "".join(f"{name}\n" for name in listed)
            for each in {out / NAME_FILES[0], *out.rglob(NAME_FILES[0])}:
                each.write_text(text, encoding="utf-8")

    def _unnamed_classes(self) -> dict[int, str]:
        texts = map(read_text, annotation_files(self.original, self.suffix))
        lines = (line for text in texts for line in text.splitlines() if _LINE.fullmatch(line))
        return {number: str(number) for number in {int(float(line.split()[0])) for line in lines}}
