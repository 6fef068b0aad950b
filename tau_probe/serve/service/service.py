"""A request's way from its image to its reply, and the state of the whole service."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from tau_probe.core.arguments import argument
from tau_probe.core.errors import brief, require
from tau_probe.core.files import expanded
from tau_probe.detect.patches.maps import no_maps_message
from tau_probe.probe.probe import Probe
from .batcher import Batcher
from .image_header import check_header, unusable
from .kept_folder import KeptFolder
from .metrics import Metrics
from .served_probe import Answer
from .settings import ServiceSettings
from .uploads import Uploads
from .watched_probe import WatchedProbe

_LONGEST_STREAM_NAME = 100  # characters; a round number


class Service:
    """It is warm once it is made."""

    def __init__(
        self, folder: Path, load: Callable[[Path], Probe], settings: ServiceSettings
    ) -> None:
        self._settings = settings
        self._kept = _kept_folder(settings, folder)  # A mistake in it is found before the load.
        self.probe = WatchedProbe(folder, load, settings)
        self._uploads = Uploads(settings.max_megabytes)
        self._batcher = Batcher(
            self._score_batch, lambda: self.probe.current.batch_size, settings.max_queue
        )
        self.metrics = Metrics(self.probe, self._batcher, self._kept)
        self._failure = ""  # of the latest batch

    async def score(
        self, request: Request, stream: str | None, with_map: bool
    ) -> tuple[dict[str, Any], Future[None] | None]:
        """The reply, and the write of its image if that is being kept."""
        _check_stream_name(stream or "")
        if with_map and not self.probe.current.probe.detector.model.locates:
            raise HTTPException(422, no_maps_message())
        self._batcher.check_room()  # An overloaded service should not spend time on the body.
        async with self._uploads.image_of(request) as image:
            await asyncio.to_thread(check_header, image, self._settings.max_megapixels)
            answer = await _unless_disconnected(self._batcher.submit(image), request)
        row, served = answer.row, answer.served
        if row["error"]:
            raise unusable(row["error"])
        self.metrics.count(answer)
        drift = served.drift.add(row["p_value"], row["is_ood"], stream)
        reply = row | {"drift": drift, "fingerprint": served.fingerprint}
        if with_map and answer.heat is not None:
            reply |= {"map": answer.heat.grid.tolist(), "map_threshold": answer.heat.threshold}
        return reply, self._kept.offer(image, bool(row["is_ood"])) if self._kept else None

    def _score_batch(self, images: list[bytes]) -> list[Answer]:
        self.metrics.batch_size.observe(len(images))
        try:
            answers = self.probe.current.score(images)
        except Exception as error:
            self._failure = brief(error)
            raise
        self._failure = ""
        return answers

    def health(self) -> dict[str, Any]:
        served = self.probe.current
        problems = {
            "probe": self.probe.problem,
            "scoring": self._failure,
            "keep_flagged": self._kept.problem if self._kept else "",
        }
        return {
            "status": "degraded" if any(problems.values()) else "ok",
            "fingerprint": served.fingerprint,
            "drift": served.drift.alarm,
            "problems": {part: problem for part, problem in problems.items() if problem},
        }

    def info(self) -> dict[str, Any]:
        served, settings = self.probe.current, asdict(self._settings)
        return served.probe.info() | {
            "fingerprint": served.fingerprint,
            "runtime": served.runtime(),
            "service": settings | {"keep_flagged": self._kept is not None},
        }


async def _unless_disconnected(job: Future[Answer], request: Request) -> Answer:
    """An image whose client has gone leaves the queue."""
    answer = asyncio.wrap_future(job)
    gone = asyncio.ensure_future(request.receive())  # After the body, only a disconnect can come.
    try:
        either: list[asyncio.Future[Any]] = [answer, gone]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return answer.result()
    finally:
        gone.cancel()
        answer.cancel()


def _check_stream_name(name: str) -> None:
    if len(name) > _LONGEST_STREAM_NAME or not name.isprintable():
        raise HTTPException(
            422, f"A stream's name is at most {_LONGEST_STREAM_NAME} printable characters."
        )


def _kept_folder(settings: ServiceSettings, probe_folder: Path) -> KeptFolder | None:
    if settings.keep_flagged is None:
        return None
    folder = expanded(settings.keep_flagged).absolute()
    require(
        not folder.resolve().is_relative_to(probe_folder.resolve()),
        f"{argument('keep_flagged')} must be outside the probe's folder.",
    )
    return KeptFolder(folder, settings.keep_share, settings.keep_megabytes)
