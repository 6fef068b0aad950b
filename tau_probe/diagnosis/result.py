"""What `diagnose` returns, and its summary in plain lines."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import some
from tau_probe.core.rows import PLACE_COLUMNS, Place, place_columns

if TYPE_CHECKING:
    import pandas

KNOWN, SHIFTED, NEW = "known", "shifted", "new"
COLUMNS = {
    "path": str,
    "novelty": float,
    "p_value": float,
    "verdict": str,
    "group": int,
    "label": str,
    "confidence": float,
}
_GROUPS_NAMED = 8


@dataclass(frozen=True)
class GroupSummary:
    """`label` is the nearest known class. A group that false alarms could explain is `doubtful`."""

    group: int
    verdict: str
    size: int
    label: str | None
    doubtful: bool


@dataclass(repr=False)
class Diagnosis:
    """A verdict on each image of a pool, and on the pool as a whole.

    The attributes down to `error` have one entry for each image, in the pool's order.

    Attributes:
        path: Empty for an image in memory.
        novelty: Higher is more like a new class. A shift is discounted.
        p_value: The share of known images that would stand out from this pool as much.
        verdict: `known` above alpha; otherwise `shifted` or `new`. None if it is unreadable.
        group: Its number in `groups`, or None.
        label: The likeliest known class, or `_junk`.
        confidence: That class's probability, among the known classes.
        error: Why it could not be read, or "".
        groups: Each has `group`, `verdict`, `size`, `label` and `doubtful`.
        shifted: Whether known classes have changed their look. None if that cannot be told.
        causes: Any of `blur`, `noise`, `underexposure` and `overexposure`. None if the image
            files were not at hand.
        accuracy: The probe's likely accuracy on the images of known classes, and its interval.
        false_alarms: The share of those images that `score` flags.
        rates_hold: Whether the probe's rates hold for them. None if it promises none.

    Examples:
        >>> diagnose(probe, "novel/").counts()
        {'known': 0, 'shifted': 0, 'new': 20, 'unreadable': 0}
    """

    path: list[str]
    novelty: np.ndarray
    p_value: np.ndarray
    verdict: list[str | None]
    group: list[int | None]
    label: list[str | None]
    confidence: np.ndarray
    error: list[str]
    alpha: float
    groups: list[GroupSummary] = field(default_factory=list)
    shifted: bool | None = None
    causes: list[str] | None = None
    accuracy: tuple[float, float, float] | None = None
    false_alarms: float | None = None
    rates_hold: bool | None = None
    needs_labels: bool = False  # whether more images are flagged than chance explains
    next: str = ""  # a command
    fitted: int = 0  # how many of the images the probe was fitted or calibrated on
    notes: list[str] = field(default_factory=list)  # what limits this diagnosis
    passed_over: dict[str, int] = field(default_factory=dict)
    places: dict[int, Place] = field(default_factory=dict)  # of the rows that are frames or boxes

    def __len__(self) -> int:
        return len(self.path)

    def __repr__(self) -> str:
        return f"Diagnosis({self.counts()}, groups={len(self.groups)})"

    @property
    def columns(self) -> dict[str, type]:
        errors = {"error": str} if any(self.error) else {}
        return COLUMNS | errors | place_columns(self.places.values())

    def records(self) -> Iterator[dict[str, Any]]:
        """The rows of `diagnosis.csv`. What is missing is None."""
        names = [name for name in self.columns if name not in PLACE_COLUMNS]
        lists = [getattr(self, name) for name in names]
        for row, values in enumerate(zip(*lists, strict=True)):
            yield dict(zip(names, map(_plain, values), strict=True)) | self.places.get(row, {})

    def to_pandas(self) -> "pandas.DataFrame":
        """The same rows as a table."""
        import pandas

        table = pandas.DataFrame(self.records(), columns=list(self.columns))
        return table.astype({"group": "Int64"})

    def counts(self) -> dict[str, int]:
        """How many images have each verdict, and how many are unreadable."""
        counts = {verdict: self.verdict.count(verdict) for verdict in (KNOWN, SHIFTED, NEW)}
        return counts | {"unreadable": self.verdict.count(None)}

    def summary(self) -> dict[str, Any]:
        """What holds for the pool as a whole, in plain values, as `--json` prints it."""
        accuracy = dict(zip(("estimate", "low", "high"), self.accuracy or (), strict=False))
        names = ("alpha", "shifted", "causes", "false_alarms", "rates_hold", "needs_labels")
        return {
            "images": len(self),
            "counts": self.counts(),
            **{name: getattr(self, name) for name in names},
            "accuracy": accuracy or None,
            "fitted": self.fitted,
            "notes": self.notes,
            "groups": [asdict(group) for group in self.groups],
            "next": self.next or None,
        }

    def lines(self) -> list[str]:
        """The same in a few sentences."""
        counts = self.counts()
        verdicts = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in (KNOWN, SHIFTED, NEW))
        fitted = f" The probe has seen {self.fitted:,} of the known ones." if self.fitted else ""
        lines = [
            f"Verdicts: {verdicts}.{fitted}",
            f"Shift: {self._shift()}",
            f"New: {self._new()}",
        ]
        if self.accuracy:
            estimate, low, high = self.accuracy
            lines.append(
                f"Accuracy: about {estimate:.0%} ({low:.0%} to {high:.0%}) for the probe's labels, "
                "on the images of known classes."
            )
        lines += [f"Rates: {self._rates()}", *self.notes]
        return [*lines, f"Next: {self.next}"] if self.next else lines

    def _shift(self) -> str:
        if self.shifted is None:
            return "unknown. This probe cannot tell a new camera from a new kind of image here."
        if not self.shifted:
            return "none found."
        found = f"yes. {self.verdict.count(SHIFTED):,} images are known kinds with a changed look."
        if self.causes is None:
            return f"{found} Testing for blur, noise and exposure needs the image files."
        if self.causes:
            return f"{found} They show {' and '.join(self.causes)}."
        return f"{found} It is not blur, noise or exposure, so suspect a new camera or setting."

    def _new(self) -> str:
        groups = [group for group in self.groups if group.verdict == NEW and not group.doubtful]
        others = self.verdict.count(NEW) - sum(group.size for group in groups)
        chance = f"Up to {100 * self.alpha:g}% of known images are called new by chance."
        if not groups and self.needs_labels and not self.shifted:
            return f"{others:,} images, which is more than chance explains, but in no large group."
        if not groups:
            return "no group stands out." + (f" {chance}" if others else "")
        named = some(list(map(_described, groups)), _GROUPS_NAMED)
        rest = f" The other {others:,} may be false alarms." if others else ""
        return f"{named}.{rest}"

    def _rates(self) -> str:
        if self.rates_hold is None:
            return "the probe's calibration images promise none."
        alpha = f"{100 * self.alpha:g}%"
        if self.rates_hold:
            return (
                f"the probe's {alpha} of false alarms, its confidence, coverage and error limit "
                "hold for the known images, and for no others."
            )
        return (
            f"`score` flags {self.false_alarms:.0%} of the known and shifted images, against an "
            f"alpha of {alpha}. Its confidence, coverage and error limit are not promised for the "
            "shifted ones."
        )


def _described(group: GroupSummary) -> str:
    near = {None: "", JUNK: ", like earlier junk"}.get(group.label, f", nearest {group.label}")
    return f"group {group.group} ({group.size:,} images{near})"


def _plain(value: Any) -> Any:
    if isinstance(value, np.floating):
        return None if np.isnan(value) else float(value)
    return value
