"""Windows' code pages and permissions, both imitated, and the advice for a missing extra."""

import errno
import io
import os
import re
import shlex
import sys
import tempfile
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from samples import clusters

from tau_probe import Probe, TauProbeError, score_pool
from tau_probe.core import errors
from tau_probe_cli.main import run

ROOT = Path(__file__).parents[2]


def test_redirected_output_is_utf8(monkeypatch):
    Probe.fit_features(clusters(20, seed=0).features, ["猫", "犬", "鳥"] * 20).save("probe")
    out, err = (io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True) for _ in range(2))
    monkeypatch.setattr(sys, "stdout", out)
    monkeypatch.setattr(sys, "stderr", err)
    for words, code in ((["info"], 0), (["info", "--probe", "写真"], 1)):
        with pytest.raises(SystemExit) as stopped:
            run(words)
        assert stopped.value.code == code
    assert "猫" in out.buffer.getvalue().decode()
    assert "no probe at 写真" in err.buffer.getvalue().decode()


@pytest.fixture
def denied(monkeypatch):
    """A folder that refuses new files, though `os.access` allows them, as on Windows."""
    folder, attempts, real_open = Path("denied").absolute(), [], os.open
    (folder / "allowed").mkdir(parents=True)

    def refusing(path, flags, *arguments, **options):
        if folder in (Path(path).absolute(), Path(path).absolute().parent) and flags & (
            os.O_WRONLY | os.O_RDWR
        ):
            attempts.append(path)
            assert len(attempts) < 20, "It keeps trying."
            raise PermissionError(errno.EACCES, "Access is denied")
        return real_open(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", refusing)
    monkeypatch.setattr(tempfile, "_os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    return folder


def test_a_denied_folder_is_an_error(denied, feature_probe):
    with pytest.raises(TauProbeError, match=r"Cannot write .*probe: Access is denied"):
        feature_probe.save(denied / "probe")
    with pytest.raises(TauProbeError, match=r"Cannot write .*scores.csv: Access is denied"):
        score_pool(feature_probe, clusters(2, seed=1), denied / "scores.csv")


def test_a_probe_is_saved_in_an_allowed_folder_of_a_denied_one(denied, feature_probe):
    feature_probe.save(denied / "allowed")
    assert Probe.load(denied / "allowed").classes == feature_probe.classes


def test_a_missing_extra_gives_a_command_that_needs_no_published_package(monkeypatch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    monkeypatch.setitem(sys.modules, "fastapi", None)
    for extra, expected in (("label", extras["label"]), ("int8", extras["onnx"])):
        with pytest.raises(TauProbeError, match=f"This needs the `{extra}` extra") as raised:
            errors.import_extra("fastapi", extra, "This")
        command = re.search("Run `(.*)`", str(raised.value))[1]
        assert shlex.split(command) == ["pip", "install", *expected]
    assert 'pip install ".[other]"' in errors.missing_extra("other", "This")
