"""The main process's side of the stats: each wait for the loader, and the time between the waits."""

from collections import deque
from dataclasses import dataclass

from unstall._doctor.recording.durations import DurationHistogram
from unstall._doctor.recording.records import WorkerStart

# The kinds of call that a training loop makes.
STARTED = 0  # ``iter()``
DELIVERED = 1  # a ``next()`` that gave a batch
ENDED = 2  # a ``next()`` that raised StopIteration

# A call: its kind, when it was made, when it returned, and the seconds spent in the sampler so far.
# It is a plain tuple, since each step makes one.
Call = tuple[int, float, float, float]

_MIN_PAUSE_SECONDS = 0.2  # a shorter gap between two calls is always taken for a training step


@dataclass
class FirstBatchWait:
    """The seconds from ``iter()`` to an epoch's first batch, by cause. It may be the sum over several epochs."""

    starting: float = 0.0  # in ``iter()``, and until a new worker was ready, less its imports
    imports: float = 0.0
    refilling: float = 0.0  # the rest, in which the batch was loaded

    @property
    def total(self) -> float:
        return self.starting + self.imports + self.refilling


class StepStats:
    """Sums over all the calls of a loader, and the latest calls one by one. It is part of a `Stats`."""

    def __init__(self, timeline_length: int) -> None:
        self.calls: deque[Call] = deque(maxlen=timeline_length)
        # By the main process's clock. Each is kept until the first batch of its epoch is summed.
        self.worker_starts: deque[WorkerStart] = deque(maxlen=timeline_length)
        self.began: float | None = None  # when the first call was made

        # For a loader that calls ``iter()`` only once: after so many batches, its next epoch begins.
        self.endless_epoch_length: int | None = None

        self.batches = 0
        self.epochs = 0  # that gave a batch
        self.ends = 0  # epochs that ran until StopIteration
        self.restarts = 0  # later epochs that waited for new workers

        # The waits. Time in the sampler counts only as `sampler_seconds`.
        self.first_epoch = FirstBatchWait()
        self.later_epochs = FirstBatchWait()
        self.mid_epoch_seconds = 0.0  # for batches other than an epoch's first
        self.end_seconds = 0.0  # in the calls that raised StopIteration
        self.sampler_seconds = 0.0

        # The gaps from a batch to the next call of its epoch. Most are training steps, and a few may be pauses.
        self.gaps = 0
        self.gap_seconds = 0.0
        self.long_gaps = DurationHistogram()

        # The gaps from a batch to the next ``iter()``, where an epoch was left before StopIteration.
        self.epoch_gaps = 0
        self.epoch_gap_seconds = 0.0

        self._last_call: Call = (ENDED, 0.0, 0.0, 0.0)
        self._batches_in_epoch = 0  # of an endless loader
        self._last_iter_at = 0.0
        self._iter_seconds = 0.0  # in the calls of ``iter()`` that no batch has followed yet

    @property
    def last_returned(self) -> float:
        """When the latest call returned."""
        _, _, returned, _ = self._last_call
        return returned

    @property
    def run_seconds(self) -> float:
        """The time from the first call to the end of the latest."""
        if self.began is None:
            return 0.0
        return self.last_returned - self.began

    @property
    def wait_seconds(self) -> float:
        """The time in all the calls."""
        for_first_batches = self.first_epoch.total + self.later_epochs.total
        return for_first_batches + self.end_seconds + self.mid_epoch_seconds + self.sampler_seconds + self._iter_seconds

    def add(self, calls: list[Call]) -> None:
        """Adds the calls that follow those added so far."""
        if not calls:
            return
        if self.endless_epoch_length is not None:
            calls = self._with_epoch_starts(calls, self.endless_epoch_length)
        if self.began is None:
            _, first_asked, _, _ = calls[0]
            self.began = first_asked
        self.calls.extend(calls)
        previous_kind, _, previous_returned, previous_sampler_total = self._last_call
        # This runs for every step, so the usual case calls no function.
        for kind, asked, returned, sampler_total in calls:
            wait = returned - asked
            if sampler_total > previous_sampler_total:
                in_sampler = sampler_total - previous_sampler_total
                if in_sampler > wait:
                    in_sampler = wait
                self.sampler_seconds += in_sampler
                wait -= in_sampler

            if previous_kind == DELIVERED:
                gap = asked - previous_returned
                if kind == STARTED:
                    self.epoch_gaps += 1
                    self.epoch_gap_seconds += gap
                elif gap > 0:  # the calls of threads that share a loader overlap
                    self.gaps += 1
                    self.gap_seconds += gap
                    if gap > _MIN_PAUSE_SECONDS:
                        self.long_gaps.add(gap)

            if kind == DELIVERED:
                self.batches += 1
                if previous_kind == STARTED:
                    self._add_first_batch(asked, returned, wait)
                else:
                    self.mid_epoch_seconds += wait
            elif kind == STARTED:
                self._iter_seconds += wait
                self._last_iter_at = asked
            else:
                self.end_seconds += wait
                if previous_kind != ENDED:
                    self.ends += 1

            previous_kind = kind
            previous_returned = returned
            previous_sampler_total = sampler_total
        self._last_call = calls[-1]

    def _with_epoch_starts(self, calls: list[Call], length: int) -> list[Call]:
        """Puts a call of ``iter()`` that takes no time before each later epoch of an endless loader."""
        result: list[Call] = []
        for call in calls:
            kind, asked, _, _ = call
            if kind == DELIVERED and self._batches_in_epoch == length:
                _, _, _, sampler_total = result[-1] if result else self._last_call
                result.append((STARTED, asked, asked, sampler_total))
                self._batches_in_epoch = 0
            self._batches_in_epoch = self._batches_in_epoch + 1 if kind == DELIVERED else 0
            result.append(call)
        return result

    def _add_first_batch(self, asked: float, returned: float, wait: float) -> None:
        """Splits the time in ``iter()`` and in an epoch's first ``next()`` by cause."""
        is_later_epoch = self.epochs > 0
        totals = self.later_epochs if is_later_epoch else self.first_epoch
        starting = self._iter_seconds
        self._iter_seconds = 0.0
        refilling = wait

        worker = self._take_earliest_start(returned)
        if worker is not None:
            until_ready = min(wait, max(0.0, worker.ready - asked))
            starting += until_ready
            refilling -= until_ready
            imports = min(starting, worker.imports)
            starting -= imports
            totals.imports += imports
            if is_later_epoch:
                self.restarts += 1

        totals.starting += starting
        totals.refilling += refilling
        self.epochs += 1

    def _take_earliest_start(self, until: float) -> WorkerStart | None:
        """Forgets the workers that were ready by `until`, and returns the first that was started for this epoch."""
        if not self.worker_starts:
            return None
        of_this_epoch = [start for start in self.worker_starts if self._last_iter_at <= start.ready <= until]
        later = [start for start in self.worker_starts if start.ready > until]
        self.worker_starts.clear()
        self.worker_starts.extend(later)
        return min(of_this_epoch, default=None)
