"""Embedding images once, for later fits and scores."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.backbones.runtime import Runtime
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError, warn
from tau_probe.core.files import PathLike, check_not_an_input, check_writable
from tau_probe.detect.scorers import parse_names
from tau_probe.encode.encoder import CacheChoice, Encoder
from tau_probe.encode.pipeline import Chunk, Request
from tau_probe.encode.reader import Reader
from tau_probe.encode.stored import describe
from tau_probe.encode.stored_npz import write_npz
from tau_probe.encode.stored_parquet import embedding_files, write_parquet
from tau_probe.probe import storage
from tau_probe.probe.choosing import BackboneChoice, BackboneLike
from tau_probe.probe.probe import request_for

from .cluster.jobs import EmbedJob
from .cluster.running import run_on_ray
from .scoring import PoolSummary, summarise_parts

_WRITERS = {".npz": write_npz, ".parquet": write_parquet}


def embed(
    data: Any,
    *,
    backbone: BackboneLike | None = None,
    scorer: str | Sequence[str] = "auto",
    pooled_only: bool = False,
    checkpoint: PathLike | None = None,
    image_size: int | None = None,
    layer: str | None = None,
    preprocessing: Preprocessing | None = None,
    root: PathLike | None = None,
    strict: bool = False,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    cache: CacheChoice = False,
) -> Embeddings:
    """Embed images in memory, with their labels and whatever `scorer` needs to be fitted."""
    runtime = Runtime(device, precision, batch_size)
    choice = BackboneChoice(backbone, checkpoint, image_size, layer, preprocessing, runtime, cache)
    reader, _ = labelled_if_possible(data, root, strict)
    return reader.read(*plan(choice, reader, scorer, pooled_only, seed))


def embed_pool(
    data: Any,
    out: PathLike,
    *,
    backbone: BackboneLike | None = None,
    scorer: str | Sequence[str] = "auto",
    pooled_only: bool = False,
    checkpoint: PathLike | None = None,
    image_size: int | None = None,
    root: PathLike | None = None,
    strict: bool = False,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    cache: CacheChoice = False,
    ray: str | None = None,
) -> PoolSummary:
    """Like `embed`, but streamed to an .npz or .parquet file, or with `ray` to a folder."""
    write = _WRITERS.get(Path(out).suffix.lower())
    if write is None and ray is None:
        raise TauProbeError(f"Cannot write {out}: embeddings go in an .npz or .parquet file.")
    check_writable(out, folder=ray is not None)
    check_not_an_input(out, [data])
    if write is write_parquet and Path(out).is_file() and not embedding_files(str(out)):
        raise TauProbeError(f"{out} holds something other than embeddings, so it is kept.")
    runtime = Runtime(device, precision, batch_size)
    choice = BackboneChoice(backbone, checkpoint, image_size, runtime=runtime, cache=cache)
    reader, label_problem = labelled_if_possible(data, root, strict)
    encoder, request = plan(choice, reader, scorer, pooled_only, seed)
    if ray is not None:
        if encoder is None:
            raise TauProbeError("These are embeddings already.")
        job = EmbedJob(encoder, request, label_problem)
        return summarise_parts(*run_on_ray(job, data, out, ray, root, strict))
    assert write is not None
    summary = PoolSummary()

    def counted() -> Iterator[Chunk]:
        for chunk in reader.chunks(encoder, request):
            reader.check_errors(chunk.paths, chunk.errors)
            summary.images += len(chunk.paths)
            summary.unreadable += len(chunk.paths) - len(chunk.embeddings)
            yield chunk
        if summary.images == summary.unreadable:
            raise reader.nothing_found()

    write(out, counted(), describe(encoder.spec.to_json() if encoder else None, label_problem))
    summary.passed_over = reader.left_out()
    return summary


def labelled_if_possible(
    data: Any, root: PathLike | None, strict: bool
) -> tuple[Reader, str | None]:
    """A pool's folders need not be classes, so a mistake in labels only costs the labels."""
    try:
        return Reader(data, labelled=True, root=root, strict=strict).require_images(), None
    except TauProbeError as problem:
        reader = Reader(data, labelled=False, root=root, strict=strict).require_images()
        warn(f"No labels are kept, so these embeddings can be scored but not fitted on. {problem}")
        return reader, str(problem)


def plan(
    choice: BackboneChoice,
    reader: Reader,
    scorer: str | Sequence[str],
    pooled_only: bool,
    seed: int,
) -> tuple[Encoder | None, Request]:
    request = request_for(parse_names(scorer), seed, pooled_only=pooled_only)
    if (folder := choice.probe_folder()) is not None:
        read_by_probe = storage.read(folder).state.head.inputs
        request = Request(request.outputs | read_by_probe, request.views, seed)
    return choice.encoder(reader), request
