"""The page's web server. It answers only this machine's browser, at an address with a token."""

import secrets
import socket
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI, Query, Request, Response
from fastapi.responses import JSONResponse

from tau_probe.core.errors import TauProbeError
from .session import Session, State

_HOSTS = ("127.0.0.1", "localhost")
_MAX_BODY = 1 << 16  # bytes; an answer is a label and a few numbers
_MAX_SIDE = 16384  # pixels; browsers do not draw a larger picture
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def serve(session: Session, listener: socket.socket, ready: Callable[[str], None]) -> None:
    """Call `ready` with the page's address, and answer until interrupted."""
    token = secrets.token_urlsafe(24)
    config = uvicorn.Config(application(session, token), log_level="error", proxy_headers=False)
    ready(f"http://{_HOSTS[0]}:{listener.getsockname()[1]}/{token}/")
    uvicorn.Server(config).run([listener])


def application(session: Session, token: str) -> FastAPI:
    app, base = FastAPI(openapi_url=None), f"/{token}"
    static = {file.name: file for file in files(__package__).joinpath("page").iterdir()}

    @app.middleware("http")
    async def guard(
        request: Request, proceed: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        response = _refusal(request, token) or await proceed(request)
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.exception_handler(TauProbeError)
    def explain(request: Request, error: TauProbeError) -> Response:
        return JSONResponse({"error": str(error).encode(errors="replace").decode()}, 400)

    @app.get(base + "/state")
    def state() -> State:
        return session.state()

    @app.post(base + "/answer")
    def answer(
        image: Annotated[int, Body()],
        label: Annotated[str | None, Body()] = None,
        others: Annotated[list[int] | None, Body()] = None,
        keep: Annotated[bool, Body()] = False,
    ) -> State:
        return session.answer(image, label, others or [], keep)

    @app.post(base + "/relabel")
    def relabel(
        images: Annotated[list[int], Body()], label: Annotated[str | None, Body()] = None
    ) -> State:
        return session.relabel(images, label)

    @app.post(base + "/add-class")
    def add_class(name: Annotated[str, Body(embed=True)]) -> State:
        return session.add_class(name)

    @app.post(base + "/rename-class")
    def rename_class(
        old: Annotated[str, Body()],
        new: Annotated[str, Body()],
        merge: Annotated[bool, Body()] = False,
    ) -> State:
        return session.rename_class(old, new, merge)

    @app.post(base + "/undo")
    def undo(step: Annotated[int, Body(embed=True)]) -> State:
        return session.undo(step)

    @app.post(base + "/go-on")
    def go_on(long_shots: Annotated[bool, Body(embed=True)]) -> State:
        return session.go_on(long_shots)

    @app.get(base + "/gallery")
    def gallery(
        status: str, label: str | None = None, start: Annotated[int, Query(ge=0)] = 0
    ) -> State:
        return session.shelf(status, label, start)

    @app.get(base + "/accuracy")
    def accuracy() -> State | None:
        return session.accuracy()

    @app.get(base + "/look-alikes/{image}")
    def look_alikes(image: int) -> list[int]:
        return session.look_alikes(image)

    @app.get(base + "/image/{image}")
    def picture(image: int, side: Annotated[int, Query(ge=16, le=_MAX_SIDE)] = 1600) -> Response:
        kept = {"Cache-Control": "private, max-age=600"}
        content = session.picture(session.path_of(image), side)
        return Response(content, headers=kept, media_type="image/jpeg")

    @app.get(base + "/{name:path}")
    def page(name: str) -> Response:
        name = name or "index.html"
        kind = _TYPES.get(name.rpartition(".")[2])
        if name not in static or kind is None:
            return Response(status_code=404)
        return Response(static[name].read_bytes(), media_type=kind)

    return app


def _refusal(request: Request, token: str) -> Response | None:
    host, headers = request.headers.get("host", ""), request.headers
    offered = request.scope["path"].removeprefix("/").partition("/")[0]
    # Another site could reach this port through the browser, by DNS rebinding or from its own page.
    if (
        host.partition(":")[0] not in _HOSTS
        or headers.get("origin", f"http://{host}") != f"http://{host}"
        or not secrets.compare_digest(offered.encode(errors="replace"), token.encode())
    ):
        return JSONResponse({"error": "Open the address that `tau-probe label` printed."}, 403)
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > _MAX_BODY:
        return JSONResponse({"error": "The request is too large."}, 413)
    return None
