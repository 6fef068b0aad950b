"""Events: the stretches of a video whose frames are flagged."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tau_probe.core.image_ref import ImageRef
from tau_probe.core.rows import TIME, Place
from .calibration import Calibration
from .scores import Scores

# An event goes on past a lull of this many seconds, or of the usual step between sampled frames.
_LULL = 1.0
_SLACK = 1.2  # Frames seldom fall at even steps.


@dataclass(frozen=True)
class Event:
    """`start` and `end` are the seconds of its first and last flagged frames."""

    path: str
    start: float
    end: float
    peak_time: float
    peak_score: float
    peak_frame: int


@dataclass(frozen=True)
class Timeline:
    """One video's scored frames, in order of time."""

    path: str
    frame: np.ndarray
    time: np.ndarray
    score: np.ndarray
    flagged: np.ndarray

    def events(self) -> list[Event]:
        rows = np.flatnonzero(self.flagged)
        if not len(rows):
            return []
        steps = np.diff(np.unique(self.time))
        longest = _SLACK * max(_LULL, np.median(steps) if len(steps) else 0)
        events = []
        for run in np.split(rows, np.flatnonzero(np.diff(self.time[rows]) > longest) + 1):
            peak = run[self.score[run].argmax()]
            start, end, peak_time = self.time[[run[0], run[-1], peak]].tolist()
            score, frame = float(self.score[peak]), int(self.frame[peak])
            events.append(Event(self.path, start, end, peak_time, score, frame))
        return events


class FrameLog:
    """Four numbers for each frame, gathered while a pool streams past."""

    def __init__(self) -> None:
        self._by_video: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, scores: Scores, places: Sequence[Place]) -> None:
        for row, place in enumerate(places):
            if TIME in place and not scores.error[row]:
                ref = ImageRef.parse(scores.path[row])
                numbers = ref.frame or 0, place[TIME], scores.score[row], scores.p_value[row]
                self._by_video[str(ref.without_region())].extend(numbers)

    def timelines(self, calibration: Calibration, alpha: float | None) -> Iterator[Timeline]:
        for path, numbers in self._by_video.items():
            rows = np.asarray(numbers).reshape(-1, 4)
            frame, time, score, p_value = rows[rows[:, 1].argsort(kind="stable")].T
            yield Timeline(path, frame, time, score, calibration.flags(p_value, alpha))
