"""Which images are copies, decided by their pixels. A blurred view stands in for features."""

from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
from expected import tolerate
from PIL import Image, ImageDraw, ImageEnhance

from tau_probe import Embeddings, audit

pytestmark = tolerate("Strays were not looked for")


def board(number):
    """One camera's view of a chequered board, with one small piece on it."""
    squares = np.kron(np.indices((8, 8)).sum(0) % 2, np.ones((22, 22)))[..., None]
    image = Image.new("RGB", (256, 224), (205, 205, 210))
    colours = np.where(squares, (40, 100, 70), (220, 215, 170)).astype(np.uint8)
    image.paste(Image.fromarray(colours), (40, 24))
    x, y = 51 + 22 * (number % 6 + 1), 35 + 22 * (number // 6 + 2)
    ImageDraw.Draw(image).ellipse((x - 4, y - 7, x + 4, y + 7), (10, 10, 10))
    return image


def on_white(number):
    """Small objects of one outline, in one place."""
    pattern = np.random.default_rng(number).integers(30, 180, (2, 2, 3))
    image = Image.new("RGB", (256, 224), "white")
    part = Image.fromarray(pattern.astype(np.uint8)).resize((28, 28), Image.Resampling.NEAREST)
    image.paste(part, (114, 98))
    return image


def saved(images):
    for name, image in images.items():
        image.save(name, quality=75)
    hashes = [sha256(Path(name).read_bytes()).hexdigest() for name in images]
    views = [np.asarray(image.resize((4, 4)), float).ravel() for image in images.values()]
    return Embeddings(1 + np.array(views), list(images), hashes=hashes)


def pairs(found, issue):
    return {each.path: each.related for each in found.findings if each.issue == issue}


@pytest.mark.parametrize("draw", [board, on_white])
def test_a_shared_background_makes_no_copy_and_hides_none(draw):
    originals = {f"{number}.png": draw(number) for number in range(16)}
    copies = {
        "resized.png": draw(0).resize((128, 112)),
        "encoded.jpg": draw(1),
        "enlarged again.png": draw(7).resize((102, 90)).resize((256, 224)),
        "cropped.png": draw(2).crop((16, 4, 250, 210)),
        "cropped again.jpg": draw(9).crop((14, 5, 250, 212)),
        "brightened.jpg": ImageEnhance.Brightness(draw(4)).enhance(1.2),
    }
    images = saved(originals | copies)
    expected = {name: f"{n}.png" for name, n in zip(copies, (0, 1, 7, 2, 9, 4), strict=True)}
    found = pairs(audit(images), "copy")
    assert {frozenset(pair) for pair in found.items()} == set(map(frozenset, expected.items()))
    leaks = pairs(audit(images[10:], against=images[:10]), "leak")
    assert leaks == expected


def test_the_thumbnail_is_the_copy_though_it_comes_first():
    photo = board(0).resize((1024, 896))
    images = {"a.jpg": photo.resize((128, 112)), "b.jpg": photo.resize((512, 448)), "c.jpg": photo}
    images = saved(images | {"d.jpg": on_white(0)})
    assert pairs(audit(images), "copy") == {"a.jpg": "c.jpg", "b.jpg": "c.jpg"}


def test_a_thumbnail_that_hides_a_difference_does_not_join_its_two_photos():
    first, second = on_white(0), on_white(0)
    ImageDraw.Draw(second).rectangle((60, 60, 61, 61), "black")
    images = saved({"1.png": first, "2.png": second, "small.png": first.resize((74, 65))})
    assert list(pairs(audit(images), "copy")) == ["small.png"]


def test_blank_images_are_copies_only_of_their_own_colour():
    blanks = {"a.png": ("black", 90), "b.png": ("black", 1), "c.png": ("red", 90)}
    images = saved({name: Image.new("RGB", (side, side), c) for name, (c, side) in blanks.items()})
    assert pairs(audit(images), "copy") == {"b.png": "a.png"}
