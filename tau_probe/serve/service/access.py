"""Who may call the service: anyone with its token or, if it has none, this machine's programs."""

import ipaddress
import os
import re
import secrets
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

from tau_probe.core.errors import require

TOKEN_VARIABLE = "TAU_PROBE_TOKEN"
_TOKEN = re.compile(r"[!-~]{16,}")  # too long to guess, and fit for a header


def chosen_token(given: str | None) -> str | None:
    """The given token, or else the environment's. An empty one is refused, as a mistake."""
    token = os.environ.get(TOKEN_VARIABLE) if given is None else given
    if token is None:
        return None
    require(
        _TOKEN.fullmatch(token.strip()),
        "A token is 16 or more ASCII characters with no spaces. Make one with "
        "`openssl rand -hex 24`.",
    )
    return token.strip()


def is_loopback(host: str) -> bool:
    address = _ip_address(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


def check_token(request: Request, token: str) -> None:
    scheme, _, offered = request.headers.get("authorization", "").partition(" ")
    is_right = secrets.compare_digest(offered.strip().encode(), token.encode())
    if scheme.lower() != "bearer" or not is_right:
        raise HTTPException(
            401, "Send the token as `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"}
        )


def check_local(request: Request) -> None:
    """A web page can reach loopback through the browser, directly or by DNS rebinding."""
    # A Unix socket or a test client has no IP address, and no browser can reach either.
    arrived_at = _ip_address((request.scope.get("server") or [""])[0])
    is_local = arrived_at is None or (arrived_at.is_loopback and is_loopback(_host_name(request)))
    own_origin = f"{request.scope['scheme']}://{request.headers.get('host', '')}"
    if not is_local or request.headers.get("origin", own_origin) != own_origin:
        raise HTTPException(
            403,
            "With no token, this service answers only at localhost, and no web page. Start it with "
            f"{TOKEN_VARIABLE} set, or mount it with `check_access=False` behind your own checks.",
        )


def _host_name(request: Request) -> str:
    try:
        return urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return ""


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
