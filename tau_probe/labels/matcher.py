"""Finding the pool image that each of a tool's annotations is about."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from tau_probe.core.image_ref import ImageRef
from tau_probe.core.rows import Row
from tau_probe.data.fetch import hash_or_empty
from tau_probe.data.items import Item, absolute
from tau_probe.data.sources import Source, read_ahead
from .records import HASH_DIGITS, Annotation, parse_copy_name, plain_stem
from .tools.label_studio import as_uploaded, names_before_upload


@dataclass(frozen=True)
class Match:
    annotation: Annotation
    images: list[Row]  # of the pool: one, unless the annotation is unmatched or ambiguous
    path_changed: bool = False  # the annotation's own path now holds another image


def match(annotations: list[Annotation], pool: Source) -> list[Match]:
    """By content where the annotation records it, else by path, else by the end of its name."""
    annotations = [_with_copy_name(annotation) for annotation in annotations]
    stems = [_stems(annotation) for annotation in annotations]
    wanted = set().union(*stems)
    by_stem: dict[str, list[Row]] = defaultdict(list)
    pages: dict[str, list[Row]] = defaultdict(list)  # of each stack
    for item in read_ahead(item for item in pool if _own_stems(item) & wanted):
        images = [_pool_image(item)]
        if item.ref.frame is not None:
            stack = absolute(str(item.ref.without_region()))
            pages[stack].append(images[0])
            if len(pages[stack]) == 1:
                images.append(_pool_image(replace(item, path=stack)))
        for stem in _own_stems(item) & wanted:
            by_stem[stem] += images
    matches = []
    for annotation, own_stems in zip(annotations, stems, strict=True):
        by_path = {image.path: image for stem in sorted(own_stems) for image in by_stem[stem]}
        found = _best_match(annotation, [by_path[path] for path in sorted(by_path)])
        if len(found.images) == 1 and found.images[0].path in pages:  # It labels every page.
            matches += [replace(found, images=[page]) for page in pages[found.images[0].path]]
        else:
            matches.append(found)
    # An image that was renamed can still be found by its content.
    unmatched = {each.annotation.row.hash for each in matches if not each.images}
    renamed = by_content(pool, unmatched - {""})
    for place, each in enumerate(matches):
        if not each.images and each.annotation.row.hash in renamed:
            matches[place] = replace(each, images=[renamed[each.annotation.row.hash]])
    return matches


def by_content(pool: Source, hashes: Collection[str]) -> dict[str, Row]:
    """The pool's image for each hash, or start of one. This may read the whole pool."""
    found: dict[str, Row] = {}
    if not hashes:
        return found
    for item in read_ahead(pool):
        image = _pool_image(item)
        for key in (image.hash, image.hash[:HASH_DIGITS]):
            if key in hashes:
                found.setdefault(key, image)
        if len(found) == len(hashes):
            break
    return found


def _own_stems(item: Item) -> set[str]:
    name = _parts(item.path)[0]
    return {plain_stem(name), plain_stem(as_uploaded(name))}


def _pool_image(item: Item) -> Row:
    return Row(absolute(item.path), hash=hash_or_empty(item), **item.metadata())


def _with_copy_name(annotation: Annotation) -> Annotation:
    """Fill in what the name of one of our copies records."""
    parsed = parse_copy_name(annotation.name)
    if parsed is None:
        return annotation
    row, (picked, hash_start, _) = annotation.row, parsed
    row = replace(row, picked=row.picked or picked, hash=row.hash or hash_start)
    return replace(annotation, row=row)


def _parts(name: str) -> list[str]:
    """The file's name, then its folders from the inside out. An archive counts as a folder."""
    ref = ImageRef.parse(name.strip().replace("\\", "/"))
    joined = f"{ref.file}/{ref.member}" if ref.member else ref.file
    return unicodedata.normalize("NFC", joined + ref.region).split("/")[::-1]


def _spellings(annotation: Annotation) -> list[list[str]]:
    """What the image may have been called before a tool renamed it, likeliest first."""
    parts = _parts(annotation.name)
    if uploaded := names_before_upload("/".join(parts[::-1])):
        return [[name] for name in uploaded]
    # CVAT's ImageNet export may put the label before the name.
    bare = [re.sub(f"^{re.escape(label)}_", "", parts[0]) for label in annotation.labels]
    return [parts, *([name, *parts[1:]] for name in bare if annotation.in_class_folder)]


def _stems(annotation: Annotation) -> set[str]:
    if parsed := parse_copy_name(annotation.name):
        return {parsed[2], plain_stem(annotation.name)}
    # FiftyOne's keys have no extension, so a dot in one is part of the stem.
    return {plain_stem(parts[0] + end) for parts in _spellings(annotation) for end in ("", ".jpg")}


def _best_match(annotation: Annotation, similar: list[Row]) -> Match:
    """`similar` holds the pool's images whose names resemble the annotation's."""
    recorded, path = annotation.row, absolute(annotation.row.path)
    at_path = [image for image in similar if image.path and image.path == path]
    if recorded.hash:
        path_changed = bool(at_path) and not at_path[0].hash.startswith(recorded.hash)
        same = [image for image in (*at_path, *similar) if image.hash.startswith(recorded.hash)]
        return Match(annotation, same[:1], path_changed)
    if at_path:
        return Match(annotation, at_path)
    for parts in _spellings(annotation):
        if found := _by_name(parts, similar):
            return Match(annotation, found)
    return Match(annotation, [])


def _by_name(theirs: list[str], similar: list[Row]) -> list[Row]:
    """The images whose paths end most like `theirs`; only one, if they are all copies."""
    shared = [(_shared_parts(theirs, _parts(image.path)), image) for image in similar]
    most = max((count for count, _ in shared), default=0)
    found = [image for count, image in shared if count == most and count > 0]
    return found[:1] if len({image.hash for image in found}) == 1 else found


def _shared_parts(theirs: list[str], ours: list[str]) -> int:
    if theirs[0] not in (ours[0], os.path.splitext(ours[0])[0], as_uploaded(ours[0])):
        return 0
    shared = 1
    for our_folder, their_folder in zip(ours[1:], theirs[1:], strict=False):
        if our_folder != their_folder:
            break
        shared += 1
    return shared
