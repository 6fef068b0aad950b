"""`train`: an encoder, then its classifier and scorers, as one probe."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tau_probe.core.errors import require
from tau_probe.core.files import PathLike, check_report_output
from tau_probe.data.input_types import Images
from tau_probe.data.sources import Source
from tau_probe.detect.calibration import check_rate
from tau_probe.detect.row_checks import distinct_rows
from tau_probe.detect.splits import withhold
from tau_probe.encode.encoder import CacheChoice
from tau_probe.probe import storage
from tau_probe.probe.probe import Probe, save_probe
from tau_probe.runtime.settings import Runtime
from tau_probe.training import distributed
from tau_probe.training.image_set import AnySet, check_calibration, with_clips_as_groups
from tau_probe.training.recipe import Setting, resolve
from tau_probe.training.trainer import Trainer

_IMAGES_IN_REPORT = 5000  # bounds the time to embed and plot them


def train(
    data: Images,
    out: PathLike = "probe",
    *,
    recipe: PathLike | None = None,
    calibration: Images | None = None,
    alpha: float = 0.05,
    report: PathLike | None = None,
    root: PathLike | None = None,
    fps: float | None = None,
    strict: bool = False,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    cache: CacheChoice = False,
    **settings: Setting,
) -> Probe:
    """Train a head on a frozen backbone, or with a recipe a whole encoder, and save the probe.

    A run that was killed resumes when called again. Under torchrun, every process calls this.

    Args:
        data: The images to train on.
        out: The probe's folder.
        recipe: A name from `tau-probe zoo`, or a TOML file. The default is `frozen`.
        calibration: Other known images to set the threshold on, in place of withheld ones.
        alpha: The share of known images to flag.
        report: An HTML file to write.
        root: What paths in tables are relative to.
        fps: Frames to take from each second of a video; 2 by default.
        strict: Fail at the first unreadable image.
        seed: The source of every random choice.
        device: Where to train.
        precision: `auto`, `fp32` or `bf16`.
        cache: True or a folder keeps a frozen backbone's features between calls.
        **settings: Override the recipe's, by name.

    Returns:
        The saved probe.

    Examples:
        >>> train("train/", "trained", width=4, epochs=1, precision="fp32").classes
        ['blue', 'green', 'red']
    """
    check_rate("alpha", alpha)
    resolved = resolve(recipe, settings)
    storage.check_destination(out)
    check_report_output(report)
    with distributed.joined(Runtime(device, precision).torch_device()) as place:
        trainer = Trainer(resolved, Runtime(str(place), precision), cache=cache)
        images = load_images(data, trainer, root, fps, strict, sets_window=True)
        if calibration is None:
            grouped = replace(images, about=with_clips_as_groups(images))
            held = withhold(grouped.about, resolved.withhold, seed)
            withheld = grouped[np.flatnonzero(held)] if held.any() else None
            images = images[np.flatnonzero(~held)]
        else:
            withheld = load_images(calibration, trainer, root, fps, strict)
            check_calibration(images, withheld)
        key = trainer.key(images, seed)
        storage.check_weights_kept(out, training=key)
        target = Path(out).absolute()
        checkpoint = target.with_name(f".{target.name}.checkpoint")
        network, history = trainer.train(images, seed, checkpoint)

        def finish() -> None:
            probe = trainer.fit_probe(network, images, withheld, alpha, seed, len(history))
            save_probe(probe, out, training=key)
            checkpoint.unlink(missing_ok=True)
            if report is not None:
                from tau_probe.report.train import write_training_report

                shown = images[
                    np.random.default_rng(seed).permutation(len(images))[:_IMAGES_IN_REPORT]
                ]
                write_training_report(
                    report, probe, history, shown.embed(trainer.encoder_for(network))
                )

        distributed.from_leader(finish)
    return Probe.load(out, device=device, precision=precision, cache=cache)


def load_images(
    data: Images,
    trainer: Trainer,
    root: PathLike | None,
    fps: float | None,
    strict: bool,
    *,
    sets_window: bool = False,
) -> AnySet:
    source = Source(data, labelled=trainer.kind.supervised, root=root, fps=fps)
    if sets_window:
        trainer.adapt_to(source)
    images = trainer.load(list(source), strict=strict)
    require(len(images), "The data holds no readable images, and training needs images.")
    return images[distinct_rows(images.about)]
