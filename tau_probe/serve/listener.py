"""The socket that a web server listens on."""

import socket

from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, brief

LOOPBACK = "127.0.0.1"


def listening(port: int, host: str = LOOPBACK) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise TauProbeError(
            f"Cannot use port {port} of {host}: {brief(error)}. Try another {argument('port')}."
        ) from error
    # Connections inherit this. Without it, a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
