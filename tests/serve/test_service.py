"""The app, called in this process. test_service_process.py has what needs a real socket."""

import gc
import io
import json
import shutil
import socket
import struct
import tempfile
import threading
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import tifffile
import uvicorn
from expected import own_weights, some_strays, uneven_flags
from fastapi import FastAPI
from fastapi.testclient import TestClient
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from samples import encoded, files, picture
from servers import wait_for

from tau_probe import Probe, TauProbeWarning, create_app, score_pool
from tau_probe.runtime import engines, kept_graph
from tau_probe.serve.listener import listening
from tau_probe.serve.service import schema, traffic_drift, uploads, watched_probe
from tau_probe.serve.service.served_probe import ServedProbe

TOKEN = "a-token-for-tests-only"


@pytest.fixture
def serving(probe_folder, monkeypatch):
    """Gives a client of a new app, on a copy of the shared probe unless `probe/` exists."""
    monkeypatch.setattr(watched_probe, "POLL_SECONDS", 0.02)
    monkeypatch.delenv("TAU_PROBE_TOKEN", raising=False)
    with ExitStack() as stack:

        def start(address="http://127.0.0.1:8000", **options):
            if not Path("probe").exists():
                shutil.copytree(probe_folder, "probe")
            app = create_app(precision="fp32", **options)
            return stack.enter_context(TestClient(app, address))

        yield start


@pytest.fixture
def image(data):
    return files(data.test)[0].read_bytes()


@pytest.fixture
def gate(monkeypatch):
    """While it is clear, scoring waits. `batches` has the size of each that has begun."""
    event, score = threading.Event(), ServedProbe.score
    event.batches = []

    def held(self, images):
        if isinstance(images[0], bytes):  # not the warm-up
            event.batches.append(len(images))
            event.wait(60)
        return score(self, images)

    monkeypatch.setattr(ServedProbe, "score", held)
    yield event
    event.set()


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    found = [s for family in families for s in family.samples if s.name == f"tau_probe_{name}"]
    return next((s.value for s in found if s.labels == labels), None)


def send(client, paths, **parameters):
    return [client.post("/score", content=p.read_bytes(), params=parameters).json() for p in paths]


def assert_rows_match(client, probe, paths, **options):
    score_pool(probe, paths, "scores.jsonl", **options)
    lines = Path("scores.jsonl").read_text().splitlines()
    for reply, line in zip(send(client, paths), lines, strict=True):
        row = json.loads(line) | {"path": "", "group": None}
        assert list(reply) == [*row, "drift", "fingerprint"]
        schema.Score.model_validate(reply, strict=True)
        for name, value in row.items():
            is_json = value and name in ("prediction_set", "probabilities", "box")
            assert reply[name] == pytest.approx(json.loads(value) if is_json else value, abs=2e-3)


def test_replies_are_the_rows_of_score_and_nothing_is_written(serving, data):
    client = serving(coverage=0.9, max_error=0.2, probabilities=True)
    before, paths = set(Path().rglob("*")), [*files(data.test)[::6], *files(data.novel)[:2]]
    replies = send(client, paths)
    assert set(Path().rglob("*")) == before
    flagged = sum(reply["is_ood"] for reply in replies)
    assert metric(client, "flagged_total") == flagged >= 2
    assert metric(client, "abstained_total") == sum(reply["abstain"] for reply in replies)
    by_class = [metric(client, "class_total", label=name) for name in ("blue", "green", "red")]
    assert sum(by_class) == len(paths) - flagged
    assert metric(client, "request_seconds_count") == metric(client, "images_total") == len(paths)
    checksum = json.loads(Path("probe/probe.json").read_text())["checksum"]
    assert replies[0]["fingerprint"] == client.get("/info").json()["fingerprint"] == checksum[:16]
    probe = Probe.load("probe", precision="fp32", coverage=0.9, max_error=0.2)
    assert_rows_match(client, probe, paths, probabilities=True)


