"""What a worker does with one shard. A job is sent to each actor once."""

import copy
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tau_probe.core.files import PathLike
from tau_probe.core.rows import place_columns
from tau_probe.data.tables.writer import write_table
from tau_probe.encode.encoder import Encoder
from tau_probe.encode.pipeline import Chunk, Pipeline, Request
from tau_probe.encode.reader import Reader
from tau_probe.encode.stored.base import describe
from tau_probe.encode.stored.parquet import write_parquet
from tau_probe.jobs.score_rows import ScoreRows
from tau_probe.probe.probe import Probe, scored_chunks


@dataclass
class ScoreJob:
    probe: Probe
    root: PathLike | None
    probabilities: bool = False
    labelled = False

    def key(self) -> str:
        digest = hashlib.sha256(
            json.dumps([self.probe.info(), str(self.root), self.probabilities]).encode()
        )
        for tensor in self.probe.detector.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()

    @property
    def device(self) -> str:
        return self.probe.encoder.runtime.device if self.probe.encoder else "cpu"

    def for_workers(self) -> "ScoreJob":
        """With no tensor on the driver's GPU, which a worker may not have."""
        encoder = self.probe.encoder and _for_workers(self.probe.encoder)
        return replace(self, probe=Probe(encoder, copy.deepcopy(self.probe.detector).cpu()))

    def write(self, reader: Reader, part: Path) -> None:
        if self.probe.encoder is not None:
            self.probe.detector.to(self.probe.encoder.runtime.torch_device())
        rows = ScoreRows(self.probe.detector, self.root or part.parent, self.probabilities)
        records = [row for pair in scored_chunks(self.probe, reader) for row in rows(*pair)]
        write_table(part, rows.columns | place_columns(records), records, self.root)


@dataclass
class EmbedJob:
    encoder: Encoder
    request: Request
    label_problem: str | None

    @property
    def labelled(self) -> bool:
        return self.label_problem is None

    @property
    def device(self) -> str:
        return self.encoder.runtime.device

    def for_workers(self) -> "EmbedJob":
        return replace(self, encoder=_for_workers(self.encoder))

    def key(self) -> str:
        request = self.request
        parts = [
            self.encoder.spec.fingerprint,
            sorted(request.outputs),
            request.views,
            request.seed,
        ]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def write(self, reader: Reader, part: Path) -> None:
        def checked() -> Iterator[Chunk]:
            yield Pipeline(self.encoder, self.request).empty_chunk()  # Even no images give a part.
            for chunk in reader.chunks(self.encoder, self.request):
                reader.unreadable.check(chunk.paths, chunk.errors)
                yield chunk

        write_parquet(part, checked(), describe(self.encoder.spec.to_json(), self.label_problem))


def _for_workers(encoder: Encoder) -> Encoder:
    """Ray shows each worker only its own GPU, so the driver's number for one means nothing."""
    kind = encoder.runtime.device.partition(":")[0]
    return encoder.running(replace(encoder.runtime, device=kind))
