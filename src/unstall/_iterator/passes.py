"""All of a loader's running state: it opens a pass for each epoch, and chooses the feed that serves it."""

import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from unstall._config.settings import Settings
from unstall._doctor.recording.events import Events
from unstall._executor.base import Executor
from unstall._executor.delivery import Delivery
from unstall._executor.in_process import InProcessExecutor, freeze_if_small
from unstall._executor.round_robin import RoundRobinExecutor
from unstall._executor.shared import SharedExecutor
from unstall._executor.threaded import ThreadedExecutor
from unstall._executor.worker_manager import WorkerManager
from unstall._inspect.kinds import NotInspected
from unstall._pool.base import ForkServerLostError
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.history import PassHistory
from unstall._sampling.position import Position, WorkerStates
from unstall._sampling.predictor import PassOrigin
from unstall._transport.device.transfer import Transfer, Transfers
from unstall._worker.saved_state import InProcessStream


class LoaderState(NotInspected):
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.lock = threading.RLock()
        self.events = Events()
        self.history = PassHistory()
        self.transfers = Transfers()
        self.own_stream = InProcessStream()
        self.worker_manager = WorkerManager(self.events)
        self.bad: list[tuple[Any, Exception]] = []  # the samples left out of the batch that is being delivered
        self.executors: weakref.WeakSet[Executor] = weakref.WeakSet()  # those that load ahead, and so hold batches
        self.generation = 0  # advances when what was loaded ahead must be dropped
        # A signal's handler can run in the middle of any call, and would take away the workers that it is using.
        self.is_busy = False
        self.postponed: list[Callable[[], None]] = []

    def refresh(self, reason: str = "refresh() was called") -> None:
        self.when_idle(functools.partial(self.refresh_now, reason))

    def close(self) -> None:
        self.when_idle(self._close_now)

    def refresh_now(self, reason: str) -> None:
        """For the call that keeps the engine busy."""
        self.generation += 1
        self.worker_manager.stop(reason, spare_streams=True)

    def _close_now(self) -> None:
        self.generation += 1
        self.worker_manager.close()
        for executor in list(self.executors):
            executor.close()
        self.transfers.close()

    def when_idle(self, action: Callable[[], None]) -> None:
        """Run an action now; or, from a signal's handler, once the call that was interrupted has ended."""
        with self.lock:
            if self.is_busy:
                self.postponed.append(action)
                return
            try:
                self.is_busy = True
                action()
            finally:
                self.is_busy = False
                self.catch_up()

    def catch_up(self) -> None:
        while self.postponed and not self.is_busy:
            self.when_idle(self.postponed.pop())


