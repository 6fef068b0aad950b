"""Training objectives. To add one, write a module and a line here."""

from tau_probe.core.errors import TauProbeError
from .base import Objective
from .cross_entropy import CrossEntropy
from .moco import MoCo, TauMoCo
from .simclr import SimCLR, TauSimCLR
from .supcon import SupCon

OBJECTIVES: dict[str, type[Objective]] = {
    "supcon": SupCon,
    "cross-entropy": CrossEntropy,
    "tau-simclr": TauSimCLR,
    "tau-moco": TauMoCo,
    "simclr": SimCLR,
    "moco": MoCo,
}


def objective_named(name: str) -> type[Objective]:
    if name not in OBJECTIVES:
        raise TauProbeError(f"Unknown objective {name!r}. Choose from {', '.join(OBJECTIVES)}.")
    return OBJECTIVES[name]
