"""One pass over the data, and the choice of the executor that serves it."""

import contextlib
import warnings
from typing import Any

from unstall._config.settings import Settings
from unstall._errors import warn_user
from unstall._executor.base import BatchesLeft, Executor
from unstall._executor.delivery import Delivery
from unstall._executor.in_process import InProcessExecutor, freeze_if_small
from unstall._executor.in_process_stream import InProcessStreamExecutor
from unstall._executor.round_robin import RoundRobinExecutor
from unstall._executor.shared import SharedExecutor
from unstall._executor.threaded import ThreadedExecutor
from unstall._executor.worker_factory import WorkerFactory
from unstall._executor.worker_policy import Assignment
from unstall._inspect import huggingface
from unstall._iterator.loader_state import LoaderState
from unstall._pool.base import ForkServerLostError
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.position import Position, WorkerStates
from unstall._sampling.predictor import PassOrigin
from unstall._transport.device.transfer import Transfer
from unstall._util.own_state import has_state


class Pass:
    """One pass, from the random draws that begin it to its last batch. It is a `BatchSource`.

    An iterator owns it, itself or through a `ResumedPass`. With ``steps_per_epoch``, `RepeatedPasses` does. The pass
    owns a cursor, which reads the sampler, and an executor, which loads the batches. An executor may be closed in
    mid-pass, as after Ctrl-C or ``refresh()``. A new one then goes on from the same cursor.
    """

    def __init__(
        self,
        state: LoaderState,
        settings: Settings,
        transfer: Transfer | None,
        *,
        steps: int | None = None,
        position: Position | None = None,
        worker_states: WorkerStates | None = None,
        repeats: SamplerCursor | None = None,
    ) -> None:
        """Begin a new pass, or go on from a saved `position`.

        `steps` is the number of batches left in the epoch, with ``steps_per_epoch``. `worker_states` are saved states
        for the copies of the dataset to begin from. `repeats` is as for `SamplerCursor`.
        """
        self._state = state
        self._settings = settings
        self._transfer = transfer
        self.cursor = SamplerCursor(settings, state.history, state.events, steps, position, repeats)
        self._has_given_batch = False
        self._logs_shuffle = repeats is None and not self.cursor.has_begun
        self.cursor.bad = state.new_bad_samples
        self.progress = self.cursor
        # Whether the workers stay after this pass, each with a state of its own.
        self.holds_stateful_workers = False
        self._fork_server_lost_at: int | None = None  # how many batches had been delivered then
        self._origin: PassOrigin | None = None
        # Where the workers stood at an interruption. It is kept until new ones have replaced them.
        self._interrupted_states: WorkerStates | None = None
        self._executor: Executor | None = self._new_executor(worker_states)  # None once the pass has ended
        self.cursor.start()
        self._begin(self._executor)

    def follow_set_epoch(self) -> None:
        """Begin again from the new order, if ``set_epoch`` has changed the sampler's epoch."""
        if self._executor is None or not self.cursor.follow_set_epoch():
            return
        if self._origin is not None:
            self._origin.settled = False
        if not self._executor.closed:
            self._begin(self._executor)

    def take(self) -> Any:
        """Return the next batch, from a new executor if the last one has been closed or is out of date."""
        executor = self._open_executor()
        try:
            if self._has_given_batch:
                return executor.take()
            return self._take_first(executor)
        except StopIteration:
            self._executor = None
            self.cursor.ended = True
            executor.close()
            raise
        except ForkServerLostError as error:
            is_second_try = self._fork_server_lost_at == self.cursor.delivered
            if is_second_try or not isinstance(executor, SharedExecutor):
                raise RuntimeError(str(error)) from None
            self._fork_server_lost_at = self.cursor.delivered
            warnings.warn(f"{error} New workers go on, with the dataset as it is now.", stacklevel=2)
        return self.take()

    def _open_executor(self) -> Executor:
        """Return an executor that can serve the next batch. Raises StopIteration if the pass has ended."""
        executor = self._executor
        if executor is None:
            raise StopIteration
        if self._generation != self._state.generation and not self._settings.iterable:
            executor.close()
        return self._replace_executor() if executor.closed else executor

    def _take_first(self, executor: Executor) -> Any:
        batch = executor.take()
        self._has_given_batch = True
        self.cursor.copy_states.to_load = ()
        if self._logs_shuffle:
            self.cursor.log_shuffle()
        else:
            self._state.history.shuffles.note_resumed_pass()
        return batch

    def batches_left(self) -> BatchesLeft:
        """Return how many more batches are sure to come. It loads or waits for no more than the next."""
        cursor = self.cursor
        if self._executor is None:
            return BatchesLeft(0, is_all=True)
        if self._settings.iterable:
            executor = self._open_executor()
            assert isinstance(executor, RoundRobinExecutor | InProcessStreamExecutor)
            try:
                return executor.batches_left()
            except ForkServerLostError as error:
                raise RuntimeError(str(error)) from None
        if not cursor.window:
            cursor.advance()
        total = None if cursor.ended else cursor.batches_in_pass()
        if total is None:
            return BatchesLeft(len(cursor.window), is_all=cursor.ended)
        return BatchesLeft(max(total - cursor.delivered, len(cursor.window)), is_all=True)

    def finish(self, is_empty: bool) -> None:
        """End the pass here. `is_empty` says that it has no more batches; otherwise the rest is left out."""
        if is_empty:
            with contextlib.suppress(StopIteration):
                self.take()
        self.release_workers()
        self._executor = None

    def skip_rest_of_stream(self, max_batches: int) -> None:
        """Read on to the end, if the next pass may otherwise begin where this one is left.

        That is the habit of streams with a state, in copies that live on. Those of ``datasets`` are known not to.
        """
        settings = self._settings
        lives_on = settings.persistent or not settings.workers
        may_go_on = has_state(settings.dataset) and not huggingface.is_stream(settings.dataset)
        if not (settings.iterable and lives_on and may_go_on):
            return
        bad_samples = list(self.cursor.bad)
        with contextlib.suppress(Exception):  # the end, or an error in batches that nobody is to get
            for _ in range(max_batches):
                self.take()
        self.cursor.bad[:] = bad_samples

    def undo_point(self) -> int:
        """The number of batches delivered so far."""
        return self.cursor.delivered

    def rewind(self, delivered: int) -> None:
        """Undo an interrupted call. The executor may have lost a message, so the next call gets a new one."""
        self.cursor.rewind(delivered)
        if self._origin is not None:
            self._origin.settled = False
        if self._executor is not None:
            self._executor.abort()
        if isinstance(self._executor, RoundRobinExecutor) and self.cursor.worker_states is not None:
            self._interrupted_states = self.cursor.worker_states(delivered)

    def progress_at(self, delivered: int) -> SamplerCursor:
        return self.cursor.copy_at(delivered)

    def release_workers(self) -> None:
        """Close the executor, which stops the workers that serve only this pass."""
        if self._executor is not None:
            self._executor.close()

    def is_over(self) -> bool:
        """Whether no more batches can come, because all were delivered or the pass has lost its position."""
        return self._executor is None or self.cursor.finished or self.has_lost_its_position()

    def has_lost_its_position(self) -> bool:
        """Whether the sampler or the IterableDataset was stopped partway, and cannot give the rest of this pass."""
        if self.cursor.reader.is_lost:
            return True
        if not self._settings.iterable or self._executor is None:
            return False
        return self._executor.closed and not self.cursor.finished

    def begin_epoch(self, settings: Settings, transfer: Transfer | None, steps: int) -> None:
        """Go on into a new epoch of `steps` batches, with the dataset as it is now."""
        self.cursor.steps_left = steps
        if settings.workers != self._settings.workers:
            self._interrupted_states = None
        if not settings.iterable:  # a stream keeps its executor, and so its settings, until the pass ends
            self._settings = settings
            self._transfer = transfer
        if self._executor is not None and not self._executor.closed:
            self._executor.begin_epoch(self._settings)
            if self._executor.closed:
                self._replace_executor()

    def _replace_executor(self) -> Executor:
        """Start an executor for the rest of the pass. Raises StopIteration if nothing is left."""
        if self._settings.iterable:
            raise RuntimeError(
                "This pass over an IterableDataset cannot go on: it was interrupted, or its workers have stopped, and "
                "the place in the stream is lost. Iterate over the loader again to begin a new pass."
            )
        if self.cursor.finished:
            self._executor = None
            raise StopIteration
        worker_states = self._interrupted_states
        if self._generation != self._state.generation:  # after refresh() or close(), those states are out of date
            worker_states = None
        executor = self._new_executor(worker_states)
        self._begin(executor)
        self._executor = executor
        self._interrupted_states = None
        return executor

    def _new_executor(self, worker_states: WorkerStates | None) -> Executor:
        """Choose the kind of executor that suits the settings and the dataset, and make one."""
        state = self._state
        settings = self._settings
        self._generation = state.generation
        if not settings.workers:
            return self._executor_without_workers(worker_states)
        # A small dataset in memory is quicker to index here than through workers.
        frozen = freeze_if_small(settings)
        if frozen is not None:
            return InProcessExecutor(settings, self.cursor, state.events, self._transfer, frozen)
        return self._executor_with_workers(worker_states)

    def _executor_without_workers(self, worker_states: WorkerStates | None) -> Executor:
        state = self._state
        settings = self._settings
        if settings.iterable:
            copy = state.main_process_stream.copy_for(settings)
            return InProcessStreamExecutor(settings, self.cursor, state.events, self._transfer, worker_states, copy)
        if settings.threads > 1:
            origin = PassOrigin(self.cursor, state.history)
            executor = ThreadedExecutor(settings, self.cursor, state.events, origin, self._transfer, worker_states)
            return self._register(executor)
        return InProcessExecutor(settings, self.cursor, state.events, self._transfer, saved=worker_states)

    def _executor_with_workers(self, worker_states: WorkerStates | None) -> Executor:
        manager = self._state.worker_manager
        while True:
            factory = manager.factory(self._settings)
            executor = self._executor_on(factory, worker_states)
            if manager.confirm(factory):
                return executor

    def _executor_on(self, factory: WorkerFactory, worker_states: WorkerStates | None) -> Executor:
        settings = self._settings
        cursor = self.cursor
        manager = self._state.worker_manager
        if factory.policy.assignment is Assignment.ROUND_ROBIN:
            if settings.auto_workers or settings.threads > 1:
                warn_user(
                    "num_workers='auto' and threads_per_worker are off, to keep the noise fixed: the loader does "
                    "not shuffle, and its dataset stores a random generator."
                )
            self.holds_stateful_workers = factory.policy.keeps_workers
            delivery = Delivery(self._transfer, settings.dataset)
            return self._register(RoundRobinExecutor(settings, cursor, manager, factory, delivery, worker_states))
        if self._origin is None:
            self._origin = PassOrigin(cursor, self._state.history)
        delivery = Delivery(self._transfer, settings.dataset)
        return self._register(SharedExecutor(settings, cursor, self._origin, manager, factory, delivery))

    def _register(self, executor: Executor) -> Executor:
        """Let ``loader.close()`` find an executor that loads ahead, to free its batches."""
        self._state.executors.add(executor)
        return executor

    def _begin(self, executor: Executor) -> None:
        """Start loading. The cursor must have started, since the seeds of the pass depend on its first batch."""
        if self._origin is not None and not self._origin.settled:
            self._origin.settle(self.cursor)
        try:
            executor.begin()
        except BaseException:
            self._state.worker_manager.stop("the workers were stopped after an error")
            raise
