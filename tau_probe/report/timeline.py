"""A video's scores over time, and the peak frame of each event."""

from collections.abc import Sequence

from tau_probe.core.image_ref import ImageRef
from tau_probe.detect.events import Event, Timeline
from tau_probe.probe.probe import Probe
from . import plots
from .page import Block, Card
from .tables import counted

# How much a report shows: round numbers that keep it small.
_VIDEOS = 12
_EVENTS_A_VIDEO = 8
_EVENTS = 36


def timeline_blocks(
    probe: Probe, timelines: Sequence[Timeline], threshold: float | None
) -> list[Block]:
    """The videos with the highest scores, and the highest events of each."""
    if not timelines:
        return []
    shown = sorted(timelines, key=lambda each: -each.score.max())[:_VIDEOS]
    note = "An event is a stretch of flagged frames. Each is shown by its least familiar frame."
    if len(shown) < len(timelines):
        note += f" These are the {len(shown)} of {len(timelines):,} videos that score highest."
    blocks = [Block("Timeline", note)]
    for timeline in shown:
        events = timeline.events()
        most = max(_EVENTS // len(shown), _EVENTS_A_VIDEO if len(shown) < _VIDEOS // 2 else 0)
        highest = sorted(events, key=lambda event: -event.peak_score)[:most]
        note = counted(len(events), "event")
        note += f", of which the {most} highest are shown." if len(events) > most else "."
        cards = _peak_cards(probe, sorted(highest, key=lambda event: event.start))
        spans = [(event.start, event.end) for event in events]
        chart = plots.timeline(timeline.time, timeline.score, spans, threshold)
        blocks.append(Block(timeline.path, note, cards, [chart], minor=True))
    return blocks


def _peak_cards(probe: Probe, events: list[Event]) -> list[Card]:
    cards = [
        Card(
            str(ImageRef(event.path, frame=event.peak_frame)),
            lines=[
                f"{_clock(event.start)} to {_clock(event.end)}",
                f"peak {event.peak_score:.3g} at {_clock(event.peak_time)}",
            ],
            large=True,
        )
        for event in events
    ]
    if cards and probe.detector.model.locates:  # Every frame's map would be too much to keep.
        for card, heat in zip(cards, probe.score([c.path for c in cards]).heat, strict=True):
            card.heat = heat
    return cards


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds, 1), 60)
    return f"{minutes:.0f}:{rest:04.1f}"
