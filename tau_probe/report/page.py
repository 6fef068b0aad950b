"""Assembling a report from blocks. Jinja escapes every piece of text."""

import html
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.errors import ImageError
from tau_probe.core.files import PathLike, write_text
from tau_probe.data.pictures import as_shown, contents, may_read
from tau_probe.data.thumbnails import SIDE, data_url, thumbnail
from tau_probe.detect.patches.maps import Heat
from .overlays import overlaid
from .tables import counted

_MAX_THUMBNAILS = 850  # a bound on time
_MAX_PICTURE_BYTES = 8_000_000  # Any report is under 10 MB. Only pictures like noise reach this.
MAX_TILES = 1200  # at most 4 kB each, on a page with few other pictures
_TILE_SIDE = 72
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
    tile: bool = False  # small, and with no caption

    @property
    def side(self) -> int:
        return _TILE_SIDE if self.tile else SIDE * (2 if self.large else 1)


@dataclass
class Block:
    title: str
    note: str = ""
    cards: Sequence[Card] = ()
    plots: Sequence[bytes] = ()
    header: Sequence[str] = ()
    rows: Sequence[Sequence[Any]] = ()
    minor: bool = False
    tiles: Sequence[Card] = ()  # a contact sheet, beside the cards
    files: Sequence[str] = ()  # a list that opens under `files_title`
    files_title: str = ""
    more: Sequence[Card] = ()  # cards that are folded away


@dataclass
class Page:
    title: str
    subtitle: str
    figures: dict[str, str] = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)
    preprocessing: Preprocessing | None = None  # the probe's, whose window and bands pictures use
    lines: Sequence[str] = ()  # the findings, at the top

    def write(self, path: PathLike) -> None:
        import jinja2

        cards = list(self._cards())[:_MAX_THUMBNAILS]
        cards += [tile for block in self.blocks for tile in block.tiles][:MAX_TILES]
        _add_thumbnails(cards, self.preprocessing or Preprocessing())
        loader = jinja2.PackageLoader(__package__, "")
        environment = jinja2.Environment(loader=loader, autoescape=True, finalize=_shortened)
        environment.filters |= {"name": os.path.basename, "png": partial(_data_url, "png")}
        environment.filters |= {"with_code": _with_code, "counted": counted}
        write_text(path, environment.get_template("report.html").render(page=self))

    def _cards(self) -> Iterator[Card]:
        for block in self.blocks:
            for card in block.cards:
                yield from filter(None, (card, card.beside))
        for block in self.blocks:
            yield from block.more


def _shortened(value: Any) -> Any:
    # Not isinstance: a data URL is Markup, a subclass of str, and must stay whole.
    if type(value) is str and len(value) > _MAX_TEXT:
        return value[:_MAX_TEXT] + "…"
    return value


def _with_code(text: str) -> str:
    """The text, escaped, with what it has between backticks set as code."""
    from markupsafe import Markup

    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text)))


def _data_url(kind: str, content: bytes) -> str:
    from markupsafe import Markup

    return Markup(data_url(kind, content))


def _add_thumbnails(cards: list[Card], preprocessing: Preprocessing) -> None:
    readable = [card for card in cards if may_read(card.path, card.hash, card.from_probe)]
    room = _MAX_PICTURE_BYTES
    for row, content in contents([card.path for card in readable], [c.hash for c in readable]):
        card = readable[row]
        with suppress(ImageError):  # The card shows that its picture is unavailable.
            draw = partial(overlaid, heat=card.heat) if card.heat else None
            shown = content if card.heat else as_shown(content)  # A map covers the box alone.
            shrink = partial(thumbnail, side=card.side, draw=draw)
            card.source = _data_url("jpeg", preprocessing.decode(shown, shrink, card.side))
        if (room := room - len(card.source)) < 0:
            break
