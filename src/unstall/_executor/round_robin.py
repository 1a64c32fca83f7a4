"""torch's mode: each worker in turn makes a whole batch, with the random state that it was started with."""

import itertools
from collections import deque
from typing import Any

from unstall import _torch
from unstall._config.settings import Settings
from unstall._errors import name_indices
from unstall._executor.base import lacks_spares
from unstall._executor.delivery import Delivery
from unstall._executor.worker_factory import Snapshot
from unstall._executor.worker_manager import Staff
from unstall._pool.supervisor import Team, TimedOutError, Wait
from unstall._rng.seeds import mix
from unstall._sampling.cursor import Order
from unstall._sampling.position import Bookmarks
from unstall._sampling.reader import Request
from unstall._transport.encoding import Parcel
from unstall._transport.failure import Failure
from unstall._transport.messages import Bookmark, Done, LoadBatches, Pull, Task

_task_numbers = itertools.count(1)  # persistent workers may still answer tasks of an abandoned lap
_SPARE_SLOTS = 4


class _Ticket:
    __slots__ = ("bad", "bookmark", "outcome", "request", "slot", "worker")

    def __init__(self, request: Request | None, worker: int) -> None:
        self.request, self.worker = request, worker
        self.outcome: Parcel | Failure | Exception | None = None if request is None else request.error
        self.slot: Any = None
        self.bad: list[tuple[Any, Failure]] = []
        self.bookmark: Bookmark | None = None


class _Progress:
    """What the delivered batches say of the workers. It outlives them, for ``state_dict``."""

    def __init__(self, team: Team, turn: int) -> None:
        self.marks, self.turn, self._base_seed = team.marks, turn, team.base_seed
        self.last_words: dict[int, Bookmark] = {}  # from workers whose streams have ended
        self._before: tuple[int, int, int, Bookmark | None] | None = None

    def remember(self, delivered: int, worker: int) -> None:
        """Keep what `note` is about to replace, for the batch that follows so many."""
        self._before = delivered, self.turn, worker, self.marks[worker]

    def rewind(self, delivered: int) -> None:
        if self._before is not None and self._before[0] == delivered:
            _, self.turn, worker, mark = self._before
            self.marks[worker] = mark

    def note(self, worker: int, bookmark: Bookmark | None) -> None:
        self.turn = (worker + 1) % len(self.marks)
        if bookmark is not None:
            self.marks[worker] = bookmark.after(self.marks[worker])

    def bookmarks(self, delivered: int) -> Bookmarks:
        turn, marks = self.turn, list(self.marks)
        if self._before is not None and self._before[0] == delivered:
            _, turn, worker, mark = self._before
            marks[worker] = mark
        return Bookmarks(_torch.world()[0], len(marks), self._base_seed, turn, tuple(marks))


