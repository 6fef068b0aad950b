"""Working ahead in threads, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

_MAX_THREADS = 16  # a bound on the decoded images that wait in memory

Job = TypeVar("Job")
Done = TypeVar("Done")


def batched(values: Iterable[Job], size: int) -> Iterator[list[Job]]:
    """Lists of `size` values, like `itertools.batched`, which Python 3.11 lacks."""
    remaining = iter(values)
    while batch := list(islice(remaining, size)):
        yield batch


def ordered_map(work: Callable[[Job], Done], jobs: Iterator[Job]) -> Iterator[Done]:
    """Like Executor.map, but only a few jobs ahead, so memory does not grow with the pool."""
    first = list(islice(jobs, 2))
    if len(first) < 2:  # A service's single request should not pay for threads.
        yield from map(work, first)
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(_MAX_THREADS, cores or 1)
    pending: deque[Future[Done]] = deque()
    pool = ThreadPoolExecutor(threads, "tau-probe-decode")
    try:
        for job in chain(first, jobs):
            pending.append(pool.submit(work, job))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def one_behind(started: Iterable[Job]) -> Iterator[Job]:
    """Yield each value only after the next is made, so that the next job is already running."""
    waiting: deque[Job] = deque()
    for job in started:
        waiting.append(job)
        if len(waiting) > 1:
            yield waiting.popleft()
    yield from waiting
