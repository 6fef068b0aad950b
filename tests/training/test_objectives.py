"""Each objective against its formula, and the step that trains it."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tau_probe import TauProbeError
from tau_probe.core.rows import Rows
from tau_probe.encode import augment
from tau_probe.runtime.settings import Runtime
from tau_probe.training.image_set import ImageSet
from tau_probe.training.objectives import OBJECTIVES
from tau_probe.training.optimisers import make_optimiser
from tau_probe.training.recipe import Recipe
from tau_probe.training.trainer import Trainer

TARGETS = torch.tensor([0, 1, 0, 1])


def trainer(objective, device="cpu", **settings):
    small = {"width": 4, "image_size": 8, "projection": 8, "queue": 16, "batch_size": 16}
    return Trainer(Recipe(objective=objective, **small | settings), Runtime(device, "fp32"))


def build(name, **settings):
    torch.manual_seed(0)
    made = trainer(name, **settings)
    objective = made.kind(made.new_network(), made.recipe, ["a", "b"]).eval()
    return objective, torch.randn(4 * objective.views, 3, 8, 8)


def patterns(count=32):
    """Each image has its own shade, which no crop hides. The darker half is one class."""
    shades = np.linspace(0, 215, count)[:, None, None, None]
    store = (shades + np.random.default_rng(0).integers(0, 40, (count, 8, 8, 3))).astype(np.uint8)
    labels = ["dark"] * (count // 2) + ["light"] * (count // 2)
    return ImageSet(store, np.arange(count), Rows.from_columns(count, {"label": labels}))


def embedded(objective, views):
    """Unit embeddings, and each one's inverse temperature."""
    values = objective.encoder.projector(objective.encoder.pooled(views)[-1])
    scale = 10 * values[:, 8].sigmoid() if objective.learns_temperature else [10] * len(views)
    return F.normalize(values[:, :8]), scale


@pytest.mark.parametrize("name", ["supcon", "simclr", "tau-simclr"])
def test_losses_between_two_views(name):
    objective, views = build(name)
    unit, scale = embedded(objective, views)
    each = []
    for i in range(8):
        alike = [j for j in range(8) if j != i and j % 2 == i % 2]
        positives = alike if name == "supcon" else [(i + 4) % 8]
        others = [j for j in range(8) if j != i and not (name == "tau-simclr" and j in positives)]
        logits = scale[i] * (unit @ unit[i])
        each.append(logits[others].exp().sum().log() - logits[positives].mean())
    torch.testing.assert_close(objective(views, TARGETS), torch.stack(each).mean())


@pytest.mark.parametrize("name", ["moco", "tau-moco"])
def test_moco_follows_its_encoder_slowly_and_queues_the_keys(name):
    objective, views = build(name, key_momentum=0.9)
    expected, queue = copy.deepcopy(objective), objective.queue.clone()
    with torch.no_grad():
        for fast, slow in zip(
            objective.encoder.parameters(), expected.encoder.parameters(), strict=True
        ):
            slow += 0.1 * 0.05
            fast += 0.05
    keys = embedded(expected, views[4:])[0].detach()
    queries, scale = embedded(objective, views[:4])
    logits = torch.stack([scale[i] * torch.cat([keys[[i]], queue]) @ queries[i] for i in range(4)])
    torch.testing.assert_close(objective(views, TARGETS), F.cross_entropy(logits, 0 * TARGETS))
    torch.testing.assert_close(objective.queue, torch.cat([keys, queue[:12]]))


@pytest.mark.parametrize("name", ["tau-simclr", "tau-moco"])
def test_the_anchor_against_a_hand_worked_value(name):
    """u = 0 everywhere is an inverse temperature of 0.5 / 0.02, which is 2.5 times 1 / 0.1."""
    found = []
    for anchor in (0.0, 4.0):
        objective, views = build(name, anchor=anchor, min_temperature=0.02)
        objective.encoder.projector[-1].weight.data[-1] = 0
        found.append(objective(views, TARGETS).item())
    assert found[1] - found[0] == pytest.approx(4 * 1.5**2)


def test_the_anchor_keeps_the_temperatures_off_their_floor():
    settings = {"epochs": 20, "augment": "crop", "min_temperature": 0.05}
    free, held = (
        trainer("tau-simclr", anchor=anchor, **settings).train(patterns(), 0)[1][-1]["temperature"]
        for anchor in (0.0, 20.0)
    )
    assert free[1] < 0.06
    assert 0.07 < held[1] < 0.14
    with pytest.raises(TauProbeError, match="set min_temperature lower"):
        trainer("tau-simclr", anchor=20.0)


