"""The executor for torch's mode: each worker in turn makes a whole batch, drawing on from the seed it started with."""

import itertools
from collections import deque
from time import perf_counter
from typing import Any

from unstall._config.settings import Settings
from unstall._errors import name_indices, warn_user
from unstall._executor.base import BatchesLeft, try_wider_replacements
from unstall._executor.delivered_states import DeliveredStates
from unstall._executor.delivery import Delivery
from unstall._executor.shard_audit import ShardAudit
from unstall._executor.worker_factory import WorkerFactory
from unstall._executor.worker_manager import WorkerManager, carry_over
from unstall._pool.supervisor import Supervisor
from unstall._pool.waits import Awaited, TimedOutError, Wait
from unstall._rng.seeds import as_base_seed, mix
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.position import WorkerStates
from unstall._sampling.reader import BatchRequest
from unstall._transport.encoding import EncodedBatch
from unstall._transport.failure import Failure
from unstall._transport.messages import SEED_FROM_TASK, Done, LoadBatches, ReadStream, StreamNews, Task
from unstall._transport.worker_state import CopyState, WorkerState

# One count for all executors, since persistent workers may still answer the tasks of an abandoned pass.
_task_ids = itertools.count(1)
_EXTRA_SLOTS = 4  # beyond the buffer's own, for batches that the user holds for a while
_DEPTH_FOR_AGREEING = 8  # ranks that end together then need to hear from each other only every few steps


class _PendingBatch:
    """A batch from when it is assigned to a worker until it is delivered. A stream's batches have no request."""

    __slots__ = ("bad", "copy_state", "outcome", "request", "slot", "worker", "worker_state")

    def __init__(self, request: BatchRequest | None, worker: int) -> None:
        self.request = request
        self.worker = worker
        self.outcome: EncodedBatch | Failure | Exception | None = None if request is None else request.error
        self.slot: Any = None
        self.bad: list[tuple[Any, Failure]] = []  # the key and the error of each sample that was left out
        self.worker_state: WorkerState | None = None  # just after this batch
        self.copy_state: CopyState | None = None  # likewise


