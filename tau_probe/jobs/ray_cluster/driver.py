"""Running a job on Ray Data, which does all the scheduling and retrying."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tau_probe.core import progress
from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, brief, import_extra
from tau_probe.core.files import PathLike
from tau_probe.data.file_list import from_json
from tau_probe.data.sources import Source, entries, is_path
from tau_probe.encode.reader import Reader, open_stored
from . import shards
from .tasks import EmbedJob, ScoreJob


class _Worker:
    def __init__(self, job: ScoreJob | EmbedJob, out: Path, strict: bool) -> None:
        self._job, self._out, self._strict = job, out, strict

    def __call__(self, shard: dict[str, str]) -> dict[str, str]:
        announced: list[str] = []
        try:
            items = from_json(shard["items"])
            reader = Reader(items, labelled=self._job.labelled, strict=self._strict)
            with progress.announcing_to(announced.append):
                self._job.write(reader, self._out / shard["part"])
        except TauProbeError as error:  # As text, or Ray would wrap it in a traceback.
            return {"problem": str(error), "running": ""}
        return {"problem": "", "running": announced[0] if announced else ""}


def run_on_ray(
    job: ScoreJob | EmbedJob,
    pool: Any,
    out: PathLike,
    address: str,
    root: PathLike | None,
    fps: float | None,
    strict: bool,
) -> tuple[list[Path], dict[str, int]]:
    """Return every part in pool order, and the files that the listing passed over, by reason."""
    ray = import_extra("ray", "ray", argument("ray"))
    paths, folder, key = list(entries(pool)), Path(out).absolute(), job.key()
    if not all(is_path(path) and open_stored(path) is None for path in paths):
        raise TauProbeError(f"{argument('ray')} takes image files, tables, archives and URLs.")
    shards.check_folder(folder, key)
    source = Source(pool, labelled=job.labelled, root=root, fps=fps)
    planned = list(shards.shards(source, shards.IMAGES_A_SHARD))
    if not planned:
        raise TauProbeError(f"There are no readable images in {', '.join(map(str, paths))}.")
    if remaining := [shard for shard in planned if not shards.is_finished(folder / shard["part"])]:
        with _connected(ray, address), progress.task("Shards", len(remaining), "shards") as advance:
            shards.mark(folder, key, complete=False)
            for result in _results(ray, remaining, job.for_workers(), folder, strict):
                if result["problem"]:
                    raise TauProbeError(result["problem"])
                if result["running"]:
                    progress.announce(partial(str, result["running"]))
                advance(1)
    parts = [folder / shard["part"] for shard in planned]
    if not all(part.exists() for part in parts):
        raise TauProbeError(f"The workers' parts are not in {out}. It must be on a shared disk.")
    shards.remove_stale(folder, (part.name for part in parts))
    shards.mark(folder, key, complete=True)
    return parts, dict(source.passed_over)


def _results(
    ray: Any, remaining: list[dict[str, str]], job: ScoreJob | EmbedJob, out: Path, strict: bool
) -> Iterator[Any]:
    resources = ray.cluster_resources()
    gpus = 0 if job.device == "cpu" else int(resources.get("GPU", 0))
    actors = max(1, min(gpus or int(resources.get("CPU", 1)), len(remaining)))
    # No cap at today's size: Ray adds actors while shards wait and the cluster has room or grows.
    pool = ray.data.ActorPoolStrategy(min_size=1, initial_size=actors, max_size=len(remaining))
    dataset = ray.data.from_items(remaining, override_num_blocks=len(remaining))
    dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
    return dataset.map(
        _Worker,
        fn_constructor_args=(job, out, strict),
        compute=pool,
        **({"num_gpus": 1} if gpus else {"num_cpus": 1}),
    ).iter_rows()


@contextmanager
def _connected(ray: Any, address: str) -> Iterator[None]:
    """A caller's own connection is used as it is, and left open."""
    ours = not ray.is_initialized()
    try:
        if ours:
            own_cluster = {"include_dashboard": False} if address == "local" else {}
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own_cluster)
            import_extra("ray.data", "ray", argument("ray"))
            logging.getLogger("ray.data").setLevel(logging.ERROR)
        yield
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise TauProbeError(
            f"Ray at {address} failed: {brief(error)}. Finished shards are kept."
        ) from error
    finally:
        if ours:
            ray.shutdown()
