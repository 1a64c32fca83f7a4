"""Follows each batch from the moment it is planned until it is delivered.

    guessed --the real sampler asks for it--> wanted --> delivered

Meanwhile it is loaded: whole, or in parts that are then collated, or from a stock of samples loaded ahead.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from unstall._executor.scheduling.cost_model import Pace
from unstall._executor.scheduling.records import Area, Batch, Flight, Loose, Part, Stock
from unstall._rng.seeds import Groups, Lap
from unstall._sampling.reader import Request, same_keys
from unstall._transport.failure import Failure
from unstall._transport.memory import PAGE, round_up
from unstall._transport.messages import Collate, Done, LoadBatches, LoadSamples, Rows, Stamp, Task, Wanted

_LONGEST_STRIDE = 3  # planning waits for room for this many batches, if the workers have enough meanwhile
# The trainer collates a batch of up to this size itself if it is due, or if the workers are on other machines.
# That is quicker than asking one.
_LARGEST_LOOSE = 1 << 20


class Limits(NamedTuple):
    workers: int
    threads: int  # in each
    tolerant: bool  # bad samples are skipped or replaced
    splittable: bool  # the dataset allows a batch's samples to be loaded apart
    stock_collation: bool  # it runs none of the user's code, so the trainer can do it too
    most_bytes: int
    strict_bytes: bool  # the user chose `most_bytes`, so even the first batches must respect it
    most_batches: int | None


class Schedule:
    def __init__(self, pace: Pace, limits: Limits, take_slot: Callable[[int, bool], Any]) -> None:
        self.wanted: deque[Batch] = deque()
        self.guesses: deque[Batch] = deque()
        self.outbox: list[Task] = []
        self.horizon: int | None = None  # load no more than this many of the batches to come
        self.least_depth = 0
        self.groups: Groups = ()  # of the stored generators
        self.depth = self.bundle = self.stride = 1
        self._pace, self.limits, self._take_slot = pace, limits, take_slot
        self._unsent: deque[Batch] = deque()
        self._flights: dict[int, Flight] = {}
        self._stocks: dict[int, Stock] = {}
        self._attempts: dict[int, int] = {}
        self._numbers = itertools.count(1)
        self._dropped = False
        self._has_gaps = False  # since a reload, sent batches may follow unsent ones
        self._current = 0  # the number of the lap being delivered
        self._size = 1  # samples in a full batch

    # Planning

    def is_guessed(self, request: Request, lap: Lap) -> bool:
        if not self.guesses:
            return False
        guess = self.guesses[0]
        return (
            guess.request.number == request.number and guess.lap == lap and same_keys(guess.request.keys, request.keys)
        )

    def confirm(self, request: Request) -> None:
        """The real sampler asked for the first guess."""
        self.wanted.append(batch := self.guesses.popleft())
        batch.request = request

    def want(self, request: Request, lap: Lap) -> None:
        """The real sampler asked for a batch that was not guessed."""
        assert not self.guesses
        self.wanted.append(self._plan(request, lap))

    def guess(self, request: Request, lap: Lap) -> None:
        self.guesses.append(self._plan(request, lap))

    def _plan(self, request: Request, lap: Lap) -> Batch:
        self._unsent.append(batch := Batch(request, lap))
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
        limits, pace = self.limits, self._pace
        is_starved = pace.is_starved(self._size, limits.workers * limits.threads)
        return limits.splittable and pace.is_worth_sharing(self._size) and not is_starved

    def stock(self, lap: Lap, indices: Sequence[int], current: Lap) -> bool:
        """Load a later lap's samples in any order. Returns whether that lap is stocked."""
        if lap.number in self._stocks:
            return True
        batches = -(-len(indices) // self._size)
        ahead = sum(stock.batches for stock in self._stocks.values() if stock.lap != current)
        if self.room() <= ahead or len(self.wanted) + len(self.guesses) + ahead + batches > self._most_batches():
            return False
        keys, pace = [int(index) for index in indices], self._pace
        room = pace.room_for_sample(self._size)
        area = Area(self._take_slot(room * len(keys), bool(pace.sample_bytes)), (), 0, room)
        count = self._parts(len(keys))
        pieces = dict(zip(keys, self._send_parts(keys, 0, lap, area, count, []), strict=True))
        self._stocks[lap.number] = Stock(lap, batches, pieces)
        return True

    # Dropping

    def abandon(self, new: Lap) -> None:
        """Keep only what may serve the lap that begins, or later ones."""
        self._current = new.number
        self._drop([*self.wanted, *(batch for batch in self.guesses if batch.lap.number < new.number)])
        own = self._stocks.get(new.number)
        if own is not None and own.lap != new:
            self._drop_stocks(new.number)
        self._stocks = {number: stock for number, stock in self._stocks.items() if number >= new.number}
        self._attempts = {number: attempt for number, attempt in self._attempts.items() if number >= new.number}

    def drop_guesses(self) -> None:
        self._drop(list(self.guesses))

    def drop_later_laps(self, current: Lap) -> None:
        self._drop([batch for batch in self.guesses if batch.lap.number > current.number])
        self._drop_stocks(current.number + 1)

    def reload(self, is_stale: Callable[[Batch], bool] = lambda _: False) -> None:
        """Start again on every batch that is not finished, or is stale."""
        unfinished = [batch for batch in (*self.wanted, *self.guesses) if batch.outcome is None or is_stale(batch)]
        fresh = {batch: Batch(batch.request, batch.lap) for batch in unfinished}
        wanted, guesses = ([fresh.get(batch, batch) for batch in queue] for queue in (self.wanted, self.guesses))
        self._drop(unfinished)
        self._drop_stocks(0)
        self.wanted, self.guesses = deque(wanted), deque(guesses)
        self._unsent = deque(batch for batch in (*wanted, *guesses) if not batch.sent)
        self._has_gaps = True
        for task in self.outbox:
            self._flights.pop(task.id, None)
        self.outbox.clear()
        self.resize()

    def forget(self, tasks: Iterable[int] | None = None) -> None:
        """These tasks, or all, will never be answered, and nothing is writing for them."""
        for task in list(self._flights) if tasks is None else tasks:
            del self._flights[task]

    def lap_of(self, task: int) -> Lap | None:
        """The lap that needs this task, if any still does."""
        flight = self._flights[task]
        if any(not batch.dropped for batch in flight.batches):
            return flight.lap
        stock = self._stocks.get(flight.lap.number)
        in_stock = stock is not None and any(part is flight.part for part, _ in stock.pieces.values())
        return flight.lap if in_stock else None

    def needless(self) -> set[int]:
        """The tasks that nothing needs any more, if anything was dropped since the last call."""
        dropped, self._dropped = self._dropped, False
        return {task for task in self._flights if self.lap_of(task) is None} if dropped else set()

    def _drop(self, batches: list[Batch]) -> None:
        if not batches:
            return
        self._dropped = True
        for batch in batches:
            batch.dropped, batch.slot, batch.pieces = True, None, []
            if batch.sent:
                self._attempts.pop(batch.lap.number, None)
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
        while len(batches) < count and unsent and unsent[0].lap == first.lap and unsent[0].outcome is None:
            batches.append(unsent.popleft())
        pace = self._pace
        slot = self._take_slot(pace.room_for_batches(max(self.bundle, len(batches))), bool(pace.batch_bytes))
        slot.unopened = len(batches)
        for batch in batches:
            batch.sent, batch.slot = True, slot
        task = LoadBatches(next(self._numbers), slot.block, self._stamp(first.lap), list(map(_wanted, batches)))
        self._send(Flight(task, batches, None, [slot]))

    def _send(self, flight: Flight) -> None:
        self._flights[flight.task.id] = flight
        self.outbox.append(flight.task)

    def send_again(self, number: int) -> None:
        """A task that was refused only because its lap had not begun."""
        flight = self._flights[number]
        self._send(flight._replace(task=flight.task._replace(stamp=self._stamp(flight.lap))))

    def redo(self, batch: Batch) -> None:
        """A wanted batch whose request has been given more spares."""
        self.wanted[self.wanted.index(batch)] = fresh = Batch(batch.request, batch.lap)
        self._send_whole(fresh, 1)

    def _shares(self, size: int) -> bool:
        limits = self.limits
        return limits.splittable and limits.workers > 1 and self._pace.is_worth_sharing(size) and self._parts(size) > 1

    def _parts(self, size: int, finished: int = 0) -> int:
        """A part has a sample for each of a worker's threads."""
        return self._pace.parts(max(1, size // self.limits.threads), self.limits.workers, finished)

    def _send_in_parts(self, batch: Batch) -> bool:
        """The slot holds a column of rows for each large field, room for each sample, and room for the collation."""
        request, pace = batch.request, self._pace
        if not self._shares(request.size):
            return False
        finished = sum(1 for _ in itertools.takewhile(_is_loaded, itertools.chain(self.wanted, self.guesses)))
        if (count := self._parts(request.size, finished)) == 1:
            return False
        columns, start = [], 0
        for row_size in pace.row_sizes:
            columns.append((start, row_size))
            start += round_up(row_size * max(request.size, self._size), PAGE)
        room = pace.room_for_sample(request.size)
        batch.start = start + room * max(request.size, self._size)
        measured = bool(pace.batch_bytes and pace.sample_bytes)
        batch.slot = self._take_slot(batch.start + pace.room_for_batches(1), measured)
        area = Area(batch.slot, tuple(columns), start, room)
        batch.pieces = self._send_parts(list(request.keys), request.offset, batch.lap, area, count, [batch])
        batch.missing = count
        return True

    def _send_parts(
        self, keys: list[Any], offset: int, lap: Lap, area: Area, count: int, waiting: list[Batch]
    ) -> list[tuple[Part, int]]:
        pieces, stamp, slot = [], self._stamp(lap), area.slot
        for first, last in itertools.pairwise(len(keys) * cut // count for cut in range(count + 1)):
            part, rows = Part(next(self._numbers), slot), Rows(area.columns, first)
            span = area.start + first * area.room, area.start + last * area.room
            task = LoadSamples(part.task, slot.block, stamp, rows, keys[first:last], offset + first, *span)
            self._send(Flight(task, list(waiting), part, [slot]))
            pieces += [(part, place) for place in range(last - first)]
        return pieces

    def _send_from_stock(self, batch: Batch) -> bool:
        stock = self._stocks.get(batch.lap.number)
        if stock is None:
            return False
        if stock.lap != batch.lap or not all(int(key) in stock.pieces for key in batch.request.keys):
            self._drop_stocks(batch.lap.number)
            return False
        batch.pieces = [stock.pieces.pop(int(key)) for key in batch.request.keys]
        for part in {part for part, _ in batch.pieces if part.outcomes is None}:
            self._flights[part.task].batches.append(batch)
            batch.missing += 1
        if not batch.missing:
            self._send_collation(batch)
        return True

    def _send_collation(self, batch: Batch) -> None:
        samples, slots, parcels = [], [], []
        pieces, batch.pieces = batch.pieces, []
        for part, place in pieces:
            assert part.outcomes is not None
            if place in part.tie_uses:
                batch.tie_uses |= part.tie_uses[place]
            if not isinstance(outcome := part.outcomes[place], Failure):
                parcels.append(outcome)
            elif outcome.fatal or not self.limits.tolerant:
                batch.outcome = outcome
                return
            samples.append(outcome)
            slots.append(part.slot)
        pace, loose = self._pace, Loose(batch.request.keys, parcels, slots)
        if self.limits.stock_collation and len(parcels) == len(samples):
            size = pace.sample_bytes * len(samples)
            is_due = self.wanted and batch is self.wanted[0]
            if (is_due or pace.trips.seconds) and size <= _LARGEST_LOOSE:
                pace.batch_bytes, batch.outcome = pace.batch_bytes or size, loose
                return
            batch.loose = loose
        if batch.slot is None:
            batch.slot = self._take_slot(self._pace.room_for_batches(1), bool(self._pace.batch_bytes))
        blocks = [slot.block for slot in slots]
        number, stamp = next(self._numbers), self._stamp(batch.lap)
        task = Collate(number, batch.slot.block, stamp, _wanted(batch), blocks, samples, batch.start)
        self._send(Flight(task, [batch], None, [batch.slot, *slots]))

    def _stamp(self, lap: Lap) -> Stamp:
        if lap.number not in self._attempts:
            self._attempts[lap.number] = next(self._numbers)
        return Stamp(lap, self._attempts[lap.number], self._pace.seed_all, lap.number > self._current, self.groups)

    # Results

    def settle(self, done: Done) -> None:
        """Call `resize` after a round of these."""
        flight = self._flights.pop(done.id)
        if flight.part is None:
            self._pace.observe_batches(done.cost)
            for batch, outcome in zip(flight.batches, done.outcomes, strict=True):
                batch.outcome, batch.loose = batch.outcome or outcome, None
            for place, bad in (done.bad or {}).items():
                flight.batches[place].bad = bad
            for place, uses in (done.tie_uses or {}).items():
                flight.batches[place].tie_uses |= uses
        else:
            self._pace.observe_samples(done.cost)
            flight.part.outcomes = done.outcomes
            flight.part.tie_uses = done.tie_uses or {}
            for batch in flight.batches:
                batch.missing -= 1
                if not batch.missing and not batch.dropped:
                    self._send_collation(batch)

    def take_over_collation(self) -> None:
        """The workers are all held up by later samples, which must not hold up a batch that is loaded."""
        if self.wanted and (batch := self.wanted[0]).outcome is None:
            batch.outcome = batch.loose

    def tasks_for_next(self) -> set[int]:
        return {task for task, flight in self._flights.items() if self.wanted and self.wanted[0] in flight.batches}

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
        self._pace.observe_delivery(now)

    def _most_batches(self) -> int:
        limits, footprint = self.limits, self._pace.footprint(self._size, self._shares(self._size))
        most = max(1, limits.most_bytes // footprint) if footprint else 1 if limits.strict_bytes else 1 << 30
        return min(most, limits.most_batches or most)

    def resize(self) -> None:
        # A worker whose threads outnumber a batch's samples works on several batches at once.
        calls = self._size if self.limits.splittable else 1
        pace, workers = self._pace, self.limits.workers * -(-self.limits.threads // calls)
        wanted = max(self.least_depth, pace.depth(self._size, workers, self._shares(self._size)))
        self.depth = min(wanted, self._most_batches())
        self.bundle = max(1, min(pace.bundle(self._size), self.depth // (2 * workers)))
        self.stride = max(self.bundle, min(_LONGEST_STRIDE, self.depth // 3, self.depth - 2 * workers + 1))


def _is_finished(batch: Batch) -> bool:
    return batch.outcome is not None


def _is_loaded(batch: Batch) -> bool:
    return batch.outcome is not None or batch.loose is not None


def _wanted(batch: Batch) -> Wanted:
    return batch.request.wanted(batch.lap.seed)