class _ClosingOnError:
    """Stops the workers if the block raises, since a message may have been lost. A timeout leaves them running."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, TimedOutError):
            raise RuntimeError(str(error)) from None
        if isinstance(error, Exception):
            self._supervisor.close()


class RoundRobinExecutor:
    """An `Executor` that assigns and seeds as torch does, for a map-style or an iterable dataset.

    It owns its workers, which end with it unless the worker manager keeps them too.
    """

    def __init__(
        self,
        settings: Settings,
        cursor: SamplerCursor,
        worker_manager: WorkerManager,
        factory: WorkerFactory,
        delivery: Delivery,
        saved: WorkerStates | None,
    ) -> None:
        """`saved` is where earlier workers stood, for new ones to go on from."""
        self._settings = settings
        self._cursor = cursor
        self._worker_manager = worker_manager
        self._factory = factory
        self._delivery = delivery

        is_new_pass = cursor.resumed is None and cursor.worker_states is None
        if is_new_pass and not factory.policy.keeps_workers:
            saved = None
        self._base_seed = cursor.base_seed
        self._first_states: tuple[WorkerState | None, ...] = ()
        self._first_turn = 0
        if saved is not None:
            self._base_seed = saved.base_seed
            self._first_states = saved.states
            self._first_turn = saved.turn
        elif cursor.has_begun:
            # Workers that start in the middle of a pass must not repeat the draws of those that began it.
            self._base_seed = as_base_seed(mix(cursor.base_seed, cursor.delivered + cursor.dealt))

        self._supervisor: Supervisor | None = self._get_workers()
        self._pending: deque[_PendingBatch] = deque()  # in the order of their turns
        self._unanswered: dict[int, _PendingBatch] = {}  # by the id of the task
        self._turns: deque[int] = deque()  # the workers whose streams have not ended, next one first
        self._bad_at_end: list[tuple[Any, Failure]] = []  # items that were left out after a worker's last batch
        self._renewed_workers = 0  # whose streams have ended, and which clean ones follow
        self._audit = ShardAudit(settings, cursor)
        self._has_warned = False  # of a replay
        # What persistent workers read ahead and never deliver may be lost, so they read no further than torch's.
        may_deepen = settings.iterable and settings.prefetch_factor is None and not settings.persistent
        self._is_buffer_for_ranks = may_deepen and settings.ends_with_other_ranks

    def _get_workers(self) -> Supervisor:
        return self._worker_manager.supervisor(self._factory, self._cursor, self._base_seed, self._first_states)

    @property
    def closed(self) -> bool:
        return self._supervisor is None or self._supervisor.closed

    def begin(self) -> None:
        assert self._supervisor is not None
        if self._pending:  # the cursor has started anew, and the workers have drawn for the old order
            self._supervisor.close()
            self._supervisor = self._get_workers()
        supervisor = self._supervisor
        if supervisor.has_served_pass:
            supervisor.worker_states = carry_over(supervisor.worker_states)
        supervisor.has_served_pass = True
        self._delivered_states = DeliveredStates(supervisor, self._first_turn, self._settings.topology.rank)
        self._cursor.worker_states = self._delivered_states.worker_states

        self._pending = deque()
        self._unanswered = {}
        self._turns = deque(range(supervisor.workers))
        self._turns.rotate(-self._first_turn)
        self._delivery.reset()
        if not self._settings.iterable and not self._cursor.window:
            self._cursor.advance()
        self._refill(supervisor)
        self._starting_seconds = perf_counter() - self._factory.lifetime.start

    def batches_left(self) -> BatchesLeft:
        """For a stream: wait for the next batch, and count those that have come."""
        supervisor = self._supervisor
        assert supervisor is not None
        with _ClosingOnError(supervisor):
            self._wait_for_batch(supervisor)
        ready = sum(batch.outcome is not None for batch in self._pending)
        return BatchesLeft(ready, is_all=not self._turns and not self._unanswered)

    def take(self) -> Any:
        supervisor = self._supervisor
        assert supervisor is not None
        with _ClosingOnError(supervisor):
            batch = self._wait_for_batch(supervisor)
            if batch is not None:
                self._delivered_states.save_undo(self._cursor.delivered, batch.worker)
                self._pending.remove(batch)
                if batch.copy_state is not None:
                    self._cursor.copy_states.record(self._cursor.delivered, batch.copy_state)
                self._cursor.deliver(batch.request)
                self._delivered_states.record(batch.worker, batch.worker_state)
                if batch.request is not None:
                    self._cursor.advance()
                self._refill(supervisor)
        if batch is None:
            self._end_pass(supervisor)
            raise StopIteration

        self._cursor.bad += [(key, failure.rebuild()) for key, failure in batch.bad]
        if self._audit.shuffled_shard is not None:
            self._audit.on_delivery(self._cursor.delivered)
        opened = self._delivery.open(batch.outcome, batch.slot)
        if self._delivery.has_transfer:
            self._delivery.start_transfers(self._pending)
        return opened

    def _end_pass(self, supervisor: Supervisor) -> None:
        for worker, worker_state in self._delivered_states.final_states.items():
            self._delivered_states.record(worker, worker_state)
        self._cursor.bad += [(key, failure.rebuild()) for key, failure in self._bad_at_end]
        self._bad_at_end = []
        if self._renewed_workers == supervisor.workers:
            self._worker_manager.keep_clean_workers(self._factory, supervisor)

    def begin_epoch(self, settings: Settings) -> None:
        if settings.iterable:  # new workers could not find their place in the stream
            return
        may_stay = settings.workers > 0 and self._factory.policy.keeps_workers
        if not may_stay or self._worker_manager.factory(settings) is not self._factory:
            self.close()

    def abort(self) -> None:
        self._delivered_states.rewind(self._cursor.delivered)
        if self._supervisor is not None:
            self._supervisor.close()
        self.close()

    def close(self) -> None:
        self._supervisor = None
        self._pending.clear()
        self._unanswered.clear()

    # Receiving

    def _wait_for_batch(self, supervisor: Supervisor) -> _PendingBatch | None:
        """Return the next batch once it is ready, or None at the end of the pass."""
        wait = None
        while True:
            for reply in supervisor.collect(wait):
                assert isinstance(reply, Done)
                self._on_done(supervisor, reply)
            self._refill(supervisor)

            batch = self._next_ready()
            if batch is None:
                if not self._pending and not supervisor.awaits_starts:
                    return None
            elif batch.request and try_wider_replacements(batch.request, batch.outcome, batch.bad, self._cursor):
                batch.outcome = None
                self._send(supervisor, batch)
            else:
                return batch
            if wait is None:
                wait = Wait(self._settings.timeout, self._awaited)

    def _next_ready(self) -> _PendingBatch | None:
        for batch in self._pending:
            if batch.outcome is not None:
                return batch
            if self._settings.in_order:
                break
        return None

    def _on_done(self, supervisor: Supervisor, done: Done) -> None:
        del supervisor.slots[done.id]
        self._worker_manager.cost_model.observe_batches(done.cost)
        batch = self._unanswered.pop(done.id, None)
        if batch is None:  # it was for an abandoned pass
            return
        batch.bad = done.bad[0] if done.bad else []
        if done.outcomes:
            batch.outcome = done.outcomes[0]
            batch.worker_state = done.worker_state
            batch.copy_state = done.copy_states[0] if done.copy_states else None
        else:
            self._on_end_of_stream(supervisor, batch, done.worker_state)
        if done.stream_news is not None:
            self._on_news(done.stream_news)

    def _on_news(self, news: StreamNews) -> None:
        for source_digest in news.source_digests:
            self._audit.add(source_digest)
        if news.warning is not None and not self._has_warned:
            self._has_warned = True
            warn_user(news.warning)

    def _on_end_of_stream(self, supervisor: Supervisor, batch: _PendingBatch, worker_state: WorkerState | None) -> None:
        if worker_state is not None:
            self._delivered_states.final_states[batch.worker] = worker_state
        self._bad_at_end += batch.bad
        self._pending.remove(batch)
        if batch.worker not in self._turns:
            return
        self._turns.remove(batch.worker)
        lifetime = self._factory.lifetime
        if lifetime.restart_seconds is None:
            lifetime.restart_seconds = self._starting_seconds + max(supervisor.start_seconds.values(), default=0.0)
        if self._worker_manager.forks_next_workers(self._factory):
            supervisor.renew(batch.worker, SEED_FROM_TASK, may_share=False)
            self._renewed_workers += 1

    def _awaited(self) -> Awaited:
        if not self._pending:
            return Awaited("the workers to start", set())
        due = self._pending[0]
        description = f"worker {due.worker}"
        if due.request is not None:
            description += f" to load {name_indices(due.request.keys)}"
        return Awaited(description, {task_id for task_id, batch in self._unanswered.items() if batch is due})

    # Sending

    def _refill(self, supervisor: Supervisor) -> None:
        """Assign batches to workers until the buffer is full, or the sampler has given no more."""
        cursor = self._cursor
        depth = self._depth()
        self._factory.arena.max_free_blocks = depth + _EXTRA_SLOTS
        while self._turns and len(self._pending) < depth:
            if self._settings.iterable:
                request = None
            elif len(self._pending) < len(cursor.window):
                request = cursor.window[len(self._pending)]
            else:
                return
            batch = _PendingBatch(request, self._next_worker())
            self._pending.append(batch)
            if batch.outcome is None:  # unless the sampler raised
                self._send(supervisor, batch)

    def _depth(self) -> int:
        """Return how many batches to load ahead: as many as torch would, unless they take too much memory."""
        settings = self._settings
        batch_bytes = self._worker_manager.cost_model.batch_bytes
        depth = settings.read_ahead
        if self._is_buffer_for_ranks:
            depth = max(depth, _DEPTH_FOR_AGREEING)
        if self._cursor.steps_left is not None:
            depth = min(depth, self._cursor.steps_left)
        has_user_limit = settings.max_buffer_bytes is not None
        if not batch_bytes:
            return min(depth, 1) if has_user_limit else depth
        # What persistent workers load and never deliver moves their generators, so it must be what torch's load.
        if settings.persistent and not has_user_limit:
            return depth
        return min(depth, max(1, self._factory.max_buffer_bytes // batch_bytes))

    def _next_worker(self) -> int:
        if self._settings.in_order:
            worker = self._turns[0]
        else:  # a slow worker must not gather all the work
            assigned = [batch.worker for batch in self._pending]
            worker = min(self._turns, key=assigned.count)
        self._turns.remove(worker)
        self._turns.append(worker)
        return worker

    def _send(self, supervisor: Supervisor, batch: _PendingBatch) -> None:
        cursor = self._cursor
        cost_model = self._worker_manager.cost_model
        task_id = next(_task_ids)
        is_measured = bool(cost_model.batch_bytes)
        batch.slot = self._factory.arena.take(cost_model.room_for_batches(1), is_measured)
        supervisor.slots[task_id] = batch.slot
        self._unanswered[task_id] = batch
        task: Task
        if batch.request is None:
            task = ReadStream(
                task_id,
                batch.slot.block,
                cursor.number,
                cursor.pipe_seed,
                supervisor.base_seed,
                cursor.common_number,
                cursor.is_saved,
            )
        else:
            task = LoadBatches(task_id, batch.slot.block, None, [cursor.batch_spec(batch.request)])
        supervisor.submit(task, batch.worker)
