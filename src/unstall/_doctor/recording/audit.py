"""Checks each epoch as it runs: was it as long as ``len()`` says, and did it have a new order?"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from unstall._doctor.recording.stats import EpochOrder, Stats, WrongLengthEpoch


class Leeway(NamedTuple):
    """The ways in which a sound epoch can have fewer batches than ``len()`` says."""

    dropped: int = 0  # short batches, of which each worker may drop its own
    ranks: int = 1  # that may split a stream whose length is that of the whole

    def is_short(self, batches: int, length: int) -> bool:
        """Whether an epoch of so many `batches` falls short of `length` by more than these ways explain."""
        is_one_ranks_share = self.ranks > 1 and abs(batches - length / self.ranks) <= self.dropped + 1
        return batches + self.dropped < length and not is_one_ranks_share


class EpochAudit:
    """Follows a loader's epochs, and writes what is wrong with them into `stats`.

    The loader's `Events` owns it for its whole life, sets its public attributes and counts its batches. Only an epoch
    that ends by itself can be short, since the training loop may leave one at any time.
    """

    def __init__(self, stats: Stats) -> None:
        self.stats = stats
        self.certain_length: int | None = None  # the batches in an epoch, where the loader cannot be wrong about them
        self.claimed_length: Callable[[], int | None] | None = None  # otherwise, this asks ``len()``
        self.leeway = Leeway()
        self.resumed = False  # the coming epoch starts part-way
        self.batches = 0  # of the current epoch

        self._order: Hashable | None = None  # of the current epoch
        self._ended = True
        self._previous_left_after = 0  # batches of the previous epoch, if it was left: its iterator may still be in use
        self._accepted_length: int | None = None  # the number of batches that was last found to be right

    def start_epoch(self) -> None:
        """Notes a call of ``iter()``."""
        self._close_order()
        self._previous_left_after = 0 if self._ended else self.batches
        self.batches = 0
        self._ended = False
        self.stats.iter_calls += 1

    def end_epoch(self) -> None:
        """Notes a StopIteration, and checks the length of the epoch that it ends."""
        if self._ended:
            return
        self._ended = True
        self._close_order()
        was_resumed = self.resumed
        self.resumed = False
        if not was_resumed and self.batches != self._accepted_length:
            self._check_length()

    def note_order(self, order: Hashable) -> None:
        """Takes a digest of the current epoch's order, and counts a repeat if the last epoch ran whole with it."""
        self._order = order
        if self.stats.last_order == EpochOrder(order, left_after=None):
            self.stats.repeated_orders += 1

    def _check_length(self) -> None:
        length = None
        if self.claimed_length is not None:
            length = self.claimed_length()
        stats = self.stats
        epoch = WrongLengthEpoch(stats.iter_calls, self.batches, length)
        if not self.batches or (length is not None and self._falls_short(length)):
            stats.short_epoch_count += 1
            stats.short_epochs.append(epoch)
        elif length is not None and self.batches > length:
            stats.overlong_epoch = epoch
        else:
            self._accepted_length = self.batches

    def _falls_short(self, length: int) -> bool:
        left_after = self._previous_left_after
        is_interleaved = left_after < length and left_after + self.batches > length  # with the previous iterator
        return self.leeway.is_short(self.batches, length) and not is_interleaved

    def _close_order(self) -> None:
        """Keeps the order of the epoch that is over, for the next one to be compared with."""
        digest = self._order
        self._order = None
        if digest is None:
            return
        gave_every_batch = self.certain_length is not None and self.batches >= self.certain_length
        if self._ended or gave_every_batch:
            self.stats.last_order = EpochOrder(digest, left_after=None)
            return
        # A look at a few batches before training repeats the order too. So two epochs that were left count as a repeat
        # only if they are equally long.
        order = EpochOrder(digest, left_after=self.batches)
        if self.batches > 1 and order == self.stats.last_order:
            self.stats.repeated_orders += 1
        self.stats.last_order = order
