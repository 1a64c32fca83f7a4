"""Notes where a worker's time goes, for the report."""

import itertools
import time
from collections.abc import Callable
from time import perf_counter
from typing import Any

from unstall._recording import vitals
from unstall._recording.digests import digest_of
from unstall._recording.records import LONG_SECONDS, Birth, Notes, Spot, Stream
from unstall._recording.stacks import Lookout, Sighting

_DIGESTED_SAMPLES = 256  # of a worker's first pass: enough to cover a small stream that each worker shuffles
_DIGEST_SECONDS = 0.02  # ... unless the samples are large


class Profiler:
    """Made in each worker once the dataset is there, before ``worker_init_fn`` runs."""

    def __init__(self, worker_id: int, in_worker: bool = True) -> None:
        self._worker_id = worker_id
        self._imports = vitals.import_seconds() if in_worker else None  # None once it has been told
        self._cpu_time = time.process_time if in_worker else time.thread_time
        self._lookout = Lookout(in_worker)
        self._open: list[tuple[float, float]] = []  # when each task began, by the clock and in CPU time
        self._warm = False
        self._queued, self._queued_at = vitals.queued_seconds(), perf_counter()
        self._stream: Stream | None = None
        self._digests_left, self._digest_seconds = _DIGESTED_SAMPLES if in_worker else 0, 0.0

    def begin(self) -> None:
        """A task begins. A collation may run between two samples of another task, so calls can nest."""
        now = perf_counter()
        if not self._open:
            self._lookout.begin(now)
        self._open.append((now, self._cpu_time()))

    def end(self) -> Any:
        """The task has ended. The result is the fields of a `Trace`; it is pickled, and goes to `Events.worked`."""
        start, start_cpu = self._open.pop()
        now, cpu = perf_counter(), self._cpu_time() - start_cpu
        seconds = now - start
        if self._open:
            self._open[-1] = self._open[-1][0] + seconds, self._open[-1][1] + cpu
            return self._worker_id, time.time(), seconds, cpu, 0.0, self._warm, None, None
        lookout, queued, notes = self._lookout, 0.0, None
        lookout.end()
        if now - self._queued_at > LONG_SECONDS:
            before, self._queued, self._queued_at = self._queued, vitals.queued_seconds(), now
            queued = max(0.0, self._queued - before)
        if lookout.sightings or lookout.vitals or self._imports is not None:
            notes = self._notes(seconds, queued)
        warm, stream, self._warm, self._stream = self._warm, self._stream, True, None
        return self._worker_id, time.time(), seconds, cpu, queued, warm, notes, stream

    def begin_stream(self, collate_fn: Callable[[Any], Any], batched: bool = True) -> Callable[[Any], Any]:
        """A pass over an iterable dataset begins. Returns the function that is to collate it."""
        self._warm = False
        if self._digests_left < _DIGESTED_SAMPLES:
            self._digests_left = 0

        def collate(samples: Any) -> Any:
            items = samples if batched and type(samples) is list else [samples]
            count, digests, start = len(items), self._digests(items), perf_counter()
            batch = collate_fn(samples)
            self._stream = Stream(count, perf_counter() - start, digests)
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

    def _notes(self, seconds: float, queued: float) -> Notes:
        lookout, birth = self._lookout, None
        sightings = [lookout.sightings.popleft() for _ in range(len(lookout.sightings))]
        spots: dict[Spot, int] = {}
        for sighting in sightings:
            spots[sighting.spot] = spots.get(sighting.spot, 0) + 1
        (memory, threads), lookout.vitals = lookout.vitals or (None, None), None
        if self._imports is not None:
            birth, self._imports = Birth(time.time() - seconds, self._imports), None
        long = _long_samples(sightings, queued) if self._warm and seconds > LONG_SECONDS else []
        return Notes(list(spots.items()), long, memory, threads, birth)


def _long_samples(sightings: list[Sighting], queued: float) -> list[tuple[int | str, float]]:
    """The samples that a thread was seen on for long. Waiting for a core is no fault of theirs."""
    sightings.sort(key=lambda sighting: sighting.thread)
    found = []
    for (_, key), run in itertools.groupby(sightings, lambda sighting: (sighting.thread, sighting.key)):
        if key is not None and (seconds := sum(sighting.seconds for sighting in run)) > LONG_SECONDS:
            found.append((key, seconds))
    excuse = queued / (len(found) or 1)
    return [(key, seconds - excuse) for key, seconds in found if seconds - excuse > LONG_SECONDS]
