"""torch's mode: each worker in turn makes a whole batch, with the random state that it was started with."""

import itertools
from collections import deque
from typing import Any

from unstall._config.settings import Settings
from unstall._errors import name_indices
from unstall._executor.base import lacks_replacements
from unstall._executor.delivery import Delivery
from unstall._executor.worker_factory import WorkerFactory
from unstall._executor.worker_manager import WorkerManager
from unstall._pool.supervisor import Supervisor, TimedOutError, Wait
from unstall._rng.seeds import mix
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.position import WorkerStates
from unstall._sampling.reader import BatchRequest
from unstall._transport.encoding import EncodedBatch
from unstall._transport.failure import Failure
from unstall._transport.messages import Done, LoadBatches, ReadStream, Task, WorkerState

_task_numbers = itertools.count(1)  # persistent workers may still answer tasks of an abandoned lap
_SPARE_SLOTS = 4


class _PendingBatch:
    __slots__ = ("bad", "outcome", "request", "slot", "worker", "worker_state")

    def __init__(self, request: BatchRequest | None, worker: int) -> None:
        self.request, self.worker = request, worker
        self.outcome: EncodedBatch | Failure | Exception | None = None if request is None else request.error
        self.slot: Any = None
        self.bad: list[tuple[Any, Failure]] = []
        self.worker_state: WorkerState | None = None


class _DeliveredStates:
    """What the delivered batches say of the workers. It outlives them, for ``state_dict``."""

    def __init__(self, supervisor: Supervisor, turn: int, rank: int) -> None:
        self._rank = rank
        self.states, self.turn, self._base_seed = supervisor.states, turn, supervisor.base_seed
        self.last_words: dict[int, WorkerState] = {}  # from workers whose streams have ended
        self._before: tuple[int, int, int, WorkerState | None] | None = None

    def remember(self, delivered: int, worker: int) -> None:
        """Keep what `note` is about to replace, for the batch that follows so many."""
        self._before = delivered, self.turn, worker, self.states[worker]

    def rewind(self, delivered: int) -> None:
        if self._before is not None and self._before[0] == delivered:
            _, self.turn, worker, mark = self._before
            self.states[worker] = mark

    def note(self, worker: int, worker_state: WorkerState | None) -> None:
        self.turn = (worker + 1) % len(self.states)
        if worker_state is not None:
            self.states[worker] = worker_state.after(self.states[worker])

    def worker_states(self, delivered: int) -> WorkerStates:
        turn, states = self.turn, list(self.states)
        if self._before is not None and self._before[0] == delivered:
            _, turn, worker, mark = self._before
            states[worker] = mark
        return WorkerStates(self._rank, len(states), self._base_seed, turn, tuple(states))


