"""Scores as a notebook shows them: the least familiar images first."""

from html import escape
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from .scores import Scores

_SHOWN = 24


def gallery(scores: "Scores") -> str:
    rows = np.argsort(-scores.score, kind="stable")[:_SHOWN].tolist()
    pictures = scores.thumbnails(rows) if scores.thumbnails else [""] * len(rows)
    cards = []
    for row, picture in zip(rows, pictures, strict=True):
        verdict = "unfamiliar" if scores.is_ood[row] else scores.label[row] or ""
        figures = f"{scores.score[row]:.3g}, p = {scores.p_value[row]:.2g}"
        lines = (scores.path[row] or f"image {row}", scores.error[row] or figures, verdict)
        cards.append(
            '<figure style="margin:4px;width:112px;font-size:12px;overflow-wrap:anywhere">'
            + (f'<img src="{escape(picture)}" alt="">' if picture else "")
            + "".join(f"<div>{escape(line)}</div>" for line in lines)
            + "</figure>"
        )
    title = f"{len(scores):,} images, {int(scores.is_ood.sum()):,} flagged. The least familiar:"
    return f'<p>{title}</p><div style="display:flex;flex-wrap:wrap">{"".join(cards)}</div>'
