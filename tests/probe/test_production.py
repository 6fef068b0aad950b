"""What a service relies on."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from expected import own_weights
from samples import files

import tau_probe
from tau_probe import Probe, TauProbeError


def imported_by(script):
    script += "\nimport sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_scoring_features_imports_little(probe_folder):
    script = f"""
import torch
from tau_probe import Embeddings
from tau_probe import Probe
probe = Probe.load({str(probe_folder)!r})
inputs = {{name: torch.ones(1, width) for name, width in probe.info()["inputs"].items()}}
assert probe.score_features(Embeddings(inputs.pop("features"), extras=inputs)).label[0]
"""
    heavy = {"typer", "matplotlib", "sklearn", "pandas", "timm", "open_clip", "transformers"}
    assert not heavy & imported_by(script)


def test_help_does_not_import_torch():
    script = """
from tau_probe_cli.main import app, _COMMANDS
for words in [[], *([name] for name in _COMMANDS)]:
    app([*words, "--help"], standalone_mode=False)
"""
    assert "torch" not in imported_by(script)


def test_every_public_name_exists_and_is_documented():
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    assert [
        n for n in tau_probe.__all__ if not getattr(tau_probe, n) or f"`{n}" not in manual
    ] == []


def test_threads_share_a_probe_that_touches_nothing(probe_folder, probe, data, capfd):
    def settings():
        return torch.get_rng_state().tolist(), torch.get_num_threads(), torch.is_grad_enabled()

    before, fresh = settings(), Probe.load(probe_folder, precision="fp32")
    with ThreadPoolExecutor(8) as pool:
        scores = [found.score[0] for found in pool.map(fresh.score, files(data.test))]
    assert scores == pytest.approx(probe.score(data.test).score, abs=1e-2)
    assert settings() == before
    assert capfd.readouterr() == ("", "")
    assert not list(Path().iterdir())


@own_weights
def test_plain_features_need_a_pooled_only_probe(probe, data, backbone):
    features = probe.embed(data.test).features.numpy()
    with pytest.raises(TauProbeError, match="pooled_only=True"):
        probe.score_features(features)
    pooled = Probe.fit(data.train, backbone=backbone, pooled_only=True, precision="fp32")
    assert pooled.score_features(features).score == pytest.approx(
        pooled.score(data.test).score, abs=1e-4
    )


def test_attaching_costs_no_second_pass(probe, timm_model, data):
    model, passes = copy.deepcopy(timm_model), []
    attached = probe.attach(model)
    model.conv1.register_forward_hook(lambda *_: passes.append(1))
    own, scores = attached(pixels := attached.preprocess(data.test))
    assert passes == [1]
    torch.testing.assert_close(own, model(pixels))
    assert scores.score == pytest.approx(probe.score(data.test).score, abs=1e-2)
    with pytest.raises(TauProbeError, match="fitted on images shaped"):
        attached(pixels[..., :20])
    model.fc.weight.data += 1
    with pytest.raises(TauProbeError, match="other weights"):
        probe.attach(model)


def test_a_probe_can_be_sent_to_a_worker(probe, data):
    expected = probe.score(data.test).score
    assert np.array_equal(pickle.loads(pickle.dumps(probe)).score(data.test).score, expected)
