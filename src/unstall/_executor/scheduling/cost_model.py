"""Measured costs in; the size of parts, bundles, slots and the buffer out."""

import math

from unstall._executor.scheduling.slots import SlotSizes
from unstall._pool.round_trips import RoundTripEstimator
from unstall._transport.arena import SMALLEST_SLOT
from unstall._transport.encoding import ALIGNMENT
from unstall._transport.memory import round_up
from unstall._transport.messages import Cost
from unstall._util.smoothing import smooth

# Parts this long make the flow even, while the messages about them stay a small cost.
_PART_SECONDS = 3e-3
# There are more parts than workers only to keep them under this length, so that a slow one holds up little.
_LONG_PART_SECONDS = 50e-3
_MOST_PARTS = 16
# With finished batches in hand, a part may take this share of the time that they last.
_SLACK_SHARE = 0.75
# Sharing a batch costs each sample a pickle and an unpickle, which must stay small beside loading it.
_CHEAPEST_SHARED_SAMPLE = 200e-6
_MOST_SHIPPING_SHARE = 0.25
# Cheap batches are bundled into tasks of this size, so that they share one message.
_BUNDLE_SECONDS = 5e-3
_BUNDLE_BYTES = 2 << 20
_LARGEST_BUNDLE = 16
# Before anything is measured: this many batches, shared unless they are huge.
_FIRST_DEPTH = 4
_LARGEST_UNMEASURED_SHARED = 256
_ROOMS_IN_A_SHARED_SLOT = 3  # for the rows, the samples and the collation
# Without stragglers, large batches are not queued beyond this.
_CALM_BYTES = 512 << 20
# A task that overruns by less than this was only waiting for a core.
_SHORTEST_STRAGGLE = 0.02
# Stragglers come in clusters, and after one the buffer takes a while to fill again.
_STRAGGLE_COVER = 3.0
_STRAGGLE_FADE = 0.998  # for each batch: half is forgotten after 350
_HICCUPS = 2  # any machine has so many. More are stragglers, which would queue up behind each other in a bundle
_MOST_STRAGGLE_DEPTH = 256
_STARVED = 0.2  # a step as a share of the time that the workers need for a batch
_STEP_FADE = 0.8
_SIZE_FADE = 0.95
# On a near network much of a round trip is computing, in the trainer and the worker. So a part lasts this many trips.
_TRIPS_PER_PART = 50
_TRIPS_PER_BUNDLE = 8  # fewer, since a bundle holds its first batch back
# A larger batch is not shared between other machines: its samples would cross the network three times.
_LARGEST_SHARED_REMOTELY = 1 << 20
_MOST_TRIP_DEPTH = 256
_TRIP_COVER = 3.0  # a shared batch may make two trips, and they vary


def _peak(peak: int, value: int) -> int:
    return max(value, int(peak * _SIZE_FADE)) if value else peak


