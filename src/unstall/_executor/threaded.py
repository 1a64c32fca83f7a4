"""``threads_per_worker`` without workers: threads in the trainer load this batch and the next few."""

import itertools
import threading
import warnings
from collections import deque
from typing import Any, NamedTuple

from unstall._config.settings import Settings
from unstall._doctor.recording.events import Events
from unstall._executor.in_process import InProcessExecutor
from unstall._inspect.fingerprint import scan_contents
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.position import WorkerStates
from unstall._sampling.predictor import OrderPredictor, PassOrigin
from unstall._sampling.reader import BatchRequest, same_keys
from unstall._system import default_buffer_bytes
from unstall._transport.device.transfer import Transfer
from unstall._transport.pickling import weigh
from unstall._worker.fetching import fetch
from unstall._worker.fetching.threads import Preload, Threads
from unstall._worker.handles import warning_for_threads

_WEIGHED_EVERY = 16  # batches


class _Ahead(NamedTuple):
    keys: Any
    preload: Preload
    done: threading.Event


class ThreadedExecutor(InProcessExecutor):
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
        self._at_once = settings.batched and fetch.takes_batches(settings.dataset)
        self._threads = Threads(settings.dataset, [[0, 0, 0] for _ in range(settings.threads)])
        self._ahead: deque[_Ahead] = deque()
        self._predictor: OrderPredictor | None = None
        self._most_bytes, self._batch_bytes = settings.max_buffer_bytes or default_buffer_bytes(), 0
        self._forecasts = origin.core is not None
        fingerprint = scan_contents([settings.dataset])
        self._live = fingerprint.live
        if warning := warning_for_threads(fingerprint):
            warnings.warn(warning, stacklevel=2)

    def begin(self) -> None:
        self._drop()

    def _preload(self, request: BatchRequest) -> Preload | None:
        if self._has_fast_fetcher:
            return None
        if self._ahead and not same_keys(self._ahead[0].keys, request.keys):
            self._drop()
            self._forecasts = False
        if not self._ahead:
            self._submit(request.keys)
        self._read_ahead(request)
        self._ahead[0].done.wait()
        preload = self._ahead.popleft().preload
        if not self._batch_bytes or request.number % _WEIGHED_EVERY == 0:
            self._batch_bytes = 1 + weigh(preload.results)
        return preload

    def _read_ahead(self, request: BatchRequest) -> None:
        """Enough to keep the threads busy while one batch is collated. Known samplers are only forecast."""
        calls = 1 if self._at_once else max(1, request.size)
        depth = 2 + (0 if self._live else 2 * (self._settings.threads // calls))
        if self._batch_bytes or self._settings.max_buffer_bytes is not None:
            depth = min(depth, max(1, self._most_bytes // (self._batch_bytes or self._most_bytes)))
        if self._cursor.steps_left is not None:
            depth = min(depth, self._cursor.steps_left + 1)
        if not self._forecasts:
            for keys in itertools.islice(self._cursor.upcoming(), len(self._ahead) - 1, depth - 1):
                self._submit(keys)
            return
        if self._predictor is None:
            self._origin.settle(self._cursor)
            self._predictor = OrderPredictor(self._origin, skip=request.number + 1)
        while len(self._ahead) < depth and (guess := self._predictor.read()) is not None:
            self._submit(guess.keys)

    def _submit(self, keys: Any) -> None:
        done = threading.Event()
        preload = Preload([keys if self._settings.batched else [keys]], self._at_once, lambda _: done.set())
        self._ahead.append(_Ahead(keys, preload, done))
        self._threads.submit(preload)

    def _drop(self) -> None:
        for ahead in self._ahead:
            ahead.preload.cancelled = True
        self._ahead.clear()
        self._predictor = None

    def close(self) -> None:
        super().close()
        self._drop()
        self._threads.close()
