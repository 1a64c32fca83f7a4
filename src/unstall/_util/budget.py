"""Limits work that nobody asked for, such as taking a state, to a share of the time."""

from collections.abc import Callable
from time import perf_counter

_SNAPSHOT_SHARE = 0.02
# So much may be spent at once. It is less than starting a worker costs, and lets a short run take every cheap state.
_MAX_CREDIT_SECONDS = 0.005
# Writing a state takes several times its size in memory. A larger one is not worth that unless the loader is saved.
_MAX_UNASKED_STATE_BYTES = 8 << 20


class TimeBudget:
    """Allows some work whenever its earlier runs have cost no more than a share of the time since."""

    def __init__(self, share: float, clock: Callable[[], float] = perf_counter) -> None:
        self._share = share
        self._clock = clock
        self._paid_off_at = clock() - _MAX_CREDIT_SECONDS / share

    def allows(self) -> bool:
        return self._clock() >= self._paid_off_at

    def charge(self, seconds: float) -> None:
        """Note that the work has just run, for so long."""
        with_full_credit = self._clock() - _MAX_CREDIT_SECONDS / self._share
        self._paid_off_at = max(self._paid_off_at, with_full_credit) + seconds / self._share


class SnapshotSchedule:
    """Says after which batches to take the state of a stream or a sampler. It lasts as long as that object's reader."""

    def __init__(self, every: int | None) -> None:
        """`every` is a number of batches. With None, states take 2% of the time."""
        self.every = every
        self.budget = TimeBudget(_SNAPSHOT_SHARE)
        self.is_saved = False  # the user has saved or loaded the loader's state

    @property
    def max_bytes(self) -> int | None:
        """The size of the largest state to take."""
        return None if self.is_saved or self.every is not None else _MAX_UNASKED_STATE_BYTES

    def is_due(self, batches: int) -> bool:
        """Whether to take one after so many batches of a pass."""
        if self.every is None:
            return self.budget.allows()
        return batches % self.every == 0
