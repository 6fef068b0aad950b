"""`scal`: settle the recipe, open the run folder, and go on from wherever it stands."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from tau_probe.active.strategies import STRATEGIES
from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, require
from tau_probe.core.files import PathLike, check_report_output
from tau_probe.data.input_types import Images, ImageSets
from tau_probe.data.sources import Source
from tau_probe.detect.calibration import check_rate
from tau_probe.encode.encoder import CacheChoice
from tau_probe.labels.batches import check_format
from tau_probe.runtime.settings import Runtime
from tau_probe.training import distributed
from tau_probe.training.recipe import Recipe, Setting, names_objective, recipe_of, resolve
from tau_probe.training.scal.assessment import Assessment
from tau_probe.training.scal.pool import Pool
from tau_probe.training.scal.rounds import Rounds
from tau_probe.training.scal.run_folder import (
    Run,
    check_destination,
    is_run,
    locked,
    read_run,
    write_run,
)
from tau_probe.training.trainer import Trainer
from .compare import compare_runs
from .train import load_images

_BALD_DROPOUT = 0.3
_BASELINES = ("random", "entropy", "coreset", "bald")  # The paper trains them with cross-entropy.


def run_scal(
    pool: Images,
    out: PathLike = "run",
    *,
    recipe: PathLike | None = None,
    oracle: bool = False,
    test: Images | None = None,
    ood: ImageSets | None = None,
    shift: ImageSets | None = None,
    calibration: Images | None = None,
    seeds: int = 1,
    seed: int | None = None,
    alpha: float = 0.05,
    format: str = "csv",
    report: PathLike | None = None,
    root: PathLike | None = None,
    fps: float | None = None,
    device: str = "auto",
    precision: str = "auto",
    cache: CacheChoice = False,
    **settings: Setting,
) -> list[Run]:
    """Start or continue one run for each seed.

    Args:
        pool: The image files to draw on.
        out: The run's folder.
        recipe: A name from `tau-probe zoo`, or a TOML file. The default is `frozen`.
        oracle: Let the pool's own labels answer. Without it, a run stops at each batch.
        test: Labelled images to measure each round on.
        ood: Unfamiliar images to measure each round on.
        shift: `"generated"`, `"none"`, the CIFAR-10-C folder, or labelled shifted images.
        calibration: Other known images to set the threshold on.
        seeds: How many runs.
        seed: The first run's.
        alpha: The share of known images to flag.
        format: Also write each batch for this labelling tool.
        report: An HTML file to write.
        root: What paths in tables are relative to.
        fps: Frames to take from each second of a video; 2 by default.
        device: Where to train.
        precision: `auto`, `fp32` or `bf16`.
        cache: True or a folder keeps a frozen backbone's features between calls.
        **settings: Override the recipe's, by name.

    Returns:
        For each seed: its `folder`, its `rounds`, and the table `waiting` for labels, if any.

    Examples:
        >>> run_scal("train/", "first-run", recipe="scal-small", budget=6)[0].waiting.name
        'round-01.csv'
    """
    check_rate("alpha", alpha)
    check_format(format)
    if seeds < 1 or (seeds > 1 and not oracle):
        raise TauProbeError(
            f"Several seeds each need their own labels, so they need {argument('oracle', True)}."
        )
    check_report_output(report)
    if seeds == 1:
        folders = {Path(out): seed}
    else:
        folders = {Path(out) / f"seed-{n}": n for n in range(seed or 0, (seed or 0) + seeds)}
    planned = [plan_run(folder, recipe, settings, each) for folder, each in folders.items()]
    pool = list(pool) if isinstance(pool, Iterator) else pool  # It is read more than once.
    runs = []
    with distributed.joined(Runtime(device, precision).torch_device()) as place:
        leads = distributed.rank() == 0
        trainer = Trainer(recipe_of(planned[0].recipe), Runtime(str(place), precision), cache=cache)
        require(trainer.kind.supervised, "scal learns from labels: use supcon or cross-entropy.")
        trainer.adapt_to(Source(pool, labelled=False, root=root, fps=fps))
        assessment = Assessment(trainer, test, ood, shift, root, fps)
        held = None if calibration is None else load_images(calibration, trainer, root, fps, False)
        for run in planned:
            images = Pool(
                pool, root, fps, oracle=oracle, imbalance=trainer.recipe.imbalance, seed=run.seed
            )
            with locked(run.folder) if leads else nullcontext():
                distributed.from_leader(lambda: write_run(run))  # noqa: B023
                runs.append(Rounds(run, trainer, images, assessment, held, alpha, format).finish())
        if leads and report is not None and runs[0].rounds:
            compare_runs([run.folder for run in runs], report=report)
    return runs


def plan_run(
    folder: Path, recipe: PathLike | None, settings: dict[str, Any], seed: int | None
) -> Run:
    """A new run, or the one in `folder` if the settings agree with it."""
    check_destination(folder)
    chosen = settings.get("objective") is not None or names_objective(recipe)
    if not is_run(folder):
        new = _suited(resolve(recipe, settings), settings)
        if new.strategy in _BASELINES and not chosen:
            new = replace(new, objective="cross-entropy")
        return Run(folder, new.to_json(), seed or 0)
    run = read_run(folder)
    given = {name: value for name, value in settings.items() if value is not None}
    stored = recipe_of(run.recipe).to_json()
    asked = resolve(recipe, given) if recipe else recipe_of(stored | given)
    wanted = _suited(asked, settings).to_json()
    if not chosen:
        wanted["objective"] = stored["objective"]
    before, now = stored | {"seed": run.seed}, wanted | {"seed": run.seed if seed is None else seed}
    for name, value in now.items():
        if name not in ("rounds", "about", "compile") and value != before[name]:
            raise TauProbeError(
                f"The run in {folder} has {name} = {before[name]!r}, not {value!r}. Only `rounds` "
                f"may change: choose another {argument('out')} for a new run."
            )
    return replace(run, recipe=wanted)


def _suited(recipe: Recipe, settings: dict[str, Any]) -> Recipe:
    """Give a baseline what it needs from the network, unless the user chose otherwise."""
    STRATEGIES.build(recipe.strategy)
    if recipe.strategy == "bald" and not recipe.dropout:
        return replace(recipe, dropout=_BALD_DROPOUT)
    if recipe.strategy == "learning-loss" and settings.get("objective") is None:
        return replace(recipe, objective="cross-entropy")
    return recipe
