"""Sizes the buffer and the tasks: what the cost model finds best, within the limits that the loader's arguments set."""

import math
from typing import NamedTuple

from unstall._executor.scheduling.cost_model import CostModel

_MAX_REFILL_SIZE = 3  # planning waits for room for this many batches, if the workers have enough meanwhile
_MAX_EXTRA_BYTES = 16 << 20  # of the batches that `extra_depth` adds
_UNLIMITED = 1 << 30


class Limits(NamedTuple):
    """What the loader's arguments and its dataset allow the scheduler to do."""

    workers: int
    threads: int  # in each worker
    tolerates_bad_samples: bool  # they are skipped or replaced
    splits_batches: bool  # the dataset allows a batch's samples to be loaded apart
    has_default_collation: bool  # it runs none of the user's code, so the main process can do it too
    max_bytes: int  # of undelivered batches
    is_max_bytes_strict: bool  # the user chose `max_bytes`, so even the first batches must respect it
    max_batches: int | None
    min_batches: int = 0
    takes_turns: bool = False  # each batch goes whole to the worker whose turn it is
    forks_ahead: bool = False  # the buffer must also last while the next pass's workers start
    is_first_round: bool = False  # loading has yet to be seen, so each worker gets only one batch


class Sizing:
    """The sizes that are in force. A scheduler owns one, and `update` brings it in line with the measurements."""

    def __init__(self, cost_model: CostModel, limits: Limits) -> None:
        self._cost_model = cost_model
        self.limits = limits
        self.batch_size = 1  # the samples in a full batch
        self.min_depth = 0
        self.extra_depth = 0  # beyond what is useful, so that planning is needed less often

        # Set by `update`. Each counts batches.
        self.depth = 1  # in the buffer, loaded or being loaded
        self.bundle_size = 1  # in one task, if they are loaded whole
        self.refill_size = 1  # that a lazy refill waits to have room for

    def update(self) -> None:
        """Work out `depth`, `bundle_size` and `refill_size` again."""
        limits = self.limits
        batch_size = self.batch_size
        # A worker whose threads outnumber a batch's samples works on several batches at once, like several workers.
        calls_per_batch = batch_size if limits.splits_batches else 1
        workers = limits.workers * math.ceil(limits.threads / calls_per_batch)

        useful_depth = self._cost_model.depth(batch_size, workers, self.should_split(batch_size))
        if limits.is_first_round:
            useful_depth = workers
        elif limits.forks_ahead:
            useful_depth += limits.workers
        max_depth = self.max_depth()
        depth = min(max(self.min_depth, limits.min_batches, useful_depth), max_depth)
        self.bundle_size = max(1, min(self._cost_model.bundle_size(batch_size), depth // (2 * workers)))
        if limits.takes_turns:
            self.bundle_size = 1
        self.refill_size = max(self.bundle_size, min(_MAX_REFILL_SIZE, depth // 3, depth - 2 * workers + 1))

        extra_depth = min(self.extra_depth, max_depth - depth, _MAX_EXTRA_BYTES // (self._cost_model.batch_bytes + 1))
        self.depth = depth + extra_depth
        self.refill_size += extra_depth

    def max_depth(self) -> int:
        """Return how many undelivered batches the limits allow."""
        limits = self.limits
        footprint = self._cost_model.footprint(self.batch_size, self.should_split(self.batch_size))
        if footprint:
            by_bytes = max(1, limits.max_bytes // footprint)
        elif limits.is_max_bytes_strict:
            by_bytes = 1
        else:
            by_bytes = _UNLIMITED
        if limits.max_batches:
            return min(by_bytes, limits.max_batches)
        return by_bytes

    def should_split(self, batch_size: int) -> bool:
        """Return whether several workers should share a batch of this many samples, if it is needed at once."""
        limits = self.limits
        return (
            limits.splits_batches
            and not limits.takes_turns
            and limits.workers > 1
            and self._cost_model.is_worth_splitting(batch_size)
            and not self._cost_model.would_splitting_slow_training(batch_size, limits.workers)
            and self.count_parts(batch_size) > 1
        )

    def is_first_split_costly(self) -> bool:
        return self._cost_model.is_first_split_costly()

    def would_repeat_work(self) -> bool:
        """Return whether batches stay whole only because each part would pay for a first sample."""
        limits = self.limits
        could_split = limits.splits_batches and not limits.takes_turns and limits.workers > 1
        return could_split and self._cost_model.does_splitting_repeat_work(self.batch_size)

    def count_parts(self, samples: int, finished: int = 0, unfinished: int = 0) -> int:
        """Return into how many parts to split these samples, when so many batches come before them."""
        # A part has a sample for each of a worker's threads.
        samples_per_thread = max(1, samples // self.limits.threads)
        return self._cost_model.count_parts(samples_per_thread, self.limits.workers, finished, unfinished)

    def suits_sample_prefetch(self) -> bool:
        """Return whether samples are worth loading apart, and the workers have idle time in which to do it.

        Without idle time, a sample prefetch would only turn an even flow into bursts.
        """
        limits = self.limits
        if not limits.splits_batches or limits.takes_turns or not self._cost_model.is_worth_splitting(self.batch_size):
            return False
        return not self._cost_model.are_workers_saturated(self.batch_size, limits.workers * limits.threads)
