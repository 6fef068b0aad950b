"""The text side, with a made-up text encoder in which each word is one axis."""

import math
from pathlib import Path

import pytest
import torch

from tau_probe import Probe, TauProbeError
from tau_probe.detect.batches import Batch
from tau_probe.detect.scorers.negatives import NegativeNames
from tau_probe.detect.scorers.words import Vocabulary

PROMPTS = [f"a photo of a {word}." for word in ("cat", "dog", "road sign", "café")]


def encode(prompts):
    return 3 * torch.eye(4)[[PROMPTS.index(prompt) for prompt in prompts]], 10.0


def test_negatives_are_weighed_against_the_classes():
    scorer = NegativeNames.from_text(["cat", "dog"], "road_sign, café,", encode)
    expected = math.log(math.exp(8) + 1) - math.log(math.exp(6) + 1)
    assert scorer(Batch({"features": torch.tensor([[3.0, 0, 4, 0]])})) == pytest.approx([expected])
    features = torch.rand(30, 4, generator=torch.Generator().manual_seed(0))
    Probe.fit_features(features, scorer=scorer).save("probe")
    assert Probe.load("probe").score_features([[3.0, 0, 4, 0]]).score == pytest.approx([expected])


def test_a_class_cannot_be_a_negative():
    with pytest.raises(TauProbeError, match="both a class and a negative: Road sign"):
        NegativeNames.from_text(["cat", "road_sign"], "Road sign", encode)


def test_a_group_is_named_by_its_images_and_not_by_their_lengths():
    Path("words.txt").write_bytes("cat\r\n\r\n café \r\ndog\r\ncat".encode("utf-8-sig"))
    vocabulary = Vocabulary.read("words.txt", encode)
    assert vocabulary.words == ["cat", "café", "dog"]
    assert vocabulary.name(torch.tensor([[50.0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 2]])) == "café"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "not 0"),
        (b"caf\xe9", "UTF-8"),
        (b"a" * 2**21, "over 1 MB"),
        ("\n".join(map(str, range(5001))).encode(), "not 5,001"),
    ],
    ids=["empty", "latin-1", "large", "many"],
)
def test_bad_word_lists_are_refused(content, message):
    Path("words.txt").write_bytes(content)
    with pytest.raises(TauProbeError, match=message):
        Vocabulary.read("words.txt", encode)
