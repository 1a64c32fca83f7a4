"""Turns the measured costs of loading into sizes: of parts, of bundles, of slots and of the buffer.

An expensive batch is split into parts, which several workers load at once. Cheap batches are loaded whole, several to
a task, and those make a bundle. A straggler is a task that takes far longer than is usual.
"""

import math
import statistics
from collections import deque

from unstall._executor.scheduling.slots import SlotSizes
from unstall._pool.round_trips import RoundTripEstimator
from unstall._transport.arena import MIN_SLOT_BYTES
from unstall._transport.encoding import ALIGNMENT
from unstall._transport.memory import round_up
from unstall._transport.messages import Cost
from unstall._util.smoothing import smooth

# Parts

# Parts this long make the flow even, while the messages about them stay a small cost.
_PART_SECONDS = 3e-3
# There are more parts than workers only to keep them under this length, so that a slow one holds up little.
_LONG_PART_SECONDS = 50e-3
_MAX_PARTS = 16
# With finished batches in the buffer, a part may take this share of the time that they last.
_SLACK_SHARE = 0.75
# Splitting a batch costs each sample a pickle and an unpickle, which must stay small beside loading it.
_MIN_SPLIT_SAMPLE_SECONDS = 200e-6
_MAX_COPYING_SHARE = 0.25
# Workers that compute and cannot keep up have no time to spare. With its unpickle and its messages, a sample's copy
# takes about three times what is measured, so this adds a tenth.
_MAX_COPYING_SHARE_WHEN_BEHIND = 0.03
_MIN_COMPUTING_SHARE = 0.4  # of a task's time
_MIN_COSTLY_BATCH_BYTES = 4 << 20  # a second copy of this, into new memory, takes milliseconds
# Before anything is measured, batches are split unless they have more samples than this.
_MAX_UNMEASURED_SPLIT_SAMPLES = 256

# Each part pays again for whatever its first sample costs more than the others. All that may add this share of work.
_MAX_REPEATED_SHARE = 0.1
_FIRST_SAMPLES_KEPT = 15

# Bundles

# Cheap batches are bundled into tasks of this size, so that they share one message.
_BUNDLE_SECONDS = 5e-3
_BUNDLE_BYTES = 2 << 20
_MAX_BUNDLE_SIZE = 16

# The buffer

_FIRST_DEPTH = 4  # batches, before anything is measured
_AREAS_IN_A_SPLIT_SLOT = 3  # for the rows, the samples and the collation
# Without stragglers, large batches are not queued beyond this.
_USUAL_BUFFER_BYTES = 512 << 20
_PEAK_BYTES_DECAY = 0.95
# The workers never rest if a training step takes less than this share of the time that they need for a batch.
_SATURATED_STEP_SHARE = 0.2
_STEP_DECAY = 0.8
_MIN_STEP_SECONDS = 1e-3

# Stragglers

# A task that overruns by less than this may only have waited for a core, which not every system counts.
_MIN_OVERRUN_SECONDS = 0.02
# Stragglers come in clusters, and after one the buffer takes a while to fill again.
_OVERRUN_SAFETY_FACTOR = 3.0
_STRAGGLER_DECAY = 0.998  # for each batch: half is forgotten after 350
# Any machine has this many. More of them would queue up behind each other in a bundle.
_USUAL_STRAGGLERS = 2
_MAX_DEPTH_FOR_STRAGGLERS = 256

# Workers on other machines

# On a near network much of a round trip is computing, at both ends. So a part lasts this many trips.
_TRIPS_PER_PART = 50
_TRIPS_PER_BUNDLE = 8  # fewer, since a bundle holds its first batch back
# A larger batch is not split between other machines: its samples would cross the network three times.
_MAX_REMOTE_SPLIT_BYTES = 1 << 20
_MAX_DEPTH_FOR_TRIPS = 256
_TRIP_SAFETY_FACTOR = 3.0  # a split batch may make two trips, and they vary


def _recent_peak(peak: int, value: int) -> int:
    """Update a maximum that slowly forgets. A value of 0 means that nothing was measured."""
    if not value:
        return peak
    return max(value, int(peak * _PEAK_BYTES_DECAY))