def test_learning_loss_stops_shaping_the_features_late_in_training():
    objective, views = build("cross-entropy", strategy="learning-loss", epochs=10)
    encoder = objective.encoder
    pooled = encoder.pooled(views)
    actual = F.cross_entropy(encoder.classifier(pooled[-1]), TARGETS, reduction="none")
    guess = encoder.loss_head(pooled)[:, 0]
    hinges = [1 - (actual[i] - actual[3 - i]).sign() * (guess[i] - guess[3 - i]) for i in (0, 1)]
    stem = encoder.model.stem[0].weight
    plain = torch.autograd.grad(actual.mean(), stem)[0]
    for epoch, detached in ((5, False), (6, True)):
        objective.start_epoch(epoch)
        loss = objective(views, TARGETS)
        torch.testing.assert_close(loss, actual.mean() + torch.stack(hinges).relu().mean())
        assert torch.allclose(torch.autograd.grad(loss, stem)[0], plain) == detached


def learns(objective, device):
    settings = {"epochs": 15, "augment": "crop", "optimiser": "lars-adam", "warmup": 0.0}
    losses = [
        trainer(objective, device, learning_rate=rate, **settings).train(patterns(), 0)[1]
        for rate in (1e-12, 0.01)
    ]
    still, trained = (np.mean([epoch["loss"] for epoch in each[-4:]]) for each in losses)
    return trained < still - 0.2


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_training_lowers_each_loss(objective):
    assert learns(objective, "cpu")


@pytest.mark.device
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_training_on_the_device(objective):
    assert learns(objective, "auto")
    if torch.cuda.is_available():
        eager, compiled = (
            trainer(objective, "cuda", epochs=3, compile=choice).train(patterns(), 0)[1][-1]["loss"]
            for choice in (False, True)
        )
        assert compiled == pytest.approx(eager, abs=0.5)


def test_only_a_temperature_head_goes_without_a_bias():
    assert build("tau-simclr")[0].encoder.projector[-1].bias is None
    assert build("simclr")[0].encoder.projector[-1].bias is not None


def test_lars_against_a_hand_worked_step():
    weight, bias = torch.tensor([3.0, 4.0]), torch.zeros(1)
    recipe = Recipe(optimiser="lars-adam", learning_rate=1e-4, weight_decay=0.1)
    optimiser = make_optimiser([weight, bias], recipe)
    weight.grad, bias.grad = torch.tensor([0.0, -2.0]), torch.tensor([0.5])
    optimiser.step()
    # The trust ratio is 0.001 * 5 / (2 + 0.1 * 5) = 0.002, on a gradient of (0.3, -2 + 0.4).
    assert weight.grad.tolist() == pytest.approx([0.0006, -0.0032])
    assert bias.grad.tolist() == [0.5]
    # Adam's first step is the learning rate, against the gradient's sign.
    assert weight.tolist() == pytest.approx([2.9999, 4.0001], abs=1e-6)


def test_the_blur_is_pillows():
    noise = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    image = Image.fromarray(noise).resize((32, 32), Image.Resampling.NEAREST)
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].float()
    ours = augment._blur(pixels, lambda low, high: torch.tensor([float(high)]))[0].permute(1, 2, 0)
    assert np.abs(ours.numpy() - np.array(image.filter(ImageFilter.GaussianBlur(2)))).mean() < 1


class HostTraffic(TorchDispatchMode):
    """Counts the operations that would make the host and a GPU wait for each other."""

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.__name__.partition(".")[0]
        indices = args[1] if name in ("index", "index_put_") else ()
        masked = any(index is not None and index.dtype == torch.bool for index in indices)
        if masked or name in ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh"):
            self.seen[name] += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("objective", ["supcon", "cross-entropy", "tau-simclr", "tau-moco"])
def test_no_step_waits_for_the_host(objective):
    seen = []
    for count in (16, 16, 48):  # The first run makes the constants.
        with HostTraffic() as traffic:
            trainer(objective, epochs=1, optimiser="lars-adam").train(patterns(count), 0)
        seen.append(traffic.seen)
    assert seen[1] == seen[2]
