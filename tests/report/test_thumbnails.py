import io

import pytest
from PIL import Image

from tau_probe.data.thumbnails import preview, thumbnail


@pytest.mark.parametrize(
    ("make", "size", "expected"),
    [
        (thumbnail, (40, 20), (100, 50)),
        (thumbnail, (5000, 2), (100, 100)),
        (preview, (40, 20), (40, 20)),
        (preview, (400, 200), (100, 50)),
    ],
)
def test_a_picture_is_resized_and_loses_its_metadata(make, size, expected):
    image = Image.new("RGB", size, "red")
    image.info["comment"] = b"private"
    content = make(image, 100)
    assert Image.open(io.BytesIO(content)).size == expected
    assert b"private" not in content
    assert image.info["comment"] == b"private"
