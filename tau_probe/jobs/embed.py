"""Embedding images once, for later fits and scores."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError, require, warn
from tau_probe.core.files import PathLike, check_not_an_input, check_writable
from tau_probe.core.patches import PATCHES
from tau_probe.data.input_types import Images
from tau_probe.detect.detector import Detector
from tau_probe.detect.scorers import ScorerChoice
from tau_probe.encode.pipeline import Chunk, Request
from tau_probe.encode.reader import Reader
from tau_probe.encode.stored.base import describe
from tau_probe.encode.stored.npz import write_npz
from tau_probe.encode.stored.parquet import embedding_files, write_parquet
from tau_probe.probe import storage
from tau_probe.probe.encoder_choice import choose_encoder
from tau_probe.probe.encoder_options import EncoderOptions, EncoderSettings
from tau_probe.probe.probe import fitting_request
from .ray_cluster.driver import run_on_ray
from .ray_cluster.tasks import EmbedJob
from .score import PoolSummary, summarise_parts

_WRITERS = {".npz": write_npz, ".parquet": write_parquet}


def embed(
    data: Images,
    *,
    scorer: ScorerChoice = "auto",
    pooled_only: bool = False,
    root: PathLike | None = None,
    fps: float | None = None,
    strict: bool = False,
    seed: int = 0,
    **options: Unpack[EncoderOptions],
) -> Embeddings:
    """Embed images in memory, with their labels and whatever `scorer` needs to be fitted.

    The arguments are those of `Probe.fit`.

    Examples:
        >>> embed("train/", backbone=model).labels[:2]
        ['blue', 'blue']
    """
    reader, _ = _labelled_if_possible(data, root, fps, strict)
    settings = EncoderSettings(**options)
    request = _request(scorer, pooled_only, seed, settings.probe_folder)
    return reader.read(choose_encoder(reader, settings), request)


def embed_pool(
    data: Images,
    out: PathLike,
    *,
    scorer: ScorerChoice = "auto",
    pooled_only: bool = False,
    root: PathLike | None = None,
    fps: float | None = None,
    strict: bool = False,
    seed: int = 0,
    ray: str | None = None,
    **options: Unpack[EncoderOptions],
) -> PoolSummary:
    """Like `embed`, but streamed to `out`: an .npz or .parquet file, or with `ray` a folder.

    Examples:
        >>> embed_pool("test/", "features.npz", backbone=model).images
        30
    """
    write = _WRITERS.get(Path(out).suffix.lower())
    if write is None and ray is None:
        raise TauProbeError(f"Cannot write {out}: embeddings go in an .npz or .parquet file.")
    check_writable(out, folder=ray is not None)
    check_not_an_input(out, [data])
    if write is write_parquet and Path(out).is_file() and not embedding_files(str(out)):
        raise TauProbeError(f"{out} holds something other than embeddings, so it is kept.")
    reader, label_problem = _labelled_if_possible(data, root, fps, strict)
    settings = EncoderSettings(**options)
    request = _request(scorer, pooled_only, seed, settings.probe_folder)
    encoder = choose_encoder(reader, settings)
    if ray is not None:
        if encoder is None:
            raise TauProbeError("These are embeddings already.")
        job = EmbedJob(encoder, request, label_problem)
        return summarise_parts(*run_on_ray(job, data, out, ray, root, fps, strict))
    assert write is not None
    summary = PoolSummary()

    def counted() -> Iterator[Chunk]:
        for chunk in reader.chunks(encoder, request):
            reader.unreadable.check(chunk.paths, chunk.errors)
            summary.images += len(chunk.paths)
            summary.unreadable += len(chunk.paths) - len(chunk.embeddings)
            yield chunk
        if summary.images == summary.unreadable:
            raise reader.nothing_found()

    write(out, counted(), describe(encoder.spec.to_json() if encoder else None, label_problem))
    summary.passed_over = reader.left_out()
    return summary


def _labelled_if_possible(
    data: Images, root: PathLike | None, fps: float | None, strict: bool
) -> tuple[Reader, str | None]:
    """A pool's folders need not be classes, so a mistake in labels only costs the labels."""
    try:
        return Reader(data, labelled=True, root=root, fps=fps, strict=strict).require_images(), None
    except TauProbeError as problem:
        reader = Reader(data, labelled=False, root=root, fps=fps, strict=strict).require_images()
        warn(f"No labels are kept, so these embeddings can be scored but not fitted on. {problem}")
        return reader, str(problem)


def _request(scorer: ScorerChoice, pooled_only: bool, seed: int, folder: str | None) -> Request:
    """What `scorer` needs to be fitted, and what the probe in `folder`, if any, needs to score."""
    request = fitting_request(Detector(scorer, seed=seed), pooled_only=pooled_only)
    outputs = request.outputs.union(storage.read_description(folder)["widths"] if folder else ())
    require(PATCHES not in outputs, "Patches are too large to store. Fit and score on the images.")
    return replace(request, outputs=outputs)
