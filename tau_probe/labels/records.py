"""The images picked for labelling, and the annotations that a labelling tool gives back."""

import os
import re
from dataclasses import dataclass, field, replace

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.image_ref import ImageRef
from tau_probe.core.rows import Row, Rows

# A copy's name holds the start of its image's hash and of its name, and must stay short.
HASH_DIGITS = 16
_MAX_STEM_CHARACTERS = 40
_COPY_NAME = re.compile(rf"\d+_([\w-]+?)_([0-9a-f]{{{HASH_DIGITS}}})_([\w-]*)", re.ASCII)
# Hugging Face's `datasets` takes a file with such a word for a split, and drops the others.
_SPLIT_WORD = re.compile(
    "(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)(?![a-z])", re.IGNORECASE
)


@dataclass(frozen=True, kw_only=True)
class Selected(Row):
    """One image to label. `picked` names the strategy, and `index` is its place in the pool."""

    rank: int
    predicted: str | None
    confidence: float | None
    reason: str
    index: int

    @classmethod
    def of(
        cls,
        pool: Embeddings | Rows,
        index: int,
        *,
        rank: int,
        picked: str,
        reason: str,
        predicted: str | None = None,
        confidence: float | None = None,
    ) -> "Selected":
        row = (pool if isinstance(pool, Rows) else pool.rows).row(index)
        columns = replace(row, label=None, picked=picked).values()
        if not (row.path or row.hash):  # A hash of bare features lets `exclude` find them again.
            columns["hash"] = pool[[index]].identities()[0]
        return cls(
            **columns,
            rank=rank,
            predicted=predicted,
            confidence=confidence,
            reason=reason,
            index=index,
        )

    def copy_stem(self) -> str:
        """Tools drop extra fields but keep a file's name, so the name identifies the pick."""
        return f"{self.rank:05d}_{self.picked}_{self.hash[:HASH_DIGITS]}_{plain_stem(self.path)}"


@dataclass(frozen=True)
class Copy:
    """A pick's file in a tool's folder. `size` is its width and height."""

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
class Annotation:
    """What a tool says of one image. No label means that it was skipped."""

    name: str
    labels: tuple[str, ...] = ()
    # What else the export records. Its `path` is where `name` leads, if that is a path from the
    # export's folder, and its `hash` may be only the start of one.
    row: Row = field(default_factory=Row)
    in_class_folder: bool = False


def plain_stem(path: str) -> str:
    """The image's name without its extension, in characters that every tool keeps."""
    ref = ImageRef.parse(path)
    stem = os.path.splitext(os.path.basename(ref.member or ref.file))[0]
    plain = re.sub(r"[^A-Za-z0-9-]+", "-", stem)[:_MAX_STEM_CHARACTERS]
    return _SPLIT_WORD.sub(r"\g<0>x", plain)


def parse_copy_name(name: str) -> tuple[str, str, str] | None:
    """The strategy, hash and original stem in the name of one of our copies."""
    found = _COPY_NAME.search(os.path.basename(name))
    return (found[1], found[2], found[3]) if found else None
