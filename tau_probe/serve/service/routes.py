"""The service's FastAPI app: its four routes, and who may call them."""

import asyncio
import json
import logging
import time
import traceback
import weakref
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client.exposition import choose_encoder
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from . import schema
from .batcher import BusyError
from .service import Service

_CLIENT_GONE = 499  # nginx's status for it; it shows only in the metrics

log = logging.getLogger("tau_probe.serve")


def application(service: Service, check_access: Callable[[Request], None]) -> FastAPI:
    """Starlette runs no lifespan for a mounted app, so nothing here depends on one."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        service.probe.watch()
        yield
        await asyncio.to_thread(service.probe.stop)

    def admit(request: Request) -> None:
        service.probe.watch()
        check_access(request)

    # FastAPI's own routes for the schema would skip `admit`, and its pages load from a CDN.
    app = FastAPI(title="tau-probe", version="1", openapi_url=None, lifespan=lifespan)
    weakref.finalize(app, service.probe.stop)  # at exit, or when the app is dropped

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        return _refusal(error)

    @app.exception_handler(RequestValidationError)
    async def refuse_parameter(request: Request, error: RequestValidationError) -> Response:
        service.metrics.requests.labels(422).inc()
        first = error.errors()[0]
        return _json({"error": f"`{first['loc'][-1]}`: {first['msg']}."}, 422)

    body = {"requestBody": schema.IMAGE_BODY}

    @app.post("/score", responses=schema.SCORE_REPLIES, openapi_extra=body)
    async def score(
        request: Request,
        stream: Annotated[str | None, Query(description="A camera, or a like source.")] = None,
        with_map: Annotated[bool, Query(alias="map", description="Add the heat map.")] = False,
    ) -> Response:
        """Say how unfamiliar one image is."""
        started = time.perf_counter()
        try:
            admit(request)
            reply, write = await service.score(request, stream, with_map)
            response = _json(reply)
            # The reply does not wait for the disk. A server that is stopping waits for this task.
            response.background = BackgroundTask(_finish, write) if write else None
            service.metrics.seconds.observe(time.perf_counter() - started)
        except Exception as error:
            response = _refusal(error)
            # The frames hold the body, and a cycle through the error would keep it in memory.
            traceback.clear_frames(error.__traceback__)
        service.metrics.requests.labels(response.status_code).inc()
        return response

    @app.get("/health", responses={200: {"model": schema.Health}})
    async def health(request: Request) -> Response:
        """It is 200 even when degraded, as a restart would lose the probe that still works."""
        try:
            admit(request)
        except HTTPException:  # A load balancer has no token.
            return _json({"status": service.health()["status"]})
        return _json(service.health())

    @app.get("/info")
    async def info(request: Request) -> Response:
        """What `tau-probe info --json` prints, the fingerprint, and the service's settings."""
        admit(request)
        return _json(service.info())

    @app.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        """For Prometheus."""
        admit(request)
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), headers={"Content-Type": content_type})

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi(request: Request) -> Response:
        admit(request)
        return _json(app.openapi() | {"servers": [{"url": request.scope.get("root_path") or "/"}]})

    service.probe.watch()
    return app


async def _finish(write: Future[None]) -> None:
    await asyncio.wrap_future(write)


def _refusal(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, BusyError):
        return _json({"error": "The service is busy. Try again."}, 503, {"Retry-After": "1"})
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_CLIENT_GONE)
    log.error("Scoring failed.", exc_info=error)
    return _json({"error": "Scoring failed. The service's log says why."}, 500)


def _json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Starlette's JSONResponse fails on a file name that is not UTF-8. This escapes it."""
    return Response(json.dumps(value), status, headers, "application/json")
