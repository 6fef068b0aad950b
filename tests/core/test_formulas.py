"""Losses against plain loops, and metrics against scikit-learn or a hand-worked value."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from torch.nn import functional as F

from tau_probe.backbones.dropout import mutual_information
from tau_probe.core import losses, metrics


@pytest.fixture
def batch():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in ((8, 5), (8,))]


def assert_same(ours, looped, inputs):
    torch.testing.assert_close(ours, looped)
    for a, b in zip(*(torch.autograd.grad(loss, inputs) for loss in (ours, looped)), strict=True):
        torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-5)


def affinity(a, b, u):
    return (F.cosine_similarity(a, b, dim=0) * u.sigmoid() / 0.1).exp()


def test_tau_simclr(batch):
    z, u = batch
    terms = []
    for i in range(8):
        partner = (i + 4) % 8
        negatives = sum(affinity(z[i], z[j], u[i]) for j in range(8) if j not in (i, partner))
        terms.append(-(affinity(z[i], z[partner], u[i]) / negatives).log())
    ours = losses.simclr(losses.cosines(z), losses.tau_scale(u), keep_positive=False)
    assert_same(ours, sum(terms) / 8, batch)


def test_tau_moco(batch):
    z, u = batch
    keys, queue = F.normalize(torch.randn(20, 5, generator=torch.Generator().manual_seed(1))).split(
        [8, 12]
    )
    terms = []
    for i in range(8):
        positive = affinity(z[i], keys[i], u[i])
        terms.append(-(positive / (positive + sum(affinity(z[i], q, u[i]) for q in queue))).log())
    assert_same(losses.moco(z, keys, queue, losses.tau_scale(u)), sum(terms) / 8, batch)


def test_supcon_skips_an_anchor_with_no_positive(batch):
    z, u = batch
    labels = torch.tensor([0, 0, 0, 1, 1, 2, 2, 3])
    terms = []
    for i in range(7):
        total = sum(affinity(z[i], z[j], u[i]) for j in range(8) if j != i)
        own = [j for j in range(8) if j != i and labels[j] == labels[i]]
        terms.append(-sum((affinity(z[i], z[j], u[i]) / total).log() for j in own) / len(own))
    assert_same(
        losses.supcon(losses.cosines(z), labels, losses.tau_scale(u)), sum(terms) / 7, batch
    )


def test_a_constant_temperature_gives_the_fixed_forms(batch):
    z, constant = batch[0], losses.tau_scale(torch.zeros(8))  # a temperature of 0.2
    unit = F.normalize(z)
    logits = (unit @ unit.T / 0.2).fill_diagonal_(-torch.inf)
    partners = torch.arange(8).roll(4)
    torch.testing.assert_close(
        losses.simclr(losses.cosines(z), constant), F.cross_entropy(logits, partners)
    )
    decoupled = [losses.simclr(losses.cosines(z), s, keep_positive=False) for s in (constant, 5.0)]
    torch.testing.assert_close(*decoupled)
    keys, queue = unit.roll(1, 0), unit[:3]
    logits = torch.cat([(unit * keys).sum(1, keepdim=True), unit @ queue.T], 1) / 0.2
    torch.testing.assert_close(
        losses.moco(z, keys, queue, constant), F.cross_entropy(logits, torch.zeros(8).long())
    )


def test_loss_ranking():
    # The outer pair is in order by 2.5, which costs 0; the inner is out of order by 0.5: 1.5.
    predicted, actual = torch.tensor([3.0, 1.0, 1.5, 0.5]), torch.tensor([9.0, 5.0, 2.0, 1.0])
    assert losses.loss_ranking(predicted, actual) == 0.75


def test_bald():
    passes = torch.tensor([[[1.0, 0.0], [0.5, 0.5]], [[0.0, 1.0], [0.5, 0.5]]])
    assert mutual_information(passes).tolist() == pytest.approx([math.log(2), 0])


def test_detection_metrics_with_ties():
    random = np.random.default_rng(0)
    known, other = random.normal(0, 1, 200).round(1), random.normal(1, 1, 90).round(1)
    truth, scores = np.r_[np.zeros(200), np.ones(90)], np.r_[known, other]
    false, true, _ = reference.roc_curve(truth, scores, drop_intermediate=False)
    assert metrics.auroc(known, other) == pytest.approx(reference.roc_auc_score(truth, scores))
    assert metrics.auroc(other, known) < 0.5
    assert metrics.aupr(known, other) == pytest.approx(
        reference.average_precision_score(truth, scores)
    )
    assert metrics.fpr_at_95_tpr(known, other) == pytest.approx(false[true >= 0.95][0])
    low, high = metrics.auroc_interval(known, other, seed=0)
    assert low < metrics.auroc(known, other) < high < low + 0.15


def test_classification_metrics():
    found = metrics.classification(
        np.array([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7]]), np.array([0, 1, 1])
    )
    assert found == pytest.approx(
        {
            "accuracy": 2 / 3,
            "ece": 2 / 3 * 0.4 + 1 / 3 * 0.3,
            "nll": -math.log(0.9 * 0.1 * 0.7) / 3,
            "brier": (0.02 + 1.62 + 0.18) / 3,
        }
    )


def test_sampling_bias_and_labels_to_reach():
    assert metrics.sampling_bias(np.array([5, 5, 0, 0])) == pytest.approx(0.5)
    assert metrics.labels_to_reach([(10, 0.5), (20, 0.7)], 0.65) == pytest.approx(17.5)
    assert metrics.labels_to_reach([(10, 0.5)], 0.9) is None
