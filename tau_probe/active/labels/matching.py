"""Finding the pool image that each of a tool's answers is about."""

import operator
import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import takewhile

from tau_probe.data.fetch import hash_or_empty
from tau_probe.data.items import absolute, split_member
from tau_probe.data.sources import Source
from .records import Answer, parse_copy_name, plain_stem

_UPLOAD_PREFIX = re.compile(r"(^|/)data/upload/\d+/[0-9a-f]{8}-")  # added by Label Studio


@dataclass(frozen=True)
class Match:
    answer: Answer
    paths: list[str]  # one, unless the answer is unmatched or ambiguous
    hash: str = ""


def match(answers: list[Answer], pool: Source) -> list[Match]:
    """By content where the answer records it, else by path, else by the end of its name."""
    answers = [_with_copy_name(answer) for answer in answers]
    stems = {_stem(answer.name) for answer in answers}
    by_stem: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for item in pool:
        if (stem := plain_stem(_tidy(item.path))) in stems:
            by_stem[stem].append((absolute(item.path), hash_or_empty(item)))
    matches = [_by_name(answer, by_stem[_stem(answer.name)]) for answer in answers]
    lost = {m.answer.hash[:16] for m in matches if not m.paths and m.answer.hash}
    renamed: dict[str, tuple[str, str]] = {}
    for item in pool if lost else []:  # Only a renamed image makes us read the whole pool.
        if (content := hash_or_empty(item))[:16] in lost:
            renamed.setdefault(content[:16], (absolute(item.path), content))
            if len(renamed) == len(lost):
                break
    return [
        Match(m.answer, [found[0]], found[1])
        if not m.paths and (found := renamed.get(m.answer.hash[:16]))
        else m
        for m in matches
    ]


def _with_copy_name(answer: Answer) -> Answer:
    if parsed := parse_copy_name(answer.name):
        return replace(answer, picked=answer.picked or parsed[0], hash=answer.hash or parsed[1])
    return answer


def _tidy(name: str) -> str:
    slashed = unicodedata.normalize("NFC", name.strip().replace("\\", "/"))
    return _UPLOAD_PREFIX.sub("", slashed)


def _stem(name: str) -> str:
    parsed = parse_copy_name(name)
    return parsed[2] if parsed else plain_stem(_tidy(name))


def _by_name(answer: Answer, similar: list[tuple[str, str]]) -> Match:
    found = [pair for pair in similar if answer.path and pair[0] == absolute(answer.path)]
    # A spreadsheet may turn a hash into a number, so an exact path wins over it.
    if not found and answer.hash:
        found = [pair for pair in similar if pair[1].startswith(answer.hash)][:1]
    elif not found:
        shared = [(_shared_parts(answer.name, pair[0]), pair) for pair in similar]
        most = max((count for count, _ in shared), default=0)
        found = [pair for count, pair in shared if count == most > 0]
        if len({content for _, content in found}) == 1:
            found = found[:1]
    return Match(answer, [path for path, _ in found], found[0][1] if found else "")


def _shared_parts(name: str, path: str) -> int:
    """How many trailing parts agree. FiftyOne's keys have no extension; uploads lose spaces."""
    ours = _tidy("/".join(filter(None, split_member(path)))).split("/")[::-1]
    theirs = _tidy("/".join(filter(None, split_member(name)))).split("/")[::-1]
    if theirs[0] not in (ours[0], os.path.splitext(ours[0])[0], ours[0].replace(" ", "_")):
        return 0
    return 1 + sum(takewhile(bool, map(operator.eq, ours[1:], theirs[1:])))
