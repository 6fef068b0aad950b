"""What `tau-probe serve` is compared with. Run `service_peers.py plain|litserve PROBE PORT`."""

import sys
import threading
from typing import Annotated

from tau_probe import Probe
from tau_probe_cli.main import tune_process

HOST = "127.0.0.1"
COLUMNS = ("label", "confidence", "p_value", "is_ood")


def warm(folder):
    tune_process()  # as the command does, so that no side gains by it
    return Probe.load(folder).warm_up()


def plain(folder, port):
    """A plain FastAPI wrapper: each request is scored in a thread of its own."""
    import uvicorn
    from fastapi import Body, FastAPI, HTTPException

    probe, app = warm(folder), FastAPI()
    monitor, monitor_lock = probe.monitor(false_alarm=0.01), threading.Lock()

    @app.post("/score")
    def score(image: Annotated[bytes, Body(media_type="image/*")]):
        row = next(probe.score(image).records())
        if row["error"]:
            raise HTTPException(422, row["error"])
        with monitor_lock:
            drift = monitor.update(row["p_value"])
        return {key: row[key] for key in COLUMNS} | {"drift": drift}

    uvicorn.run(app, host=HOST, port=port, log_level="error")


if sys.argv[1:2] == ["litserve"]:  # Its worker imports this file again, and needs the class.
    import litserve

    class ProbeApi(litserve.LitAPI):
        def setup(self, device):
            self.probe = warm(sys.argv[2])

        def decode_request(self, request):
            return request["image"].file.read()

        def predict(self, images):
            return [
                {key: row[key] for key in COLUMNS} for row in self.probe.score(images).records()
            ]


def batched(port):
    """LitServe with one worker and `score`'s batch size. Version 0.2.19 has no telemetry."""
    api = ProbeApi(max_batch_size=8, batch_timeout=0.01, api_path="/score")
    server = litserve.LitServer(api, accelerator="cpu", timeout=False)
    server.run(host=HOST, port=port, log_level="error", generate_client_file=False)


if __name__ == "__main__":
    kind, folder, port = sys.argv[1:]
    if kind == "plain":
        plain(folder, int(port))
    else:
        batched(int(port))