class CostModel:
    """What a loader has learned about the time and the memory that its batches take.

    The worker manager owns one for the life of the loader, so that what was learned outlasts the workers.
    """

    def __init__(self) -> None:
        self.round_trips = RoundTripEstimator()
        self._slot_sizes = SlotSizes.for_this_system()

        # Learned from tasks that workers have refused:
        self.can_copy_samples = True  # from one worker to another
        self.seed_all = False  # workers must seed every generator, even those that seem unused

        # Sizes. Each is 0 until it has been measured.
        self.batch_bytes = 0
        self.sample_bytes = 0
        self.row_sizes: tuple[int, ...] = ()  # of a sample's large tensors, which go straight into the batch's rows
        self._bytes_outside_rows = 0  # of a sample

        # Seconds for each sample:
        self._loading_seconds: float | None = None  # in the dataset
        self._copying_seconds: float | None = None  # that splitting its batch adds
        self._cpu_seconds: float | None = None  # on a core
        self._total_seconds: float | None = None  # all told, in a batch that is loaded whole

        # What a task's first sample costs more than its others, as a multiple of one of those:
        self._first_excesses: deque[tuple[float, float]] = deque(maxlen=_FIRST_SAMPLES_KEPT)  # in time, and in bytes
        self._first_excess = 0.0  # the greater of their medians
        self._has_warm_excess = False

        self._overrun_seconds = 0.0  # of the worst recent straggler
        self._recent_stragglers = 0.0
        self._step_seconds = 0.0  # the longest recent time from a delivery to the request for the next batch
        self._usual_step_seconds: float | None = None
        self._delivery_interval: float | None = None
        self._last_delivery: float | None = None

    # Measurements

    def observe_batches(self, cost: Cost) -> None:
        """Record a task that made whole batches, by loading or only by collating."""
        self.batch_bytes = _recent_peak(self.batch_bytes, cost.largest)
        if cost.samples:
            self._observe_loading(cost)
            self._total_seconds = smooth(self._total_seconds, cost.total / cost.samples)

    def observe_samples(self, cost: Cost) -> None:
        """Record a task that loaded a part of a batch."""
        if cost.samples:  # a task that fails as a whole measures none
            self._observe_loading(cost)
        if cost.largest:
            self._copying_seconds = smooth(self._copying_seconds, cost.encoding / cost.samples)
            self.sample_bytes = _recent_peak(self.sample_bytes, cost.largest)
            self._bytes_outside_rows = _recent_peak(self._bytes_outside_rows, cost.outside_rows)
            self.row_sizes = cost.row_sizes

    def observe_request(self, now: float, is_first_of_pass: bool = False) -> None:
        """Record that the user has asked for the next batch."""
        if self._last_delivery is None:
            return
        seconds = now - self._last_delivery
        self._step_seconds = max(seconds, self._step_seconds * _STEP_DECAY)
        if not is_first_of_pass:  # which includes the loader's own start of the pass
            self._usual_step_seconds = smooth(self._usual_step_seconds, seconds)

    def do_steps_take_time(self) -> bool:
        """Return whether the user does anything between batches, behind which other work could be hidden."""
        return (self._usual_step_seconds or 0.0) >= _MIN_STEP_SECONDS

    def observe_delivery(self, now: float) -> None:
        """Record that a batch has gone to the user."""
        if self._last_delivery is not None:
            self._delivery_interval = smooth(self._delivery_interval, now - self._last_delivery)
        self._last_delivery = now
        self._overrun_seconds *= _STRAGGLER_DECAY
        self._recent_stragglers *= _STRAGGLER_DECAY

    def _observe_loading(self, cost: Cost) -> None:
        if cost.warm and self._loading_seconds is not None:
            overrun = cost.loading - cost.queued - 2 * self._loading_seconds * cost.samples
            if overrun > _MIN_OVERRUN_SECONDS:
                self._overrun_seconds = max(self._overrun_seconds, overrun)
                self._recent_stragglers += 1
        self._loading_seconds = smooth(self._loading_seconds, cost.loading / cost.samples)
        self._cpu_seconds = smooth(self._cpu_seconds, min(cost.cpu, cost.total) / cost.samples)
        if cost.first_excess is not None:
            self._observe_first_sample(cost.first_excess, cost.warm)

    def _observe_first_sample(self, excess: tuple[float, float], warm: bool) -> None:
        """A worker's first task overstates the excess, and so counts only until there is another."""
        if self._has_warm_excess and not warm:
            return
        if warm and not self._has_warm_excess:
            self._has_warm_excess = True
            self._first_excesses.clear()
        self._first_excesses.append(excess)
        self._first_excess = max(map(statistics.median_low, zip(*self._first_excesses, strict=True)))

    # Tasks. Here and below, `batch_size` counts samples.

    def are_workers_saturated(self, batch_size: int, workers: int) -> bool:
        """Return whether training takes so little time beside loading that the workers never rest."""
        if self._last_delivery is None or self._loading_seconds is None:
            return False
        return self._step_seconds < _SATURATED_STEP_SHARE * batch_size * self._loading_seconds / workers

    def is_worth_splitting(self, batch_size: int) -> bool:
        """Return whether a batch's samples are worth copying one by one, so that several workers can load them."""
        if not self.can_copy_samples:
            return False
        if self._loading_seconds is None:
            return batch_size <= _MAX_UNMEASURED_SPLIT_SAMPLES

        bytes_of_samples = batch_size * self.sample_bytes
        if self.round_trips.seconds and (self.batch_bytes or bytes_of_samples) > _MAX_REMOTE_SPLIT_BYTES:
            return False
        if max(self.batch_bytes, bytes_of_samples) > self._slot_sizes.max_split_batch_bytes:
            return False
        if self._loading_seconds < _MIN_SPLIT_SAMPLE_SECONDS or self._max_parts(batch_size) == 1:
            return False
        return (self._copying_seconds or 0.0) <= _MAX_COPYING_SHARE * self._loading_seconds

    def would_splitting_slow_training(self, batch_size: int, workers: int) -> bool:
        """Return whether training waits for workers that compute, and copying the samples would add to their work."""
        if self._loading_seconds is None or self._cpu_seconds is None or self._copying_seconds is None:
            return False
        is_behind = self._step_seconds < batch_size * self._loading_seconds / workers
        is_computing = self._cpu_seconds > _MIN_COMPUTING_SHARE * self._loading_seconds
        # Writing a row takes the place of stacking it, and so adds nothing.
        added_seconds = self._copying_seconds * self._bytes_outside_rows / self.sample_bytes
        is_costly = added_seconds > _MAX_COPYING_SHARE_WHEN_BEHIND * self._loading_seconds
        return is_behind and is_computing and is_costly

    def is_first_split_costly(self) -> bool:
        """Return whether batches are large and none has been split. Until then, a split one is copied twice."""
        return self._copying_seconds is None and self.batch_bytes >= _MIN_COSTLY_BATCH_BYTES

    def does_splitting_repeat_work(self, batch_size: int) -> bool:
        """Return whether a cache that only whole batches would use has been measured, where samples are not cheap."""
        is_cheap = (self._loading_seconds or 0.0) < _MIN_SPLIT_SAMPLE_SECONDS
        return self._has_warm_excess and not is_cheap and self._max_parts(batch_size) == 1

    def _max_parts(self, batch_size: int) -> int:
        if self._first_excess <= 0:
            return max(2, batch_size)
        return 1 + int(_MAX_REPEATED_SHARE * (batch_size + self._first_excess) / self._first_excess)

    def count_parts(self, batch_size: int, workers: int, finished: int = 0, unfinished: int = 0) -> int:
        """Return into how many parts to split a batch, when so many others are to be delivered before it."""
        if self._loading_seconds is None:
            return min(workers, batch_size)
        batch_seconds = batch_size * self._loading_seconds
        interval = self._delivery_interval or 0.0
        # An unfinished batch adds to the slack too, if training takes longer over it than the workers do.
        gain_per_batch = max(0.0, min(interval, self._step_seconds) - batch_seconds / workers)
        slack_seconds = _SLACK_SHARE * (finished * interval + unfinished * gain_per_batch)
        part_seconds = max(_PART_SECONDS, _TRIPS_PER_PART * self.round_trips.seconds, slack_seconds)
        long_parts = min(_MAX_PARTS, int(batch_seconds / _LONG_PART_SECONDS))
        parts_per_worker = max(1, long_parts // workers)
        parts = min(int(batch_seconds / part_seconds), batch_size, workers * parts_per_worker)
        return max(1, min(parts, self._max_parts(batch_size)))

    def bundle_size(self, batch_size: int) -> int:
        """Return how many whole batches to put in one task."""
        if self._total_seconds is None or self._recent_stragglers > _USUAL_STRAGGLERS:
            return 1
        task_seconds = max(_BUNDLE_SECONDS, _TRIPS_PER_BUNDLE * self.round_trips.seconds)
        by_time = int(task_seconds / (self._total_seconds * batch_size + 1e-9))
        by_bytes = _BUNDLE_BYTES // (self.batch_bytes + 1)
        return max(1, min(by_time, by_bytes, _MAX_BUNDLE_SIZE))

    # The buffer

    def footprint(self, batch_size: int, is_split: bool) -> int:
        """Return the bytes that an undelivered batch holds, or 0 if that is not known yet."""
        batch_bytes = self.batch_bytes or batch_size * self.sample_bytes
        if is_split:
            return batch_bytes + batch_size * self._bytes_outside_rows
        return batch_bytes

    def depth(self, batch_size: int, workers: int, is_split: bool) -> int:
        """Return how many batches are worth loading ahead, as far as their slots fit in the address space."""
        if is_split:
            batches_per_slot = 1
            slot_bytes = self.room_for_batches(1) * _AREAS_IN_A_SPLIT_SLOT
        else:
            batches_per_slot = self.bundle_size(batch_size)
            slot_bytes = self.room_for_batches(batches_per_slot)
        max_slots = max(1, self._slot_sizes.max_mapped_bytes // max(MIN_SLOT_BYTES, slot_bytes))
        return min(self._useful_depth(batch_size, workers, is_split), max_slots * batches_per_slot)

    def _useful_depth(self, batch_size: int, workers: int, is_split: bool) -> int:
        """Return enough batches to keep every worker busy, and to last through a straggler and a round trip."""
        footprint = self.footprint(batch_size, is_split)
        if not footprint:
            return _FIRST_DEPTH if is_split else max(_FIRST_DEPTH, workers)

        min_depth = _FIRST_DEPTH
        if workers > 1 and not is_split:
            min_depth += workers
        by_bytes = _USUAL_BUFFER_BYTES // footprint
        depth = max(min_depth, min(2 * workers + 2, by_bytes)) * self.bundle_size(batch_size)

        if self._delivery_interval and self._overrun_seconds > _MIN_OVERRUN_SECONDS / 2:
            used_meanwhile = math.ceil(_OVERRUN_SAFETY_FACTOR * self._overrun_seconds / self._delivery_interval)
            depth += min(used_meanwhile, _MAX_DEPTH_FOR_STRAGGLERS)

        if self.round_trips.seconds and self._loading_seconds is not None:
            interval = max(self._delivery_interval or 0.0, batch_size * self._loading_seconds / workers, 1e-6)
            on_the_way = math.ceil(_TRIP_SAFETY_FACTOR * self.round_trips.seconds / interval)
            depth += min(on_the_way, _MAX_DEPTH_FOR_TRIPS, by_bytes)
        return depth

    # Slots

    def room_for_batches(self, count: int) -> int:
        """Return the bytes to reserve for this many whole batches together."""
        if self.batch_bytes:
            return self._slot_sizes.room_for(self.batch_bytes * count)
        return self._slot_sizes.unmeasured()

    def room_for_sample(self, batch_size: int) -> int:
        """Return the bytes to reserve for each sample of a batch."""
        if self.sample_bytes:
            return self._slot_sizes.room_for(self.sample_bytes, batch_size)
        return round_up(self.room_for_batches(1) // batch_size + 1, ALIGNMENT)
