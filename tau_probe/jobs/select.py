"""`select`: the images to label next, from a pool of any size."""

import copy
import json
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Unpack

import numpy as np
import torch

from tau_probe.active.bald import encoder_for
from tau_probe.active.exclusions import Exclusions
from tau_probe.active.query import Query
from tau_probe.active.random_picks import RandomPicks
from tau_probe.active.reservoir import Reservoir
from tau_probe.active.strategies import STRATEGIES, StrategyChoice
from tau_probe.core.arguments import argument
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError, require, warn
from tau_probe.core.files import (
    PathLike,
    check_apart,
    check_not_an_input,
    check_report_output,
    expanded,
)
from tau_probe.core.image_ref import ImageRef
from tau_probe.core.rows import ANNOTATION, Row, Rows
from tau_probe.core.seeds import seeded
from tau_probe.data.fetch import hash_or_empty
from tau_probe.data.input_types import Images
from tau_probe.data.items import Item
from tau_probe.detect.model import Model
from tau_probe.detect.scores import NOT_FINITE
from tau_probe.encode.encoder import Encoder
from tau_probe.encode.pipeline import Request
from tau_probe.encode.reader import Reader
from tau_probe.labels.batches import check_batch_output, write_batch
from tau_probe.labels.records import Selected
from tau_probe.labels.table import LabelTable
from tau_probe.probe.encoder_choice import choose_encoder
from tau_probe.probe.encoder_options import EncoderOptions, EncoderSettings
from tau_probe.probe.probe import Probe

MAX_BUDGET = 50_000
# Bounds on memory. A larger pool is sampled.
_MAX_CANDIDATES = 200_000
_MAX_VALUES = 1 << 27  # floats held for all the candidates together
_MAX_EXCLUDED = 20_000


@dataclass
class Selection:
    """`candidates` of the pool's `images` were compared; `left_out` counts others by reason."""

    picks: list[Selected] = field(default_factory=list)
    images: int = 0
    candidates: int = 0
    left_out: dict[str, int] = field(default_factory=dict)


def select(
    pool: Images,
    budget: int,
    *,
    probe: Probe | None = None,
    strategy: StrategyChoice = "auto",
    exclude: Images | None = None,
    labels: PathLike | None = None,
    explore: float | None = None,
    random_share: float | None = None,
    whole_images: bool = False,
    seed: int = 0,
    out: PathLike | None = None,
    format: str = "csv",
    suggest: bool = False,
    report: PathLike | None = None,
    root: PathLike | None = None,
    fps: float | None = None,
    strict: bool = False,
    **options: Unpack[EncoderOptions],
) -> Selection:
    """Choose up to `budget` images, and write them to `out` if it is given.

    Args:
        pool: The images, or their stored embeddings.
        budget: How many to choose.
        probe: What is known so far. Without one, this is a cold start.
        strategy: A name such as `"herding:dimensions=32"`, or a `Strategy`.
        exclude: Images never to offer.
        labels: A label table. Its labelled and taken-out images are not offered; blank rows are.
        explore: `auto`'s share for unfamiliar clusters; 0.05 by default.
        random_share: The share drawn at random, to calibrate on. By default, what a threshold for
            this pool still needs.
        whole_images: In a pool of boxes, spend the budget on images, each picked for one box.
        seed: The source of every random choice.
        out: A table or, with a tool's `format`, a folder.
        format: `csv`, `folder`, `label-studio`, `cvat`, `fiftyone` or `imagefolder`.
        suggest: Fill in labels even where the tool cannot tell them from a person's.
        report: An HTML file to write.
        root: What paths in tables are relative to.
        fps: Frames to take from each second of a video; 2 by default.
        strict: Fail at the first unreadable image.
        **options: The backbone for a cold start; a probe brings its own.

    Returns:
        `picks`, each with the table's columns, `confidence` and its `index` in the pool; and the
            counts `images`, `candidates` and `left_out`.

    Examples:
        >>> [pick.rank for pick in select("test/", 3, probe=probe).picks]
        [1, 2, 3]
    """
    if not 1 <= budget <= MAX_BUDGET:
        raise TauProbeError(f"The budget must be between 1 and {MAX_BUDGET:,}, not {budget}.")
    if not (0 <= (explore or 0) <= 1 and 0 <= (random_share or 0) <= 1):
        raise TauProbeError(
            f"{argument('explore')} and {argument('random_share')} must be between 0 and 1."
        )
    settings = EncoderSettings(**options)
    if probe is not None and settings.given():
        raise TauProbeError("A probe brings its own backbone. Give one or the other.")
    if out is not None:
        check_batch_output(out, format)
        check_not_an_input(out, [pool, exclude, labels])
    check_report_output(report)
    check_apart(out, report)
    wanted = copy.copy(STRATEGIES.build(strategy))
    if explore is not None and wanted.explore is not None:
        wanted.explore = explore
    model = probe.detector.model if probe else None
    query = Query(wanted, model) if model else Query(wanted, None, settings.torch_device())
    if query.strategy is not wanted:
        warn(f"{strategy} needs a probe with labels, so this batch is random. `auto` needs none.")
    reader = Reader(pool, labelled=False, root=root, fps=fps, strict=strict).require_images()
    exclusions = Exclusions.read(exclude, root, fps)
    if labels is not None:
        require(expanded(labels).is_file(), f"{labels} does not exist.")
        exclusions.add(
            row for row in LabelTable(labels, root).rows() if row.label or row.is_taken_out
        )
    if probe is None:
        encoder = choose_encoder(reader, settings)
    else:
        encoder = encoder_for(probe.encoder, probe.detector.model, query.strategy)

    needed = RandomPicks(probe.detector if probe and random_share is None else None, reader.total)
    scan = _PoolScan(query, model, exclusions, budget, seed, needed)
    uses_dropout = query.strategy.output == "bald"
    with (
        seeded(encoder.runtime.torch_device(), seed) if uses_dropout and encoder else nullcontext()
    ):
        scan.read(reader, encoder)
    candidates, places = scan.candidates.result()
    require(len(candidates), "Every image in the pool is fitted on or excluded: none is left.")
    batch = query.choose(
        candidates,
        budget,
        torch.Generator().manual_seed(seed),
        random=needed.count(budget) if random_share is None else round(random_share * budget),
        excluded=scan.excluded.result()[0],
        seen=Rows.of(scan.seen),
        whole_images=whole_images,
    )
    picks = [replace(pick, index=int(places[pick.index])) for pick in batch.picks]
    if whole_images:
        picks = list(map(_whole_image, picks))
    if len(picks) < budget:
        warn(f"The budget is {budget:,}, but the pool has only {len(picks):,} images to offer.")
    classes = probe.classes if probe else []
    preprocessing = encoder.spec.preprocessing if encoder else None
    if out is not None:
        write_batch(
            picks, classes, out, format, suggest=suggest, root=root, preprocessing=preprocessing
        )
    if report is not None:
        from tau_probe.report.select import write_batch_report

        write_batch_report(report, query, batch, candidates, preprocessing)
    counts = {"copy of another image": scan.candidates.copies, "like junk": batch.like_junk}
    left_out = scan.left_out + Counter(counts) + Counter(reader.left_out())
    return Selection(picks, scan.images, len(candidates), dict(left_out))


