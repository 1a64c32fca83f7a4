"""Checks each epoch as it runs: did it have its length, and a new order?"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from unstall._doctor.recording.stats import Stats, WrongLengthEpoch


class Leeway(NamedTuple):
    """The ways in which a sound epoch can have fewer batches than ``len()`` says."""

    dropped: int = 0  # short batches, of which each worker may drop its own
    ranks: int = 1  # that may split a stream whose length is that of the whole

    def is_short(self, batches: int, length: int) -> bool:
        is_a_share = self.ranks > 1 and abs(batches - length / self.ranks) <= self.dropped + 1
        return batches + self.dropped < length and not is_a_share


class Audit:
    """One for each loader. Only an epoch that ends by itself can be short: the trainer may leave one at any time."""

    def __init__(self, stats: Stats) -> None:
        self.stats = stats
        self.length: Callable[[], int | None] | None = None  # None where the loader cannot be wrong about it
        self.leeway = Leeway()
        self.resumed = False  # the coming epoch starts part-way
        self.batches = 0
        self.whole: int | None = None  # the batches in an epoch, where that is certain
        self._order: Hashable | None = None
        self._ended = True
        self._left_after = 0  # batches of the previous epoch, if it was left: its iterator may still be in use
        self._sound: int | None = None  # the number of batches that was last found to be right

    def start(self) -> None:
        self._settle_order()
        self._left_after = 0 if self._ended else self.batches
        self.batches, self._ended = 0, False
        self.stats.passes += 1

    def end(self) -> None:
        if self._ended:
            return
        self._ended = True
        self._settle_order()
        resumed, self.resumed = self.resumed, False
        if resumed or self.batches == self._sound:
            return
        length = None if self.length is None else self.length()
        stats = self.stats
        this = WrongLengthEpoch(stats.passes, self.batches, length)
        if not self.batches or (length is not None and self._falls_short(length)):
            stats.short_epochs += 1
            stats.short.append(this)
        elif length is not None and self.batches > length:
            stats.overlong = this
        else:
            self._sound = self.batches

    def _falls_short(self, length: int) -> bool:
        interleaved = self._left_after < length and self._left_after + self.batches > length
        return self.leeway.is_short(self.batches, length) and not interleaved

    def ordered(self, order: Hashable) -> None:
        """`order` stands for this epoch's order, which ought to be new."""
        self._order, last = order, self.stats.last_order
        self.stats.repeated_orders += last is not None and last == (order, None)

    def _settle_order(self) -> None:
        """A look at a few batches before training repeats the order too, so epochs that were left must be as long."""
        order, self._order = self._order, None
        if order is not None:
            is_whole = self._ended or (self.whole is not None and self.batches >= self.whole)
            this = order, None if is_whole else self.batches
            self.stats.repeated_orders += not is_whole and self.batches > 1 and this == self.stats.last_order
            self.stats.last_order = this
