"""Servers as processes on loopback, and a client cheap enough to share their cores. Linux only."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

HOST = "127.0.0.1"


def request(body=b"", path="/score", *, form=False):
    """The bytes of a whole request, made once."""
    kind = "image/jpeg"
    if form:
        kind = "multipart/form-data; boundary=between-the-parts"
        part = b'--between-the-parts\r\nContent-Disposition: form-data; name="image"; filename="a"'
        body = part + b"\r\n\r\n" + body + b"\r\n--between-the-parts--\r\n"
    head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: {HOST}\r\n"
    return f"{head}Content-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


async def exchange(connection, message):
    """The reply's status and body, and the seconds that it took."""
    (reader, writer), started = connection, time.perf_counter()
    writer.write(message)
    head = await reader.readuntil(b"\r\n\r\n")
    body = await reader.readexactly(int(head.lower().split(b"content-length:")[1].split()[0]))
    return int(head.split()[1]), body, time.perf_counter() - started


class Server:
    def __init__(self, process, port):
        self.process, self.port = process, port

    def send(self, messages, clients=1):
        """Each client sends its next request when it has a reply. Replies are in request order."""
        numbered, replies = enumerate(messages), {}

        async def client():
            connection = await asyncio.open_connection(HOST, self.port)
            for number, message in numbered:
                replies[number] = await exchange(connection, message)
            connection[1].close()

        async def every_client():
            await asyncio.gather(*(client() for _ in range(clients)))

        asyncio.run(every_client())
        return [replies[number] for number in sorted(replies)]

    def flood(self, messages, rate):
        """Send at this rate, whether or not replies come."""

        async def every_request():
            idle, started = [], time.perf_counter()

            async def one(number, message):
                await asyncio.sleep(started + number / rate - time.perf_counter())
                connection = idle.pop() if idle else await asyncio.open_connection(HOST, self.port)
                reply = await exchange(connection, message)
                idle.append(connection)
                return reply

            replies = await asyncio.gather(*(one(*each) for each in enumerate(messages)))
            for _, writer in idle:
                writer.close()
            return replies

        return asyncio.run(every_request())

    def answers(self, photos, clients=1):
        replies = self.send([request(photo.read_bytes()) for photo in photos], clients)
        assert {status for status, _, _ in replies} == {200}
        return [json.loads(body) for _, body, _ in replies]

    def get(self, path):
        return json.loads(self.send([request(path=path)])[0][1])

    def megabytes(self):
        pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 2**20

    def cpu_seconds(self):
        """Of all its processes."""
        ticks = 0
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                fields = stat.read_text().rpartition(")")[2].split()
                if int(fields[2]) == self.process.pid:
                    ticks += int(fields[11]) + int(fields[12])
        return ticks / os.sysconf("SC_CLK_TCK")

    def pause(self):
        """An idle server may still poll, which would slow the one that is being timed."""
        os.killpg(self.process.pid, signal.SIGSTOP)

    @contextmanager
    def resumed(self):
        os.killpg(self.process.pid, signal.SIGCONT)
        yield self
        self.pause()


@contextmanager
def running(*command):
    """The command's last word is to be a port. It yields once /health answers, or is not there."""
    with socket.create_server((HOST, 0)) as spare:
        port = spare.getsockname()[1]
    words = [*map(str, command), str(port)]
    with subprocess.Popen(words, start_new_session=True, stdout=subprocess.DEVNULL) as process:
        server = Server(process, port)
        try:
            wait_for(lambda: _is_up(server))
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _is_up(server):
    assert server.process.poll() is None, "The server ended."
    with suppress(ConnectionError):
        return server.send([request(path="/health")])[0][0] in (200, 404)
    return False


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "Gave up waiting."
        time.sleep(0.1)
