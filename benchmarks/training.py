"""The time of a default SCAL run, of each query, and of training against a DataLoader loop."""

import os
from statistics import median

import torch
from common import COMMAND, process, row, run_parts, seconds
from PIL import Image
from torchvision import transforms

from tau_probe import compare_runs, run_scal
from tau_probe.core import losses
from tau_probe.jobs.train import load_images
from tau_probe.runtime.settings import Runtime
from tau_probe.training.recipe import resolve
from tau_probe.training.trainer import Trainer

VIEW = transforms.Compose(
    [
        transforms.RandomCrop(32, 4),
        transforms.RandomHorizontalFlip(),
        transforms.RandomGrayscale(0.2),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def two_views(pairs):
    views = [VIEW(image) for _ in range(2) for image, _ in pairs]
    return torch.stack(views), torch.tensor([target for _, target in pairs] * 2)


def plain_loop(trainer, images):
    """The same network and loss in fp32, with torchvision's transforms on images in memory."""
    recipe, device = trainer.recipe, trainer.runtime.torch_device()
    classes = sorted(set(images.about.labels))
    pictures = map(Image.fromarray, images.pixels().numpy())
    pairs = list(zip(pictures, map(classes.index, images.about.labels), strict=True))
    options = {"shuffle": True, "drop_last": True, "num_workers": 2, "persistent_workers": True}
    loader = torch.utils.data.DataLoader(pairs, recipe.batch_size, collate_fn=two_views, **options)
    encoder = trainer.new_network().to(device)
    optimiser = torch.optim.SGD(encoder.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    for _ in range(recipe.epochs):
        for views, targets in loader:
            embedded = encoder.project(encoder.pooled(views.to(device))[-1])[0]
            optimiser.zero_grad()
            losses.supcon(losses.cosines(embedded), targets.to(device), 10.0).backward()
            optimiser.step()


def default_run(arguments):
    """The pool is embedded into an empty cache, and then `scal` runs on that cache."""
    os.environ["TAU_PROBE_CACHE"] = os.path.abspath("cache")
    pool, test = (arguments.data / arguments.task / name for name in ("pool", "test"))
    embed, _ = process(*COMMAND, "embed", pool, "--out", "pool.npz")
    rest, _ = process(*COMMAND, "scal", pool, "--oracle", "--test", test)
    row("seconds to embed the pool", "then scal", "both, over embedding")
    row(embed, rest, (embed + rest) / embed)
    rounds = compare_runs(["run"])
    row("labels", *(each["labels"] for each in rounds))
    row("accuracy", *(100 * each["accuracy"] for each in rounds))


def throughput(arguments):
    trainer = Trainer(resolve(arguments.recipe, {"epochs": 3}), Runtime())
    images = load_images(arguments.data / "cifar/train", trainer, None, None, True)
    trainer.train(images[::4], seed=0)
    views = 2 * 3 * (len(images) - len(images) % trainer.recipe.batch_size)
    ours = views / seconds(lambda: trainer.train(images, seed=0))
    plain = views / seconds(lambda: plain_loop(trainer, images))
    row("views a second: ours", ours, "plain", plain, "ratio", ours / plain)


def query_times(arguments):
    """The median query of 200 among 1,000, network included. BALD is slow, so it runs once."""
    names = ("entropy", "featuresim", "fre", "learning-loss", "coreset", "bald")
    settings = {"recipe": arguments.recipe, "epochs": 1, "budget": 200, "subset": 1000}
    times = {}
    for name in names:
        settings["rounds"] = 2 if name == "bald" else 6
        (run,) = run_scal(
            arguments.data / "cifar/pool", name, oracle=True, strategy=name, **settings
        )
        times[name] = median(each["query_seconds"] for each in run.rounds[1:])
    for name, took in times.items():
        row(name, took, took / times["entropy"])


if __name__ == "__main__":
    run_parts(__doc__, default_run, throughput, query_times, recipe="scal-small", task="cifar")
