"""The folder of `--keep-flagged`, and what the other commands make of it."""

import errno
import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from expected import near_duplicates, own_weights, some_strays, uneven_flags
from samples import clusters, files, write_rows

from tau_probe import Embeddings, Probe, TauProbeError, TauProbeWarning, diagnose
from tau_probe.core.kept_name import KeptName
from tau_probe.serve.service import kept_folder
from tau_probe.serve.service.kept_folder import KeptFolder


def offer(kept, paths, is_flagged):
    for path in paths:
        if write := kept.offer(path.read_bytes(), is_flagged):
            write.result()


def names():
    return [KeptName.of(path.name) for path in Path("kept").iterdir()]


def test_it_keeps_the_flagged_and_a_sample_of_all_by_content(data):
    kept = KeptFolder(Path("kept"), 0.25, 1)
    offer(kept, files(data.pool), False)
    offer(kept, files(data.novel), True)
    flagged = {hashlib.sha256(path.read_bytes()).hexdigest() for path in files(data.novel)}
    sampled = {name.hash for name in names() if name.kind == "sampled"}
    assert {name.hash for name in names() if name.kind == "flagged"} == flagged - sampled
    assert 10 < len(sampled - flagged) < 35
    assert sampled & flagged
    assert sum(name.served for name in names()) == 110
    for path in Path("kept").iterdir():
        assert hashlib.sha256(path.read_bytes()).hexdigest() in path.name
    before, restarted = names(), KeptFolder(Path("kept"), 0.25, 1)
    offer(restarted, files(data.novel), True)
    assert (names(), restarted.outcomes["copy"]) == (before, 20)


def test_a_full_folder_or_disk_loses_nothing_and_recovers(data, monkeypatch):
    monkeypatch.setattr(kept_folder, "RESCAN_SECONDS", -1)
    paths, limit = files(data.novel), 3.5 * 4096 / 1e6
    offer(KeptFolder(Path("kept"), 0, limit), paths[:2], True)
    first, kept = set(names()), KeptFolder(Path("kept"), 0, limit)
    offer(kept, paths[2:6], True)
    assert first < set(names())
    assert (len(names()), kept.outcomes["full"], "at its limit" in kept.problem) == (3, 3, True)
    shutil.rmtree("kept")

    def no_space(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", no_space)
        offer(kept, paths[6:7], True)
    assert (names(), kept.outcomes["failed"], "No space" in kept.problem) == ([], 1, True)
    offer(kept, paths[6:7], True)
    assert (len(names()), kept.problem) == (1, "")


@own_weights
@some_strays
@near_duplicates
@uneven_flags
def test_update_never_learns_what_has_no_label(data, backbone, probe_folder):
    offer(KeptFolder(Path("kept"), 0.3, 1), files(data.novel), True)
    probe = Probe.fit(files(data.train), backbone=backbone, precision="fp32")
    with pytest.warns(TauProbeWarning, match="20 .* have no label"):
        probe.update("kept")
    assert (probe.classes, probe.info()["images"]) == ([], 60)

    probe = Probe.load(probe_folder, precision="fp32")
    with pytest.raises(TauProbeError, match="no labels"):
        probe.update("kept")
    # A labelling round draws some at random, which among flagged images is no random sample.
    chosen = files("kept")[4:16]
    write_rows("labels.csv", [{"path": p, "label": "noise", "picked": "random"} for p in chosen])
    with pytest.warns(TauProbeWarning, match="8 .* have no label"):
        probe.update(["kept", "labels.csv"])
    learned = probe.detector.model.fitted_images.sample
    assert learned.picked[60:] == [path.name.partition("-")[0] for path in chosen]
    sampled = learned.picked.count("sampled")
    assert 0 < sampled < 12
    assert probe.info()["calibration_images"] <= 60 + sampled


def test_diagnose_knows_that_the_folder_holds_every_false_alarm(feature_probe):
    def kept_from(traffic):
        rows = np.flatnonzero(feature_probe.score_features(traffic).is_ood)
        served = np.diff(rows, prepend=-1)
        paths = [
            f"{KeptName('flagged', f'{r:064x}', n)}.png" for r, n in zip(rows, served, strict=True)
        ]
        return Embeddings(traffic.features[rows], paths)

    ordinary = clusters(700, seed=5)
    kept = kept_from(ordinary)
    assert diagnose(feature_probe, kept.features).needs_labels  # as any other pool would be
    found = diagnose(feature_probe, kept)
    assert (found.needs_labels, found.shifted, found.accuracy) == (False, False, None)
    assert all(group.doubtful for group in found.groups)
    both = Embeddings.concatenate([ordinary, clusters(150, seed=6, classes=(7,))])
    groups = diagnose(feature_probe, kept_from(both)).groups
    assert [group.size >= 140 for group in groups if not group.doubtful] == [True]
