"""Assembling a report from blocks. Jinja escapes every piece of text."""

import base64
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.errors import ImageError
from tau_probe.core.files import PathLike, write_text
from tau_probe.data.decode.images import Content
from tau_probe.data.fetch import content_hash, read_content, with_members
from tau_probe.data.items import Item, is_url
from tau_probe.detect.patches.maps import Heat
from tau_probe.probe.thumbnails import SIDE, thumbnail
from .overlays import overlaid

_MAX_THUMBNAILS = 500  # at most 9 kB each, or 30 for 48 large ones: any report is under 10 MB
_MAX_TEXT = 300


@dataclass
class Card:
    """A picture with captions. It is shown only if the file still has the content `hash`."""

    path: str
    hash: str = ""
    lines: Sequence[str] = ()
    beside: "Card | None" = None
    from_probe: bool = False  # named by a probe, which may be a stranger's
    source: str = ""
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

        _add_thumbnails(
            list(self._cards())[:_MAX_THUMBNAILS], self.preprocessing or Preprocessing()
        )
        loader = jinja2.PackageLoader(__package__, "")
        environment = jinja2.Environment(loader=loader, autoescape=True, finalize=_shortened)
        environment.filters |= {"name": os.path.basename, "png": lambda b: _data_url("png", b)}
        write_text(path, environment.get_template("report.html").render(page=self))

    def _cards(self) -> Iterator[Card]:
        for block in self.blocks:
            for card in block.cards:
                yield from filter(None, (card, card.beside))


def _shortened(value: Any) -> Any:
    return value[:_MAX_TEXT] + "…" if type(value) is str and len(value) > _MAX_TEXT else value


def _data_url(kind: str, content: bytes) -> str:
    from markupsafe import Markup

    return Markup(f"data:image/{kind};base64,{base64.b64encode(content).decode()}")


def contents(cards: list[Card]) -> Iterator[tuple[Card, Content]]:
    """The cards whose files can be read and are unchanged."""
    # A probe may name local files only, and only with a hash to hold them to.
    cards = [c for c in cards if c.path and not (c.from_probe and (is_url(c.path) or not c.hash))]
    for card, item in zip(cards, with_members(Item(card.path) for card in cards), strict=True):
        with suppress(ImageError):
            if card.hash in ("", content_hash(content := read_content(item))):
                yield card, content


def _add_thumbnails(cards: list[Card], preprocessing: Preprocessing) -> None:
    for card, content in contents(cards):
        with suppress(ImageError):  # The card shows that its picture is unavailable.
            draw = partial(overlaid, heat=card.heat) if card.heat else None
            shrink = partial(thumbnail, side=card.side, draw=draw)
            card.source = _data_url("jpeg", preprocessing.decode(content, shrink, card.side))
