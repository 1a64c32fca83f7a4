"""``num_workers="auto"``: how many workers there should be. It only ever grows."""

import math
from collections.abc import Callable
from typing import NamedTuple

from unstall._transport.messages import Cost

# Each verdict rests on at least this much.
_SECONDS, _BATCHES = 0.25, 4
_WAIT_WORTH_MENDING = 0.02  # of the trainer's time
_BUSY = 0.6  # workers that are idle more often are held up by something that more of them would not mend
_MARGIN = 1.15  # supply that only just meets demand never fills the buffer
_LEAST_GAIN = 0.25  # of what the added workers should have brought
_CHANGED = 0.6  # once the rate is below this share of what it was, more workers may help after all


class Capacity(NamedTuple):
    """This rank's share of the machine."""

    cores: float
    more_workers: int  # that would fit in memory


class Autoscaler:
    def __init__(self, workers: int, most: int) -> None:
        self.workers, self.most = workers, most
        self._trial: tuple[int, float] | None = None  # the workers and the rate before the latest growth
        self._stalled_at: float | None = None  # the rate at which growing did not help
        self._begin(None)

    def _begin(self, now: float | None) -> None:
        self._since, self._batches, self._waited, self._busy, self._cpu = now, 0, 0.0, 0.0, 0.0

    def observe_work(self, cost: Cost, threads: int) -> None:
        self._busy += cost.total / threads
        self._cpu += cost.cpu

    def observe_wait(self, seconds: float) -> None:
        self._waited += seconds

    def observe_delivery(self, now: float, starting: bool, room: Callable[[], Capacity]) -> str | None:
        """Returns the reason, if `workers` has grown."""
        if starting or self._since is None:
            self._begin(now)
            return None
        self._batches += 1
        if self._batches < max(_BATCHES, self.workers // 2) or now - self._since < _SECONDS:
            return None
        reason = self._review(now - self._since, room)
        self._begin(None if reason else now)
        return reason

    def _review(self, seconds: float, room: Callable[[], Capacity]) -> str | None:
        workers, rate, wait = self.workers, self._batches / seconds, self._waited / seconds
        trial, self._trial = self._trial, None
        if wait < _WAIT_WORTH_MENDING:
            return None
        if trial is not None and rate < trial[1] * (1 + _LEAST_GAIN * (workers / trial[0] - 1)):
            self._stalled_at = rate
        if self._stalled_at is not None and rate > _CHANGED * self._stalled_at:
            return None
        self._stalled_at = None
        if self._busy < _BUSY * seconds * workers or workers >= self.most:
            return None
        share = room()
        by_demand = math.ceil(_MARGIN * workers / max(0.01, 1 - wait))
        by_cores = math.floor(workers * share.cores * seconds / max(self._cpu, 1e-9) + 0.25)
        self.workers = max(workers, min(by_demand, by_cores, 2 * workers, workers + share.more_workers, self.most))
        if self.workers == workers:
            return None
        self._trial = workers, rate
        return f"training waited {wait:.0%} of the time for {workers} workers, so there are now {self.workers}"
