"""The executor for ``threads_per_worker`` without workers: threads of the main process load the next few batches."""

import itertools
import threading
from collections import deque
from typing import Any, NamedTuple

from unstall._config.settings import Settings
from unstall._doctor.recording.events import Events
from unstall._errors import warn_user
from unstall._executor.in_process import InProcessExecutor
from unstall._inspect import batching
from unstall._inspect.fingerprint import scan_contents
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.position import WorkerStates
from unstall._sampling.predictor import OrderPredictor, PassOrigin
from unstall._sampling.reader import BatchRequest, same_keys
from unstall._system import default_buffer_bytes
from unstall._transport.device.transfer import Transfer
from unstall._transport.pickling import estimate_bytes
from unstall._worker.fetching.shared_handles import warning_for_threads
from unstall._worker.fetching.thread_guard import ThreadGuard
from unstall._worker.fetching.threads import LoadingThreads, Preload

_MEASURE_EVERY_BATCHES = 16
_MIN_DEPTH = 2  # the batch that is due, and one for the threads to load while it is collated


class _SubmittedBatch(NamedTuple):
    """A batch whose samples the threads are loading, or have loaded."""

    keys: Any
    preload: Preload
    done: threading.Event


class ThreadedExecutor(InProcessExecutor):
    """An `Executor` whose threads load samples ahead, while the calling thread collates. The threads end with it."""

    def __init__(
        self,
        settings: Settings,
        cursor: SamplerCursor,
        events: Events,
        origin: PassOrigin,
        transfer: Transfer | None,
        saved: WorkerStates | None,
    ) -> None:
        super().__init__(settings, cursor, events, transfer, saved=saved)
        self._origin = origin
        self._takes_batches = settings.batched and batching.takes_batches(settings.dataset)
        unread_statuses = [[0, 0, 0] for _ in range(settings.threads)]  # only a supervisor would read them
        self._guard = ThreadGuard(settings.dataset, settings.threads, in_worker=False)
        self._threads = LoadingThreads(settings.dataset, self._guard, unread_statuses)
        self._submitted: deque[_SubmittedBatch] = deque()  # the batch that is due comes first
        self._can_predict = origin.core is not None
        self._predictor: OrderPredictor | None = None
        self._max_buffer_bytes = settings.max_buffer_bytes or default_buffer_bytes()
        self._batch_bytes = 0  # until it has been measured

        fingerprint = scan_contents([settings.dataset])
        self._is_dataset_live = fingerprint.has_shared_memory
        warning = warning_for_threads(fingerprint)
        if warning:
            warn_user(warning)

    def begin(self) -> None:
        self._cancel_submitted()

    def close(self) -> None:
        super().close()
        self._cancel_submitted()
        self._threads.close()

    def _preload(self, request: BatchRequest) -> Preload | None:
        if self._has_fast_fetcher:
            return None
        self._guard.review()
        if self._submitted and not same_keys(self._submitted[0].keys, request.keys):
            self._cancel_submitted()
            self._can_predict = False
        if not self._submitted:
            self._submit(request.keys)
        self._submit_later_batches(request)

        self._submitted[0].done.wait()
        if self._guard.warning is not None:
            warning = self._guard.warning
            self._guard.warning = None
            warn_user(warning)
        preload = self._submitted.popleft().preload
        if not self._batch_bytes or request.number % _MEASURE_EVERY_BATCHES == 0:
            self._batch_bytes = 1 + estimate_bytes(preload.results)
        return preload

    def _submit_later_batches(self, request: BatchRequest) -> None:
        """Fill the buffer behind the due batch. A known sampler is predicted, and any other is read early."""
        depth = self._depth(request)
        if not self._can_predict:
            for keys in itertools.islice(self._cursor.upcoming(), len(self._submitted) - 1, depth - 1):
                self._submit(keys)
            return
        if self._predictor is None:
            self._origin.settle(self._cursor)
            self._predictor = OrderPredictor(self._origin, skip=request.number + 1)
        while len(self._submitted) < depth:
            prediction = self._predictor.read()
            if prediction is None:
                return
            self._submit(prediction.keys)

    def _depth(self, request: BatchRequest) -> int:
        """Return how many batches, with the due one, keep the threads busy while that one is collated."""
        depth = _MIN_DEPTH
        if not self._is_dataset_live:
            calls_per_batch = 1 if self._takes_batches else max(1, request.size)
            depth += 2 * (self._settings.threads // calls_per_batch)
        if self._batch_bytes:
            depth = min(depth, max(1, self._max_buffer_bytes // self._batch_bytes))
        elif self._settings.max_buffer_bytes is not None:  # even the first batches must respect the user's limit
            depth = 1
        if self._cursor.steps_left is not None:
            depth = min(depth, self._cursor.steps_left + 1)
        return depth

    def _submit(self, keys: Any) -> None:
        done = threading.Event()
        sample_keys = keys if self._settings.batched else [keys]
        preload = Preload([sample_keys], self._takes_batches, lambda _: done.set())
        self._submitted.append(_SubmittedBatch(keys, preload, done))
        self._threads.submit(preload)

    def _cancel_submitted(self) -> None:
        for batch in self._submitted:
            batch.preload.cancelled = True
        self._submitted.clear()
        self._predictor = None
