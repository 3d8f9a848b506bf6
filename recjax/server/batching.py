"""Scores the requests that are waiting as one batch, in which a bad one fails alone."""

import asyncio
import collections
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from recjax.errors import InputError
from recjax.server.search import Search
from recjax.serving import addresses
from recjax.serving.folder import Function
from recjax.serving.version import Version

_THREADS = 4
# A batch that takes longer, as one does that waits for a store, no longer holds up the next.
_PATIENCE_S = 0.05

Outputs = dict[str, np.ndarray]


class Job(NamedTuple):
    """One request, with the version that it began with."""

    version: Version
    signature: Function
    encoded: bool
    rows: list[dict[str, Any]]
    context: dict[str, Any] | None
    search: Search | None = None


class Batcher:
    """Starts a batch as soon as the last has ended, so a lone request waits for nothing.

    Args:
        max_rows: A batch takes further requests up to this many rows. With 0, each goes alone.
        on_batch: Is told the rows of each batch.
    """

    def __init__(self, max_rows: int, on_batch: Callable[[int], None]) -> None:
        self._max_rows, self._on_batch = max_rows, on_batch
        self._waiting: collections.deque[tuple[Job, asyncio.Future[Outputs]]] = collections.deque()
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="recjax-score")
        self._running: set[asyncio.Future] = set()
        self._timer: asyncio.TimerHandle | None = None

    def score(self, job: Job) -> asyncio.Future[Outputs]:
        """Returns the future of a request's outputs. Call it on the event loop."""
        loop = asyncio.get_running_loop()
        self._waiting.append((job, answer := loop.create_future()))
        if self._timer is None and len(self._waiting) == 1:
            loop.call_soon(self._start)  # Requests that have come together are then all here.
        return answer

    def _start(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        if not self._waiting or len(self._running) == _THREADS:
            return
        taken = [self._waiting.popleft()]
        first, num_rows = taken[0][0], len(taken[0][0].rows)
        while self._waiting and self._max_rows:
            job = self._waiting[0][0]
            if job[:3] != first[:3] or num_rows + len(job.rows) > self._max_rows:
                break
            taken.append(self._waiting.popleft())
            num_rows += len(job.rows)
        self._on_batch(num_rows)
        loop = asyncio.get_running_loop()
        running = loop.run_in_executor(self._threads, score_together, [job for job, _ in taken])
        self._running.add(running)
        self._timer = timer = loop.call_later(_PATIENCE_S, self._start)

        def finish(_: object) -> None:
            self._running.remove(running)
            results = [error] * len(taken) if (error := running.exception()) else running.result()
            for (_, answer), result in zip(taken, results, strict=True):
                if answer.cancelled():
                    continue
                if isinstance(result, BaseException):
                    answer.set_exception(result)
                else:
                    answer.set_result(result)
            if self._timer in (timer, None):
                self._start()

        running.add_done_callback(finish)


def score_together(jobs: Sequence[Job]) -> list[Outputs | Exception]:
    """Returns each request's outputs or its error. They share a version and a signature.

    Each is parsed by itself, so that no value is read differently for its neighbours' sake.
    """
    try:
        return _together(jobs)
    except OSError as error:  # The store's. Asking again would multiply its timeout.
        return [error] * len(jobs)
    except Exception as error:
        if len(jobs) == 1:
            return [error]
    half = len(jobs) // 2
    return score_together(jobs[:half]) + score_together(jobs[half:])


def _together(jobs: Sequence[Job]) -> list[Outputs | Exception]:
    version, signature, encoded = jobs[0][:3]
    reader = version.encoder.reader(signature, encoded)
    read = ((i, reader.plain.read(job.rows)) for i, job in enumerate(jobs) if not job.context)
    plain = {i: rows for i, rows in read if rows}
    block = reader.plain.block(list(itertools.chain(*plain.values()))) if plain else None
    order, parts = ([], []) if block is None else (list(plain), [reader.addressed(block)])
    results: dict[int, Outputs | Exception] = {}
    for i in sorted(set(range(len(jobs))).difference(order)):
        try:
            parts.append(reader.read(jobs[i].rows, jobs[i].context))
            order.append(i)
        except InputError as error:
            results[i] = error
    if parts:
        outputs, end = version.score_all([addresses.concatenate(parts)], signature), 0
        for i in order:
            rows = slice(end, end := end + len(jobs[i].rows))
            own, search = {name: values[rows] for name, values in outputs.items()}, jobs[i].search
            results[i] = search.run(version, own) if search else own
    return [results[i] for i in range(len(jobs))]