def test_a_form_holds_one_file_and_stays_in_memory(serving, image, monkeypatch):
    client = serving()
    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", None)
    padded = image + bytes(2 << 20)
    reply = client.post("/score", files={"any": padded}, data={"note": "x"})
    assert reply.json() == client.post("/score", content=image).json()
    for form in ({"a": image, "b": image}, {"image": (None, "photo.jpg")}):
        assert "one image as a file" in client.post("/score", files=form).json()["error"]
    for kind in ("multipart/form-data", "multipart/form-data; boundary=x"):
        assert (
            client.post("/score", content=image, headers={"content-type": kind}).status_code == 422
        )


def dicom_of(values, syntax="1.2.840.10008.1.2.1"):
    import pydicom

    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = "1.2.840.10008.5.1.4.1.1.7", "1.2.3"
    dataset.set_pixel_data(values, "MONOCHROME2", 16)
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


@own_weights
@some_strays
def test_deep_images_and_a_probe_with_no_classes(serving, backbone):
    random = np.random.default_rng(0)
    scans = [np.asarray(picture("red", random))[..., 0].astype(np.uint16) * 13 for _ in range(32)]
    probe = Probe.fit(scans[2:], backbone=backbone, precision="fp32")
    probe.save("probe")
    tifffile.imwrite("scan.tif", scans[0])
    Path("scan.dcm").write_bytes(dicom_of(scans[1]))
    client = serving(keep_flagged="kept", keep_share=1)
    assert_rows_match(client, probe, [Path("scan.tif"), Path("scan.dcm")])
    assert sorted(path.suffix for path in Path("kept").iterdir()) == [".dcm", ".tif"]
    deflated = client.post("/score", content=dicom_of(scans[1], "1.2.840.10008.1.2.1.99"))
    assert "deflated" in deflated.json()["error"]


@own_weights
@some_strays
def test_an_inspection_probe_gives_its_box_and_its_map(serving, backbone, data):
    probe = Probe.fit(
        files(data.pool / "red"),
        backbone=backbone,
        scorer="patch-fre",
        image_size=64,
        precision="fp32",
    )
    probe.save("probe")
    spotted = Image.open(files(data.test / "red")[0])
    spotted.paste("white", (30, 4, 44, 16))
    spotted.save("spotted.png")
    client = serving()
    assert_rows_match(client, probe, [Path("spotted.png")])
    (reply,), expected = send(client, [Path("spotted.png")], map=True), probe.score("spotted.png")
    assert reply["box"] == expected.box[0] is not None
    assert np.max(reply["map"]) == pytest.approx(reply["score"])
    assert reply["map_threshold"] == pytest.approx(expected.map.threshold[0])


@own_weights
def test_a_probe_with_no_threshold_claims_nothing(serving, backbone, data):
    with pytest.warns(TauProbeWarning, match="calibration images"):
        Probe.fit(files(data.train)[:6], backbone=backbone, precision="fp32").save("probe")
    with pytest.warns(TauProbeWarning, match="calibration images"):
        client = serving()
    (reply,) = send(client, files(data.novel)[:1], stream="door")
    assert (reply["is_ood"], reply["drift"], metric(client, "drift")) == (None, None, None)


def test_what_cannot_be_served_is_refused_at_the_start(cli, feature_probe, monkeypatch):
    monkeypatch.delenv("TAU_PROBE_TOKEN", raising=False)
    assert "no probe at" in cli("serve --port 0", code=1).err
    feature_probe.save("probe")
    assert "no backbone" in cli("serve --port 0", code=1).err
    # No machine has this address, so nothing would listen even if the check were lost.
    assert "needs a token" in cli("serve --port 0 --host 192.0.2.1", code=1).err
    Path("token").write_text("\n")
    assert "16 or more" in cli("serve --port 0 --token-file token", code=1).err
    assert "outside the probe" in cli("serve --port 0 --keep-flagged probe/x", code=1).err
    assert "--max-queue must" in cli("serve --port 0 --max-queue 0", code=1).err


