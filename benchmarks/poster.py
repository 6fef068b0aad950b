"""The first table of "Temperature as Uncertainty in Contrastive Learning". No AUROC is flipped.

`--size cifar10` is the poster's own size, for a GPU: torchvision downloads CIFAR-10, CIFAR-100 and
SVHN into DATA, and Tiny ImageNet is read from DATA/tinyimagenet if it is there. Each network's
weights are kept in DATA/poster-runs, so a killed run resumes.
"""

import functools
import hashlib
from dataclasses import replace

import torch
from common import OOD, auroc, row, run_parts
from torch.nn import functional as F
from torchvision import datasets

from tau_probe.backbones.dropout import with_dropout_on
from tau_probe.data.sources import Source
from tau_probe.runtime.settings import Runtime
from tau_probe.training.image_set import ImageSet
from tau_probe.training.objectives.base import Objective
from tau_probe.training.recipe import resolve
from tau_probe.training.trainer import Trainer

PUBLISHED = {  # AUROC on CIFAR-100, SVHN and Tiny ImageNet
    "TaU + SimCLR": (74.6, 96.4, 76.0),
    "TaU + MoCo-v2": (72.8, 96.8, 74.6),
    "SimCLR + kNN": (74.6, 82.9, 75.6),
    "MoCo-v2 + kNN": (71.2, 80.0, 72.6),
    "SimCLR + MC dropout": (50.4, 68.4, 51.2),
    "Supervised + MC dropout": (65.9, 74.5, 72.2),
    "Hedged instance embedding": (50.9, 83.4, 50.8),
    "Ensemble of 5 SimCLRs": (53.2, 52.5, 51.3),
}
# The baselines' settings.
PASSES = 10  # of MC dropout
SAMPLES = 4  # of each hedged embedding
KL_WEIGHT = 1e-4  # of the hedged embedding's prior
MEMBERS = 5  # of the ensemble


class Hedged(Objective):
    """A Gaussian embedding, trained so that samples of two views match and of two images do not."""

    def __init__(self, encoder, recipe, classes):
        super().__init__(encoder, recipe, classes)
        self.log_slope, self.offset = (torch.nn.Parameter(torch.tensor(v)) for v in (-1.0, 4.0))

    def forward(self, views, targets):
        mean, log_variance = self.encoder.project(self.encoder.pooled(views)[-1])[0].chunk(2, 1)
        noise = torch.randn(SAMPLES, *mean.shape, device=mean.device)
        first, second = (mean + noise * (log_variance / 2).exp()).chunk(2, 1)

        def match(a, b):
            distance = (a[:, None] - b[None]).norm(dim=-1)
            chance = (self.offset - self.log_slope.exp() * distance).sigmoid().mean((0, 1))
            return chance.clamp(1e-6, 1 - 1e-6)

        soft = -match(first, second).log() - (1 - match(first, second.roll(1, 1))).log()
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
        return soft.mean() + KL_WEIGHT * divergence.mean()


def image_sets(arguments):
    """The images to train on, the known test images, and the OOD sets by name."""
    data = arguments.data
    if arguments.size == "small":
        task = data / arguments.task
        return task / arguments.train, task / "test", {name: task / "ood" / name for name in OOD}
    others = {
        "cifar100": datasets.CIFAR100(data, train=False, download=True),
        "svhn": datasets.SVHN(data, split="test", download=True),
    }
    others |= {path.name: path for path in data.glob("tinyimagenet")}
    return *(datasets.CIFAR10(data, train, download=True) for train in (True, False)), others


def table(arguments):
    runtime = Runtime()
    base = resolve(f"tau-simclr-{arguments.size}", {"epochs": arguments.epochs or None})
    moco = resolve(f"tau-moco-{arguments.size}", {"epochs": arguments.epochs or None})
    preprocessing = Trainer(base, runtime).preprocessing
    training, test, others = image_sets(arguments)
    pool, *tested = (
        ImageSet.load(list(Source(images, labelled=images is training)), preprocessing)
        for images in (training, test, *others.values())
    )

    @functools.cache
    def trained(recipe, seed=0, kind=None):
        trainer = Trainer(recipe, runtime, kind)
        images = (
            pool
            if trainer.kind.supervised
            else replace(pool, about=pool.about.labelled([None] * len(pool)))
        )
        name = hashlib.sha256(repr((recipe, seed, trainer.kind.__name__)).encode()).hexdigest()[:16]
        network, history = trainer.train(images, seed, arguments.data / arguments.runs / name)
        if "temperature" in history[-1]:
            print("temperatures at 5%, 50% and 95%:", history[-1]["temperature"])
        return trainer, network, images

    def by_probe(recipe):
        trainer, encoder, images = trained(recipe)
        probe = trainer.fit_probe(encoder, images, None, 0.05, 0)
        return lambda images: probe.score_features(images.embed(probe.encoder)).score

    def outputs(network, images):
        mean, std = (torch.tensor(values) for values in (preprocessing.mean, preprocessing.std))
        batches = ((images.pixels() / 255 - mean) / std).permute(0, 3, 1, 2).split(128)
        network = network.eval().to(device := runtime.torch_device())
        with torch.no_grad():
            return torch.cat([network(batch.to(device))[0] for batch in batches])

    def spread(networks):
        return lambda images: (
            torch.stack([F.normalize(outputs(n, images)) for n in networks]).var(0).sum(1).tolist()
        )

    def dropout(objective):
        encoder = trained(replace(base, objective=objective, dropout=0.2))[1]
        torch.manual_seed(0)
        return spread([with_dropout_on(encoder)] * PASSES)

    def hedged():
        encoder = trained(base, kind=Hedged)[1]
        return lambda images: (
            encoder.project(outputs(encoder, images))[0].chunk(2, 1)[1].exp().mean(1).tolist()
        )

    simclr = replace(base, objective="simclr")
    methods = {
        "TaU + SimCLR": lambda: by_probe(base),
        "TaU + MoCo-v2": lambda: by_probe(moco),
        "SimCLR + kNN": lambda: by_probe(simclr),
        "MoCo-v2 + kNN": lambda: by_probe(replace(moco, objective="moco")),
        "SimCLR + MC dropout": lambda: dropout("simclr"),
        "Supervised + MC dropout": lambda: dropout("cross-entropy"),
        "Hedged instance embedding": hedged,
        "Ensemble of 5 SimCLRs": lambda: spread(
            [trained(simclr)[1], *(trained(simclr, s)[1] for s in range(1, MEMBERS))]
        ),
    }
    row("method: ours, published", *others)
    for name, make in methods.items():
        if arguments.only in name:
            known, *unfamiliar = map(make(), tested)
            cells = zip(unfamiliar, PUBLISHED[name], strict=False)
            row(name, *(f"{auroc(known, scores):.1f}, {paper}" for scores, paper in cells))


if __name__ == "__main__":
    run_parts(
        __doc__,
        table,
        size="small",
        epochs=0,
        task="cifar",
        train="pool",
        only="",
        runs="poster-runs",
    )
