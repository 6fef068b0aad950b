import json
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from expected import tolerate, too_few_to_calibrate
from hypothesis import given
from hypothesis import strategies as st
from samples import clusters

from tau_probe import Probe, TauProbeError, TauProbeWarning
from tau_probe.probe import storage


def edit(folder, **changes):
    """As someone would who knows how the checksum is made."""
    manifest = json.loads(Path(folder, "probe.json").read_text())
    manifest |= changes | {"detector": manifest["detector"] | changes.get("detector", {})}
    del manifest["checksum"]
    Path(folder, "probe.json").write_text(
        json.dumps({**manifest, "checksum": storage.checksum(manifest)})
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 4}, "Upgrade"),
        ({"detector": {"classes": ["one"]}}, "do not match"),
        (
            {"detector": {"scorers": [{"name": "x", "kind": "os.system", "settings": {}}]}},
            "unknown",
        ),
        ({"parts": {"state": {"name": "../elsewhere", "sha256": ""}}}, "outside itself"),
    ],
)
def test_an_edited_probe_is_refused(changes, message, probe_folder):
    edit(shutil.copytree(probe_folder, "probe"), **changes)
    with pytest.raises(TauProbeError, match=message):
        Probe.load("probe")


@given(part=st.integers(0, 2), place=st.floats(0, 0.999), cut=st.booleans())
def test_damage_anywhere_is_found(probe_folder, part, place, cut):
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(probe_folder, Path(scratch, "probe"))
        path = sorted(folder.iterdir())[part]
        content = bytearray(path.read_bytes())
        index = int(place * len(content))
        content[index] ^= 0x41
        path.write_bytes(content[:index] if cut else content)
        with pytest.raises(TauProbeError, match=r"damaged|Upgrade"):
            Probe.load(folder)


def test_saving_again_replaces_our_files_only(feature_probe):
    feature_probe.save("probe")
    Path("probe/notes.txt").write_text("mine")
    with pytest.warns(TauProbeWarning, match="kept as probe-earlier-1"):
        Probe.fit_features(clusters(20, seed=5, classes=(3, 4))).save("probe")
    assert Probe.load("probe").classes == ["c3", "c4"]
    assert len(list(Path("probe").iterdir())) == 4
    assert Path("probe/notes.txt").read_text() == "mine"


@too_few_to_calibrate
@tolerate("The earlier probe is kept")
def test_saves_at_once_leave_one_whole_probe_for_every_reader():
    probes = [
        Probe.fit_features(clusters(8, seed, classes=(seed, 5)), scorer="knn") for seed in (0, 1)
    ]
    test, saving = clusters(2, seed=9), threading.Event()
    expected = {tuple(p.classes): p.score_features(test).score.tolist() for p in probes}

    def read():
        while not saving.is_set():
            loaded = Probe.load("probe")
            assert loaded.score_features(test).score.tolist() == expected[tuple(loaded.classes)]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda probe: probe.save("probe"), probes))
        readers = [pool.submit(read) for _ in range(2)]
        try:
            for _ in range(30):
                list(pool.map(lambda probe: probe.save("probe"), probes))
                assert len(list(Path("probe").iterdir())) == 3
        finally:
            saving.set()
        for reader in readers:
            reader.result()
    assert len(list(Path().glob("probe-earlier-*"))) == 2  # Each is kept once.
