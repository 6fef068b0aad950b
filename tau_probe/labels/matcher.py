"""Finding the pool image that each of a tool's answers is about."""

import operator
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import takewhile

from tau_probe.data.fetch import hash_or_empty
from tau_probe.data.items import absolute, split_member
from tau_probe.data.sources import Source
from .records import HASH_DIGITS, Answer, parse_copy_name, plain_stem
from .tools.label_studio import as_uploaded, names_before_upload

Found = tuple[str, str]  # a path in the pool, and its content hash


@dataclass(frozen=True)
class Match:
    answer: Answer
    paths: list[str]  # one, unless the answer is unmatched or ambiguous
    hash: str = ""
    path_changed: bool = False  # the answer's own path now holds another image


def match(answers: list[Answer], pool: Source) -> list[Match]:
    """By content where the answer records it, else by path, else by the end of its name."""
    answers = [_with_copy_name(answer) for answer in answers]
    stems = [_stems(answer) for answer in answers]
    wanted = set().union(*stems)
    by_stem: dict[str, list[Found]] = defaultdict(list)
    for item in pool:
        name = _parts(item.path)[0]
        if shared := {plain_stem(name), plain_stem(as_uploaded(name))} & wanted:
            found = absolute(item.path), hash_or_empty(item)
            for stem in shared:
                by_stem[stem].append(found)
    matches = [
        _among(answer, sorted({found for stem in own for found in by_stem[stem]}))
        for answer, own in zip(answers, stems, strict=True)
    ]
    renamed = by_content(pool, {m.answer.hash for m in matches if not m.paths and m.answer.hash})
    return [
        replace(m, paths=[now[0]], hash=now[1])
        if not m.paths and (now := renamed.get(m.answer.hash))
        else m
        for m in matches
    ]


def by_content(pool: Source, hashes: Collection[str]) -> dict[str, Found]:
    """Where each hash, or start of one, is now. This may read the whole pool."""
    found: dict[str, Found] = {}
    for item in pool if hashes else []:
        content = hash_or_empty(item)
        for key in (content, content[:HASH_DIGITS]):
            if key in hashes:
                found.setdefault(key, (absolute(item.path), content))
        if len(found) == len(hashes):
            break
    return found


def _with_copy_name(answer: Answer) -> Answer:
    if parsed := parse_copy_name(answer.name):
        return replace(answer, picked=answer.picked or parsed[0], hash=answer.hash or parsed[1])
    return answer


def _parts(name: str) -> list[str]:
    """The file's name, then its folders from the inside out."""
    joined = "/".join(filter(None, split_member(name.strip().replace("\\", "/"))))
    return unicodedata.normalize("NFC", joined).split("/")[::-1]


def _spellings(answer: Answer) -> list[list[str]]:
    """What the image may have been called before a tool renamed it, likeliest first."""
    parts = _parts(answer.name)
    if uploaded := names_before_upload("/".join(parts[::-1])):
        return [[name] for name in uploaded]
    # CVAT's ImageNet export may put the label before the name.
    bare = [re.sub(f"^{re.escape(label)}_", "", parts[0]) for label in answer.labels]
    return [parts, *([name, *parts[1:]] for name in bare if answer.in_class_folder)]


def _stems(answer: Answer) -> set[str]:
    if parsed := parse_copy_name(answer.name):
        return {parsed[2], plain_stem(answer.name)}
    # FiftyOne's keys have no extension, so a dot in one is part of the stem.
    return {plain_stem(parts[0] + end) for parts in _spellings(answer) for end in ("", ".jpg")}


def _among(answer: Answer, similar: list[Found]) -> Match:
    found = [pair for pair in similar if answer.path and pair[0] == absolute(answer.path)]
    changed = False
    if answer.hash:
        changed = bool(found) and not found[0][1].startswith(answer.hash)
        found = [pair for pair in (*found, *similar) if pair[1].startswith(answer.hash)][:1]
    else:
        for parts in _spellings(answer):
            found = found or _by_name(parts, similar)
    return Match(answer, [path for path, _ in found], found[0][1] if found else "", changed)


def _by_name(theirs: list[str], similar: list[Found]) -> list[Found]:
    shared = [(_shared_parts(theirs, _parts(pair[0])), pair) for pair in similar]
    most = max((count for count, _ in shared), default=0)
    found = [pair for count, pair in shared if count == most > 0]
    return found[:1] if len({content for _, content in found}) == 1 else found


def _shared_parts(theirs: list[str], ours: list[str]) -> int:
    if theirs[0] not in (ours[0], os.path.splitext(ours[0])[0], as_uploaded(ours[0])):
        return 0
    return 1 + sum(takewhile(bool, map(operator.eq, ours[1:], theirs[1:])))
