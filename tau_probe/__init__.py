"""Uncertainty for frozen image backbones. The names in `__all__` are the public interface."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from .core.errors import TauProbeError, TauProbeWarning

# These dependencies report usage unless told not to, and read the setting when imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

if TYPE_CHECKING:
    from .active.labels.merging import merge_labels as merge_labels
    from .backbones.preprocessing import Preprocessing as Preprocessing
    from .core.embeddings import Embeddings as Embeddings
    from .detect.drift import DriftMonitor as DriftMonitor
    from .detect.scores import Scores as Scores
    from .jobs.comparison import compare_runs as compare_runs
    from .jobs.embedding import embed as embed
    from .jobs.embedding import embed_pool as embed_pool
    from .jobs.evaluation import evaluate as evaluate
    from .jobs.export.exporting import export as export
    from .jobs.scal import run_scal as run_scal
    from .jobs.scoring import score_pool as score_pool
    from .jobs.selecting import select as select
    from .jobs.simulation import simulate as simulate
    from .jobs.training import train as train
    from .probe.probe import Probe as Probe

# Imported on first use, so that `tau-probe --help` does not wait for torch.
_HOMES = {
    "DriftMonitor": "detect.drift",
    "Embeddings": "core.embeddings",
    "Preprocessing": "backbones.preprocessing",
    "Probe": "probe.probe",
    "Scores": "detect.scores",
    "embed": "jobs.embedding",
    "embed_pool": "jobs.embedding",
    "evaluate": "jobs.evaluation",
    "export": "jobs.export.exporting",
    "merge_labels": "active.labels.merging",
    "run_scal": "jobs.scal",
    "compare_runs": "jobs.comparison",
    "score_pool": "jobs.scoring",
    "select": "jobs.selecting",
    "simulate": "jobs.simulation",
    "train": "jobs.training",
}
__all__ = ["TauProbeError", "TauProbeWarning"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
