"""Threads that load samples side by side, in a worker or in the trainer."""

import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import torch

from unstall._errors import Raised
from unstall._transport.device import cuda
from unstall._transport.status import AT_ONCE, BATCH, IDLE, POSITION, TASK
from unstall._worker.fetching import fetch


class Preload:
    """The samples of some batches. With `at_once`, each batch is one call of ``__getitems__``."""

    def __init__(
        self, batches: list[Any], at_once: bool, finished: Callable[["Preload"], object], task: int = 0
    ) -> None:
        self.task, self.finished = task, finished
        self.calls = [
            (batch, place, key)
            for batch, keys in enumerate(batches)
            for place, key in ([(AT_ONCE, keys)] if at_once else enumerate(keys))
        ]
        self.results: list[list[Any]] = [[None] * (1 if at_once else len(keys)) for keys in batches]
        self.seconds: list[float] = []
        self.gpu = cuda.current_index()  # that of the thread that would otherwise load them
        self.cancelled = False
        self.done = itertools.count(1)


class Threads:
    """They are daemons, so that a sample that hangs cannot keep the process from ending. They end with this object."""

    def __init__(
        self, dataset: Any, thread_statuses: Sequence[Any], hungry: Callable[[], object] = lambda: None
    ) -> None:
        """`hungry` is called whenever a thread has taken the last call that was waiting."""
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.close = weakref.finalize(self, _stop, self._calls, len(thread_statuses))
        starting = threading.Lock()
        for thread_status in thread_statuses:
            arguments = dataset, self._calls, thread_status, hungry, starting
            threading.Thread(target=_work, args=arguments, name="unstall-loader", daemon=True).start()

    def submit(self, preload: Preload) -> None:
        for call in preload.calls:
            self._calls.put((preload, *call))
        if not preload.calls:
            preload.finished(preload)

    def has_backlog(self) -> bool:
        return not self._calls.empty()


def _stop(calls: "queue.SimpleQueue[Any]", threads: int) -> None:
    try:
        while True:
            calls.get_nowait()
    except queue.Empty:
        for _ in range(threads):
            calls.put(None)


def _work(
    dataset: Any,
    calls: "queue.SimpleQueue[Any]",
    thread_status: Any,
    hungry: Callable[[], object],
    starting: threading.Lock,
) -> None:
    with starting:  # in a forked process, torch fails if several threads make their first call at once
        torch.get_num_threads()
    while (call := calls.get()) is not None:
        if calls.empty():
            hungry()
        _call(dataset, thread_status, *call)
        del call  # or an idle thread would keep a batch's samples


def _call(dataset: Any, thread_status: Any, preload: Preload, batch: int, place: int, key: Any) -> None:
    if preload.cancelled:
        return
    thread_status[TASK], thread_status[BATCH], thread_status[POSITION], start = (
        preload.task,
        batch,
        place,
        perf_counter(),
    )
    try:
        cuda.select(preload.gpu)
        result = fetch.load_at_once(dataset, key) if place == AT_ONCE else fetch.load_sample(dataset, key)
    except BaseException as error:
        result = Raised(error)
    thread_status[POSITION] = IDLE
    preload.results[batch][max(place, 0)] = result
    preload.seconds.append(perf_counter() - start)
    if next(preload.done) == len(preload.calls):
        preload.finished(preload)
