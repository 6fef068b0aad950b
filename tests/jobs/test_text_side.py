"""A CLIP backbone's text side, through the commands' functions."""

from pathlib import Path

import pytest
import torch
from expected import too_few_to_calibrate
from samples import files, rows

from tau_probe import Probe, TauProbeError, score_pool


@pytest.fixture
def speaks(probe, data, backbone, monkeypatch):
    """The test backbone, where a word's embedding is that of the images that it names."""
    folders = {"noise": data.novel, "red": data.test / "red", "blue": data.test / "blue"}
    meanings = {f"a photo of a {w}.": probe.embed(f).features.mean(0) for w, f in folders.items()}

    def encode_text(self, texts):
        return torch.stack([meanings[text] for text in texts]), 100.0

    monkeypatch.setattr("tau_probe.backbones.network.Network.encode_text", encode_text)


def test_flagged_groups_are_named(speaks, probe, data):
    Path("words.txt").write_text("red\nnoise\nblue\n")
    assert score_pool(probe, data.novel, "s.csv", words="words.txt").named_groups == {"noise": 20}
    assert {row["group_name"] for row in rows("s.csv")} == {"noise"}


@too_few_to_calibrate
def test_negative_names_survive_saving(speaks, backbone, data):
    Probe.fit(classes="red,blue", negatives="noise", backbone=backbone).save("probe")
    wanted, unwanted = Probe.load("probe").score([files(data.test)[0], files(data.novel)[0]]).score
    assert wanted < 0 < unwanted
    with pytest.raises(TauProbeError, match="`negatives` with `classes`"):
        Probe.fit(data.train, negatives="noise", backbone=backbone)
