"""What notebooks hold gives what the folder gives."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from expected import own_weights
from PIL import Image
from samples import files
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

from tau_probe import Preprocessing, Probe, TauProbeError, embed, evaluate, score_pool, select
from tau_probe.backbones.transforms import restated
from tau_probe.data.decode.images import decode
from tau_probe.data.fetch import read_content
from tau_probe.data.sources import Source

MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.3, 0.25)
NORMALISED = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def columns(folder, name, read):
    paths = files(folder)
    return {name: [read(path) for path in paths], "label": [path.parent.name for path in paths]}


def hub_dataset(folder):
    plain = datasets.Dataset.from_dict(columns(folder, "photo", str))
    return plain.cast_column("photo", datasets.Image()).class_encode_column("label")


FORMS = {
    "frame of paths": lambda f: pd.DataFrame(columns(f, "Path", lambda path: path)),
    "frame of images": lambda f: pd.DataFrame(columns(f, "image", Image.open)),
    "ImageFolder": ImageFolder,
    "normalised": lambda f: Subset(ImageFolder(f, NORMALISED), range(30)),
    "shuffled loader": lambda f: DataLoader(ImageFolder(f, NORMALISED), 8, True, drop_last=True),
    "sampled loader": lambda f: DataLoader(ImageFolder(f, NORMALISED), 8, sampler=range(30)),
    "hub": hub_dataset,
    "hub as tensors": lambda f: hub_dataset(f).with_format("torch"),
    "hub stream": lambda f: hub_dataset(f).to_iterable_dataset(),
}


def seen(data):
    source = Source(data, labelled=True)
    return [(item.label, decode(read_content(item), Image.Image.tobytes)) for item in source]


@pytest.mark.parametrize("form", FORMS)
def test_the_same_pixels_and_labels_in_order(form, data):
    assert seen(FORMS[form](data.test)) == seen(data.test)


@own_weights
@pytest.mark.parametrize("form", ["frame of paths", "hub"])
def test_every_entry_point(form, data, probe, backbone):
    held = FORMS[form](data.test)
    assert Probe.fit(held, backbone=backbone).classes == probe.classes
    assert probe.score(held).score == pytest.approx(probe.score(data.test).score, abs=1e-2)
    assert embed(held, backbone=backbone).labels[::10] == probe.classes
    assert score_pool(probe, held, "scores.csv").images == 30
    assert len(select(held, 3, probe=probe).picks) == 3
    found, expected = (evaluate(probe, each, data.novel) for each in (held, data.test))
    assert found["classification"][0]["accuracy"] == expected["classification"][0]["accuracy"] > 0


def test_missing_cells_and_groups_in_a_frame(data):
    frame = pd.DataFrame({"path": files(data.test)[:2], "group": [7, None]})
    frame["label"] = pd.array([1, pd.NA], "Int64")
    assert [(i.label, i.group) for i in Source(frame, labelled=True)] == [("1", "7"), (None, "")]


def test_an_array_of_features_is_taken_as_one():
    features = np.random.default_rng(0).normal(size=(60, 8))
    probe = Probe.fit(features, np.arange(60)[:, None] % 2)
    assert probe.classes == ["0", "1"]
    assert probe.score(features).score == pytest.approx(probe.score_features(features).score)


@pytest.mark.parametrize(
    ("held", "message"),
    [
        (lambda: TensorDataset(torch.randn(2, 3, 8, 8)), "look normalised"),
        (lambda: TensorDataset(torch.rand(2, 3, 8, 8), torch.eye(2)), "one class"),
        (lambda: pd.DataFrame({"a": [1.0]}), "`path` or `image`"),
        (lambda: datasets.Dataset.from_dict({"text": ["a"]}), "no column of images"),
        (lambda: datasets.DatasetDict(train=datasets.Dataset.from_dict({})), "splits: train"),
    ],
)
def test_what_cannot_be_taken(held, message):
    with pytest.raises(TauProbeError, match=message):
        seen(held())


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (
            transforms.Compose([transforms.Resize(40), transforms.CenterCrop(32), NORMALISED]),
            Preprocessing(32, 40, mean=MEAN, std=STD),
        ),
        (
            v2.Compose([v2.ToImage(), v2.Resize((24, 32), 3), v2.ToDtype(torch.float, True)]),
            Preprocessing((24, 32), (24, 32), "squash", "bicubic", 0, 1),
        ),
        (
            nn.Sequential(transforms.Resize((32, 32)), transforms.Normalize(MEAN, STD)),
            Preprocessing(32, 32, "squash", mean=MEAN, std=STD),
        ),
        (ResNet18_Weights.DEFAULT.transforms(), Preprocessing()),
    ],
)
def test_a_transform_is_restated(transform, expected):
    assert restated(transform) == expected


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([v2.RandomHorizontalFlip(), v2.Resize((8, 8))], "RandomHorizontalFlip"),
        ([v2.Resize(32), NORMALISED], "shape varies"),
        ([v2.CenterCrop(32), v2.Resize(40), NORMALISED], "in that order"),
        (
            [v2.ToImage(), v2.Resize((32, 32), antialias=False), v2.ToDtype(torch.float, True)],
            "anti",
        ),
        ([v2.ToImage(), v2.Resize((32, 32)), v2.ToDtype(torch.float)], "from 0 to 1"),
    ],
)
def test_a_transform_that_does_more_is_refused(steps, message):
    with pytest.raises(TauProbeError, match=message):
        restated(transforms.Compose(steps))


def test_a_probe_feeds_a_module_as_its_transform_does(data):
    transform = transforms.Compose([transforms.Resize(20), transforms.CenterCrop(16), NORMALISED])
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    found = embed(files(data.test), backbone=module, preprocessing=transform, precision="fp32")
    batch = torch.stack([transform(Image.open(path)) for path in files(data.test)])
    torch.testing.assert_close(found.features, module(batch).detach(), atol=5e-3, rtol=0)
