"""Planted mistakes in the flowers, taken through `audit`, its review and `fit`."""

import io
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
from common import row, run_parts
from PIL import Image

from tau_probe import Probe, audit
from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.core.embeddings import JUNK
from tau_probe.core.files import file_hash
from tau_probe.data.items import Item
from tau_probe.labels.table import LabelTable
from tau_probe.serve.label.quality import Quality, best
from tau_probe.serve.label.session import Session
from tau_probe.serve.label.startup import open_review

WRONG, COPIES, OUTLIERS = 15, 12, 6


def resized(photo, factor):
    return photo.resize([round(factor * side) for side in photo.size], Image.Resampling.BICUBIC)


def cropped(photo):
    width, height = photo.size
    return photo.crop((width // 25, height // 25, width - width // 25, height - height // 25))


# Each gives a worse copy of a photo, and the JPEG quality to save it at.
WORSE = {
    "thumbnail": lambda photo: (resized(photo, 0.4), 90),
    "quality 30": lambda photo: (photo, 30),
    "cropped": lambda photo: (cropped(photo), 90),
    "thumbnail, enlarged again": lambda photo: (resized(resized(photo, 0.4), 4), 95),
}


def save_worse(kind, original, to):
    copy, quality = WORSE[kind](Image.open(original).convert("RGB"))
    copy.save(to, "JPEG", quality=quality)


def plant(data, seed):
    """Make ./train. Return each image's true class, each planted one's kind, and the originals."""
    shutil.copytree(data / "flowers/train", "train")
    random = np.random.default_rng(seed)
    photos = [Path(each) for each in random.permutation(sorted(Path.cwd().glob("train/*/*")))]
    classes = sorted({photo.parent.name for photo in photos})
    truth, planted = {photo: photo.parent.name for photo in photos}, {}

    def elsewhere(photo):
        other = random.choice([name for name in classes if name != photo.parent.name])
        return photo.parents[1] / other

    for photo in photos[:WRONG]:
        moved = photo.rename(elsewhere(photo) / photo.name)
        truth[moved], planted[moved] = truth.pop(photo), "wrong"
    originals, kinds = photos[WRONG : WRONG + COPIES], ["same", "same, other class", *WORSE]
    for number, photo in enumerate(originals):
        kind = kinds[number % len(kinds)]
        # It sorts before its original, so that the order of the files does not favour that.
        copy = (elsewhere(photo) if "other" in kind else photo.parent) / f"0-copy-{photo.name}"
        if kind in WORSE:
            save_worse(kind, photo, copy)
        else:
            shutil.copy(photo, copy)
        truth[copy], planted[copy] = truth[photo], "copy"
    for rubbish in random.choice(sorted(data.glob("classes/trash/*/*")), OUTLIERS, replace=False):
        outlier = Path(shutil.copy(rubbish, Path.cwd() / "train" / random.choice(classes)))
        truth[outlier], planted[outlier] = JUNK, "outlier"
    return truth, planted, originals


def careful(session, question, truth, planted):
    """It knows each image's class, and takes the page's choice among planted copies."""
    paths = [Path(session.path_of(image)) for image in question["members"]]
    if planted.keys().isdisjoint(paths):
        return session.answer(question["image"], None, list(question["members"]), keep=True)
    chosen = [card["image"] for card in question["cards"] if card["is_chosen"]]
    return session.answer(question["image"], truth[Path(session.path_of(chosen[0]))], chosen)


def hasty(session, question, *_):
    """It presses Enter, or K where there is no suggestion."""
    chosen = [card["image"] for card in question["cards"] if card["is_chosen"]]
    keep = question["suggested"] is None
    return session.answer(question["image"], question["suggested"], chosen, keep)


# The thorough one goes through the long shots too.
REVIEWERS = {"careful": careful, "thorough": careful, "hasty": hasty}


def review(arguments):
    """What the fit after the review still holds, of 15 wrong labels, 12 copies and 6 outliers."""
    test = arguments.data / "flowers/test"
    left = ("wrong labels left", "copies left", "outliers left", "originals lost")
    row("seed", "answers by", "questions", *left, "others changed", "accuracy, %")
    for seed in range(arguments.seeds):
        Path(str(seed)).mkdir()
        os.chdir(str(seed))
        truth, planted, originals = plant(arguments.data, seed)
        audit("train", out="audit.csv", cache=True)
        for name, reviewer in REVIEWERS.items():
            table = LabelTable(f"{name}.csv")
            session = Session(open_review("audit.csv", "train", table)[0], table, [])
            state, asked = session.go_on(long_shots=name == "thorough"), 0
            while state["question"]:
                state, asked = reviewer(session, state["question"], truth, planted), asked + 1
            # Strays stay in, so that the fit's own search for them does not hide a miss.
            probe = Probe.fit(table.path, keep_strays=True, cache=True)
            fitted = probe.detector.model.fitted_images.sample
            label_of = dict(zip(fitted.hashes, fitted.labels, strict=True))
            now = {path: label_of.get(file_hash(path)) for path in truth}
            in_table = {Path(each.path) for each in table.rows() if each.label}
            stay = Counter(
                kind
                for path, kind in planted.items()
                if kind != "copy" and now[path] not in (None, JUNK, truth[path])
            )
            pairs = (
                (o, next(p for p in planted if p.name == f"0-copy-{o.name}")) for o in originals
            )
            copies = sum(in_table >= set(pair) for pair in pairs)
            lost = sum(now[path] != truth[path] for path in originals)
            others = truth.keys() - planted.keys() - set(originals)
            changed = sum(now[path] != truth[path] for path in others)
            scores = probe.score(test)
            right = np.mean([Path(p).parent.name for p in scores.path] == np.array(scores.label))
            counts = (stay["wrong"], copies, stay["outlier"], lost, changed)
            row(seed, name, asked, *counts, f"{100 * right:.1f}")
        os.chdir("..")


def better_copy(arguments):
    """How often the review's default is the original, in %, of 50 images of each set."""
    row("set", *WORSE)
    for name in ("flowers/train", "classes/trash", "classes/blood_cells"):
        photos = sorted(arguments.data.glob(f"{name}/*/*"))
        right = Counter()
        for photo in np.random.default_rng(0).choice(photos, 50, replace=False):
            original = Quality.of(Item(str(photo)), Preprocessing())
            for kind in WORSE:
                save_worse(kind, photo, copy := io.BytesIO())
                worse = Quality.of(Item(content=copy.getvalue()), Preprocessing())
                right[kind] += best([worse, original])
        row(name, *(2 * right[kind] for kind in WORSE))


if __name__ == "__main__":
    run_parts(__doc__, review, better_copy, seeds=3)
