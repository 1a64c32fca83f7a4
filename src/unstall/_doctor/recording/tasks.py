"""The workers' side of the record: what loading cost, and where."""

from collections import Counter, deque
from typing import NamedTuple

from unstall._doctor.recording.durations import Durations
from unstall._doctor.recording.records import LONG_SECONDS, CodeLocation, Notes, Trace, Work

_MOST_SPOTS = 512
_MOST_SLOWEST = 16
_MOST_READINGS = 128  # of one worker's memory
_MOST_DIGESTS = 256


class Task(NamedTuple):
    worker: int
    start: float
    seconds: float
    samples: int


class Tasks:
    """Sums over the whole run, and the latest tasks."""

    def __init__(self, kept: int) -> None:
        self.latest: deque[Task] = deque(maxlen=kept)
        self.warm, self.cold = Work(), Work()
        self.long_tasks, self.long_samples = Durations(), Durations()
        self.slowest: dict[int | str, float] = {}
        self.spots: Counter[CodeLocation] = Counter()
        self.memory: dict[int, list[tuple[float, int]]] = {}  # each worker's private bytes over time
        self.peak_memory: dict[int, int] = {}
        self.digests: dict[int, list[int | None]] = {}  # of the first samples of each worker's stream
        self.workers = 0
        self.busy_threads = 1  # the most in any worker

    def add(self, trace: Trace, samples: int, cpu: float, collating: float, ended: float) -> None:
        worker, seconds = trace.worker, trace.seconds
        if trace.stream is not None:
            samples, collating, digests = trace.stream
            self._add_digests(worker, digests, trace.warm)
        (self.warm if trace.warm else self.cold).add(samples, seconds, cpu, collating, trace.queued)
        self.latest.append(Task(worker, ended - seconds, seconds, samples))
        if seconds - trace.queued > LONG_SECONDS and trace.warm:
            self.long_tasks.add(seconds - trace.queued)
        if trace.notes is not None:
            self._add_notes(worker, trace.notes, ended)

    def _add_digests(self, worker: int, digests: list[int | None], warm: bool) -> None:
        if digests:
            self.digests[worker] = (self.digests.get(worker, []) + digests if warm else digests)[:_MOST_DIGESTS]

    def _add_notes(self, worker: int, notes: Notes, when: float) -> None:
        for spot, count in notes.spots:
            self.spots[spot] += count
        if len(self.spots) > _MOST_SPOTS:
            self.spots = Counter(dict(self.spots.most_common(_MOST_SPOTS // 2)))
        for key, seconds in notes.long_samples:
            self.long_samples.add(seconds)
            self.slowest[key] = max(seconds, self.slowest.get(key, 0.0))
            if len(self.slowest) > _MOST_SLOWEST:
                del self.slowest[min(self.slowest, key=self.slowest.__getitem__)]
        self.busy_threads = max(self.busy_threads, notes.busy_threads or 1)
        if notes.private_bytes is not None:
            self.peak_memory[worker] = max(notes.private_bytes, self.peak_memory.get(worker, 0))
            readings = self.memory.setdefault(worker, [])
            readings.append((when, notes.private_bytes))
            if len(readings) > _MOST_READINGS:
                _thin(readings)


def _thin(readings: list[tuple[float, int]]) -> None:
    """Drop the reading that leaves the smallest hole, so that they stay spread over the run."""
    del readings[min(range(1, len(readings) - 1), key=lambda at: readings[at + 1][0] - readings[at - 1][0])]
