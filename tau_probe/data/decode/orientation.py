"""The eight orientations of EXIF, for pictures, their sizes and their boxes."""

from PIL import Image

Size = tuple[int, int]  # width and height
Corners = tuple[float, float, float, float]  # left, top, right and bottom

# How each is made upright: Pillow's name, and the matrix (a, b, c, d) that takes a stored point
# (x, y) to (ax + cy, bx + dy). A video's display matrix has the same form.
_TURNS = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, (-1, 0, 0, 1)),
    3: (Image.Transpose.ROTATE_180, (-1, 0, 0, -1)),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, (1, 0, 0, -1)),
    5: (Image.Transpose.TRANSPOSE, (0, 1, 1, 0)),
    6: (Image.Transpose.ROTATE_270, (0, 1, -1, 0)),
    7: (Image.Transpose.TRANSVERSE, (0, -1, -1, 0)),
    8: (Image.Transpose.ROTATE_90, (0, -1, 1, 0)),
}


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TURNS[orientation][0]) if orientation in _TURNS else image


def upright_size(stored: Size, orientation: int) -> Size:
    return stored[::-1] if orientation in (5, 6, 7, 8) else stored


def upright_corners(corners: Corners, stored: Size, orientation: int) -> Corners:
    """A box of the stored pixels, in the upright picture."""
    if orientation not in _TURNS:
        return corners
    a, b, c, d = _TURNS[orientation][1]
    width, height = upright_size(stored, orientation)
    points = corners[:2], corners[2:]
    # A mirrored axis runs from minus its length to 0.
    left, right = sorted(a * x + c * y + width * (a + c < 0) for x, y in points)
    top, bottom = sorted(b * x + d * y + height * (b + d < 0) for x, y in points)
    return left, top, right, bottom


def orientation_of_matrix(a: float, b: float, c: float, d: float) -> int:
    """The nearest to a display matrix, whatever its scale."""
    largest = max(abs(a), abs(b), abs(c), abs(d)) or 1
    signs = tuple(round(value / largest) for value in (a, b, c, d))
    return next((number for number, (_, matrix) in _TURNS.items() if matrix == signs), 1)
