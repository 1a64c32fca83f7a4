"""Follows each batch from the moment it is planned until it is delivered.

    predicted --the real sampler asks for it--> requested --> delivered

Meanwhile it is loaded in one of three ways: whole; in parts that are then collated; or from prefetched samples.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from unstall._executor.scheduling.cost_model import CostModel
from unstall._executor.scheduling.records import Batch, SamplePrefetch, Uncollated
from unstall._executor.scheduling.sizing import Limits, Sizing
from unstall._executor.scheduling.tasks import TakeSlot, TaskTable
from unstall._rng.seeds import PassInfo
from unstall._sampling.reader import BatchRequest, same_keys
from unstall._transport.failure import Failure
from unstall._transport.messages import Done

# The main process collates a batch of up to this size itself if it is due, or if the workers are on other machines.
# That is quicker than asking one of them.
_MAX_BYTES_TO_COLLATE_HERE = 1 << 20
_FINISHED_TO_SKIP_POLL = 3


class Scheduler:
    """The queue of planned batches. It decides when and how each is loaded, and says when one is ready.

    A dispatcher owns it, and keeps it when the workers are restarted.
    """

    def __init__(self, cost_model: CostModel, limits: Limits, take_slot: TakeSlot) -> None:
        self.sizing = Sizing(cost_model, limits)
        self.tasks = TaskTable(cost_model, take_slot)
        self.requested: deque[Batch] = deque()  # by the real sampler
        self.predicted: deque[Batch] = deque()  # these come after all that are requested
        self.horizon: int | None = None  # load no more than this many of the batches to come
        self.last_open_pass: int | None = None  # send nothing for a later pass, whose workers are not there yet
        self._cost_model = cost_model
        self._unsent: deque[Batch] = deque()  # those of both queues that have not been sent, in order
        self._prefetches: dict[int, SamplePrefetch] = {}  # by the number of the pass
        self._has_dropped = False  # since the last call of `unneeded_tasks`
        self._has_gaps = False  # after a reload, sent batches may follow unsent ones
        self._has_split = False  # a batch, since the current pass began

    # Planning

    def room(self) -> int:
        """Return how many more batches are worth planning now."""
        depth = self.sizing.depth
        if self.horizon is not None:
            depth = min(depth, self.horizon)
        return depth - len(self.requested) - len(self.predicted)

    def add_request(self, request: BatchRequest, pass_info: PassInfo) -> None:
        """Plan a batch that the real sampler has asked for, and that was not predicted."""
        assert not self.predicted
        self.requested.append(self._plan(request, pass_info))

    def add_prediction(self, request: BatchRequest, pass_info: PassInfo) -> None:
        """Plan a batch that the real sampler is expected to ask for."""
        self.predicted.append(self._plan(request, pass_info))

    def is_predicted(self, request: BatchRequest, pass_info: PassInfo) -> bool:
        """Return whether the first predicted batch is this one, with the same keys and the same seeds."""
        if not self.predicted:
            return False
        first = self.predicted[0]
        return (
            first.request.number == request.number
            and first.pass_info == pass_info
            and same_keys(first.request.keys, request.keys)
        )

    def confirm_prediction(self, request: BatchRequest) -> None:
        """Note that the real sampler has asked for the first predicted batch."""
        batch = self.predicted.popleft()
        self.requested.append(batch)
        batch.request = request

    def _plan(self, request: BatchRequest, pass_info: PassInfo) -> Batch:
        batch = Batch(request, pass_info)
        self._unsent.append(batch)
        if request.number == 0 or request.size > self.sizing.batch_size:
            self.sizing.batch_size = max(1, request.size)
            self.sizing.update()
        return batch

    def prefetch_samples(self, pass_info: PassInfo, indices: Sequence[int], current_pass: PassInfo) -> bool:
        """Load the samples of a later pass in any order. Returns False if the buffer has no room for them."""
        if pass_info.number in self._prefetches:
            return True
        sizing = self.sizing
        batches = math.ceil(len(indices) / sizing.batch_size)
        prefetched = sum(other.batches for other in self._prefetches.values() if other.pass_info != current_pass)
        planned = len(self.requested) + len(self.predicted)
        if self.room() <= prefetched or planned + prefetched + batches > sizing.max_depth():
            return False
        keys = [int(index) for index in indices]
        sources = self.tasks.send_prefetch(keys, pass_info, sizing.count_parts(len(keys)), sizing.batch_size)
        self._prefetches[pass_info.number] = SamplePrefetch(pass_info, batches, dict(zip(keys, sources, strict=True)))
        return True

    # Dropping

    def begin_pass(self, pass_info: PassInfo) -> None:
        """Drop everything that can serve neither this pass nor a later one."""
        number = pass_info.number
        self.tasks.begin_pass(number)
        self._has_split = False
        outdated = [batch for batch in self.predicted if batch.pass_info.number < number]
        self._drop([*self.requested, *outdated])
        if number in self._prefetches and self._prefetches[number].pass_info != pass_info:
            self._drop_prefetches(first_pass=number)
        self._prefetches = {other: prefetch for other, prefetch in self._prefetches.items() if other >= number}

    def drop_predictions(self) -> None:
        self._drop(list(self.predicted))

    def drop_later_passes(self, current_pass: PassInfo) -> None:
        """Drop the batches and the samples that were loaded for passes after this one."""
        self._drop([batch for batch in self.predicted if batch.pass_info.number > current_pass.number])
        self._drop_prefetches(first_pass=current_pass.number + 1)

    def reload(self, is_stale: Callable[[Batch], bool] = lambda _: False) -> None:
        """Start again on every batch that is not finished, or is stale, and drop all prefetched samples."""
        to_reload = [batch for batch in (*self.requested, *self.predicted) if batch.outcome is None or is_stale(batch)]
        new_batches = {batch: Batch(batch.request, batch.pass_info) for batch in to_reload}
        requested = [new_batches.get(batch, batch) for batch in self.requested]
        predicted = [new_batches.get(batch, batch) for batch in self.predicted]
        self._drop(to_reload)
        self._drop_prefetches(first_pass=0)
        self.requested = deque(requested)
        self.predicted = deque(predicted)
        self._unsent = deque(batch for batch in (*requested, *predicted) if not batch.sent)
        self._has_gaps = True
        self.tasks.discard_outbox()
        self.sizing.update()

    def pass_that_needs(self, task_id: int) -> PassInfo | None:
        """Return the pass that an unanswered task loads for, or None if all that it loads has been dropped."""
        pending = self.tasks.pending[task_id]
        if any(not batch.dropped for batch in pending.batches):
            return pending.pass_info
        prefetch = self._prefetches.get(pending.pass_info.number)
        if prefetch is not None and any(part is pending.part for part, _ in prefetch.sources.values()):
            return pending.pass_info
        return None

    def unneeded_tasks(self) -> set[int]:
        """Return the ids of the tasks that nothing needs any more, if anything was dropped since the last call."""
        if not self._has_dropped:
            return set()
        self._has_dropped = False
        return {task_id for task_id in self.tasks.pending if self.pass_that_needs(task_id) is None}

    def _drop(self, batches: list[Batch]) -> None:
        if not batches:
            return
        self._has_dropped = True
        for batch in batches:
            batch.dropped = True
            batch.slot = None
            batch.sources = []
            if batch.sent:
                self.tasks.end_attempt(batch.pass_info.number)
        self.requested = _without_dropped(self.requested)
        self.predicted = _without_dropped(self.predicted)
        self._unsent = _without_dropped(self._unsent)

    def _drop_prefetches(self, first_pass: int) -> None:
        for number in list(self._prefetches):
            if number >= first_pass:
                del self._prefetches[number]
                self._has_dropped = True
                self.tasks.end_attempt(number)

    # Sending

    def send_batches(self) -> None:
        """Put in the outbox the tasks of the planned batches that the buffer has room for."""
        unsent = self._unsent
        sizing = self.sizing
        while unsent:
            if self.last_open_pass is not None and unsent[0].pass_info.number > self.last_open_pass:
                return
            ahead = self._count_before(unsent[0])
            # A batch that is due soon does not wait for others to be bundled with it.
            bundle_size = min(sizing.bundle_size, max(1, ahead))
            if self.horizon is None:
                room = sizing.depth - ahead
                min_room = bundle_size
            else:
                room = min(sizing.depth, self.horizon) - ahead
                min_room = 1  # room for a whole bundle may never come
            if room < min_room:
                return

            batch = unsent.popleft()
            batch.sent = True
            if batch.outcome is not None:  # the sampler raised
                continue
            if not self._try_prefetched_samples(batch) and not self._try_splitting(batch, ahead):
                self.tasks.send_whole(self._take_bundle(batch, min(bundle_size, room)), sizing.bundle_size)

    def reload_whole(self, batch: Batch) -> None:
        """Load a requested batch again, whole, because its request has been given more replacements."""
        new_batch = Batch(batch.request, batch.pass_info)
        self.requested[self.requested.index(batch)] = new_batch
        self.tasks.send_whole([new_batch], self.sizing.bundle_size)

    def _count_before(self, first_unsent: Batch) -> int:
        """Return how many batches are to be delivered before this one. Finished ones may come after it."""
        sent = len(self.requested) + len(self.predicted) - len(self._unsent)
        if not self._has_gaps:
            return sent
        position = [*self.requested, *self.predicted].index(first_unsent)
        self._has_gaps = position != sent
        return position

    def _take_bundle(self, first: Batch, max_size: int) -> list[Batch]:
        """Return `first`, with the next unsent batches of its pass that can share its task."""
        bundle = [first]
        unsent = self._unsent
        while len(bundle) < max_size and unsent:
            if unsent[0].pass_info != first.pass_info or unsent[0].outcome is not None:
                break
            bundle.append(unsent.popleft())
        return bundle

    def _try_splitting(self, batch: Batch, ahead: int) -> bool:
        """Send a batch in parts. Returns False if it is better loaded whole."""
        sizing = self.sizing
        if not sizing.should_split(batch.request.size):
            return False
        if self._has_split and sizing.is_first_split_costly():  # the others wait for what that one shows
            return False
        planned = itertools.chain(self.requested, self.predicted)
        finished = sum(1 for _ in itertools.takewhile(_is_loaded, planned))
        part_count = sizing.count_parts(batch.request.size, finished, max(0, ahead - finished))
        if part_count == 1:
            return False
        self.tasks.send_split(batch, part_count, sizing.batch_size)
        self._has_split = True
        return True

    def _try_prefetched_samples(self, batch: Batch) -> bool:
        """Make a batch of samples that were prefetched for its pass. Returns False if they are not all there."""
        prefetch = self._prefetches.get(batch.pass_info.number)
        if prefetch is None:
            return False
        keys = batch.request.keys
        if prefetch.pass_info != batch.pass_info or not all(int(key) in prefetch.sources for key in keys):
            self._drop_prefetches(first_pass=batch.pass_info.number)
            return False
        batch.sources = [prefetch.sources.pop(int(key)) for key in keys]
        unanswered_parts = {part for part, _ in batch.sources if part.outcomes is None}
        for part in unanswered_parts:
            self.tasks.pending[part.task_id].batches.append(batch)
            batch.missing_parts += 1
        if not batch.missing_parts:
            self._collate(batch)
        return True

    def _collate(self, batch: Batch) -> None:
        """Have a batch collated, once all its samples are loaded. If one has failed, that may be its outcome."""
        limits = self.sizing.limits
        sources = batch.sources
        batch.sources = []
        samples = []
        good_samples = []
        slots = []
        for part, position in sources:
            assert part.outcomes is not None
            if position in part.tie_uses:
                batch.tie_uses |= part.tie_uses[position]
            sample = part.outcomes[position]
            if not isinstance(sample, Failure):
                good_samples.append(sample)
            elif sample.fatal or not limits.tolerates_bad_samples:
                batch.outcome = sample
                return
            samples.append(sample)
            slots.append(part.slot)

        if limits.has_default_collation and len(good_samples) == len(samples):
            cost_model = self._cost_model
            uncollated = Uncollated(batch.request.keys, good_samples, slots)
            size = cost_model.sample_bytes * len(samples)
            is_due = bool(self.requested) and batch is self.requested[0]
            if (is_due or cost_model.round_trips.seconds) and size <= _MAX_BYTES_TO_COLLATE_HERE:
                if not cost_model.batch_bytes:  # no worker is going to measure this batch
                    cost_model.batch_bytes = size
                batch.outcome = uncollated
                return
            batch.uncollated = uncollated
        self.tasks.send_collation(batch, samples, slots)

    # Results

    def on_done(self, done: Done) -> None:
        """Take in a task's results. After a round of these, the caller updates `sizing`."""
        pending = self.tasks.pending.pop(done.id)
        if pending.part is not None:
            self._cost_model.observe_samples(done.cost)
            pending.part.outcomes = done.outcomes
            pending.part.tie_uses = done.tie_uses or {}
            for batch in pending.batches:
                batch.missing_parts -= 1
                if not batch.missing_parts and not batch.dropped:
                    self._collate(batch)
            return

        self._cost_model.observe_batches(done.cost)
        for batch, outcome in zip(pending.batches, done.outcomes, strict=True):
            if batch.outcome is None:  # unless the main process has taken over its collation
                batch.outcome = outcome
            batch.uncollated = None
        if done.first_draws is not None:
            pending.batches[0].first_draws = done.first_draws
        if done.bad:
            for position, bad in done.bad.items():
                pending.batches[position].bad = bad
        if done.copy_states:
            for position, copy_state in done.copy_states.items():
                pending.batches[position].copy_state = copy_state
        if done.tie_uses:
            for position, tie_uses in done.tie_uses.items():
                pending.batches[position].tie_uses |= tie_uses

    def take_over_collation(self) -> None:
        """Leave the due batch for the main process to collate, if it is loaded and the collation is the default one.

        This is for when the workers are all held up by later samples.
        """
        if self.requested and self.requested[0].outcome is None:
            due = self.requested[0]
            due.outcome = due.uncollated

    def tasks_of_due_batch(self) -> set[int]:
        """Return the ids of the unanswered tasks that the first requested batch waits for."""
        if not self.requested:
            return set()
        due = self.requested[0]
        return {task_id for task_id, pending in self.tasks.pending.items() if due in pending.batches}

    def can_answers_wait(self) -> bool:
        """Return whether the next few batches are finished, so that the workers' answers can wait for the next step."""
        upcoming = itertools.islice(itertools.chain(self.requested, self.predicted), _FINISHED_TO_SKIP_POLL)
        return bool(self.requested or self.predicted) and all(map(_is_finished, upcoming))

    def has_finished_pass(self, pass_number: int) -> bool:
        """Return whether every planned batch of this pass is finished, and no worker has a task for it."""
        planned = itertools.chain(self.requested, self.predicted)
        if not all(_is_finished(batch) for batch in planned if batch.pass_info.number == pass_number):
            return False
        return all(pending.pass_info.number > pass_number for pending in self.tasks.pending.values())

    def next_ready(self, in_order: bool) -> Batch | None:
        """Return the batch to deliver next, if it is finished."""
        for batch in self.requested:
            if batch.outcome is not None and batch.sent:
                return batch
            if in_order:
                break
        return None

    def deliver(self, batch: Batch, now: float) -> None:
        """Give up a ready batch, which is going to the user."""
        self.requested.remove(batch)
        self._cost_model.observe_delivery(now)


def _without_dropped(batches: Iterable[Batch]) -> deque[Batch]:
    return deque(batch for batch in batches if not batch.dropped)


def _is_finished(batch: Batch) -> bool:
    return batch.outcome is not None


def _is_loaded(batch: Batch) -> bool:
    return batch.outcome is not None or batch.uncollated is not None
