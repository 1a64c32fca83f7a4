"""Threads that load samples side by side, in a worker or in the main process."""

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
from unstall._worker.fetching.thread_attributes import begin_loading_thread
from unstall._worker.fetching.thread_guard import ThreadGuard


class Preload:
    """The calls of the dataset that threads are to make for some batches, and the results of those calls.

    Whoever submits it owns it, until the batches have been collated or it is cancelled.
    """

    def __init__(
        self, batches: list[Any], at_once: bool, finished: Callable[["Preload"], object], task_id: int = 0
    ) -> None:
        """`batches` has the keys of each batch. With `at_once`, each batch is one call of ``__getitems__``.

        `finished` is called once every result is in, by the thread that made the last call.
        """
        self.task_id = task_id
        self.finished = finished
        # For each call: the position of its batch, its position in that batch, and its key or keys.
        self.calls: list[tuple[int, int, Any]] = []
        # For each batch, the result of each call. One that failed is a `Raised`.
        self.results: list[list[Any]] = []
        for batch, keys in enumerate(batches):
            if at_once:
                self.calls.append((batch, AT_ONCE, keys))
                self.results.append([None])
            else:
                self.calls += [(batch, position, key) for position, key in enumerate(keys)]
                self.results.append([None] * len(keys))
        self.seconds: list[float] = []  # of each call that has ended
        self.gpu = cuda.current_index()  # that of the thread that would otherwise load them
        self.cancelled = False  # set it to have the threads pass over the calls that have not begun
        self.ended_calls = itertools.count(1)  # threads can advance this without a lock


class LoadingThreads:
    """A set of loading threads that take calls from one queue. They end when it is closed, or dropped by its owner.

    They are daemons, so that a sample that hangs cannot keep the process from ending.
    """

    def __init__(
        self,
        dataset: Any,
        guard: ThreadGuard,
        thread_statuses: Sequence[Any],
        on_queue_empty: Callable[[], object] = lambda: None,
    ) -> None:
        """Start a thread for each status. `on_queue_empty` is called whenever one takes the last waiting call."""
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.close = weakref.finalize(self, _stop_threads, self._calls, len(thread_statuses))
        start_lock = threading.Lock()
        for thread_status in thread_statuses:
            # A thread must not refer to this object, or the finalizer would never run.
            arguments = dataset, guard, self._calls, thread_status, on_queue_empty, start_lock
            threading.Thread(target=_run_thread, args=arguments, name="unstall-loader", daemon=True).start()

    def submit(self, preload: Preload) -> None:
        """Queue the calls of a preload. One that has no calls is finished at once."""
        for call in preload.calls:
            self._calls.put((preload, *call))
        if not preload.calls:
            preload.finished(preload)

    def has_backlog(self) -> bool:
        """Whether any call is waiting for a thread."""
        return not self._calls.empty()


def _stop_threads(calls: "queue.SimpleQueue[Any]", thread_count: int) -> None:
    """Drop the waiting calls, and tell each thread to end."""
    try:
        while True:
            calls.get_nowait()
    except queue.Empty:
        for _ in range(thread_count):
            calls.put(None)


def _run_thread(
    dataset: Any,
    guard: ThreadGuard,
    calls: "queue.SimpleQueue[Any]",
    thread_status: Any,
    on_queue_empty: Callable[[], object],
    start_lock: threading.Lock,
) -> None:
    with start_lock:  # in a forked process, torch fails if several threads make their first call at once
        torch.get_num_threads()
    begin_loading_thread()
    while (call := calls.get()) is not None:
        if calls.empty():
            on_queue_empty()
        _make_call(dataset, guard, thread_status, *call)
        del call  # or an idle thread would keep a batch's samples


def _make_call(
    dataset: Any, guard: ThreadGuard, thread_status: Any, preload: Preload, batch: int, position: int, key: Any
) -> None:
    if preload.cancelled:
        return
    start = perf_counter()
    thread_status[TASK] = preload.task_id
    thread_status[BATCH] = batch
    thread_status[POSITION] = position
    load: Callable[[Any, Any], Any]
    if position == AT_ONCE:
        load = fetch.load_at_once
        result_index = 0
    else:
        load = fetch.load_sample
        result_index = position
    try:
        cuda.select(preload.gpu)
        with guard.calling():
            start = perf_counter()
            result = load(dataset, key)
    except BaseException as error:
        result = Raised(error)
    thread_status[POSITION] = IDLE
    preload.results[batch][result_index] = result
    preload.seconds.append(perf_counter() - start)
    if next(preload.ended_calls) == len(preload.calls):
        preload.finished(preload)