class RoundRobinExecutor:
    def __init__(
        self,
        settings: Settings,
        cursor: SamplerCursor,
        worker_manager: WorkerManager,
        factory: WorkerFactory,
        delivery: Delivery,
        saved: WorkerStates | None,
    ) -> None:
        self._settings, self._cursor, self._worker_manager = settings, cursor, worker_manager
        self._factory, self._delivery = factory, delivery
        is_new_lap = cursor.resumed is None and cursor.worker_states is None
        if is_new_lap and not factory.keeps:
            saved = None
        # Workers that start in mid-lap must not repeat the draws of those that began it.
        seed = mix(cursor.base_seed, cursor.delivered) >> 2 if cursor.delivered else cursor.base_seed
        self._hiring = (seed, ()) if saved is None else (saved.base_seed, saved.states)
        self._first_turn = 0 if saved is None else saved.turn
        self._supervisor: Supervisor | None = worker_manager.supervisor(factory, cursor, *self._hiring)
        self._tickets: deque[_PendingBatch] = deque()
        self._awaited: dict[int, _PendingBatch] = {}
        self._turns: deque[int] = deque()

    @property
    def closed(self) -> bool:
        return self._supervisor is None or self._supervisor.closed

    def begin(self) -> None:
        assert self._supervisor is not None
        if self._tickets:  # the order began anew, and the workers have drawn for the old one
            self._supervisor.close()
            self._supervisor = self._worker_manager.supervisor(self._factory, self._cursor, *self._hiring)
        supervisor = self._supervisor
        if supervisor.used:
            supervisor.states = [mark and mark.carried_over() for mark in supervisor.states]
        supervisor.used, self._progress = (
            True,
            _DeliveredStates(supervisor, self._first_turn, self._settings.topology.rank),
        )
        self._cursor.worker_states = self._progress.worker_states
        self._tickets, self._awaited, self._turns = deque(), {}, deque(range(supervisor.workers))
        self._turns.rotate(-self._first_turn)
        self._delivery.reset()
        if not self._settings.iterable and not self._cursor.window:
            self._cursor.advance()
        self._hand_out(self._supervisor)

    def take(self) -> Any:
        supervisor = self._supervisor
        assert supervisor is not None
        try:
            ticket = self._wait(supervisor)
            if ticket is not None:
                self._progress.remember(self._cursor.delivered, ticket.worker)
                self._tickets.remove(ticket)
                self._cursor.deliver(ticket.request)
                self._progress.note(ticket.worker, ticket.worker_state)
                if ticket.request is not None:
                    self._cursor.advance()
                self._hand_out(supervisor)
        except TimedOutError as error:
            raise RuntimeError(str(error)) from None
        except Exception:
            supervisor.close()
            raise
        if ticket is None:
            for worker, worker_state in self._progress.last_words.items():
                self._progress.note(worker, worker_state)
            raise StopIteration
        self._cursor.bad += [(key, failure.rebuild()) for key, failure in ticket.bad]
        opened = self._delivery.open(ticket.outcome, ticket.slot)
        if self._delivery.moves:
            self._delivery.prepare(self._tickets)
        return opened

    def _wait(self, supervisor: Supervisor) -> _PendingBatch | None:
        wait = None
        while True:
            for reply in supervisor.collect(wait):
                assert isinstance(reply, Done)
                self._settle(supervisor, reply)
            self._hand_out(supervisor)
            ticket = self._ready()
            if (
                ticket
                and ticket.request
                and lacks_replacements(ticket.request, ticket.outcome, ticket.bad, self._cursor)
            ):
                ticket.outcome = None
                self._send(supervisor, ticket)
            elif ticket is not None or not (self._tickets or supervisor.starting):
                return ticket
            wait = wait or Wait(self._settings.timeout, self._waiting_for)

    def _ready(self) -> _PendingBatch | None:
        candidates = itertools.islice(self._tickets, 1 if self._settings.in_order else None)
        return next((ticket for ticket in candidates if ticket.outcome is not None), None)

    def _settle(self, supervisor: Supervisor, done: Done) -> None:
        del supervisor.slots[done.id]
        self._worker_manager.cost_model.observe_batches(done.cost)
        ticket = self._awaited.pop(done.id, None)
        if ticket is None:
            return
        if done.outcomes:
            ticket.outcome, ticket.worker_state = done.outcomes[0], done.worker_state
            ticket.bad = done.bad[0] if done.bad else []
            return
        if done.worker_state is not None:
            self._progress.last_words[ticket.worker] = done.worker_state
        self._tickets.remove(ticket)
        if ticket.worker in self._turns:
            self._turns.remove(ticket.worker)

    def _depth(self) -> int:
        settings, size = self._settings, self._worker_manager.cost_model.batch_bytes
        depth = settings.lead if self._cursor.steps_left is None else min(settings.lead, self._cursor.steps_left)
        if settings.max_buffer_bytes is not None and not size:
            return min(depth, 1)
        # What persistent workers load and never deliver moves their generators, so it must be what torch's load.
        if size and (settings.max_buffer_bytes is not None or not settings.persistent):
            return min(depth, max(1, self._factory.most_bytes // size))
        return depth

    def _hand_out(self, supervisor: Supervisor) -> None:
        cursor, depth = self._cursor, self._depth()
        self._factory.arena.spare = depth + _SPARE_SLOTS
        while self._turns and len(self._tickets) < depth:
            if self._settings.iterable:
                request = None
            elif len(self._tickets) < len(cursor.window):
                request = cursor.window[len(self._tickets)]
            else:
                return
            self._tickets.append(ticket := _PendingBatch(request, self._next_worker()))
            if ticket.outcome is None:
                self._send(supervisor, ticket)

    def _send(self, supervisor: Supervisor, ticket: _PendingBatch) -> None:
        cursor, cost_model, request, number = (
            self._cursor,
            self._worker_manager.cost_model,
            ticket.request,
            next(_task_numbers),
        )
        ticket.slot = supervisor.slots[number] = self._factory.arena.take(
            cost_model.room_for_batches(1), bool(cost_model.batch_bytes)
        )
        self._awaited[number] = ticket
        task: Task = ReadStream(number, ticket.slot.block, cursor.number, cursor.pipe_seed)
        if request is not None:
            task = LoadBatches(number, task.block, None, [cursor.wanted(request)])
        supervisor.submit(task, ticket.worker)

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
        if (
            not settings.workers
            or not self._factory.keeps
            or self._worker_manager.factory(settings) is not self._factory
        ):
            self.close()

    def abort(self) -> None:
        self._progress.rewind(self._cursor.delivered)
        if self._supervisor is not None:
            self._supervisor.close()
        self.close()

    def close(self) -> None:
        self._supervisor = None
        self._tickets.clear()
        self._awaited.clear()
