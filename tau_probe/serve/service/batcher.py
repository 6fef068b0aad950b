"""The queue of images, which are scored in batches of whatever is waiting."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Generic, TypeVar

_WORKERS = 2  # One decodes its batch while the network runs the other's.

Result = TypeVar("Result")


class BusyError(Exception):
    """There is no room for another request."""


class Batcher(Generic[Result]):
    """No batch waits to fill, so a lone image starts at once.

    Args:
        work: Gives a result for each image of a batch.
        batch_size: Gives the most images in one batch.
        max_queue: How many may wait.
    """

    def __init__(
        self,
        work: Callable[[list[bytes]], list[Result]],
        batch_size: Callable[[], int],
        max_queue: int,
    ) -> None:
        self._work, self._batch_size, self._max_queue = work, batch_size, max_queue
        self._waiting: dict[Future[Result], bytes] = {}  # in order of arrival
        self._lock = threading.Lock()
        self._workers = ThreadPoolExecutor(_WORKERS, "tau-probe-score")  # started when needed

    def __len__(self) -> int:
        return len(self._waiting)

    def check_room(self) -> None:
        if len(self) >= self._max_queue:
            raise BusyError

    def submit(self, image: bytes) -> Future[Result]:
        """Cancelling the future takes the image out of the queue."""
        future: Future[Result] = Future()
        future.add_done_callback(self._forget)
        with self._lock:
            self.check_room()
            self._waiting[future] = image
        self._workers.submit(self._take_batch)
        return future

    def _forget(self, future: Future[Result]) -> None:
        with self._lock:
            self._waiting.pop(future, None)

    def _take_batch(self) -> None:
        """It is called once for each image, so it often finds that another call took them all."""
        with self._lock:
            first = list(islice(self._waiting, self._batch_size()))
            taken = [(future, self._waiting.pop(future)) for future in first]
        if wanted := [job for job in taken if job[0].set_running_or_notify_cancel()]:
            self._run(wanted)

    def _run(self, jobs: list[tuple[Future[Result], bytes]]) -> None:
        try:
            results = self._work([image for _, image in jobs])
        except Exception as error:
            if len(jobs) == 1:
                jobs[0][0].set_exception(error)
            else:  # Only the image that is at fault should fail.
                for job in jobs:
                    self._run([job])
        else:
            for (future, _), result in zip(jobs, results, strict=True):
                future.set_result(result)
