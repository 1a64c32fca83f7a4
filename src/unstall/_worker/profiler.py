"""Notes where a worker's time goes, for the report."""

import time
from collections import Counter, deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from unstall._doctor.recording import vitals
from unstall._doctor.recording.digests import digest_of
from unstall._doctor.recording.records import LONG_SECONDS, Notes, StreamBatch, WorkerStart
from unstall._doctor.recording.stack_sampler import StackSampler

_T = TypeVar("_T")
_DIGESTED_SAMPLES = 256  # of a worker's first pass: enough to cover a small stream that each worker shuffles
_DIGEST_SECONDS = 0.02  # ... unless the samples are large
_QUEUE_SECONDS = 0.25  # between two readings of the time spent waiting for a core, each of which takes 0.1 ms


class Profiler:
    """Made in each worker once the dataset is there, before ``worker_init_fn`` runs."""

    def __init__(self, worker_id: int, in_worker: bool = True, between_tasks: bool = True) -> None:
        """With `between_tasks`, samples may be loaded outside `begin` and `end` too, as a worker's threads do."""
        self._worker_id = worker_id
        self._imports = vitals.import_seconds() if in_worker else None  # None once it has been told
        self._stack_sampler = StackSampler(in_worker, between_tasks)
        self._open: list[float] = []  # when each task began, moved on by those that ran within it
        self._queue_period = LONG_SECONDS if StackSampler.thorough else _QUEUE_SECONDS
        self._warm = False
        self._queued, self._queued_at = vitals.queued_seconds(), perf_counter()
        self._stream: StreamBatch | None = None
        self._digests_left, self._digest_seconds = _DIGESTED_SAMPLES if in_worker else 0, 0.0

    def begin(self) -> None:
        """A task begins. A collation may run between two samples of another task, so calls can nest."""
        now = perf_counter()
        if not self._open:
            self._stack_sampler.begin(now)
        self._open.append(now)

    def end(self, since: float = 0.0) -> Any:
        """The task has ended. The result is the fields of a `Trace`; it is pickled, and goes to `Events.worked`.

        What was seen before `since` is left out.
        """
        now = perf_counter()
        seconds = now - self._open.pop()
        if self._open:
            self._open[-1] += seconds
            return self._worker_id, time.time(), seconds, 0.0, self._warm, None, None
        stack_sampler, queued, notes = self._stack_sampler, 0.0, None
        if seconds > LONG_SECONDS or now - self._queued_at > self._queue_period:
            before, self._queued, self._queued_at = self._queued, vitals.queued_seconds(), now
            queued = max(0.0, self._queued - before)
        stack_sampler.end(now, max(0.0, seconds - queued) if seconds > LONG_SECONDS else seconds)
        if stack_sampler.sightings or stack_sampler.long_stays or stack_sampler.vitals or self._imports is not None:
            notes = self._notes(seconds, queued, since)
        warm, stream, self._warm, self._stream = self._warm, self._stream, True, None
        return self._worker_id, time.time(), seconds, queued, warm, notes, stream

    def look_back(self, seconds: float) -> Any:
        """The trace of a task that this thread has just done, in `seconds`, without calling `begin`."""
        self.begin()
        return self.end(since=perf_counter() - seconds)

    def begin_stream(self, collate_fn: Callable[[Any], Any], batched: bool = True) -> Callable[[Any], Any]:
        """A pass over an iterable dataset begins. Returns the function that is to collate it."""
        self._warm = False
        if self._digests_left < _DIGESTED_SAMPLES:
            self._digests_left = 0

        def collate(samples: Any) -> Any:
            items = samples if batched and type(samples) is list else [samples]
            count, digests, start = len(items), self._digests(items), perf_counter()
            batch = collate_fn(samples)
            self._stream = StreamBatch(count, perf_counter() - start, digests)
            return batch

        return collate

    def _digests(self, samples: list[Any]) -> list[int | None]:
        digests = []
        for sample in samples[: self._digests_left]:
            start = time.thread_time()
            digests.append(digest_of(sample))
            self._digest_seconds += time.thread_time() - start
            self._digests_left -= 1
            if self._digest_seconds > _DIGEST_SECONDS:
                self._digests_left = 0
                break
        return digests

    def _notes(self, seconds: float, queued: float, since: float) -> Notes:
        stack_sampler, birth = self._stack_sampler, None
        spots = Counter(one.spot for one in _drain(stack_sampler.sightings) if one.when >= since)
        stays = [stay for stay in _drain(stack_sampler.long_stays) if stay.when >= since and self._warm]
        excuse = queued / (len(stays) or 1)  # waiting for a core is no fault of a sample's
        long = [(stay.key, stay.seconds - excuse) for stay in stays if stay.seconds - excuse > LONG_SECONDS]
        (memory, threads), stack_sampler.vitals = stack_sampler.vitals or (None, None), None
        if self._imports is not None:
            birth, self._imports = WorkerStart(time.time() - seconds, self._imports), None
        return Notes(list(spots.items()), long, memory, threads, birth)


def _drain(noted: deque[_T]) -> list[_T]:
    """The lookout's thread may be adding to it."""
    return [noted.popleft() for _ in range(len(noted))]
