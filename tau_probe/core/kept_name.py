"""The name of an image that a service kept. It says why, wherever the file is moved or listed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

# These are also the values of `picked`.
FLAGGED = "flagged"
SAMPLED = "sampled"  # drawn at random from all of the traffic, flagged or not

_NAME = re.compile(rf"(?:^|[/\\:])({FLAGGED}|{SAMPLED})-([0-9a-f]{{64}})-(\d{{1,9}})(?:\.\w+)?$")


@dataclass(frozen=True)
class KeptName:
    kind: str
    hash: str
    served: int  # how many images were scored since the one kept before it, itself included

    @classmethod
    def of(cls, path: str) -> "KeptName | None":
        is_likely = FLAGGED in path or SAMPLED in path  # far quicker than the pattern
        found = _NAME.search(path) if is_likely else None
        return cls(found[1], found[2], int(found[3])) if found else None

    def __str__(self) -> str:
        return f"{self.kind}-{self.hash}-{self.served}"


def picked_of(path: str, picked: str) -> str:
    """A random pick among a service's flagged images is no random sample of its traffic."""
    name = KeptName.of(path)
    if name is None or picked not in ("", "random"):
        return picked
    return name.kind


def served_per_image(paths: Sequence[str]) -> float:
    """How many images of the traffic each of these stands for. It is 1 for any fair sample."""
    names = [KeptName.of(path) for path in paths]
    if not any(name and name.kind == FLAGGED for name in names):
        return 1.0
    return sum(name.served if name else 1 for name in names) / len(names)
