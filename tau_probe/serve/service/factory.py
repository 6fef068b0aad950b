"""`create_app`. It imports without the `serve` extra, so that it can say what is missing."""

from collections.abc import Iterable
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from tau_probe.core.errors import import_extra, require
from tau_probe.core.files import PathLike, expanded
from tau_probe.detect.scorers import Scorer
from tau_probe.probe.probe import Probe
from .settings import ServiceOptions, ServiceSettings

if TYPE_CHECKING:
    from fastapi import FastAPI


def require_serve_extra() -> None:
    for module in ("fastapi", "uvicorn", "prometheus_client", "python_multipart"):
        import_extra(module, "serve", "The service")


def create_app(
    probe: PathLike = "probe",
    *,
    token: str | None = None,
    check_access: bool = True,
    scorers: Iterable[type[Scorer]] = (),
    **options: Unpack[ServiceOptions],
) -> "FastAPI":
    """The app of `tau-probe serve`, to run or to mount. It is warm when this returns.

    Args:
        probe: The probe's folder. The app follows it as it changes.
        token: What callers must send as a bearer token. The default is `TAU_PROBE_TOKEN`. With
            none, only requests to localhost are answered.
        check_access: False answers everyone, for a host whose own middleware checks callers.
        scorers: Classes of your own that the probe holds, unless they are registered.
        **options: How to run the probe, the limits, and what to keep.

    Returns:
        A FastAPI app with `/score`, `/health`, `/info`, `/metrics` and `/openapi.json`.

    Examples:
        >>> from fastapi import FastAPI
        >>> from fastapi.testclient import TestClient
        >>> probe.save("probe")
        >>> host = FastAPI()
        >>> host.mount("/probe", create_app("probe"))
        >>> with open("test/red/r000.png", "rb") as image:
        ...     TestClient(host).post("/probe/score", content=image.read()).json()["label"]
        'red'
    """
    require_serve_extra()
    from . import access
    from .routes import application
    from .service import Service

    require(check_access or token is None, "With `check_access=False`, no token is asked for.")
    token = access.chosen_token(token) if check_access else None
    own = {each.name for each in fields(ServiceSettings)}
    for_service: dict[str, Any] = {k: v for k, v in options.items() if k in own}
    for_probe: dict[str, Any] = {k: v for k, v in options.items() if k not in own}
    load = partial(Probe.load, scorers=list(scorers), **for_probe)
    service = Service(expanded(probe).absolute(), load, ServiceSettings(**for_service))
    if token is not None:
        return application(service, partial(access.check_token, token=token))
    return application(service, access.check_local if check_access else lambda request: None)
