"""Every example in a public docstring runs, among the names and folders of `scope`."""

import doctest
import inspect
import shutil
from pathlib import Path

import numpy as np
import pytest
from expected import near_duplicates, own_weights, too_few_to_calibrate, unreliable_tau
from samples import clusters

import tau_probe
from tau_probe.active.strategies import STRATEGIES
from tau_probe.detect.scorers import SCORERS

PUBLIC = {name: getattr(tau_probe, name) for name in tau_probe.__all__}
for module in (tau_probe.scorers, tau_probe.strategies):
    PUBLIC |= {f"{module.__name__}.{n}": v for n, v in vars(module).items() if callable(v)}


def examples(name):
    return [t for t in doctest.DocTestFinder().find(PUBLIC[name], name) if t.examples]


@pytest.fixture
def scope(data, probe, feature_probe, timm_model):
    for name in ("train", "test", "novel"):
        shutil.copytree(getattr(data, name), name)
    registries = (SCORERS, STRATEGIES)
    before = [dict(registry) for registry in registries]
    known = clusters(20, seed=0)
    yield PUBLIC | {
        "np": np,
        "probe": probe,
        "model": timm_model,
        "feature_probe": feature_probe,
        "features": known.features.numpy(),
        "labels": known.labels,
        "novel": clusters(10, seed=1, classes=(3, 4)).features.numpy(),
    }
    for registry, kinds in zip(registries, before, strict=True):
        registry.clear()
        registry.update(kinds)


# The examples fit on a few made-up images, and those that train do so on fewer still.
TOLERATED = {
    "train": [near_duplicates, too_few_to_calibrate],
    "compare_runs": [near_duplicates, too_few_to_calibrate],
    "tau_probe.scorers.LinearTau": [unreliable_tau],
}


@own_weights
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=TOLERATED.get(name, [])) for name in PUBLIC if examples(name)]
)
def test_examples_run(name, scope):
    for test in examples(name):
        test.globs = scope
        assert not doctest.DocTestRunner().run(test, clear_globs=False).failed


def test_every_public_name_is_described_with_an_example():
    assert [name for name, value in PUBLIC.items() if not inspect.getdoc(value)] == []
    top = [name for name in tau_probe.__all__ if callable(PUBLIC[name])]
    assert [name for name in top if not examples(name)] == []
    reference = (Path(__file__).parents[1] / "docs/reference.md").read_text()
    assert [name for name in tau_probe.__all__ if f"::: tau_probe.{name}\n" not in reference] == []