def _whole_image(pick: Selected) -> Selected:
    ref = ImageRef.parse(pick.path)
    if ref.box is None:
        return pick
    path, box = str(ref.without_box()), ",".join(map(str, ref.box))
    cells = {name: text for name, text in pick.user_cells().items() if name != ANNOTATION}
    return replace(
        pick,
        path=path,
        hash=hash_or_empty(Item(path)),
        user_columns=json.dumps(cells) if cells else "",
        reason=f"for its box at {box}: {pick.reason}",
        predicted=None,
        confidence=None,
    )


class _PoolScan:
    """One pass over the pool, which keeps bounded samples of the candidates and the excluded."""

    def __init__(
        self,
        query: Query,
        model: Model | None,
        exclusions: Exclusions,
        budget: int,
        seed: int,
        needed: RandomPicks,
    ) -> None:
        self._query, self._exclusions, self._budget, self._seed = query, exclusions, budget, seed
        self._model, self._needed = model, needed
        self._fitted = model.fitted_images.identities() if model else set()
        self.excluded = Reservoir(_MAX_EXCLUDED, seed)
        self.candidates = Reservoir(0, seed)
        self.seen: list[Row] = []  # the frames and boxes that are fitted on or excluded
        self.images = 0
        self.left_out: Counter[str] = Counter()

    def read(self, reader: Reader, encoder: Encoder | None) -> None:
        readable = 0
        request = Request(frozenset(self._query.inputs | self._needed.inputs))
        for chunk in reader.chunks(encoder, request):
            errors, part = list(chunk.errors), chunk.embeddings
            places = np.flatnonzero([not error for error in errors])
            if len(part) and (broken := part.non_finite().numpy()).any():
                for place in places[broken]:
                    errors[place] = NOT_FINITE
                part, places = part[np.flatnonzero(~broken)], places[~broken]
            reader.unreadable.leave_out(chunk.paths, errors)
            if len(part):
                if not readable:
                    self._start(part)
                self._add(part, places + self.images)
            self.images, readable = self.images + len(errors), readable + len(part)
        if not readable:
            raise reader.nothing_found()
        reader.unreadable.warn()
        self._exclusions.warn_of_unmatched()

    def _start(self, first: Embeddings) -> None:
        width, classes = first.features.shape[1], 0
        if self._model is not None:
            classes, expected = len(self._model.classes), self._model.widths["features"]
            if width != expected:
                raise TauProbeError(f"The probe takes {expected} features an image, not {width}.")
        limit = min(_MAX_CANDIDATES, _MAX_VALUES // (width + classes))
        self.candidates = Reservoir(max(limit, 2 * self._budget), self._seed)

    def _add(self, part: Embeddings, places: np.ndarray) -> None:
        identities = part.identities()
        offered, excluded, labels = [], [], []
        for row, (path, identity) in enumerate(zip(part.paths, identities, strict=True)):
            listed, label = self._exclusions.match(path, identity, hashed=bool(part.hashes[row]))
            if (listed or identity in self._fitted) and ImageRef.parse(path).region:
                self.seen.append(part.rows.row(row))
            if identity in self._fitted:
                self.left_out["fitted on"] += 1
            elif listed:
                self.left_out["excluded"] += 1
                excluded.append(row)
                labels.append(label)
            else:
                offered.append(row)
        if excluded:
            covered = replace(part[excluded], labels=labels, extras={})
            self.excluded.add(covered, [identities[row] for row in excluded], places[excluded])
        if offered:
            part = part if len(offered) == len(part) else part[offered]
            self._needed.add(part)
            assessed = self._query.assess(part)
            self.candidates.add(assessed, [identities[row] for row in offered], places[offered])
