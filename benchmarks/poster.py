"""The first table of "Temperature as Uncertainty in Contrastive Learning". No AUROC is flipped."""

import functools
from dataclasses import replace

import torch
from common import OOD, auroc, row, run_parts
from torch.nn import functional as F

from tau_probe.backbones.dropout import with_dropout_on
from tau_probe.backbones.runtime import Runtime
from tau_probe.data.sources import Source
from tau_probe.training.image_set import ImageSet
from tau_probe.training.objectives.base import Objective
from tau_probe.training.recipe import resolve
from tau_probe.training.trainer import Trainer

PASSES, SAMPLES, KL_WEIGHT, MEMBERS = 10, 4, 1e-4, 5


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


def table(arguments):
    cifar, runtime = arguments.data / arguments.task, Runtime()
    base = resolve(f"tau-simclr-{arguments.size}", {"epochs": arguments.epochs or None})
    moco = resolve(f"tau-moco-{arguments.size}", {"epochs": arguments.epochs or None})
    preprocessing = Trainer(base, runtime).preprocessing
    pool, *tested = (
        ImageSet.load(list(Source(cifar / name, labelled=name == arguments.train)), preprocessing)
        for name in (arguments.train, "test", *(f"ood/{name}" for name in OOD))
    )

    @functools.cache
    def trained(recipe, seed=0, kind=None):
        trainer = Trainer(recipe, runtime, kind)
        images = (
            pool
            if trainer.kind.supervised
            else replace(pool, about=pool.about.labelled([None] * len(pool)))
        )
        return trainer, trainer.train(images, seed)[0], images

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
    row("method", *OOD)
    for name, make in methods.items():
        if arguments.only in name:
            known, *others = map(make(), tested)
            row(name, *(auroc(known, other) for other in others))


if __name__ == "__main__":
    run_parts(__doc__, table, size="small", epochs=0, task="cifar", train="pool", only="")
