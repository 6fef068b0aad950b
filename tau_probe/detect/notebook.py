"""A gallery of captioned thumbnails, as a notebook shows `Scores`."""

from html import escape
from typing import NamedTuple

NOTEBOOK_IMAGES = 24  # a few rows of a notebook's width


class Card(NamedTuple):
    picture: str  # a data URL, or empty
    caption: list[str]


def gallery(title: str, cards: list[Card]) -> str:
    figures = "".join(map(_figure, cards))
    return (
        f"<p>{escape(title)} The least familiar:</p>"
        f'<div style="display:flex;flex-wrap:wrap">{figures}</div>'
    )


def _figure(card: Card) -> str:
    picture = f'<img src="{escape(card.picture)}" alt="">' if card.picture else ""
    lines = "".join(f"<div>{escape(line)}</div>" for line in card.caption)
    style = "margin:4px;width:112px;font-size:12px;overflow-wrap:anywhere"
    return f'<figure style="{style}">{picture}{lines}</figure>'
