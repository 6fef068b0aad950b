"""The inspection demo's images: drawn circuit boards, some with a fault, and its masks."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from .demo_digits import claim, save

FAULTS = ("scratch", "solder-blob", "broken-track", "missing-part", "swapped-parts")
_TRAIN, _GOOD, _EACH_FAULT = 40, 15, 3
_SIZE, _FINE = (480, 360), 2  # drawn at twice the size, for smooth edges
_BOARD, _TRACK, _METAL, _CHIP = (22, 92, 58), (70, 160, 96), (200, 202, 196), (32, 32, 36)
_PART_COLOURS = ((196, 150, 84), (44, 84, 176), (176, 52, 44), (228, 224, 208))
_PINS = range(132, 240, 19)
_ABOUT = "Written by `tau-probe demo --inspect`, which drew these images.\n"


def write_inspection_demo(folder: Path) -> None:
    """`boards/` is laid out as an MVTec object is: `train`, `test` and `ground_truth`."""
    claim(folder, _ABOUT)
    root = folder / "boards"
    kinds = [("train", "good", _TRAIN), ("test", "good", _GOOD)]
    kinds += [("test", fault, _EACH_FAULT) for fault in FAULTS]
    for number, (split, kind, count) in enumerate(kinds):
        for index in range(count):
            image, mask = photograph(kind, np.random.default_rng([number, index]))
            save(image, root / split / kind / f"{kind}-{index:02d}.png")
            if kind != "good":
                save(mask, root / "ground_truth" / kind / f"{kind}-{index:02d}_mask.png")


def photograph(fault: str, random: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    """A board, a little shifted, turned and unevenly lit, and where it differs from a good one."""
    board = _board(fault, random)
    changed = ImageChops.difference(board, _board("good", random)).convert("L")
    angle, shift = random.uniform(-1.5, 1.5), tuple(random.uniform(-8, 8, 2))
    board, changed = (
        each.rotate(angle, Image.Resampling.BILINEAR, translate=shift, fillcolor=fill).reduce(_FINE)
        for each, fill in ((board, (58, 58, 62)), (changed, 0))
    )
    light = random.uniform(0.92, 1.08) + np.linspace(-1, 1, _SIZE[0]) * random.uniform(-0.06, 0.06)
    pixels = np.asarray(board.filter(ImageFilter.GaussianBlur(0.5))) * light[:, None]
    pixels += random.normal(0, 2.5, pixels.shape)
    mask = Image.fromarray(np.asarray(changed) > 8)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), mask


def _board(fault: str, random: np.random.Generator) -> Image.Image:
    image = Image.new("RGB", (_SIZE[0] * _FINE, _SIZE[1] * _FINE), (58, 58, 62))
    draw = ImageDraw.Draw(image)

    def block(x: float, y: float, wide: float, tall: float, colour: tuple[int, ...]) -> None:
        corners = np.array([x - wide / 2, y - tall / 2, x + wide / 2, y + tall / 2]) * _FINE
        draw.rounded_rectangle(corners.round().tolist(), min(wide, tall, 24) * 0.4, colour)

    def line(points: list[tuple[float, float]], width: int, colour: tuple[int, ...]) -> None:
        draw.line([(x * _FINE, y * _FINE) for x, y in points], colour, width, "curve")

    block(240, 180, 440, 320, _BOARD)
    for number, y in enumerate(_PINS):
        far = 55 + 50 * number
        for side in (-1, 1):
            bends = [(50, y), (70, y), (125, far), (190, far)]
            line([(240 + side * dx, down) for dx, down in bends], 8, _TRACK)
            block(240 + side * 190, far, 17, 17, _METAL)
            block(240 + side * 190, far, 7, 7, _CHIP)
            block(240 + side * 50, y, 20, 8, _METAL)
    block(240, 180, 88, 124, _CHIP)
    colours = list(_PART_COLOURS)
    if fault == "swapped-parts":
        first, second = random.choice(len(colours), 2, replace=False)
        colours[first], colours[second] = colours[second], colours[first]
    missing = random.integers(len(colours)) if fault == "missing-part" else None
    for number, (x, y) in enumerate([(205, 65), (275, 65), (205, 295), (275, 295)]):
        block(x - 19, y, 11, 24, _METAL)
        block(x + 19, y, 11, 24, _METAL)
        if number != missing:
            block(x, y, 34, 22, colours[number])
    x, track = 240 + random.choice([-1, 1]) * random.uniform(138, 165), int(random.integers(5))
    if fault == "scratch":
        walk = np.cumsum(random.normal((0, 8), 4, (5, 2)), 0)
        line([(x + dx, 58 + 50 * track + dy) for dx, dy in walk], 3, (170, 200, 170))
    elif fault == "solder-blob":
        wide, tall = random.uniform(7, 11, 2)
        block(x, 80 + 50 * track, wide, tall, _METAL)
    elif fault == "broken-track":
        block(x, 55 + 50 * track, 9, 9, _BOARD)
    return image