def png_claiming(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    small = encoded(Image.new("RGB", (1, 1)))
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


def test_bad_requests_never_reach_the_queue(serving, data, image, gate):
    client = serving(max_megabytes=0.1, max_megapixels=1)
    bands = io.BytesIO()
    values = np.zeros((100, 100, 900), np.uint8)
    tifffile.imwrite(bands, values, planarconfig="contig", compression="zlib")
    np.save(array := io.BytesIO(), values[..., :3])
    cases = {
        413: [bytes(100_001), iter([bytes(60_000)] * 2), png_claiming(1001), png_claiming(50_000)],
        422: [b"", str(files(data.test)[0]), b"II*\0damaged", array.getvalue()],
    }
    cases[413].append(bands.getvalue())
    frames = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    cases[422].append(encoded(frames[0], "GIF", save_all=True, append_images=frames[1:]))
    for status, bodies in cases.items():
        for body in bodies:
            reply = client.post("/score", content=body)
            assert (reply.status_code, list(reply.json())) == (status, ["error"])
    for query in ("map=true", "map=perhaps", "stream=a%0Ab", "stream=" + "x" * 101):
        assert client.post(f"/score?{query}", content=image).status_code == 422
    assert gate.batches == []
    assert [metric(client, "requests_total", status=s) for s in ("413", "422")] == [5, 9]


def test_waiting_images_share_a_batch_and_a_full_queue_refuses(serving, image, gate, monkeypatch):
    client, score = serving(max_queue=4), ServedProbe.score
    poison = image + b"poison"

    def fragile(self, images):
        answers = score(self, images)
        assert poison not in images
        return answers

    monkeypatch.setattr(ServedProbe, "score", fragile)
    with ThreadPoolExecutor(6) as pool:
        sent = []
        for body in (image, image, image, image[:200], poison, image):
            sent.append(pool.submit(client.post, "/score", content=body))
            wait_for(lambda: len(gate.batches) + metric(client, "queue") == len(sent))
        refused = client.post("/score", content=image)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        gate.set()
    assert gate.batches[:3] == [1, 1, 4]
    assert [each.result().status_code for each in sent] == [200, 200, 200, 422, 500, 200]
    assert client.post("/score", content=poison).status_code == 500
    assert list(client.get("/health").json()["problems"]) == ["scoring"]
    assert client.post("/score", content=image).status_code == 200
    assert client.get("/health").json()["status"] == "ok"


def test_bodies_together_are_bounded_too(serving, image, gate, monkeypatch):
    monkeypatch.setattr(uploads, "_FULL_BODIES_HELD", 1)
    client = serving(max_megabytes=1.5 * len(image) / 1e6)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(client.post, "/score", content=image)
        wait_for(lambda: gate.batches)
        assert client.post("/score", content=image).status_code == 503
        gate.set()
    assert client.post("/score", content=image).status_code == 200


def test_with_no_token_it_answers_only_local_programs(serving, image):
    client = serving()
    for headers in ({"host": "localhost:8000"}, {"host": "[::1]"}, {}):
        assert client.post("/score", content=image, headers=headers).status_code == 200
    foreign = ("page.test", "127.0.0.1.page.test", "[")
    for headers in (*({"host": name} for name in foreign), {"origin": "http://page.test"}):
        assert client.post("/score", content=image, headers=headers).status_code == 403
        assert client.get("/metrics", headers=headers).status_code == 403
    # The test client opens no socket: this only tells the app where the request arrived.
    outside = TestClient(client.app, "http://192.0.2.1", headers={"host": "localhost"})
    assert outside.get("/info").status_code == 403
    assert serving("http://192.0.2.1", check_access=False).get("/info").status_code == 200


def test_a_token_guards_all_but_the_bare_status(serving, image, monkeypatch):
    monkeypatch.setenv("TAU_PROBE_TOKEN", TOKEN)
    client, right = serving("http://192.0.2.1"), {"authorization": f"Bearer {TOKEN}"}
    for offered in (b"", TOKEN.encode(), f"Bearer {TOKEN[:-1]}".encode(), b"Bearer \xe9"):
        reply = client.post("/score", content=image, headers={"authorization": offered})
        assert reply.status_code == 401
    assert client.post("/score", content=image, headers=right).status_code == 200
    for path in ("/info", "/metrics", "/openapi.json"):
        assert client.get(path).status_code == 401
        assert TOKEN not in client.get(path, headers=right).raise_for_status().text
    assert client.get("/health").json() == {"status": "ok"}
    assert client.get("/health", headers=right).json()["fingerprint"]


def test_drift_rises_and_clears_but_a_named_burst_is_none(serving, data, monkeypatch):
    monkeypatch.setattr(traffic_drift, "MAX_STREAMS", 2)
    client, odd = serving(drift_window=50, stream_interval=3600), 'Tür "3"\\'
    assert not any(reply["drift"] for reply in send(client, files(data.novel), stream=odd))
    for name in "abcd":
        send(client, files(data.test)[:1], stream=name)
    streams = [metric(client, "stream_drift", stream=name) for name in (odd, "a", "b", "(other)")]
    assert (metric(client, "drift"), streams) == (0, [0, 0, None, 0])
    assert send(client, files(data.novel))[-1]["drift"]
    assert (metric(client, "drift"), client.get("/health").json()["drift"]) == (1, True)
    assert not send(client, files(data.pool)[:50])[-1]["drift"]


def test_a_stream_drifts_only_if_it_stays_flagged(probe, monkeypatch):
    drift, now = traffic_drift.TrafficDrift(probe, 200, 10), 0
    monkeypatch.setattr(traffic_drift.time, "monotonic", lambda: now)
    for now in range(0, 2000, 5):  # noqa: B007
        drift.add(0.1, False, "still")
        drift.add(0.02, True, "fogged")
    assert drift.stream_alarms() == {"still": False, "fogged": True}
    now += 4000
    assert drift.stream_alarms() == {}


@uneven_flags
def test_a_mounted_app_swaps_under_load_with_no_lifespan(serving, probe_folder, data, image):
    shutil.copytree(probe_folder, "probe")
    host = FastAPI()
    host.mount("/v1", create_app(precision="fp32"))
    probe, done = Probe.load("probe", precision="fp32").update(data.novel), threading.Event()
    with TestClient(host, "http://localhost/v1") as client, ThreadPoolExecutor(3) as pool:
        assert client.get("/openapi.json").json()["servers"] == [{"url": "/v1"}]
        assert send(client, files(data.novel))[-1]["drift"]
        assert metric(client, "class_total", label="noise") is None

        def load():
            replies = []
            while not done.wait(0.02):
                replies.append(client.post("/score?stream=load", content=image))
            return replies

        loads, saved = [pool.submit(load) for _ in range(3)], []
        try:
            for alpha in (0.1, 0.2, 0.04):
                probe.detector.decide(alpha=alpha)
                probe.save("probe")
                saved.append(probe.revision.checksum[:16])
                wait_for(lambda: client.get("/health").json()["fingerprint"] == saved[-1], None, 30)
        finally:
            done.set()
        assert {reply.status_code for each in loads for reply in each.result()} == {200}
        assert (metric(client, "swaps_total"), metric(client, "drift")) == (3, 0)
        assert metric(client, "class_total", label="noise") == 0
        assert send(client, files(data.novel)[:1])[0]["label"] == "noise"


def test_a_damaged_folder_leaves_the_old_probe_until_it_is_mended(serving, image, feature_probe):
    client = serving()
    first = client.get("/health").json()["fingerprint"]

    def shows(problem):
        wait_for(lambda: problem in str(client.get("/health").json()["problems"]), None, 30)
        assert client.get("/health").json()["status"] == "degraded"
        assert client.post("/score", content=image).json()["fingerprint"] == first

    other = Probe.load("probe", alpha=0.2)
    other.save("other")
    shutil.rmtree("probe")
    shows("no probe at")
    feature_probe.save("probe")
    shows("no backbone")
    state = next(Path("other").glob("state-*"))
    whole = state.read_bytes()
    state.write_bytes(whole[:100])
    shutil.copytree("other", "probe", dirs_exist_ok=True)
    shows("damaged")
    assert metric(client, "reload_failed") == 1
    Path("probe", state.name).write_bytes(whole)  # The manifest does not change.
    wait_for(lambda: client.get("/health").json()["status"] == "ok", None, 30)
    assert client.get("/info").json()["alpha"] == 0.2


@own_weights
def test_a_swap_may_change_how_images_are_read(serving, backbone, data):
    client = serving()
    probe = Probe.fit(data.train, backbone=backbone, image_size=48, precision="fp32")
    probe.save("probe")
    wait_for(lambda: metric(client, "swaps_total"), None, 30)
    assert_rows_match(client, probe, files(data.test)[:2])


def test_the_first_requests_open_nothing(serving, data, monkeypatch):
    monkeypatch.setattr(kept_graph, "MIN_WEIGHTS", 0)
    client = serving(device="cpu")
    assert "ONNX Runtime" in client.get("/info").json()["runtime"]
    monkeypatch.setattr(engines, "open_session", None)
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda path: send(client, [path])[0], files(data.test))
        assert [reply["error"] for reply in replies] == [""] * 30
    assert not Path(".cache").exists()