class RoundRobinFeed:
    def __init__(
        self,
        settings: Settings,
        order: Order,
        staff: Staff,
        snapshot: Snapshot,
        delivery: Delivery,
        saved: Bookmarks | None,
    ) -> None:
        self._settings, self._order, self._staff = settings, order, staff
        self._snapshot, self._delivery = snapshot, delivery
        is_new_lap = order.resumed is None and order.bookmarks is None
        if is_new_lap and not snapshot.keeps:
            saved = None
        # Workers that start in mid-lap must not repeat the draws of those that began it.
        seed = mix(order.base_seed, order.delivered) >> 2 if order.delivered else order.base_seed
        self._hiring = (seed, ()) if saved is None else (saved.base_seed, saved.marks)
        self._first_turn = 0 if saved is None else saved.turn
        self._team: Team | None = staff.team(snapshot, order, *self._hiring)
        self._tickets: deque[_Ticket] = deque()
        self._awaited: dict[int, _Ticket] = {}
        self._turns: deque[int] = deque()

    @property
    def closed(self) -> bool:
        return self._team is None or self._team.closed

    def begin(self) -> None:
        assert self._team is not None
        if self._tickets:  # the order began anew, and the workers have drawn for the old one
            self._team.close()
            self._team = self._staff.team(self._snapshot, self._order, *self._hiring)
        team = self._team
        if team.used:
            team.marks = [mark and mark.carried_over() for mark in team.marks]
        team.used, self._progress = True, _Progress(team, self._first_turn)
        self._order.bookmarks = self._progress.bookmarks
        self._tickets, self._awaited, self._turns = deque(), {}, deque(range(team.workers))
        self._turns.rotate(-self._first_turn)
        self._delivery.reset()
        if not self._settings.iterable and not self._order.window:
            self._order.advance()
        self._hand_out(self._team)

    def take(self) -> Any:
        team = self._team
        assert team is not None
        try:
            ticket = self._wait(team)
            if ticket is not None:
                self._progress.remember(self._order.delivered, ticket.worker)
                self._tickets.remove(ticket)
                self._order.deliver(ticket.request)
                self._progress.note(ticket.worker, ticket.bookmark)
                if ticket.request is not None:
                    self._order.advance()
                self._hand_out(team)
        except TimedOutError as error:
            raise RuntimeError(str(error)) from None
        except Exception:
            team.close()
            raise
        if ticket is None:
            for worker, bookmark in self._progress.last_words.items():
                self._progress.note(worker, bookmark)
            raise StopIteration
        self._order.bad += [(key, failure.rebuild()) for key, failure in ticket.bad]
        opened = self._delivery.open(ticket.outcome, ticket.slot)
        if self._delivery.moves:
            self._delivery.prepare(self._tickets)
        return opened

    def _wait(self, team: Team) -> _Ticket | None:
        wait = None
        while True:
            for reply in team.collect(wait):
                assert isinstance(reply, Done)
                self._settle(team, reply)
            self._hand_out(team)
            ticket = self._ready()
            if ticket and ticket.request and lacks_spares(ticket.request, ticket.outcome, ticket.bad, self._order):
                ticket.outcome = None
                self._send(team, ticket)
            elif ticket is not None or not (self._tickets or team.starting):
                return ticket
            wait = wait or Wait(self._settings.timeout, self._waiting_for)

    def _ready(self) -> _Ticket | None:
        candidates = itertools.islice(self._tickets, 1 if self._settings.in_order else None)
        return next((ticket for ticket in candidates if ticket.outcome is not None), None)

    def _settle(self, team: Team, done: Done) -> None:
        del team.slots[done.id]
        self._staff.pace.observe_batches(done.cost)
        ticket = self._awaited.pop(done.id, None)
        if ticket is None:
            return
        if done.outcomes:
            ticket.outcome, ticket.bookmark = done.outcomes[0], done.bookmark
            ticket.bad = done.bad[0] if done.bad else []
            return
        if done.bookmark is not None:
            self._progress.last_words[ticket.worker] = done.bookmark
        self._tickets.remove(ticket)
        if ticket.worker in self._turns:
            self._turns.remove(ticket.worker)

    def _depth(self) -> int:
        settings, size = self._settings, self._staff.pace.batch_bytes
        depth = settings.lead if self._order.steps_left is None else min(settings.lead, self._order.steps_left)
        if settings.max_buffer_bytes is not None and not size:
            return min(depth, 1)
        # What persistent workers load and never deliver moves their generators, so it must be what torch's load.
        if size and (settings.max_buffer_bytes is not None or not settings.persistent):
            return min(depth, max(1, self._snapshot.most_bytes // size))
        return depth

    def _hand_out(self, team: Team) -> None:
        order, depth = self._order, self._depth()
        self._snapshot.arena.spare = depth + _SPARE_SLOTS
        while self._turns and len(self._tickets) < depth:
            if self._settings.iterable:
                request = None
            elif len(self._tickets) < len(order.window):
                request = order.window[len(self._tickets)]
            else:
                return
            self._tickets.append(ticket := _Ticket(request, self._next_worker()))
            if ticket.outcome is None:
                self._send(team, ticket)

    def _send(self, team: Team, ticket: _Ticket) -> None:
        order, pace, request, number = self._order, self._staff.pace, ticket.request, next(_task_numbers)
        ticket.slot = team.slots[number] = self._snapshot.arena.take(pace.room_for_batches(1), bool(pace.batch_bytes))
        self._awaited[number] = ticket
        task: Task = Pull(number, ticket.slot.block, order.number, order.pipe_seed)
        if request is not None:
            task = LoadBatches(number, task.block, None, [order.wanted(request)])
        team.submit(task, ticket.worker)

    def _next_worker(self) -> int:
        worker = self._turns[0]
        if not self._settings.in_order:  # a slow worker must not gather all the work
            busy = [ticket.worker for ticket in self._tickets]
            worker = min(self._turns, key=busy.count)
        self._turns.remove(worker)
        self._turns.append(worker)
        return worker

    def _waiting_for(self) -> tuple[str, set[int]]:
        if not self._tickets:
            return "the workers to start", set()
        first = self._tickets[0]
        what = f"worker {first.worker}" + (f" to load {name_indices(first.request.keys)}" if first.request else "")
        return what, {number for number, ticket in self._awaited.items() if ticket is first}

    def begin_epoch(self, settings: Settings) -> None:
        if settings.iterable:
            return
        if not settings.workers or not self._snapshot.keeps or self._staff.snapshot(settings) is not self._snapshot:
            self.close()

    def abort(self) -> None:
        self._progress.rewind(self._order.delivered)
        if self._team is not None:
            self._team.close()
        self.close()

    def close(self) -> None:
        self._team = None
        self._tickets.clear()
        self._awaited.clear()
