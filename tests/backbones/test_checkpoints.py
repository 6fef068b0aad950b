"""Checkpoints as training tools write them. Lightning's and the Trainer's layouts are restated."""

import argparse
import copy
import shutil
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from expected import too_few_to_calibrate
from torch import nn

from tau_probe import Probe, TauProbeError, TauProbeWarning
from tau_probe.backbones import loader
from tau_probe.backbones.checkpoint_file import read_checkpoint
from tau_probe.encode.encoder import Encoder
from tau_probe.runtime.settings import Runtime

PIXELS = torch.randint(256, (2, 32, 32, 3), generator=torch.Generator().manual_seed(0)).byte()


class AttributeDict(dict):
    """Lightning keeps hyperparameters in a subclass of dict."""


@pytest.fixture
def model(timm_model):
    return copy.deepcopy(timm_model).requires_grad_(False)


def other_than(model):
    other = copy.deepcopy(model)
    other.conv1[0].weight.data *= 2
    return other


def prefixed(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


def loaded(checkpoint="a.ckpt"):
    return loader.from_name("test_resnet", checkpoint, 32)


def assert_gives(backbone, model, output="logits"):
    expected = model(backbone.normalise(PIXELS))
    torch.testing.assert_close(backbone(PIXELS)[output], expected, atol=1e-5, rtol=1e-4)


def lightning(model):
    loss = nn.CrossEntropyLoss(torch.ones(7))
    settings = AttributeDict(root=Path("data"), rate=np.float64(0.1), loss=loss, mean=np.ones(3))
    return {
        "state_dict": prefixed("model.", model) | prefixed("loss.", loss),
        "hyper_parameters": settings,
        "callbacks": defaultdict(list, best=[np.float32(0.9)]),
        "optimizer_states": [torch.optim.SGD(model.parameters()).state_dict()],
    }


LAYOUTS = {
    "lightning": lightning,
    "any key": lambda m: {"model_state": m.state_dict(), "best": np.float64(0.5)},
    "nested": lambda m: {"run": {"weights": prefixed("module._orig_mod.", m)}},
    "a list": lambda m: [m.state_dict(), {"epoch": 3}],
    "a loss inside": lambda m: m.state_dict() | {"criterion.weight": torch.ones(7)},
    "the whole module": lambda m: {"model": m},
    "two names": lambda m: prefixed("net.", m) | prefixed("alias.", m),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tensors_are_found(layout, model):
    torch.save(LAYOUTS[layout](model), "a.ckpt")
    assert_gives(loaded(), model)


@pytest.mark.filterwarnings(
    "ignore::UserWarning:torch", "ignore::torch.serialization.SourceChangeWarning"
)
@pytest.mark.parametrize("how", [{"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
def test_other_formats_of_torch_save(how, model):
    torch.save(lightning(model), "a.ckpt", **how)
    assert_gives(loaded(), model)


def test_nothing_in_a_checkpoint_is_imported_or_run(model, monkeypatch):
    Path("training_code.py").write_text(
        "from pathlib import Path\n"
        "class Callback:\n"
        "    def __reduce__(self):\n"
        "        return Path.touch, (Path('called'),)\n"
        "class Settings:\n"
        "    pass\n"
    )
    monkeypatch.syspath_prepend(".")
    import training_code

    objects = [training_code.Callback(), training_code.Settings()]
    torch.save({"state_dict": model.state_dict(), "objects": objects}, "a.ckpt")
    del sys.modules["training_code"]
    assert_gives(loaded(), model)
    assert "training_code" not in sys.modules
    assert not Path("called").exists()


@pytest.mark.filterwarnings("ignore:.*(TorchScript|torch.jit)")
@pytest.mark.parametrize("kind", ["cut off", "text", "TorchScript"])
def test_a_file_that_is_no_checkpoint(kind, model, monkeypatch):
    torch.save(lightning(model), "a.ckpt")
    if kind == "TorchScript":
        torch.jit.script(nn.Linear(2, 2)).save("a.ckpt")
        monkeypatch.setattr(torch.jit, "load", lambda *_, **__: {})
    else:
        content = Path("a.ckpt").read_bytes()[:5000] if kind == "cut off" else b"no weights"
        Path("a.ckpt").write_bytes(content)
    with pytest.raises(TauProbeError, match=r"a\.ckpt is damaged, or is not a file of torch\.save"):
        read_checkpoint("a.ckpt")


def test_a_key_that_the_architecture_lacks_is_still_an_error(model):
    torch.save(model.state_dict() | {"attention.weight": torch.ones(2)}, "a.ckpt")
    with pytest.raises(TauProbeError, match=r"unexpected: attention\.weight"):
        loaded()


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_nested_head(outputs, model):
    model.fc = nn.Sequential(nn.Dropout(), nn.Linear(96, outputs)).eval()
    torch.save(model.state_dict(), "a.ckpt")
    assert_gives(loaded(), model)


def test_a_head_beside_the_network_unless_a_stored_probe_had_none(model):
    head, model.fc = model.fc, nn.Identity()
    torch.save({"state_dict": prefixed("backbone.", model) | prefixed("head.", head)}, "a.ckpt")
    backbone = loaded()
    assert_gives(backbone, nn.Sequential(model, head))
    torch.save(model.state_dict(), "trunk.pt")
    stored = replace(
        loaded("trunk.pt").spec,
        checkpoint=backbone.spec.checkpoint,
        checkpoint_hash=backbone.spec.checkpoint_hash,
    )
    assert "logits" not in Encoder(stored, Runtime()).backbone().spec.widths


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("model.fc.", nn.Sequential(nn.Linear(96, 8), nn.GELU(), nn.Linear(8, 3))),
        ("head.", nn.Sequential(nn.Linear(96, 8), nn.GELU(), nn.Linear(8, 3))),
        ("head.", nn.Sequential(nn.BatchNorm1d(96), nn.Linear(96, 3))),
        ("projector.", nn.Linear(96, 3)),
    ],
)
def test_a_head_whose_computation_is_unknown_gives_no_logits(name, head, model):
    model.fc = nn.Identity()
    torch.save(prefixed("model.", model) | prefixed(name, head), "a.ckpt")
    backbone = loaded()
    assert "logits" not in backbone.spec.widths
    assert_gives(backbone, model, "features")


def test_one_input_channel():
    import timm

    model = timm.create_model("test_resnet", in_chans=1, num_classes=3).eval()
    torch.save(model.state_dict(), "a.ckpt")
    assert_gives(loaded(), model)


@too_few_to_calibrate
def test_two_networks_are_named_and_one_is_chosen(cli, model, data):
    teacher = other_than(model)
    both = {"student": prefixed("backbone.", model), "teacher": prefixed("backbone.", teacher)}
    torch.save(both, "a.ckpt")
    fit = ("fit", data.train, "--backbone test_resnet --image-size 32 --scorer knn --checkpoint")
    said = cli(*fit, "a.ckpt", code=1).err
    assert "student.backbone, teacher.backbone" in said
    assert f"--checkpoint {Path.cwd()}/a.ckpt::teacher.backbone" in said
    assert "has no network 'ema'" in cli(*fit, "a.ckpt::ema", code=1).err
    assert_gives(loaded("a.ckpt::student"), model)
    cli(*fit, "a.ckpt::teacher")
    assert_gives(Probe.load("probe").encoder.backbone(), teacher)
    Path("a.ckpt").rename("moved.ckpt")
    assert_gives(Probe.load("probe", checkpoint="moved.ckpt").encoder.backbone(), teacher)


def test_timms_saver(model):
    from timm.utils import CheckpointSaver, ModelEmaV3

    average = ModelEmaV3(other_than(model))
    arguments = argparse.Namespace(model="test_resnet", mean=[0] * 3, output=Path("runs"))
    optimiser = torch.optim.SGD(model.parameters())
    CheckpointSaver(model, optimiser, arguments, average).save_checkpoint(0, np.float64(0.5))
    with pytest.warns(TauProbeWarning, match="state_dict_ema is used.*tar::state_dict'"):
        backbone = loaded("last.pth.tar")
    assert backbone.spec.preprocessing.mean == (0, 0, 0)
    assert_gives(backbone, average.module)
    assert_gives(loaded("last.pth.tar::state_dict"), model)


def test_torchvisions_reference_layout(model):
    average = torch.optim.swa_utils.AveragedModel(other_than(model))
    arguments = argparse.Namespace(val_resize_size=58, val_crop_size=56, interpolation="bilinear")
    stored = {"model": model.state_dict(), "model_ema": average.state_dict(), "args": arguments}
    torch.save(stored, "a.ckpt")
    with pytest.raises(TauProbeError, match=r"2 networks .*: model, model_ema\.module\. Name one"):
        loaded()
    backbone = loader.from_name("test_resnet", "a.ckpt::model_ema")
    assert_gives(backbone, average.module)
    settings = backbone.spec.preprocessing
    assert (settings.size, settings.resize) == ((56, 56), (58, 58))
    assert settings.interpolation == "bilinear"


@pytest.mark.parametrize("given", ["checkpoint-2", "alone.safetensors", "a.ckpt"])
def test_a_fine_tuned_transformers_model(given):
    """The Trainer calls `save_pretrained`, and by default saves no image processor."""
    import transformers

    def classifier(**labels):
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.ViTConfig(image_size=32, intermediate_size=16, **sizes, **labels)
        return transformers.ViTForImageClassification(config).eval()

    classifier(num_labels=7).save_pretrained("base")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("base")
    tuned = classifier(id2label=dict(enumerate("abc")))
    tuned.save_pretrained("checkpoint-2")
    shutil.copy("checkpoint-2/model.safetensors", "alone.safetensors")
    torch.save({"state_dict": prefixed("model.", tuned)}, "a.ckpt")
    backbone = loader.from_name("transformers:base", given)
    assert_gives(backbone, lambda pixels: tuned(pixels).logits)
    assert backbone.network.class_names() == ([*"abc"] if given == "checkpoint-2" else None)
