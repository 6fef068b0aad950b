"""A mask is read by its colours."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tau_probe import TauProbeError
from tau_probe.data.datasets.masks import find_masks
from tau_probe.data.decode.mask import read_mask

DEFECT = np.zeros((48, 64), bool)
DEFECT[16:32, :32] = True
PURPLE, YELLOW, BLACK, WHITE = (68, 1, 84), (253, 231, 36), (0, 0, 0), (255, 255, 255)


def painted(background, defect, where=DEFECT):
    return Image.fromarray(np.where(where[..., None], defect, background).astype(np.uint8))


def with_palette(numbers, *colours):
    image = Image.fromarray(numbers.astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    return image


SAME = {
    "coloured.png": painted(PURPLE, YELLOW),
    "coloured.jpg": painted(PURPLE, YELLOW),
    "dark red.jpg": painted(BLACK, (110, 0, 0)),
    "on white.png": painted(WHITE, (255, 0, 0)),
    "opaque.png": painted((*PURPLE, 255), (*YELLOW, 255)),
    "black is second.png": with_palette(~DEFECT, WHITE, BLACK),
    "no palette.png": with_palette(DEFECT, BLACK, BLACK),
    "classes from 1.png": Image.fromarray(DEFECT.astype(np.uint16) + 1),
    "cmyk.tif": painted(BLACK, WHITE).convert("CMYK"),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_defect_is_found(name):
    SAME[name].save(name)
    assert np.array_equal(read_mask(name, DEFECT.shape), DEFECT)


def test_a_large_defect_is_not_taken_for_the_background():
    for where in (np.ones_like(DEFECT), np.indices(DEFECT.shape)[1] < 50):
        painted(BLACK, WHITE, where).save("m.png")
        assert np.array_equal(read_mask("m.png", DEFECT.shape), where)


@pytest.mark.parametrize("colours", [(WHITE, BLACK), (PURPLE, BLACK), (PURPLE, PURPLE)])
def test_a_doubtful_background_is_refused(colours):
    painted(*colours).save("m.png")
    with pytest.raises(TauProbeError, match=r"which colour of the mask m\.png is the background"):
        read_mask("m.png", DEFECT.shape)


def test_a_stacks_mask_is_a_stack():
    Path("masks").mkdir()
    pages = [painted(BLACK, WHITE, where) for where in (DEFECT[:, ::-1], DEFECT)]
    pages[0].save("masks/scan_mask.tif", save_all=True, append_images=pages[1:])
    (mask,) = find_masks("masks", ["scan.tif::0", "scan.tif::1"])["scan.tif::1"]
    assert np.array_equal(read_mask(mask, DEFECT.shape), DEFECT)
