"""Strategies choose which candidates to label. To add one, write a function and a line here."""

from functools import partial

from tau_probe.core.errors import TauProbeError

from . import ranking, spreading
from .auto import auto
from .base import Strategy
from .herding import herding

STRATEGIES: dict[str, Strategy] = {
    "auto": Strategy(auto),
    "featuresim": Strategy(ranking.class_balanced, scorer="featuresim"),
    "fre": Strategy(ranking.class_balanced, scorer="fre"),
    "tau": Strategy(ranking.class_balanced, scorer="tau"),
    "herding": Strategy(herding),
    "margin": Strategy(ranking.margin, needs_classes=True),
    "entropy": Strategy(ranking.entropy, needs_classes=True),
    "badge": Strategy(spreading.badge, needs_classes=True),
    "coreset": Strategy(spreading.coreset),
    "random": Strategy(ranking.random),
    "learning-loss": Strategy(
        partial(ranking.highest_signal, "high predicted loss"), output="predicted_loss"
    ),
    "bald": Strategy(partial(ranking.highest_signal, "dropout passes disagree"), output="bald"),
}


def strategy_named(name: str) -> Strategy:
    if name not in STRATEGIES:
        raise TauProbeError(f"Unknown strategy {name!r}. Choose from {', '.join(STRATEGIES)}.")
    return STRATEGIES[name]
