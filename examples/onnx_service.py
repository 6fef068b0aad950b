"""An exported probe, served by ONNX Runtime with no torch and no tau-probe.

    tau-probe export --out probe.onnx
    pip install onnxruntime pillow fastapi uvicorn
    uvicorn --factory onnx_service:create_app

It takes 8-bit pictures, and has no token or body limit: put a proxy in front of it.
"""

import io
import json
import os
from typing import Annotated, Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when it is imported

import numpy as np
import onnxruntime
from fastapi import Body, FastAPI, HTTPException
from PIL import Image, ImageOps

MAX_PIXELS = 16_000_000  # The graph resizes at a cost that grows with the area.


def pixels_of(content: bytes) -> np.ndarray:
    """Upright RGB on white, as uint8 [1, H, W, 3]. The graph does the rest."""
    image = Image.open(io.BytesIO(content), formats=["JPEG", "PNG", "WEBP"])
    if image.width * image.height > MAX_PIXELS or image.mode.startswith(("I", "F")):
        raise ValueError("it is too large, or has more than 8 bits")
    drawing = ImageOps.exif_transpose(image).convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", drawing.size, "white"), drawing)
    return np.asarray(flat.convert("RGB"))[None]


def create_app(graph: str = "probe.onnx") -> FastAPI:
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    names = ["score", "p_value", "is_ood", "label", "confidence"]
    app = FastAPI()

    @app.post("/score")
    def score(image: Annotated[bytes, Body(media_type="image/*")]) -> dict[str, Any]:
        try:
            pixels = pixels_of(image)
        except Exception as error:  # Pillow raises many types on damaged files.
            raise HTTPException(422, f"Cannot use the image: {error}") from error
        outputs = session.run(names, {"image": pixels})
        row = {name: values[0].item() for name, values in zip(names, outputs, strict=True)}
        row = {name: None if np.isnan(value) else value for name, value in row.items()}
        if row["p_value"] is None:  # With no threshold, False would claim that it is familiar.
            row["is_ood"] = None
        return row | {"label": classes[row["label"]] if classes else None}

    return app
