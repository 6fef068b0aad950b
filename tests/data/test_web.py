"""Web servers as they come: with no ranges, behind a proxy, or busy. All are on loopback."""

import io
import os
import random
import re
import tarfile
import time
import zipfile
from email.utils import formatdate
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from servers import web_server

from tau_probe.data import remote, web
from tau_probe.data.containers import base
from tau_probe.data.sources import Source

# Together they exceed the 5 MiB that fsspec reads at a time.
CONTENTS = [random.Random(number).randbytes(100_000) for number in range(60)]


@pytest.fixture(autouse=True)
def _plain_settings(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    for module in (remote, base):
        monkeypatch.setattr(module, "RETRY_WAITS", (0, 0))


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the session asks to sleep for, which it then does not."""
    asked = []

    async def sleep(seconds):
        asked.append(seconds)

    monkeypatch.setattr(web, "asyncio", SimpleNamespace(sleep=sleep))
    return asked


def archive(name, contents=CONTENTS):
    file = io.BytesIO()
    if name.endswith(".parquet"):
        pq.write_table(pa.table({"image": contents}), file)
    elif name.endswith(".zip"):
        with zipfile.ZipFile(file, "w") as packed:
            for number, content in enumerate(contents):
                packed.writestr(f"{number}.png", content)
    elif name.endswith(".png"):
        file.write(contents[0])
    else:
        with tarfile.open(fileobj=file, mode="w") as packed:
            for number, content in enumerate(contents):
                header = tarfile.TarInfo(f"{number}.png")
                header.size = len(content)
                packed.addfile(header, io.BytesIO(content))
    return file.getvalue()


def read(url):
    return [item.error or item.content for item in Source(url, labelled=False).stream()]


@pytest.mark.parametrize("name", ["a.tar", "a.zip", "a.parquet"])
@pytest.mark.parametrize(
    "headers", [{}, {"Accept-Ranges": "none"}, {"Content-Length": None}], ids=str
)
def test_an_archive_on_a_server_with_no_ranges(name, headers):
    content = archive(name)
    with web_server(lambda request: (200, headers, content)) as address:
        assert read(f"{address}/{name}") == CONTENTS


def test_a_zip_is_read_by_ranges_where_there_are_any():
    content, ranges = archive("a.zip"), []

    def answer(request):
        if request.command == "HEAD":
            return 200, {}, content
        ranges.append(request.headers["Range"])
        first, last = map(int, re.findall(r"\d+", ranges[-1]))
        return 206, {}, content[first : last + 1]

    with web_server(answer) as address:
        assert read(f"{address}/a.zip") == CONTENTS
    assert all(ranges)


def test_a_tar_whose_connection_keeps_dropping_is_read_whole():
    content = archive("a.tar")
    ends = iter(range(1_000_000, 8_000_000, 1_000_000))
    with web_server(lambda _: (200, {"Content-Length": len(content)}, content[: next(ends)])) as at:
        assert read(f"{at}/a.tar") == CONTENTS
    with web_server(lambda _: (200, {"Content-Length": len(content)}, content[:1000])) as at:
        assert "cannot read the archive to its end" in read(f"{at}/a.tar")[-1]


@pytest.mark.parametrize("name", ["a.png", "a.tar"])
def test_the_proxy_variables(name, monkeypatch):
    asked = []

    def proxy(request):
        asked.append((request.command, request.path))
        return 403 if request.command == "CONNECT" else 200, {}, archive(name, [b"by proxy"])

    with (
        web_server(proxy) as proxy_address,
        web_server(lambda request: (200, {}, archive(name, [b"direct"]))) as address,
    ):
        url = f"{address}/{name}"
        monkeypatch.setenv("HTTPS_PROXY", proxy_address)
        assert read(url) == [b"direct"]
        assert "HTTP 403" in read(url.replace("http:", "https:"))[0]
        monkeypatch.setenv("HTTP_PROXY", proxy_address)
        assert read(url) == [b"by proxy"]
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert read(url) == [b"direct"]
    assert asked == [("CONNECT", address.removeprefix("http://")), ("GET", url)]


@pytest.mark.parametrize("name", ["a.png", "a.tar", "a.zip"])
@pytest.mark.parametrize(("status", "as_date"), [(429, False), (503, True)])
def test_a_busy_server_is_waited_for(name, status, as_date, waits):
    def answer(request):
        if len(waits) < 5:
            asked = formatdate(time.time() + 20, usegmt=True) if as_date else 20
            return status, {"Retry-After": asked}, b"busy"
        return 200, {}, archive(name, [b"image"])

    with web_server(answer) as address:
        assert read(f"{address}/{name}") == [b"image"]
    assert waits == pytest.approx([20] * 5, abs=1)


@pytest.mark.parametrize(
    ("asked", "expected", "requests"),
    [("50", [50, 50], 3), ("86400", [], 1), ("0", [1] * 120, 121), ("soon", [], 3)],
)
def test_the_wait_is_bounded(asked, expected, requests, waits):
    seen = []
    with web_server(lambda request: seen.append(1) or (429, {"Retry-After": asked}, b"")) as at:
        (error,) = read(f"{at}/a.png")
    assert (waits, len(seen)) == (expected, requests)
    assert error.endswith("HTTP 429" if asked == "soon" else "busy for over 120 seconds)")


def test_a_zip_is_retried_after_a_server_error_and_not_called_missing():
    statuses = iter([500, 500])
    with web_server(lambda _: (next(statuses, 200), {}, archive("a.zip", [b"image"]))) as address:
        assert read(f"{address}/a.zip") == [b"image"]
    with web_server(lambda request: (404, {}, b"")) as address:
        assert read(f"{address}/a.zip")[0].endswith("HTTP 404")
