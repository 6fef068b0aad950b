"""Real sockets and processes: the tutorial's loop, clients that misbehave, and the ONNX example."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
from samples import COMMAND, encoded, files, picture
from servers import free_ports, listening, serving, wait_for

from tau_probe import export

ROOT = Path(__file__).parents[2]


@contextmanager
def started(words):
    """Yields the process and a client, once the command has printed its address."""
    environment = {k: v for k, v in os.environ.items() if k != "TAU_PROBE_TOKEN"}
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            address = process.stdout.readline().strip()
            with httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
                yield process, client
        finally:
            process.kill()


def begun(client, content, sent):
    """A connection that has sent the first bytes of a request's body."""
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), 60)
    head = f"POST /score HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content[:sent])
    return connection


def label_the_first_group(words, name):
    with started([*COMMAND, *words, "--no-open"]) as (_, page):
        question = page.get("state").json()["question"]
        answer = {"image": question["image"], "label": name, "others": question["members"]}
        page.post("answer", json=answer).raise_for_status()


def test_the_tutorials_loop_and_then_a_stop_in_mid_request(cli, probe_folder, data):
    step = (ROOT / "docs/tutorial.md").read_text().partition("## 4.")[2]
    typed = [shlex.split(line) for line in re.findall(r"^(?:\$ )?tau-probe (.*)", step, re.M)]
    assert [words[0] for words in typed] == ["serve", "diagnose", "label", "update"]
    serve, diagnose, label, update = typed
    shutil.copytree(probe_folder, "probe")
    unseen = encoded(picture("noise", np.random.default_rng(0)))
    with started([*COMMAND, *serve, "--port", "0"]) as (process, client):
        for path in [*files(data.test), *files(data.novel)]:
            client.post("/score", content=path.read_bytes()).raise_for_status()
        assert client.get("/health").json()["drift"]
        wait_for(lambda: len(list(Path("kept").glob("[!.]*"))) >= 20, process)
        assert "New: group 1 (20 images" in cli(shlex.join(diagnose)).err
        label_the_first_group(label, "static")
        cli(shlex.join(update))
        wait_for(lambda: "static" in client.get("/info").json()["classes"], process)
        reply = client.post("/score", content=unseen).json()
        assert (reply["label"], reply["drift"]) == ("static", False)

        begun(client, unseen, 100).close()
        wait_for(lambda: 'status="499"} 1' in client.get("/metrics").text, process)
        with begun(client, unseen, 100) as connection:
            client.get("/health")  # By now the server has read the request's start.
            process.send_signal(signal.SIGTERM)
            wait_for(lambda: not listening(client.base_url.port))
            connection.sendall(unseen[100:])
            head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
        assert (head.split()[1], json.loads(body)["label"]) == (b"200", "static")
        assert process.wait(60) == 0


def test_the_onnx_example_needs_no_torch(probe, data):
    export(probe, "probe.onnx", check=files(data.test)[:1])
    (port,) = free_ports(1)
    script = f"""
import sys
sys.modules.update(torch=None, tau_probe=None)  # Importing either now fails.
import uvicorn
sys.path.append({str(ROOT / "examples")!r})
uvicorn.run("onnx_service:create_app", factory=True, port={port})
"""
    paths = [*files(data.test)[::10], files(data.novel)[0]]
    expected = probe.score(paths)
    with (
        serving([sys.executable, "-B", "-c", script], port),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        client.headers["content-type"] = "image/png"
        replies = [client.post("/score", content=path.read_bytes()).json() for path in paths]
        assert client.post("/score", content=b"text").status_code == 422
    assert [reply["label"] for reply in replies] == expected.label
    assert [reply["is_ood"] for reply in replies] == expected.is_ood.tolist()
    assert [reply["score"] for reply in replies] == pytest.approx(
        expected.score, rel=0.01, abs=0.05
    )