class CostModel:
    """One for each loader, so that what it has learned outlasts the workers."""

    def __init__(self) -> None:
        self.round_trips = RoundTripEstimator()
        self._slots = SlotSizes.here()
        self.shippable = True
        self.seed_all = False
        self.batch_bytes = 0
        self.sample_bytes = 0
        self.row_sizes: tuple[int, ...] = ()
        self._outside_rows = 0
        self._loading: float | None = None  # seconds for each sample, as are the next two
        self._shipping: float | None = None
        self._whole: float | None = None
        self._straggle = 0.0
        self._stragglers = 0.0  # how many there have been of late
        self._step = 0.0  # the longest recent time from a batch to the request for the next
        self._interval: float | None = None
        self._last_delivery: float | None = None

    def observe_batches(self, cost: Cost) -> None:
        self.batch_bytes = _peak(self.batch_bytes, cost.largest)
        if cost.samples:
            self._observe_loading(cost)
            self._whole = smooth(self._whole, cost.total / cost.samples)

    def observe_samples(self, cost: Cost) -> None:
        if cost.samples:  # a task that fails as a whole measures none
            self._observe_loading(cost)
        if cost.largest:
            self._shipping = smooth(self._shipping, cost.shipping / cost.samples)
            self.sample_bytes = _peak(self.sample_bytes, cost.largest)
            self._outside_rows = _peak(self._outside_rows, cost.outside_rows)
            self.row_sizes = cost.row_sizes

    def observe_request(self, now: float) -> None:
        if self._last_delivery is not None:
            self._step = max(now - self._last_delivery, self._step * _STEP_FADE)

    def is_starved(self, size: int, workers: int) -> bool:
        """Whether training takes so little time beside loading that the workers never rest."""
        return self._last_delivery is not None and self._step < _STARVED * size * (self._loading or 0.0) / workers

    def observe_delivery(self, now: float) -> None:
        if self._last_delivery is not None:
            self._interval = smooth(self._interval, now - self._last_delivery)
        self._last_delivery = now
        self._straggle *= _STRAGGLE_FADE
        self._stragglers *= _STRAGGLE_FADE

    def _observe_loading(self, cost: Cost) -> None:
        if cost.warm and self._loading is not None:
            overrun = cost.loading - 2 * self._loading * cost.samples
            if overrun > _SHORTEST_STRAGGLE:
                self._straggle = max(self._straggle, overrun)
                self._stragglers += 1
        self._loading = smooth(self._loading, cost.loading / cost.samples)

    def is_worth_sharing(self, size: int) -> bool:
        """Whether the samples of a batch of this size are worth shipping one by one."""
        if self._loading is None:
            return self.shippable and size <= _LARGEST_UNMEASURED_SHARED
        return (
            self.shippable
            and not (
                self.round_trips.seconds and (self.batch_bytes or size * self.sample_bytes) > _LARGEST_SHARED_REMOTELY
            )
            and max(self.batch_bytes, size * self.sample_bytes) <= self._slots.largest_shared
            and self._loading >= _CHEAPEST_SHARED_SAMPLE
            and (self._shipping or 0.0) <= _MOST_SHIPPING_SHARE * self._loading
        )

    def parts(self, size: int, workers: int, finished: int = 0) -> int:
        """Into how many parts to cut a batch that is worth sharing, when so many `finished` ones come before it."""
        if self._loading is None:
            return min(workers, size)
        seconds = size * self._loading
        longest = max(
            _PART_SECONDS, _TRIPS_PER_PART * self.round_trips.seconds, _SLACK_SHARE * finished * (self._interval or 0.0)
        )
        most = workers * max(1, min(_MOST_PARTS, int(seconds / _LONG_PART_SECONDS)) // workers)
        return max(1, min(int(seconds / longest), size, most))

    def bundle(self, size: int) -> int:
        """How many whole batches to put in one task."""
        if self._whole is None or self._stragglers > _HICCUPS:
            return 1
        by_time = max(_BUNDLE_SECONDS, _TRIPS_PER_BUNDLE * self.round_trips.seconds) / (self._whole * size + 1e-9)
        return max(1, min(int(by_time), _BUNDLE_BYTES // (self.batch_bytes + 1), _LARGEST_BUNDLE))

    def footprint(self, size: int, shared: bool) -> int:
        """The bytes that an undelivered batch holds, or 0 if that is not known yet."""
        batch = self.batch_bytes or size * self.sample_bytes
        return batch + size * self._outside_rows if shared else batch

    def depth(self, size: int, workers: int, shared: bool) -> int:
        """How many batches to load ahead, if memory allows."""
        bundle = 1 if shared else self.bundle(size)
        room = self.room_for_batches(bundle) * (_ROOMS_IN_A_SHARED_SLOT if shared else 1)
        slots = max(1, self._slots.most_mapped // max(SMALLEST_SLOT, room))
        return min(self._useful_depth(size, workers, shared), slots * bundle)

    def _useful_depth(self, size: int, workers: int, shared: bool) -> int:
        footprint = self.footprint(size, shared)
        if not footprint:
            return _FIRST_DEPTH if shared else max(_FIRST_DEPTH, workers)
        least = _FIRST_DEPTH + (0 if shared else workers) if workers > 1 else _FIRST_DEPTH
        depth = max(least, min(2 * workers + 2, _CALM_BYTES // footprint)) * self.bundle(size)
        if self._interval and self._straggle > _SHORTEST_STRAGGLE / 2:
            depth += min(_MOST_STRAGGLE_DEPTH, math.ceil(_STRAGGLE_COVER * self._straggle / self._interval))
        if self.round_trips.seconds and self._loading is not None:
            interval = max(self._interval or 0.0, size * self._loading / workers, 1e-6)
            on_the_way = math.ceil(_TRIP_COVER * self.round_trips.seconds / interval)
            depth += min(on_the_way, _MOST_TRIP_DEPTH, _CALM_BYTES // footprint)
        return depth

    def room_for_batches(self, count: int) -> int:
        return self._slots.room_for(self.batch_bytes * count) if self.batch_bytes else self._slots.unmeasured()

    def room_for_sample(self, size: int) -> int:
        """For each sample of a batch of this size."""
        if self.sample_bytes:
            return self._slots.room_for(self.sample_bytes, size)
        return round_up(self.room_for_batches(1) // size + 1, ALIGNMENT)
