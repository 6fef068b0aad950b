import os
import re
import shlex
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from expected import own_weights, some_strays, tolerating
from hypothesis import settings
from samples import SIDE, clusters, write_classes

from tau_probe import Probe, TauProbeWarning
from tau_probe_cli.main import run

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import ONNX Runtime themselves.
settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("device") and not torch.accelerator.is_available():
            item.add_marker(pytest.mark.skip(reason="not run: there is no GPU"))


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TAU_PROBE_CACHE", str(tmp_path / ".cache"))


@pytest.fixture(scope="session")
def timm_model():
    import timm

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=7)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):  # Defaults would make folding trivial.
            module.weight.data.uniform_(0.5, 1.5)
            module.running_mean.normal_(0, 0.1)
    model.pretrained_cfg = model.default_cfg = {
        **model.pretrained_cfg,
        "input_size": (3, SIDE, SIDE),
    }
    return model.eval()


@pytest.fixture(scope="session")
def backbone(timm_model, tmp_path_factory):
    from timm.models._hub import save_for_hf

    folder = tmp_path_factory.mktemp("backbone")
    save_for_hf(timm_model, str(folder), safe_serialization=True)
    return f"local-dir:{folder}"


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Read-only class folders. `novel` holds a class that the others lack."""
    root = tmp_path_factory.mktemp("data")
    return SimpleNamespace(
        train=write_classes(root / "train", 20, seed=1),
        test=write_classes(root / "test", 10, seed=2),
        pool=write_classes(root / "pool", 30, seed=3),
        novel=write_classes(root / "novel", 20, seed=4, names=["noise"]),
    )


@pytest.fixture(scope="session")
def probe_folder(data, backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted") / "probe"
    with tolerating(own_weights):
        Probe.fit(data.train, backbone=backbone, precision="fp32").save(folder)
    return folder


@pytest.fixture(scope="session")
def probe(probe_folder):
    return Probe.load(probe_folder, precision="fp32")


@pytest.fixture(scope="session")
def feature_probe():
    with tolerating(some_strays):
        return Probe.fit_features(clusters(50, seed=0))


@pytest.fixture
def cli(capsys):
    """Run a command line, whose parts are words or paths, and check its exit code.

    `warns` is a pattern, or a list of them, for warnings that the command must print. Any other
    that it prints is issued again here, where it fails the test unless a mark tolerates it.
    """

    def call(*parts, code=0, warns=()):
        words = [w for p in parts for w in ([str(p)] if isinstance(p, Path) else shlex.split(p))]
        with pytest.raises(SystemExit) as stopped:
            run(words)
        out, err = capsys.readouterr()
        assert stopped.value.code == code, err
        patterns = [warns] if isinstance(warns, str) else warns
        printed = re.findall(r"^Warning: (.*)", err, re.MULTILINE)
        for pattern in patterns:
            assert any(re.search(pattern, each) for each in printed), f"No {pattern!r} in: {err}"
        for message in printed:
            if not any(re.search(pattern, message) for pattern in patterns):
                warnings.warn(message, TauProbeWarning, stacklevel=2)
        return SimpleNamespace(out=out, err=err)

    return call
