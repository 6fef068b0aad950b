"""Heat maps drawn over their images."""

import numpy as np
from PIL import Image, ImageDraw

from tau_probe.detect.patches.maps import Heat

_WARM = (255, 200, 0)  # yellow, at the threshold
_HOT = (255, 0, 40)  # red, at the peak
_OUTLINE = (0, 230, 255)  # cyan, which stands out against both
_OPACITY = 0.6  # at the peak, so that the defect still shows through
_BOX_MARGIN = (-2, -2, 1, 1)  # pixels, so that the outline lies outside the region


def overlaid(image: Image.Image, heat: Heat) -> Image.Image:
    """`image`, at any size, tinted where the map is above its threshold, with the box."""
    strength = heat.shown(heat.at((image.height, image.width)))[..., None]
    colour = strength * np.array(_HOT) + (1 - strength) * np.array(_WARM)
    cover = _OPACITY * np.sqrt(strength)
    drawn = Image.fromarray((cover * colour + (1 - cover) * np.asarray(image)).astype(np.uint8))
    if box := heat.box():
        scale = np.tile(np.divide(image.size, heat.size[::-1]), 2)
        corners = np.multiply(box, scale) + _BOX_MARGIN
        inside = corners.clip(0, np.tile(image.size, 2) - 1)
        ImageDraw.Draw(drawn).rectangle(inside.tolist(), outline=_OUTLINE)
    return drawn
