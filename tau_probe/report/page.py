"""Assembling a report from blocks. Jinja escapes every piece of text."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.errors import ImageError
from tau_probe.core.files import PathLike, write_text
from tau_probe.core.image_ref import is_url
from tau_probe.data.decode.images import Content
from tau_probe.data.fetch import content_hash, read_content, with_members
from tau_probe.data.items import Item
from tau_probe.data.thumbnails import SIDE, data_url, thumbnail
from tau_probe.detect.patches.maps import Heat
from .overlays import overlaid

_MAX_THUMBNAILS = 500  # at most 9 kB each, or 30 for 48 large ones: any report is under 10 MB
_MAX_TEXT = 300  # characters of any one name or message: a bound on the size


@dataclass
class Card:
    """A picture with captions. It is shown only if the file still has the content `hash`."""

    path: str
    hash: str = ""
    lines: Sequence[str] = ()
    beside: "Card | None" = None
    from_probe: bool = False  # The path comes from a probe, which may be untrusted.
    source: str = ""  # the picture as a data URL, once the page is written
    heat: Heat | None = None
    large: bool = False

    @property
    def side(self) -> int:
        return SIDE * (2 if self.large else 1)


@dataclass
class Block:
    title: str
    note: str = ""
    cards: Sequence[Card] = ()
    plots: Sequence[bytes] = ()
    header: Sequence[str] = ()
    rows: Sequence[Sequence[Any]] = ()
    minor: bool = False


@dataclass
class Page:
    title: str
    subtitle: str
    figures: dict[str, str] = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)
    preprocessing: Preprocessing | None = None  # the probe's, whose window and bands pictures use

    def write(self, path: PathLike) -> None:
        import jinja2

        cards = list(self._cards())[:_MAX_THUMBNAILS]
        _add_thumbnails(cards, self.preprocessing or Preprocessing())
        loader = jinja2.PackageLoader(__package__, "")
        environment = jinja2.Environment(loader=loader, autoescape=True, finalize=_shortened)
        environment.filters |= {"name": os.path.basename, "png": partial(_data_url, "png")}
        write_text(path, environment.get_template("report.html").render(page=self))

    def _cards(self) -> Iterator[Card]:
        for block in self.blocks:
            for card in block.cards:
                yield from filter(None, (card, card.beside))


def _shortened(value: Any) -> Any:
    # Not isinstance: a data URL is Markup, a subclass of str, and must stay whole.
    if type(value) is str and len(value) > _MAX_TEXT:
        return value[:_MAX_TEXT] + "…"
    return value


def _data_url(kind: str, content: bytes) -> str:
    from markupsafe import Markup

    return Markup(data_url(kind, content))


def _may_read(card: Card) -> bool:
    """A probe may name only local files, and only with a hash that they must match."""
    if card.from_probe and (is_url(card.path) or not card.hash):
        return False
    return bool(card.path)


def _contents(cards: list[Card]) -> Iterator[tuple[Card, Content]]:
    """The cards whose files can be read and are unchanged."""
    cards = [card for card in cards if _may_read(card)]
    for card, item in zip(cards, with_members(Item(card.path) for card in cards), strict=True):
        with suppress(ImageError):
            content = read_content(item)
            if card.hash in ("", content_hash(content)):
                yield card, content


def _add_thumbnails(cards: list[Card], preprocessing: Preprocessing) -> None:
    for card, content in _contents(cards):
        with suppress(ImageError):  # The card shows that its picture is unavailable.
            draw = partial(overlaid, heat=card.heat) if card.heat else None
            shrink = partial(thumbnail, side=card.side, draw=draw)
            card.source = _data_url("jpeg", preprocessing.decode(content, shrink, card.side))
