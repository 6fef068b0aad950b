"""From the command's arguments to a session."""

from dataclasses import replace
from typing import Unpack

from tau_probe.backbones.preprocessing import Preprocessing, checked_bands, checked_window
from tau_probe.core.embeddings import Embeddings
from tau_probe.core.errors import TauProbeError, require, some, warn
from tau_probe.core.files import PathLike, check_not_an_input
from tau_probe.data.fetch import hash_or_empty, in_reading_order
from tau_probe.data.input_types import Images
from tau_probe.data.items import Item, absolute
from tau_probe.data.sources import Source
from tau_probe.encode.pipeline import Request
from tau_probe.encode.reader import Reader
from tau_probe.labels.merge import fill_metadata, follow_content
from tau_probe.labels.table import LabelTable
from tau_probe.probe.encoder_choice import choose_encoder
from tau_probe.probe.encoder_options import EncoderOptions, EncoderSettings
from tau_probe.probe.probe import Probe
from .audit_table import read_findings
from .audited_set import AuditedSet, listed_items, with_downloads
from .group_review import GroupReview, is_diagnosis
from .loop import Loop
from .questions import Questions
from .review import Review

MAX_IMAGES = 500_000  # a bound on memory
_MAX_WITH_LAYERS = 50_000  # Likewise: the inner layers are several times as wide as the features.


def open_loop(
    pool: Images,
    table: LabelTable,
    *,
    probe: Probe | None = None,
    budget: int = 20,
    random_share: float = 0.2,
    root: PathLike | None = None,
    fps: float | None = None,
    seed: int = 0,
    **options: Unpack[EncoderOptions],
) -> Loop:
    table.check_writable()
    settings = EncoderSettings(**options)
    require(not (probe and settings.given()), "A probe brings its own backbone and its settings.")
    table.rows()  # A mistake in it is found before the pool is embedded.
    reader = Reader(pool, labelled=False, root=root, fps=fps).require_images()
    require(
        (reader.total or 0) <= MAX_IMAGES,
        f"label keeps the pool's features in memory, so it takes {MAX_IMAGES:,} images at most. "
        "Give it a part of the pool, or use `select`.",
    )
    encoder = probe.encoder if probe else choose_encoder(reader, settings)
    is_small = reader.total is not None and reader.total <= _MAX_WITH_LAYERS
    request = Request(frozenset(["layers"] if is_small else []))
    images = reader.read(encoder, request)
    require(all(images.paths), "These features name no image files, so there is nothing to show.")
    if (broken := images.non_finite()).any():
        warn(f"{int(broken.sum()):,} images have NaN or infinite features, and are left out.")
        images = images[~broken]

    with table.editing() as rows:
        if changed := follow_content(rows, Source(in_reading_order(images.paths), labelled=False)):
            warn(f"{len(changed):,} paths in {table.path} have changed: {some(changed)}.")
        fill_metadata(rows, images.rows)
    hashes = set(images.hashes)
    unhashed = {absolute(p) for p, key in zip(images.paths, images.hashes, strict=True) if not key}
    others = [r for r in rows if r.label and r.hash not in hashes and r.path not in unhashed]
    # Without an encoder, no image outside the pool can be embedded.
    found = Source([Item(row.path) for row in others] if encoder else [], labelled=False)
    present = {item.path: hash_or_empty(item) for item in found}
    usable = [row.path for row in others if row.hash and present.get(row.path) == row.hash]
    if len(usable) < len(others):
        lost = sorted({row.path for row in others} - set(usable))
        warn(
            f"{len(lost):,} labelled images cannot be read, so are not learned from: {some(lost)}."
        )
    nothing = Embeddings.concatenate([])
    elsewhere = Reader(usable, labelled=False).read(encoder, request) if usable else nothing
    fitted = probe.detector.model.fitted_images.sample if probe else nothing
    preprocessing = encoder.spec.preprocessing if encoder else Preprocessing()
    loop = Loop(
        images,
        elsewhere,
        fitted,
        preprocessing,
        budget=budget,
        random_share=random_share,
        seed=seed,
    )
    loop.classes = probe.classes if probe else []
    return loop


def open_review(
    findings: PathLike,
    pool: Images | None,
    table: LabelTable,
    *,
    probe: Probe | None = None,
    root: PathLike | None = None,
    fps: float | None = None,
    seed: int = 0,
    **options: Unpack[EncoderOptions],
) -> tuple[Questions, int]:
    """The review of an audit or a diagnosis, and how many images it added to the table."""
    table.check_writable()
    check_not_an_input(table.path, findings)
    window, bands = options.get("window"), options.get("bands")
    preprocessing = probe.encoder.spec.preprocessing if probe and probe.encoder else Preprocessing()
    preprocessing = replace(
        preprocessing,
        window=preprocessing.window if window is None else checked_window(window),
        bands=preprocessing.bands if bands is None else checked_bands(bands),
    )
    if is_diagnosis(findings):
        listed = (
            None if pool is None else with_downloads(listed_items(pool, root, fps, labelled=False))
        )
        groups = GroupReview(findings, listed, preprocessing, root)
        groups.classes = probe.classes if probe else []
        return groups, 0
    if pool is None:
        raise TauProbeError(f"{findings} is no diagnosis, so give its images as POOL too.")
    found = read_findings(findings, root)
    audited = AuditedSet.of(pool, found, root, fps)
    missing = [each.path for each in found if each.path not in audited.images]
    found = [each for each in found if each.path in audited.images]
    require(found, f"None of the images in {findings} is in the pool: {some(missing)}.")
    if missing:
        warn(f"{len(missing):,} findings are about images outside the pool: {some(missing)}.")
    return Review(found, audited.images, preprocessing), audited.copy_into(table, found)
