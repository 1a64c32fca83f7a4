"""Notes where a worker's time goes, for the report."""

import time
from collections import Counter, deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from unstall._doctor.recording import vitals
from unstall._doctor.recording.digests import digest_of
from unstall._doctor.recording.records import LONG_SECONDS, DrawNotes, Notes, StreamBatch, WorkerStart
from unstall._doctor.recording.stack_sampler import StackSampler
from unstall._system.cores import cores_in_affinity
from unstall._worker.draw_watch import DrawWatch
from unstall._worker.fused.log import LOG as IMAGE_LOG

_T = TypeVar("_T")

# How much of a worker's first pass over a stream is digested: enough samples to cover a small stream that each worker
# shuffles, unless they are so large that digesting them takes long.
_MAX_DIGESTED_SAMPLES = 256
_MAX_DIGEST_SECONDS = 0.02
# Between two readings of the time spent waiting for a core, each of which takes 0.1 ms.
_QUEUED_READING_SECONDS = 0.25


class Profiler:
    """Times each task, and adds what the stack sampler saw meanwhile.

    A worker makes one once the dataset is there, before ``worker_init_fn`` runs, and keeps it for as long as it runs.
    The doctor also makes them, for torch's own workers and for loading in the main process.
    """

    def __init__(self, worker_id: int, in_worker: bool = True, between_tasks: bool = True) -> None:
        """With `between_tasks`, samples may be loaded outside `begin` and `end` too, as a worker's threads do."""
        self.draw_watch: DrawWatch | None = None  # the owner sets it, for a worker that is seeded as in torch
        self.has_changed_dataset = False  # the doctor sets it, for one of torch's workers
        self._worker_id = worker_id
        self._import_seconds = vitals.import_seconds() if in_worker else None  # None once it has been reported
        self._stack_sampler = StackSampler(in_worker, between_tasks)
        # When each running task began, moved on by the time of the tasks that ran within it. The innermost is last.
        self._task_starts: list[float] = []
        self._queued_reading_period = LONG_SECONDS if StackSampler.thorough else _QUEUED_READING_SECONDS
        self._is_warm = False
        self._total_queued_seconds = vitals.queued_seconds()
        self._queued_read_at = perf_counter()
        self._stream_batch: StreamBatch | None = None  # of the running task
        self._digests_left = _MAX_DIGESTED_SAMPLES if in_worker else 0
        self._digest_seconds = 0.0

    def begin(self) -> None:
        """Start timing a task. A collation may run between two samples of another task, so calls can nest."""
        now = perf_counter()
        if not self._task_starts:
            self._stack_sampler.begin(now)
        self._task_starts.append(now)

    def end(self, since: float = 0.0) -> Any:
        """Stop timing the innermost task, and return the fields of its `Trace`, for `Events.worked`.

        They are a plain tuple, which is quicker to pickle. What the stack sampler saw before `since` is left out.
        """
        now = perf_counter()
        seconds = now - self._task_starts.pop()
        if self._task_starts:  # the outer task will report all but the time
            self._task_starts[-1] += seconds
            return self._worker_id, time.time(), seconds, 0.0, self._is_warm, None, None

        is_long = seconds > LONG_SECONDS
        queued_seconds = 0.0
        if is_long or now - self._queued_read_at > self._queued_reading_period:
            queued_seconds = self._read_queued_seconds(now)
        working_seconds = seconds
        if is_long:
            working_seconds = max(0.0, seconds - queued_seconds)
        sampler = self._stack_sampler
        sampler.end(now, working_seconds)

        notes = None
        draws = None if self.draw_watch is None else self._watch_draws(self.draw_watch)
        has_seen_something = sampler.sightings or sampler.long_samples or sampler.vitals or self.has_changed_dataset
        if has_seen_something or draws or IMAGE_LOG.has_news or self._import_seconds is not None:
            notes = self._take_notes(seconds, queued_seconds, since)._replace(draws=draws)
        was_warm = self._is_warm
        stream_batch = self._stream_batch
        self._is_warm = True
        self._stream_batch = None
        return self._worker_id, time.time(), seconds, queued_seconds, was_warm, notes, stream_batch

    def look_back(self, seconds: float) -> Any:
        """Return the trace of a task that this thread has just done, in `seconds`, without calling `begin`."""
        self.begin()
        return self.end(since=perf_counter() - seconds)

    def begin_stream(self, collate_fn: Callable[[Any], Any], batched: bool = True) -> Callable[[Any], Any]:
        """Begin a pass over an iterable dataset. Returns a wrapper of `collate_fn` that records each batch."""
        self._is_warm = False
        if self._digests_left < _MAX_DIGESTED_SAMPLES:  # an earlier pass has been digested
            self._digests_left = 0

        def collate(samples: Any) -> Any:
            items = [samples]
            if batched and type(samples) is list:
                items = samples
            count = len(items)
            digests = self._digests_of(items)
            start = perf_counter()
            batch = collate_fn(samples)
            self._stream_batch = StreamBatch(count, perf_counter() - start, digests)
            if self.draw_watch is not None:
                self.draw_watch.see(batch)
            return batch

        return collate

    def end_stream(self, dropped: int) -> None:
        """Note that the running task has found the end of the stream. ``drop_last`` has left out so many samples."""
        self._stream_batch = StreamBatch(0, 0.0, [], dropped)

    def _watch_draws(self, watch: DrawWatch) -> DrawNotes | None:
        try:
            notes = watch.after_batch()
        except Exception:  # from a generator of the user's own class. Loading matters more
            self.draw_watch = None
            return None
        if watch.is_done:
            self.draw_watch = None
        return notes

    def _read_queued_seconds(self, now: float) -> float:
        """Return how long the worker has waited for a core since the last reading."""
        total_before = self._total_queued_seconds
        self._total_queued_seconds = vitals.queued_seconds()
        self._queued_read_at = now
        return max(0.0, self._total_queued_seconds - total_before)

    def _digests_of(self, samples: list[Any]) -> list[int | None]:
        """Digest the first of these samples, as far as the limits on their number and their time allow."""
        digests = []
        for sample in samples[: self._digests_left]:
            start = time.thread_time()
            digests.append(digest_of(sample))
            self._digest_seconds += time.thread_time() - start
            self._digests_left -= 1
            if self._digest_seconds > _MAX_DIGEST_SECONDS:
                self._digests_left = 0
                break
        return digests

    def _take_notes(self, task_seconds: float, queued_seconds: float, since: float) -> Notes:
        """Collect what has not been reported yet, and forget it."""
        sampler = self._stack_sampler
        locations = Counter(sighting.location for sighting in _drain(sampler.sightings) if sighting.when >= since)
        long_samples = self._take_long_samples(queued_seconds, since)
        private_bytes, busy_threads = sampler.vitals or (None, None)
        sampler.vitals = None
        worker_start = None
        if self._import_seconds is not None:
            worker_start = WorkerStart(time.time() - task_seconds, self._import_seconds, cores_in_affinity())
            self._import_seconds = None
        images = IMAGE_LOG.take() if IMAGE_LOG.has_news else None
        notes = Notes(list(locations.items()), long_samples, private_bytes, busy_threads, worker_start, images)
        if self.has_changed_dataset:
            self.has_changed_dataset = False
            return notes._replace(has_changed_dataset=True)
        return notes

    def _take_long_samples(self, queued_seconds: float, since: float) -> list[tuple[int | str, float]]:
        """Return the key and the time of each sample that took long. Those of a first task do not count."""
        candidates = [sample for sample in _drain(self._stack_sampler.long_samples) if sample.when >= since]
        if not candidates or not self._is_warm:
            return []
        queued_share = queued_seconds / len(candidates)  # waiting for a core is no fault of a sample's
        long_samples = []
        for sample in candidates:
            seconds = sample.seconds - queued_share
            if seconds > LONG_SECONDS:
                long_samples.append((sample.key, seconds))
        return long_samples


def _drain(records: deque[_T]) -> list[_T]:
    """Take what a deque holds, without iterating over it: the stack sampler's thread may be adding to it."""
    return [records.popleft() for _ in range(len(records))]