@contextmanager
def on_loopback(app):
    """Yields the port of a real server, as the test client cannot stall or hang up."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with listening(0) as listener, ThreadPoolExecutor(1) as pool:
        port = listener.getsockname()[1]
        pool.submit(server.run, [listener])
        try:
            yield port
        finally:
            server.should_exit = True


def test_a_client_that_leaves_or_stalls_holds_nothing(serving, image, gate, monkeypatch):
    client = serving()
    with on_loopback(client.app) as port, ExitStack() as stack:
        stack.callback(gate.set)

        def request(length, body):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), 60))
            connection.sendall(
                f"POST /score HTTP/1.1\r\nHost: localhost\r\n{length}\r\n\r\n".encode()
            )
            connection.sendall(body)
            return connection

        sent = []
        for _ in range(3):
            sent.append(request(f"Content-Length: {len(image)}", image))
            wait_for(lambda: len(gate.batches) + metric(client, "queue") == len(sent))
        sent.pop().close()
        wait_for(lambda: metric(client, "queue") == 0, None, 30)
        gate.set()
        assert [each.recv(12)[-3:] for each in sent] == [b"200", b"200"]
        assert gate.batches == [1, 1]
        chunked = b"%x\r\n%s\r\n0\r\n\r\n" % (len(image), image)
        assert request("Transfer-Encoding: chunked", chunked).recv(12)[-3:] == b"200"
        assert request("Content-Length: 99000000", b"").recv(12)[-3:] == b"413"
        monkeypatch.setattr(uploads, "_MAX_SECONDS", 0.05)
        assert request("Content-Length: 9", b"x").recv(12)[-3:] == b"408"


def test_refused_bodies_are_freed_without_the_garbage_collector(serving, image):
    """The command runs the collector rarely, so a body that is caught in a cycle would stay."""
    client = serving(max_megapixels=1)
    bodies = [start + bytes(1 << 20) for start in (b"text", png_claiming(2000), image[:200])]
    gc.disable()
    tracemalloc.start()
    try:
        assert {client.post("/score", content=b).status_code for b in 5 * bodies} == {413, 422}
        assert tracemalloc.get_traced_memory()[0] < 4 << 20
    finally:
        tracemalloc.stop()
        gc.enable()
