"""The workers' side of the stats: what loading cost, and where. Without workers, each batch counts as a task."""

from collections import Counter, deque
from typing import NamedTuple

from unstall._doctor.recording.durations import DurationHistogram
from unstall._doctor.recording.records import LONG_SECONDS, CodeLocation, Notes, TaskTotals, Trace

_MAX_LOCATIONS = 512
_MAX_SLOWEST_SAMPLES = 16
_MAX_MEMORY_READINGS = 128  # for each worker


class TaskSpan(NamedTuple):
    """One task on the timeline."""

    worker: int
    start: float
    seconds: float
    samples: int

    @property
    def end(self) -> float:
        return self.start + self.seconds


class MemoryReading(NamedTuple):
    """A worker's private memory at one time."""

    when: float
    private_bytes: int


class TaskStats:
    """Sums over all the tasks of a loader, and the latest tasks one by one. It is part of a `Stats`."""

    def __init__(self, timeline_length: int) -> None:
        self.latest: deque[TaskSpan] = deque(maxlen=timeline_length)
        self.warm = TaskTotals()
        self.cold = TaskTotals()  # the first task of each worker or stream
        self.long_tasks = DurationHistogram()  # the warm ones, less their waits for a core
        self.workers = 0
        self.busy_threads = 1  # the most in any worker
        self.worker_cores: frozenset[int] = frozenset()  # that the affinity of any worker allows

        # What the stack samplers saw.
        self.long_samples = DurationHistogram()
        self.slowest_samples: dict[int | str, float] = {}  # the seconds, by index
        self.locations: Counter[CodeLocation] = Counter()

        # By worker.
        self.memory: dict[int, list[MemoryReading]] = {}
        self.peak_memory: dict[int, int] = {}
        self.stream_batches: Counter[int] = Counter()  # a worker whose stream has ended without any has 0

    def add(self, trace: Trace, samples: int, cpu: float, collating: float, ended: float) -> None:
        """Adds one task. `ended` is by the main process's clock."""
        worker = trace.worker
        seconds = trace.seconds
        if trace.stream is not None:  # only the profiler saw what went into the batch
            samples, collating, _, dropped = trace.stream
            self.stream_batches[worker] += dropped is None
            if dropped is not None:  # finding the end is no batch
                self._add_notes(worker, trace.notes, ended)
                return
        totals = self.warm if trace.warm else self.cold
        totals.add(samples, seconds, cpu, collating, trace.queued)
        self.latest.append(TaskSpan(worker, ended - seconds, seconds, samples))
        if seconds - trace.queued > LONG_SECONDS and trace.warm:
            self.long_tasks.add(seconds - trace.queued)
        self._add_notes(worker, trace.notes, ended)

    def _add_notes(self, worker: int, notes: Notes | None, when: float) -> None:
        if notes is None:
            return
        if notes.worker_start is not None:
            self.worker_cores |= notes.worker_start.cores
        for location, count in notes.locations:
            self.locations[location] += count
        if len(self.locations) > _MAX_LOCATIONS:
            self.locations = Counter(dict(self.locations.most_common(_MAX_LOCATIONS // 2)))
        for key, seconds in notes.long_samples:
            self._add_long_sample(key, seconds)
        self.busy_threads = max(self.busy_threads, notes.busy_threads or 1)
        if notes.private_bytes is not None:
            self._add_memory(worker, MemoryReading(when, notes.private_bytes))

    def _add_long_sample(self, key: int | str, seconds: float) -> None:
        self.long_samples.add(seconds)
        slowest = self.slowest_samples
        slowest[key] = max(seconds, slowest.get(key, 0.0))
        if len(slowest) > _MAX_SLOWEST_SAMPLES:
            quickest = min(slowest, key=slowest.__getitem__)
            del slowest[quickest]

    def _add_memory(self, worker: int, reading: MemoryReading) -> None:
        self.peak_memory[worker] = max(reading.private_bytes, self.peak_memory.get(worker, 0))
        readings = self.memory.setdefault(worker, [])
        readings.append(reading)
        if len(readings) > _MAX_MEMORY_READINGS:
            _drop_one(readings)


def _drop_one(readings: list[MemoryReading]) -> None:
    """Drops the reading that leaves the smallest hole, so that they stay spread over the run."""

    def hole_left_by(index: int) -> float:
        return readings[index + 1].when - readings[index - 1].when

    inner = range(1, len(readings) - 1)
    del readings[min(inner, key=hole_left_by)]
