"""The service as a process of its own."""

from collections.abc import Callable
from typing import Unpack

import uvicorn

from tau_probe.core.arguments import argument
from tau_probe.core.errors import require
from tau_probe.core.files import PathLike
from tau_probe.serve.listener import listening
from .access import TOKEN_VARIABLE, chosen_token, is_loopback
from .factory import create_app
from .settings import ServiceOptions

# Load balancers keep idle connections for 60 s, and lose a request if the server closes one first.
_KEEP_ALIVE_SECONDS = 75
_MAX_STOPPING_SECONDS = 120  # for a client that never reads its reply


def serve(
    probe: PathLike,
    host: str,
    port: int,
    token: str | None,
    ready: Callable[[str], None],
    **options: Unpack[ServiceOptions],
) -> None:
    """Call `ready` with the address. A signal ends it, once the requests in flight are answered."""
    token = chosen_token(token)
    require(
        token or is_loopback(host),
        f"Other machines can reach {host or 'every address'}, so the service needs a token. Set "
        f"{TOKEN_VARIABLE}, or give {argument('token_file')}.",
    )
    # Find out now if the port is taken, but open it only when warm: that is how readiness is told.
    listening(port, host).close()
    config = uvicorn.Config(
        create_app(probe, token=token, **options),
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_MAX_STOPPING_SECONDS,
    )
    with listening(port, host) as listener:
        name = f"[{host}]" if ":" in host else host
        ready(f"http://{name}:{listener.getsockname()[1]}")
        uvicorn.Server(config).run([listener])
