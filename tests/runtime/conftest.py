import pytest

from tau_probe.runtime import kept_graph
from tau_probe.runtime.graph_runner import GraphRunner
from tau_probe.runtime.torch_runner import TorchRunner


@pytest.fixture
def small_graphs(monkeypatch):
    """Let the tests' tiny backbone have a graph."""
    monkeypatch.setattr(kept_graph, "MIN_WEIGHTS", 0)


@pytest.fixture
def ran(monkeypatch):
    """How many images each kind of runner has been given."""
    counts = {"graph": 0, "torch": 0}

    def counting(name, start):
        def counted(self, pixels, wanted=None):
            counts[name] += len(pixels)
            return start(self, pixels, wanted)

        return counted

    for name, kind in (("graph", GraphRunner), ("torch", TorchRunner)):
        monkeypatch.setattr(kind, "start", counting(name, kind.start))
    return counts
