"""Chooses the number of workers for ``num_workers="auto"``. The number only ever grows."""

import math
from collections.abc import Callable
from typing import NamedTuple

from unstall._transport.messages import Cost

# Each decision rests on a period of at least this many seconds and batches.
_MIN_PERIOD_SECONDS = 0.25
_MIN_PERIOD_BATCHES = 4
_MIN_WAIT_SHARE = 0.02  # of the main process's time. Less waiting is not worth more workers
_MIN_BUSY_SHARE = 0.6  # workers that are idle more often are held up by something that more of them would not mend
_SUPPLY_MARGIN = 1.15  # supply that only just meets demand never fills the buffer
_MIN_GAIN_SHARE = 0.25  # of the speed that the added workers should have brought
_SLOWDOWN = 0.6  # once the rate is below this share of what it was, more workers may help after all


class Capacity(NamedTuple):
    """This rank's share of the machine, or of the Ray cluster."""

    cores: float
    more_workers: int  # how many more would fit


class _BeforeGrowth(NamedTuple):
    """How things stood before workers were last added, to judge whether they helped."""

    workers: int
    rate: float  # batches a second


class Autoscaler:
    """Measures one period after another, and adds workers while training waits and more of them still help.

    The worker manager owns it, so the number that it has found outlasts the workers.
    """

    def __init__(self, workers: int, max_workers: int) -> None:
        self.workers = workers
        self.max_workers = max_workers
        self._before_growth: _BeforeGrowth | None = None
        self._plateau_rate: float | None = None  # the rate at which adding workers did not help
        self._begin_period(None)

    def _begin_period(self, now: float | None) -> None:
        """Clear the sums. Without a time, the period begins at the next delivery."""
        self._period_start = now
        self._batches = 0
        self._wait_seconds = 0.0
        self._busy_seconds = 0.0
        self._cpu_seconds = 0.0

    def observe_work(self, cost: Cost, threads: int) -> None:
        """Record a task that was done by a worker with this many threads."""
        self._busy_seconds += cost.total / threads
        self._cpu_seconds += cost.cpu

    def observe_wait(self, seconds: float) -> None:
        """Record that the main process waited for the workers."""
        self._wait_seconds += seconds

    def observe_delivery(self, now: float, starting: bool, capacity: Callable[[], Capacity]) -> str | None:
        """Record a delivered batch. If that makes `workers` grow, return the reason.

        Nothing is measured while workers are `starting`. `capacity` is called only when growth is being considered.
        """
        if starting or self._period_start is None:
            self._begin_period(now)
            return None
        self._batches += 1
        if self._batches < max(_MIN_PERIOD_BATCHES, self.workers // 2):
            return None
        seconds = now - self._period_start
        if seconds < _MIN_PERIOD_SECONDS:
            return None
        reason = self._review_period(seconds, capacity)
        self._begin_period(None if reason else now)
        return reason

    def _review_period(self, seconds: float, capacity: Callable[[], Capacity]) -> str | None:
        workers = self.workers
        rate = self._batches / seconds
        wait_share = self._wait_seconds / seconds
        before_growth = self._before_growth
        self._before_growth = None
        if wait_share < _MIN_WAIT_SHARE:
            return None

        if before_growth is not None:
            expected_gain = workers / before_growth.workers - 1
            if rate < before_growth.rate * (1 + _MIN_GAIN_SHARE * expected_gain):
                self._plateau_rate = rate
        if self._plateau_rate is not None and rate > _SLOWDOWN * self._plateau_rate:
            return None
        self._plateau_rate = None

        are_often_idle = self._busy_seconds < _MIN_BUSY_SHARE * seconds * workers
        if are_often_idle or workers >= self.max_workers:
            return None
        self.workers = max(workers, self._target_workers(seconds, wait_share, capacity()))
        if self.workers == workers:
            return None
        self._before_growth = _BeforeGrowth(workers, rate)
        return f"training waited {wait_share:.0%} of the time for {workers} workers, so there are now {self.workers}"

    def _target_workers(self, seconds: float, wait_share: float, capacity: Capacity) -> int:
        """Return enough workers to end the waiting, as far as cores and memory allow, and at most twice as many."""
        workers = self.workers
        by_demand = math.ceil(_SUPPLY_MARGIN * workers / max(0.01, 1 - wait_share))
        by_cores = math.floor(workers * capacity.cores * seconds / max(self._cpu_seconds, 1e-9) + 0.25)
        by_memory = workers + capacity.more_workers
        return min(by_demand, by_cores, by_memory, 2 * workers, self.max_workers)
