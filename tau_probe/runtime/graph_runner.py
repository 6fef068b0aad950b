"""Running batches through an ONNX graph that takes one image at a time."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from tau_probe.backbones.network import Wanted
from tau_probe.core.errors import TauProbeError, brief
from .engines import Engine, Session
from .forks import abandon
from .runner import Pending, Runner


class GraphRunner(Runner):
    """Runs each image alone, so its outputs do not depend on the rest of its batch.

    Args:
        engine: What runs the graph.
        open_session: Takes the number of images to run at once, and the threads for each.
        remedy: What the user can do if the engine fails.
    """

    def __init__(
        self, engine: Engine, open_session: Callable[[int, int], Session], remedy: str
    ) -> None:
        self._engine = engine
        self._open_session = open_session
        self._remedy = remedy
        self._cores = torch.get_num_threads()
        self._sessions: dict[int, Session] = {}  # by the number of images at once
        self._threads: ThreadPoolExecutor | None = None
        self._lock = threading.Lock()
        _runners.add(self)

    def start_afresh(self) -> None:
        """In a forked child, which lacks the threads of the parent's sessions and pool."""
        abandon(self._sessions)
        self._sessions, self._threads, self._lock = {}, None, threading.Lock()

    def images_at_once(self, batch_size: int) -> int:
        """One image for each core if there are enough, so cores do not wait at every layer."""
        return self._cores if batch_size >= self._cores else 1

    def start(self, pixels: Tensor, wanted: Wanted = None) -> Pending:
        images = [image[None] for image in pixels.numpy()]
        at_once = self.images_at_once(len(images))
        session = self._session(at_once)
        if at_once == 1:
            return partial(self._collect, map(session, images))
        return partial(self._collect, self._pool().map(session, images))

    def _session(self, at_once: int) -> Session:
        with self._lock, self._engine_errors():
            if at_once not in self._sessions:
                self._sessions[at_once] = self._open_session(at_once, self._cores // at_once)
            return self._sessions[at_once]

    def _pool(self) -> ThreadPoolExecutor:
        """All batches share it, so a core that ends its part of one goes on to the next."""
        with self._lock:
            if self._threads is None:
                # A second caller for each core keeps an engine's queue from running empty.
                threads = 2 * self._cores if self._engine.has_queue else self._cores
                self._threads = ThreadPoolExecutor(threads, "tau-probe-graph")
            return self._threads

    def _collect(self, results: Iterable[dict[str, np.ndarray]]) -> dict[str, Tensor]:
        with self._engine_errors():
            rows = list(results)
        return {
            name: torch.from_numpy(np.concatenate([row[name] for row in rows])) for name in rows[0]
        }

    @contextmanager
    def _engine_errors(self) -> Iterator[None]:
        try:
            yield
        except TauProbeError:
            raise
        except Exception as error:  # The engines' errors share no other type.
            raise TauProbeError(
                f"{self._engine.title} cannot run the backbone's graph ({brief(error)}). "
                f"{self._remedy}"
            ) from error


_runners = WeakSet[GraphRunner]()


def _after_fork() -> None:
    for runner in _runners:
        runner.start_afresh()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_after_fork)
