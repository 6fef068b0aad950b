"""`train`: an encoder, then its classifier and scorers, as one probe."""

from pathlib import Path
from typing import Any

import numpy as np

from tau_probe.backbones.runtime import Runtime
from tau_probe.core.embeddings import JUNK
from tau_probe.core.errors import TauProbeError, warn
from tau_probe.core.files import PathLike, check_writable
from tau_probe.data.sources import Source
from tau_probe.detect.known_images import RANDOM_PICKS, distinct_rows
from tau_probe.detect.state import check_alpha
from tau_probe.probe import storage
from tau_probe.probe.probe import Probe
from tau_probe.training import distributed
from tau_probe.training.image_set import ImageSet
from tau_probe.training.recipe import resolve
from tau_probe.training.trainer import Trainer

_MAX_WITHHELD = 5000


def train(
    data: Any,
    out: PathLike = "probe",
    *,
    recipe: PathLike | None = None,
    calibration: Any = None,
    alpha: float = 0.05,
    report: PathLike | None = None,
    root: PathLike | None = None,
    strict: bool = False,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    **settings: Any,
) -> Probe:
    """Train, and save the probe to `out`. `settings` override the recipe's, by name.

    A run that was killed resumes when called again. Under torchrun, every process calls this.
    """
    check_alpha(alpha)
    resolved = resolve(recipe, settings)
    storage.check_destination(out)
    if report is not None:
        check_writable(report)
    with distributed.joined(Runtime(device, precision).torch_device()) as place:
        trainer = Trainer(resolved, Runtime(str(place), precision))
        images = load_images(data, trainer, root, strict)
        if calibration is None:
            images, withheld = _withhold(images, resolved.withhold, seed)
        else:
            withheld = load_images(calibration, trainer, root, strict)
            check_calibration(images, withheld)
        target = Path(out).absolute()
        checkpoint = target.with_name(f".{target.name}.checkpoint")
        network, history = trainer.train(images, seed, checkpoint)

        def finish() -> None:
            probe = trainer.fit_probe(network, images, withheld, alpha, seed)
            probe.save(out)
            checkpoint.unlink(missing_ok=True)
            if report is not None:
                from .report.training import write_training_report

                shown = images[np.random.default_rng(seed).permutation(len(images))[:_MAX_WITHHELD]]
                write_training_report(
                    report, probe, history, shown.embed(trainer.encoder_for(network))
                )

        distributed.from_leader(finish)
    return Probe.load(out, device=device, precision=precision)


def load_images(data: Any, trainer: Trainer, root: PathLike | None, strict: bool) -> ImageSet:
    items = list(Source(data, labelled=trainer.kind.supervised, root=root))
    if any(item.label for item in items) and (unlabelled := sum(not item.label for item in items)):
        warn(f"{unlabelled:,} images have no label and are left out, as the others have one.")
        items = [item for item in items if item.label]
    images = ImageSet.load(items, trainer.preprocessing, strict=strict)
    if not len(images):
        raise TauProbeError(f"There are no readable images in {data}. Training needs images.")
    return images[distinct_rows(images.about)]


def check_calibration(images: ImageSet, calibration: ImageSet) -> None:
    """The same checks follow training; these spare the wait."""
    if shared := len(set(images.about.hashes) & set(calibration.about.hashes)):
        raise TauProbeError(f"{shared:,} calibration images are also training images. Remove them.")
    if strangers := set(calibration.about.labels) - {*images.about.labels, None, JUNK}:
        raise TauProbeError(
            f"The calibration class {strangers.pop()} is not among the training ones."
        )


def _withhold(images: ImageSet, share: float, seed: int) -> tuple[ImageSet, ImageSet | None]:
    """Draw calibration images at random, but never a class's only image nor a strategy's pick."""
    about, order = images.about, np.random.default_rng(seed).permutation(len(images))
    one_a_class = set({about.labels[row]: row for row in order}.values())
    eligible = [
        row
        for row in order
        if row not in one_a_class
        and about.picked[row] in RANDOM_PICKS
        and about.labels[row] != JUNK
    ]
    held = sorted(eligible[: min(round(share * len(images)), _MAX_WITHHELD)])
    return images[np.setdiff1d(order, held)], images[held] if held else None
