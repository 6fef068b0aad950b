"""A probe behind FastAPI. Run it with `uvicorn --factory service:create_app`."""

import threading
from typing import Annotated, Any

from fastapi import Body, FastAPI, HTTPException

from tau_probe import Probe


def create_app(folder: str = "probe") -> FastAPI:
    probe = Probe.load(folder).warm_up()  # Or the first request would wait for the backbone.
    monitor, monitor_lock = probe.monitor(false_alarm=0.01), threading.Lock()
    app = FastAPI()

    @app.post("/score")
    def score(image: Annotated[bytes, Body(media_type="image/*")]) -> dict[str, Any]:
        row = next(probe.score(image).records())
        if row["error"]:
            raise HTTPException(422, row["error"])
        with monitor_lock:
            drift = monitor.update(row["p_value"])
        answer = {key: row[key] for key in ("label", "confidence", "p_value", "is_ood")}
        return answer | {"drift": drift}

    return app
