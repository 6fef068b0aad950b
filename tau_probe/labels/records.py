"""A batch on its way out, and answers on their way back."""

import os
import re
from dataclasses import dataclass

from tau_probe.core.embeddings import Embeddings
from tau_probe.data.items import split_member

HASH_DIGITS = 16
_COPY_NAME = re.compile(rf"\d+_([\w-]+?)_([0-9a-f]{{{HASH_DIGITS}}})_([\w-]*)", re.ASCII)
# Hugging Face's `datasets` takes a file with such a word for a split, and drops the others.
_SPLIT_WORD = re.compile(
    "(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)(?![a-z])", re.IGNORECASE
)


@dataclass(frozen=True)
class Selected:
    """One image to label. `picked` names the strategy, and `index` is its place in the pool."""

    path: str
    rank: int
    predicted: str | None
    confidence: float | None
    reason: str
    picked: str
    hash: str
    index: int

    @classmethod
    def of(
        cls,
        pool: Embeddings,
        index: int,
        *,
        rank: int,
        picked: str,
        reason: str,
        predicted: str | None = None,
        confidence: float | None = None,
    ) -> "Selected":
        path, content = pool.paths[index], pool.hashes[index]
        if not (path or content):  # A hash of bare features lets `exclude` find them again.
            content = pool[[index]].identities()[0]
        return cls(path, rank, predicted, confidence, reason, picked, content, index)

    def copy_stem(self) -> str:
        """Tools drop folders and extra fields but keep a file's name, so that carries them."""
        return f"{self.rank:05d}_{self.picked}_{self.hash[:HASH_DIGITS]}_{plain_stem(self.path)}"


@dataclass(frozen=True)
class Copy:
    pick: Selected
    name: str
    size: tuple[int, int]


@dataclass(frozen=True)
class ToolBatch:
    folder_name: str
    copies: list[Copy]
    classes: list[str]
    suggest: bool  # fill labels in, even where the tool cannot tell them from a person's


@dataclass(frozen=True)
class Answer:
    """What a tool says of one image. No label means that it was skipped."""

    name: str
    labels: tuple[str, ...] = ()
    picked: str = ""
    hash: str = ""  # the content hash, or its start
    path: str = ""  # where the name leads, if it is a path from the export's folder
    in_class_folder: bool = False


def plain_stem(path: str) -> str:
    file, member = split_member(path)
    stem = os.path.splitext(os.path.basename(member or file))[0]
    return _SPLIT_WORD.sub(r"\g<0>x", re.sub(r"[^A-Za-z0-9-]+", "-", stem)[:40])


def recorded_hash(cell: str) -> str:
    """Empty unless the cell still holds a hash: a spreadsheet may have made it a number."""
    cell = cell.strip().lower()
    return cell if re.fullmatch("[0-9a-f]{64}", cell) else ""


def parse_copy_name(name: str) -> tuple[str, str, str] | None:
    """The strategy, hash and original stem in the name of one of our copies."""
    found = _COPY_NAME.search(os.path.basename(name))
    return (found[1], found[2], found[3]) if found else None
