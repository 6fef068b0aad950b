"""The HTTP session: it honours the proxy variables and `Retry-After`."""

import asyncio
import time
from email.utils import mktime_tz, parsedate_tz
from typing import Any

MAX_RETRY_AFTER = 120  # seconds that one request waits in all
_MIN_RETRY_AFTER = 1  # so that "0" or a past date cannot make a busy loop
_BUSY_STATUSES = (429, 503)
_CONNECT_SECONDS, _SILENT_SECONDS = 30, 300


async def session(**options: Any) -> Any:
    """For fsspec's `get_client`. `options` hold any that the user's fsspec configuration sets."""
    import aiohttp

    # The default limits a whole request to five minutes, which a streamed archive may exceed.
    timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENT_SECONDS)
    options = {"trust_env": True, "timeout": timeout, "middlewares": (_wait_as_asked,), **options}
    return aiohttp.ClientSession(**options)


async def _wait_as_asked(request: Any, send: Any) -> Any:
    waited = 0.0
    while True:
        response = await send(request)
        wait = retry_after(response)
        if wait is None or waited + wait > MAX_RETRY_AFTER:
            return response
        response.release()
        await asyncio.sleep(wait)
        waited += wait


def retry_after(answer: object) -> float | None:
    """The seconds that a busy server asks for, in a response or the error made from it."""
    if getattr(answer, "status", None) not in _BUSY_STATUSES:
        return None
    headers = getattr(answer, "headers", None) or {}
    asked = headers.get("Retry-After", "").strip()
    if asked.isdecimal():
        return max(float(asked), _MIN_RETRY_AFTER)
    if (until := _timestamp(asked)) is None:
        return None
    now = _timestamp(headers.get("Date", "")) or time.time()  # Its clock may differ from ours.
    return max(until - now, _MIN_RETRY_AFTER)


def _timestamp(date: str) -> float | None:
    try:
        parsed = parsedate_tz(date)
        return mktime_tz(parsed) if parsed else None
    except (ValueError, OverflowError):
        return None
