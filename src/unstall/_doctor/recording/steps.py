"""The trainer's side of the record: each wait, and the time between the waits."""

from collections import deque
from dataclasses import dataclass

from unstall._doctor.recording.durations import Durations
from unstall._doctor.recording.records import WorkerStart

STARTED, DELIVERED, ENDED = range(3)
_SHORTEST_PAUSE = 0.2  # a shorter gap between two steps is not told from a step

# Its kind, when it was made, when it returned, and the sampler's seconds so far. Plain, since each step makes one.
Call = tuple[int, float, float, float]


@dataclass
class Opening:
    """The wait for an epoch's first batch, or the sum over several epochs."""

    starting: float = 0.0  # in ``iter()``, and until a new worker was ready
    imports: float = 0.0
    refilling: float = 0.0

    @property
    def total(self) -> float:
        return self.starting + self.imports + self.refilling


class Steps:
    """Sums over the whole run, and the latest calls. The sums of waits leave out the sampler's part."""

    def __init__(self, kept: int) -> None:
        self.calls: deque[Call] = deque(maxlen=kept)
        self.births: deque[WorkerStart] = deque(maxlen=kept)  # by the trainer's clock, until their epoch is summed
        self.began: float | None = None
        self.batches = 0
        self.epochs = 0  # that gave a batch
        self.ends = 0
        self.restarts = 0  # later epochs that waited for new workers
        self.first = Opening()
        self.later = Opening()
        self.closing = 0.0  # in the calls that raised StopIteration
        self.midway = 0.0  # for batches other than an epoch's first
        self.sampler = 0.0
        self.gaps, self.gap_seconds = 0, 0.0  # from a batch to the next call of its epoch
        self.long_gaps = Durations()
        self.away, self.away_seconds = 0, 0.0  # from a batch to the next ``iter()``
        self._last: Call = (ENDED, 0.0, 0.0, 0.0)
        self._opened, self._starting = 0.0, 0.0

    @property
    def until(self) -> float:
        """When the latest call returned."""
        return self._last[2]

    @property
    def span(self) -> float:
        return 0.0 if self.began is None else self.until - self.began

    @property
    def wait(self) -> float:
        return self.first.total + self.later.total + self.closing + self.midway + self.sampler + self._starting

    def add(self, calls: list[Call]) -> None:
        if self.began is None and calls:
            self.began = calls[0][1]
        self.calls.extend(calls)
        before, _, left, sampled = self._last
        for kind, asked, returned, sampler in calls:  # this runs for every step, so the usual case makes no call
            wait, gap = returned - asked, asked - left
            if sampler > sampled:
                sampling = sampler - sampled if sampler - sampled < wait else wait
                self.sampler += sampling
                wait -= sampling
            if before == DELIVERED and kind != STARTED and gap > 0:  # threads that share a loader overlap
                self.gaps += 1
                self.gap_seconds += gap
                if gap > _SHORTEST_PAUSE:
                    self.long_gaps.add(gap)
            if kind == DELIVERED:
                self.batches += 1
                if before == STARTED:
                    self._open(asked, returned, wait)
                else:
                    self.midway += wait
            elif kind == STARTED:
                if before == DELIVERED:
                    self.away += 1
                    self.away_seconds += gap
                self._starting += wait
                self._opened = asked
            else:
                self.closing += wait
                self.ends += before != ENDED
            before, left, sampled = kind, returned, sampler
        if calls:
            self._last = calls[-1]

    def _open(self, asked: float, returned: float, wait: float) -> None:
        opening = self.later if self.epochs else self.first
        starting, self._starting = self._starting, 0.0
        if self.births and (birth := self._first_born(returned)) is not None:
            unready = min(wait, max(0.0, birth.ready - asked))
            imports = min(starting + unready, birth.imports)
            starting, wait = starting + unready - imports, wait - unready
            opening.imports += imports
            self.restarts += self.epochs > 0
        opening.starting += starting
        opening.refilling += wait
        self.epochs += 1

    def _first_born(self, until: float) -> WorkerStart | None:
        """Of the workers that were started for the current epoch."""
        born = [birth for birth in self.births if self._opened <= birth.ready <= until]
        later = [birth for birth in self.births if birth.ready > until]
        self.births.clear()
        self.births.extend(later)
        return min(born, default=None)
