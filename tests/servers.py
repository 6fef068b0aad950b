"""Real servers for tests, on loopback."""

import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def wait_for(condition, process=None, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, "The process ended early."
        assert time.monotonic() < deadline, "Gave up waiting."
        time.sleep(0.02)


def listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(command, port, **environment):
    with open("server.log", "w") as log:
        options = {"stdout": log, "stderr": log, "start_new_session": True}
        process = subprocess.Popen(command, env=os.environ | environment, **options)
    try:
        wait_for(lambda: listening(port), process)
        yield
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def seaweed_s3():
    """SeaweedFS in the working folder. Yields the variables that point a client at it alone."""
    services = ("s3", "master", "volume", "filer")
    names = [f"{service}.port{grpc}" for service in services for grpc in ("", ".grpc")]
    ports = free_ports(len(names))
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-only"}
    keys["AWS_EC2_METADATA_DISABLED"] = "true"
    command = "weed server -s3 -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false"
    options = ["-master.volumeSizeLimitMB=64", "-s3.port.iceberg=0"]
    options += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    with serving([*command.split(), *options], ports[0], **keys):
        yield keys | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}",
            "AWS_DEFAULT_REGION": "us-east-1",
        }


@contextmanager
def web_server(answer):
    """Yields its address. `answer(request)` gives the status, the headers and the body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                if value is not None:
                    self.send_header(name, str(value))
            self.end_headers()
            with suppress(ConnectionError):  # A client may need only the start.
                self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_CONNECT = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def failing_once(content):
    """Yields the URL of an image whose first request is answered with 503."""
    statuses = iter([503])
    with web_server(lambda request: (next(statuses, 200), {}, content)) as address:
        yield f"{address}/image.jpg"
