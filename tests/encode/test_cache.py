import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from expected import own_weights
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import SIDE

from tau_probe import Probe, TauProbeWarning, embed
from tau_probe.encode.cache import FeatureCache
from tau_probe.runtime.torch_runner import TorchRunner


@pytest.fixture
def computed(monkeypatch):
    """The size of each batch that reaches the network."""
    sizes, forward = [], TorchRunner._forward
    monkeypatch.setattr(
        TorchRunner, "_forward", lambda s, p, w: sizes.append(len(p)) or forward(s, p, w)
    )
    return sizes


@own_weights
def test_an_image_is_embedded_once_whatever_its_name(computed, data, backbone):
    probe = Probe.fit(data.train, backbone=backbone, cache=True, precision="fp32")
    probe.score(shutil.copytree(data.train, "renamed"))
    assert sum(computed) == 60
    embed(data.train, backbone=backbone, image_size=SIDE + 8, cache=True, precision="fp32")
    assert sum(computed) == 120


def test_a_file_replaced_under_the_same_name_size_and_time(probe_folder):
    probe, labels = Probe.load(probe_folder, cache=True), []
    for colour in ((200, 50, 50), (50, 60, 200)):
        Image.new("RGB", (40, 40), colour).save("a.bmp")
        os.utime("a.bmp", (0, 0))
        labels += probe.score("a.bmp").label
    assert labels == ["red", "blue"]


def test_a_damaged_or_unwritable_cache_changes_nothing(probe_folder, data):
    expected = Probe.load(probe_folder, cache="kept").score(data.test).score
    next(Path("kept").iterdir()).write_bytes(b"rubbish" * 9999)
    Path("file").touch()
    for cache, message in (("kept", "damaged"), ("file/below", "cannot be written")):
        with pytest.warns(TauProbeWarning, match=message):
            assert np.array_equal(
                Probe.load(probe_folder, cache=cache).score(data.test).score, expected
            )


def test_a_flipped_bit_is_a_miss():
    key, vector = b"k" * 16, np.arange(64, dtype=np.float32)
    (cache := FeatureCache(Path("c"), "n", "")).put({key: vector})
    cache.close()
    cache.path.write_bytes(cache.path.read_bytes().replace(vector[40:42].tobytes(), bytes(8)))
    assert FeatureCache(Path("c"), "n", "").get([key]) == {}


VECTORS = st.lists(st.floats(width=32, allow_nan=False), min_size=1, max_size=4)


@given(st.lists(st.dictionaries(st.binary(min_size=1, max_size=1), VECTORS), max_size=4))
def test_two_handles_act_as_one_dictionary(writes):
    with tempfile.TemporaryDirectory() as folder:
        handles, model = [FeatureCache(Path(folder), "n", "") for _ in range(2)], {}
        for turn, entries in enumerate(writes):
            handles[turn % 2].put({k: np.array(v, np.float32) for k, v in entries.items()})
            model |= entries
            found = handles[1 - turn % 2].get([*model, b"absent"])
            assert {key: value.tolist() for key, value in found.items()} == model
        for handle in handles:
            handle.close()


def filled(name, keys):
    cache = FeatureCache(Path("c"), name, name)
    for key in keys:
        cache.put({b"%d" % key: np.full(2500, key, np.float32)})  # 10 kB
    cache.close()
    return cache.path


def kept(name):
    return sorted(
        map(int, FeatureCache(Path("c"), name, name).get([b"%d" % k for k in range(999)]))
    )


def test_the_cache_keeps_to_its_limit(monkeypatch):
    monkeypatch.setenv("TAU_PROBE_CACHE_GB", "0.003")
    stale, recent = filled("stale", range(80)), filled("recent", range(80))
    os.utime(stale, (0, 0))
    Path("c/mine.sqlite").write_bytes(b"x")
    filled("new", range(120))
    assert (stale.exists(), recent.exists()) == (False, True)
    path = filled("new", range(120, 320))
    assert sorted(Path("c").iterdir()) == [path, Path("c/mine.sqlite")]
    assert path.stat().st_size <= 3e6
    assert 0 < kept("new")[0] <= 120
    assert kept("new") == list(range(kept("new")[0], 320))


def test_a_run_larger_than_the_cache_keeps_its_start(monkeypatch):
    monkeypatch.setenv("TAU_PROBE_CACHE_GB", "0.001")
    with pytest.warns(TauProbeWarning, match="TAU_PROBE_CACHE_GB"):
        filled("large", range(300))
    assert 50 < len(kept("large")) == kept("large")[-1] + 1 < 110
