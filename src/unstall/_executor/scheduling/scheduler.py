"""Follows each batch from the moment it is planned until it is delivered.

    guessed --the real sampler asks for it--> wanted --> delivered

Meanwhile it is loaded: whole, or in parts that are then collated, or from a stock of samples loaded ahead.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from unstall._executor.scheduling.cost_model import CostModel
from unstall._executor.scheduling.records import Area, Batch, Part, PendingTask, SamplePrefetch, Uncollated
from unstall._rng.seeds import Groups, PassInfo
from unstall._sampling.reader import BatchRequest, same_keys
from unstall._transport.failure import Failure
from unstall._transport.memory import PAGE, round_up
from unstall._transport.messages import BatchSpec, Collate, Done, LoadBatches, LoadSamples, Rows, Task, TaskHeader

_LONGEST_STRIDE = 3  # planning waits for room for this many batches, if the workers have enough meanwhile
# The trainer collates a batch of up to this size itself if it is due, or if the workers are on other machines.
# That is quicker than asking one.
_LARGEST_LOOSE = 1 << 20


class Limits(NamedTuple):
    workers: int
    threads: int  # in each
    tolerant: bool  # bad samples are skipped or replaced
    splittable: bool  # the dataset allows a batch's samples to be loaded apart
    default_collation: bool  # it runs none of the user's code, so the trainer can do it too
    most_bytes: int
    strict_bytes: bool  # the user chose `most_bytes`, so even the first batches must respect it
    most_batches: int | None


class Scheduler:
    def __init__(self, cost_model: CostModel, limits: Limits, take_slot: Callable[[int, bool], Any]) -> None:
        self.wanted: deque[Batch] = deque()
        self.guesses: deque[Batch] = deque()
        self.outbox: list[Task] = []
        self.horizon: int | None = None  # load no more than this many of the batches to come
        self.least_depth = 0
        self.groups: Groups = ()  # of the stored generators
        self.depth = self.bundle = self.stride = 1
        self._cost_model, self.limits, self._take_slot = cost_model, limits, take_slot
        self._unsent: deque[Batch] = deque()
        self._pending_tasks: dict[int, PendingTask] = {}
        self._stocks: dict[int, SamplePrefetch] = {}
        self._attempts: dict[int, int] = {}
        self._numbers = itertools.count(1)
        self._dropped = False
        self._has_gaps = False  # since a reload, sent batches may follow unsent ones
        self._current = 0  # the number of the lap being delivered
        self._size = 1  # samples in a full batch

    # Planning

    def is_guessed(self, request: BatchRequest, pass_info: PassInfo) -> bool:
        if not self.guesses:
            return False
        guess = self.guesses[0]
        return (
            guess.request.number == request.number
            and guess.pass_info == pass_info
            and same_keys(guess.request.keys, request.keys)
        )

    def confirm(self, request: BatchRequest) -> None:
        """The real sampler asked for the first guess."""
        self.wanted.append(batch := self.guesses.popleft())
        batch.request = request

    def want(self, request: BatchRequest, pass_info: PassInfo) -> None:
        """The real sampler asked for a batch that was not guessed."""
        assert not self.guesses
        self.wanted.append(self._plan(request, pass_info))

    def guess(self, request: BatchRequest, pass_info: PassInfo) -> None:
        self.guesses.append(self._plan(request, pass_info))

    def _plan(self, request: BatchRequest, pass_info: PassInfo) -> Batch:
        self._unsent.append(batch := Batch(request, pass_info))
        if request.number == 0 or request.size > self._size:
            self._size = max(1, request.size)
            self.resize()
        return batch

    def room(self) -> int:
        """How many more batches are worth planning now."""
        depth = self.depth if self.horizon is None else min(self.depth, self.horizon)
        return depth - len(self.wanted) - len(self.guesses)

    def can_stock(self) -> bool:
        """A stock uses the workers' idle time. Without any, it would only turn an even flow into bursts."""
        limits, cost_model = self.limits, self._cost_model
        is_starved = cost_model.is_starved(self._size, limits.workers * limits.threads)
        return limits.splittable and cost_model.is_worth_sharing(self._size) and not is_starved

    def stock(self, pass_info: PassInfo, indices: Sequence[int], current: PassInfo) -> bool:
        """Load a later lap's samples in any order. Returns whether that lap is stocked."""
        if pass_info.number in self._stocks:
            return True
        batches = -(-len(indices) // self._size)
        ahead = sum(stock.batches for stock in self._stocks.values() if stock.pass_info != current)
        if self.room() <= ahead or len(self.wanted) + len(self.guesses) + ahead + batches > self._most_batches():
            return False
        keys, cost_model = [int(index) for index in indices], self._cost_model
        room = cost_model.room_for_sample(self._size)
        area = Area(self._take_slot(room * len(keys), bool(cost_model.sample_bytes)), (), 0, room)
        count = self._parts(len(keys))
        pieces = dict(zip(keys, self._send_parts(keys, 0, pass_info, area, count, []), strict=True))
        self._stocks[pass_info.number] = SamplePrefetch(pass_info, batches, pieces)
        return True

    # Dropping

    def abandon(self, new: PassInfo) -> None:
        """Keep only what may serve the lap that begins, or later ones."""
        self._current = new.number
        self._drop([*self.wanted, *(batch for batch in self.guesses if batch.pass_info.number < new.number)])
        own = self._stocks.get(new.number)
        if own is not None and own.pass_info != new:
            self._drop_stocks(new.number)
        self._stocks = {number: stock for number, stock in self._stocks.items() if number >= new.number}
        self._attempts = {number: attempt for number, attempt in self._attempts.items() if number >= new.number}

    def drop_guesses(self) -> None:
        self._drop(list(self.guesses))

    def drop_later_passes(self, current: PassInfo) -> None:
        self._drop([batch for batch in self.guesses if batch.pass_info.number > current.number])
        self._drop_stocks(current.number + 1)

    def reload(self, is_stale: Callable[[Batch], bool] = lambda _: False) -> None:
        """Start again on every batch that is not finished, or is stale."""
        unfinished = [batch for batch in (*self.wanted, *self.guesses) if batch.outcome is None or is_stale(batch)]
        fresh = {batch: Batch(batch.request, batch.pass_info) for batch in unfinished}
        wanted, guesses = ([fresh.get(batch, batch) for batch in queue] for queue in (self.wanted, self.guesses))
        self._drop(unfinished)
        self._drop_stocks(0)
        self.wanted, self.guesses = deque(wanted), deque(guesses)
        self._unsent = deque(batch for batch in (*wanted, *guesses) if not batch.sent)
        self._has_gaps = True
        for task in self.outbox:
            self._pending_tasks.pop(task.id, None)
        self.outbox.clear()
        self.resize()

    def forget(self, tasks: Iterable[int] | None = None) -> None:
        """These tasks, or all, will never be answered, and nothing is writing for them."""
        for task in list(self._pending_tasks) if tasks is None else tasks:
            del self._pending_tasks[task]

    def pass_of(self, task: int) -> PassInfo | None:
        """The lap that needs this task, if any still does."""
        pending = self._pending_tasks[task]
        if any(not batch.dropped for batch in pending.batches):
            return pending.pass_info
        stock = self._stocks.get(pending.pass_info.number)
        in_stock = stock is not None and any(part is pending.part for part, _ in stock.pieces.values())
        return pending.pass_info if in_stock else None

    def needless(self) -> set[int]:
        """The tasks that nothing needs any more, if anything was dropped since the last call."""
        dropped, self._dropped = self._dropped, False
        return {task for task in self._pending_tasks if self.pass_of(task) is None} if dropped else set()

    def _drop(self, batches: list[Batch]) -> None:
        if not batches:
            return
        self._dropped = True
        for batch in batches:
            batch.dropped, batch.slot, batch.pieces = True, None, []
            if batch.sent:
                self._attempts.pop(batch.pass_info.number, None)
        self.wanted, self.guesses, self._unsent = (
            deque(batch for batch in queue if not batch.dropped) for queue in (self.wanted, self.guesses, self._unsent)
        )

    def _drop_stocks(self, first: int) -> None:
        for number in [number for number in self._stocks if number >= first]:
            del self._stocks[number]
            self._dropped = True
            self._attempts.pop(number, None)

    # Handing out

    def dispatch(self) -> None:
        """Put in `outbox` the tasks that there is room for."""
        unsent = self._unsent
        while unsent:
            ahead = self._count_before(unsent[0])
            room = (self.depth if self.horizon is None else min(self.depth, self.horizon)) - ahead
            # A batch that is due soon does not wait for others to be bundled with it.
            count = min(self.bundle, max(1, ahead))
            if room < (count if self.horizon is None else 1):
                return
            batch = unsent.popleft()
            batch.sent = True
            if batch.outcome is None and not self._send_from_stock(batch) and not self._send_in_parts(batch):
                self._send_whole(batch, min(count, room))

    def _count_before(self, batch: Batch) -> int:
        """How many batches are to be delivered before the first unsent one. Finished ones may come after it."""
        count = len(self.wanted) + len(self.guesses) - len(self._unsent)
        if self._has_gaps:
            planned = [*self.wanted, *self.guesses]
            self._has_gaps = planned.index(batch) != count
            return planned.index(batch)
        return count

    def _send_whole(self, first: Batch, count: int) -> None:
        batches, unsent = [first], self._unsent
        while len(batches) < count and unsent and unsent[0].pass_info == first.pass_info and unsent[0].outcome is None:
            batches.append(unsent.popleft())
        cost_model = self._cost_model
        slot = self._take_slot(
            cost_model.room_for_batches(max(self.bundle, len(batches))), bool(cost_model.batch_bytes)
        )
        slot.unopened = len(batches)
        for batch in batches:
            batch.sent, batch.slot = True, slot
        task = LoadBatches(next(self._numbers), slot.block, self._header(first.pass_info), list(map(_wanted, batches)))
        self._send(PendingTask(task, batches, None, [slot]))

    def _send(self, pending: PendingTask) -> None:
        self._pending_tasks[pending.task.id] = pending
        self.outbox.append(pending.task)

    def send_again(self, number: int) -> None:
        """A task that was refused only because its lap had not begun."""
        pending = self._pending_tasks[number]
        self._send(pending._replace(task=pending.task._replace(header=self._header(pending.pass_info))))

    def redo(self, batch: Batch) -> None:
        """A wanted batch whose request has been given more spares."""
        self.wanted[self.wanted.index(batch)] = fresh = Batch(batch.request, batch.pass_info)
        self._send_whole(fresh, 1)

    def _shares(self, size: int) -> bool:
        limits = self.limits
        return (
            limits.splittable
            and limits.workers > 1
            and self._cost_model.is_worth_sharing(size)
            and self._parts(size) > 1
        )

    def _parts(self, size: int, finished: int = 0) -> int:
        """A part has a sample for each of a worker's threads."""
        return self._cost_model.parts(max(1, size // self.limits.threads), self.limits.workers, finished)

    def _send_in_parts(self, batch: Batch) -> bool:
        """The slot holds a column of rows for each large field, room for each sample, and room for the collation."""
        request, cost_model = batch.request, self._cost_model
        if not self._shares(request.size):
            return False
        finished = sum(1 for _ in itertools.takewhile(_is_loaded, itertools.chain(self.wanted, self.guesses)))
        if (count := self._parts(request.size, finished)) == 1:
            return False
        columns, start = [], 0
        for row_size in cost_model.row_sizes:
            columns.append((start, row_size))
            start += round_up(row_size * max(request.size, self._size), PAGE)
        room = cost_model.room_for_sample(request.size)
        batch.start = start + room * max(request.size, self._size)
        measured = bool(cost_model.batch_bytes and cost_model.sample_bytes)
        batch.slot = self._take_slot(batch.start + cost_model.room_for_batches(1), measured)
        area = Area(batch.slot, tuple(columns), start, room)
        batch.pieces = self._send_parts(list(request.keys), request.offset, batch.pass_info, area, count, [batch])
        batch.missing = count
        return True

    def _send_parts(
        self, keys: list[Any], offset: int, pass_info: PassInfo, area: Area, count: int, waiting: list[Batch]
    ) -> list[tuple[Part, int]]:
        pieces, header, slot = [], self._header(pass_info), area.slot
        for first, last in itertools.pairwise(len(keys) * cut // count for cut in range(count + 1)):
            part, rows = Part(next(self._numbers), slot), Rows(area.columns, first)
            span = area.start + first * area.room, area.start + last * area.room
            task = LoadSamples(part.task, slot.block, header, rows, keys[first:last], offset + first, *span)
            self._send(PendingTask(task, list(waiting), part, [slot]))
            pieces += [(part, place) for place in range(last - first)]
        return pieces

    def _send_from_stock(self, batch: Batch) -> bool:
        stock = self._stocks.get(batch.pass_info.number)
        if stock is None:
            return False
        if stock.pass_info != batch.pass_info or not all(int(key) in stock.pieces for key in batch.request.keys):
            self._drop_stocks(batch.pass_info.number)
            return False
        batch.pieces = [stock.pieces.pop(int(key)) for key in batch.request.keys]
        for part in {part for part, _ in batch.pieces if part.outcomes is None}:
            self._pending_tasks[part.task].batches.append(batch)
            batch.missing += 1
        if not batch.missing:
            self._send_collation(batch)
        return True

    def _send_collation(self, batch: Batch) -> None:
        samples, slots, encoded_batches = [], [], []
        pieces, batch.pieces = batch.pieces, []
        for part, place in pieces:
            assert part.outcomes is not None
            if place in part.tie_uses:
                batch.tie_uses |= part.tie_uses[place]
            if not isinstance(outcome := part.outcomes[place], Failure):
                encoded_batches.append(outcome)
            elif outcome.fatal or not self.limits.tolerant:
                batch.outcome = outcome
                return
            samples.append(outcome)
            slots.append(part.slot)
        cost_model, uncollated = self._cost_model, Uncollated(batch.request.keys, encoded_batches, slots)
        if self.limits.default_collation and len(encoded_batches) == len(samples):
            size = cost_model.sample_bytes * len(samples)
            is_due = self.wanted and batch is self.wanted[0]
            if (is_due or cost_model.round_trips.seconds) and size <= _LARGEST_LOOSE:
                cost_model.batch_bytes, batch.outcome = cost_model.batch_bytes or size, uncollated
                return
            batch.uncollated = uncollated
        if batch.slot is None:
            batch.slot = self._take_slot(self._cost_model.room_for_batches(1), bool(self._cost_model.batch_bytes))
        blocks = [slot.block for slot in slots]
        number, header = next(self._numbers), self._header(batch.pass_info)
        task = Collate(number, batch.slot.block, header, _wanted(batch), blocks, samples, batch.start)
        self._send(PendingTask(task, [batch], None, [batch.slot, *slots]))

    def _header(self, pass_info: PassInfo) -> TaskHeader:
        if pass_info.number not in self._attempts:
            self._attempts[pass_info.number] = next(self._numbers)
        return TaskHeader(
            pass_info,
            self._attempts[pass_info.number],
            self._cost_model.seed_all,
            pass_info.number > self._current,
            self.groups,
        )

    # Results

    def settle(self, done: Done) -> None:
        """Call `resize` after a round of these."""
        pending = self._pending_tasks.pop(done.id)
        if pending.part is None:
            self._cost_model.observe_batches(done.cost)
            for batch, outcome in zip(pending.batches, done.outcomes, strict=True):
                batch.outcome, batch.uncollated = batch.outcome or outcome, None
            for place, bad in (done.bad or {}).items():
                pending.batches[place].bad = bad
            for place, uses in (done.tie_uses or {}).items():
                pending.batches[place].tie_uses |= uses
        else:
            self._cost_model.observe_samples(done.cost)
            pending.part.outcomes = done.outcomes
            pending.part.tie_uses = done.tie_uses or {}
            for batch in pending.batches:
                batch.missing -= 1
                if not batch.missing and not batch.dropped:
                    self._send_collation(batch)

    def take_over_collation(self) -> None:
        """The workers are all held up by later samples, which must not hold up a batch that is loaded."""
        if self.wanted and (batch := self.wanted[0]).outcome is None:
            batch.outcome = batch.uncollated

    def tasks_for_next(self) -> set[int]:
        return {
            task for task, pending in self._pending_tasks.items() if self.wanted and self.wanted[0] in pending.batches
        }

    def has_in_hand(self, count: int) -> bool:
        """Whether the next so many batches are finished, or as many as are planned."""
        upcoming = itertools.islice(itertools.chain(self.wanted, self.guesses), count)
        return bool(self.wanted) and all(map(_is_finished, upcoming))

    def ready(self, in_order: bool) -> Batch | None:
        """The batch to deliver next, if it is finished."""
        for batch in self.wanted:
            if batch.outcome is not None and batch.sent:
                return batch
            if in_order:
                break
        return None

    def deliver(self, batch: Batch, now: float) -> None:
        self.wanted.remove(batch)
        self._cost_model.observe_delivery(now)

    def _most_batches(self) -> int:
        limits, footprint = self.limits, self._cost_model.footprint(self._size, self._shares(self._size))
        most = max(1, limits.most_bytes // footprint) if footprint else 1 if limits.strict_bytes else 1 << 30
        return min(most, limits.most_batches or most)

    def resize(self) -> None:
        # A worker whose threads outnumber a batch's samples works on several batches at once.
        calls = self._size if self.limits.splittable else 1
        cost_model, workers = self._cost_model, self.limits.workers * -(-self.limits.threads // calls)
        wanted = max(self.least_depth, cost_model.depth(self._size, workers, self._shares(self._size)))
        self.depth = min(wanted, self._most_batches())
        self.bundle = max(1, min(cost_model.bundle(self._size), self.depth // (2 * workers)))
        self.stride = max(self.bundle, min(_LONGEST_STRIDE, self.depth // 3, self.depth - 2 * workers + 1))


def _is_finished(batch: Batch) -> bool:
    return batch.outcome is not None


def _is_loaded(batch: Batch) -> bool:
    return batch.outcome is not None or batch.uncollated is not None


def _wanted(batch: Batch) -> BatchSpec:
    return batch.request.wanted(batch.pass_info.seed)