class Pass:
    """One lap, from the draws that begin it to its last batch. It outlives any of its feeds."""

    def __init__(
        self,
        state: LoaderState,
        settings: Settings,
        transfer: Transfer | None,
        steps: int | None = None,
        position: Position | None = None,
        worker_states: WorkerStates | None = None,
    ) -> None:
        self._state, self._settings, self._transfer = state, settings, transfer
        self.cursor = SamplerCursor(settings, state.history, state.events, steps, position)
        self.cursor.bad = state.bad
        self.holds_stateful_workers = False
        self._lost_at: int | None = None
        self._origin: PassOrigin | None = None
        self._interrupted: WorkerStates | None = None  # where the workers stood, until new ones have taken their place
        self._executor: Executor | None = self._new_feed(worker_states)
        self.cursor.start()
        self._begin(self._executor)

    def follow_set_epoch(self) -> None:
        if self._executor is not None and self.cursor.follow_set_epoch():
            if self._origin is not None:
                self._origin.settled = False
            if not self._executor.closed:
                self._begin(self._executor)

    def take(self) -> Any:
        executor = self._executor
        if executor is None:
            raise StopIteration
        if self._generation != self._state.generation and not self._settings.iterable:
            executor.close()
        if executor.closed:
            executor = self._replace_feed()
        try:
            return executor.take()
        except StopIteration:
            self._executor, self.cursor.ended = None, True
            executor.close()
            raise
        except ForkServerLostError as error:
            if not isinstance(executor, SharedExecutor) or self._lost_at == self.cursor.delivered:
                raise RuntimeError(str(error)) from None
            self._lost_at = self.cursor.delivered
            warnings.warn(f"{error} New workers go on, with the dataset as it is now.", stacklevel=2)
        return self.take()

    def place(self) -> int:
        return self.cursor.delivered

    def rewind(self, delivered: int) -> None:
        """Go back to the `place` from before a call that was interrupted. The next call gets a new feed."""
        self.cursor.rewind(delivered)
        if self._origin is not None:
            self._origin.settled = False
        if self._executor is not None:
            self._executor.abort()
        if isinstance(self._executor, RoundRobinExecutor) and self.cursor.worker_states is not None:
            self._interrupted = self.cursor.worker_states(delivered)

    def cursor_at(self, delivered: int) -> SamplerCursor:
        return self.cursor.copy_at(delivered)

    def release_workers(self) -> None:
        """Workers that serve only this pass end."""
        if self._executor is not None:
            self._executor.close()

    def is_over(self) -> bool:
        """True if no batch can come: all were delivered, or the pass has lost its place."""
        return self._executor is None or self.cursor.finished or self.has_lost_its_place()

    def has_lost_its_place(self) -> bool:
        """True if the sampler or the IterableDataset was stopped partway and cannot give the rest of this pass."""
        if self.cursor.reader.is_lost:
            return True
        return (
            self._settings.iterable
            and self._executor is not None
            and self._executor.closed
            and not self.cursor.finished
        )

    def begin_epoch(self, settings: Settings, transfer: Transfer | None, steps: int) -> None:
        """Go on into a new epoch of `steps` batches, with the dataset as it is now."""
        self.cursor.steps_left = steps
        if settings.workers != self._settings.workers:
            self._interrupted = None
        if not settings.iterable:
            self._settings, self._transfer = settings, transfer
        if self._executor is not None and not self._executor.closed:
            self._executor.begin_epoch(self._settings)
            if self._executor.closed:
                self._replace_feed()

    def _replace_feed(self) -> Executor:
        if self._settings.iterable:
            raise RuntimeError(
                "This pass over an IterableDataset cannot go on: it was interrupted, or its workers have stopped, and "
                "the place in the stream is lost. Iterate over the loader again to begin a new pass."
            )
        if self.cursor.finished:
            self._executor = None
            raise StopIteration
        executor = self._new_feed(self._interrupted if self._generation == self._state.generation else None)
        self._begin(executor)
        self._executor = executor
        self._interrupted = None
        return executor

    def _new_feed(self, worker_states: WorkerStates | None = None) -> Executor:
        settings, cursor, worker_manager, events = (
            self._settings,
            self.cursor,
            self._state.worker_manager,
            self._state.events,
        )
        self._generation = self._state.generation
        if not settings.workers and settings.threads > 1:
            origin = PassOrigin(cursor, self._state.history)
            return self._track(ThreadedExecutor(settings, cursor, events, origin, self._transfer, worker_states))
        if not settings.workers:
            return InProcessExecutor(
                settings, cursor, events, self._transfer, saved=worker_states, own=self._state.own_stream
            )
        if (frozen := freeze_if_small(settings)) is not None:
            return InProcessExecutor(settings, cursor, events, self._transfer, frozen)
        factory = worker_manager.factory(settings)
        if not factory.inspection.shared:
            if settings.auto or settings.threads > 1:
                warnings.warn(
                    "num_workers='auto' and threads_per_worker are off, to keep the noise fixed: the loader does "
                    "not shuffle, and its dataset stores a random generator.",
                    stacklevel=2,
                )
            self.holds_stateful_workers = factory.keeps
            return self._track(
                RoundRobinExecutor(settings, cursor, worker_manager, factory, Delivery(self._transfer), worker_states)
            )
        self._origin = self._origin or PassOrigin(cursor, self._state.history)
        return self._track(
            SharedExecutor(settings, cursor, self._origin, worker_manager, factory, Delivery(self._transfer))
        )

    def _track(self, executor: Executor) -> Executor:
        self._state.executors.add(executor)
        return executor

    def _begin(self, executor: Executor) -> None:
        if self._origin is not None and not self._origin.settled:
            self._origin.settle(self.cursor)
        try:
            executor.begin()
        except BaseException:
            self._state.worker_manager.stop("the workers were stopped after an error")
            raise
