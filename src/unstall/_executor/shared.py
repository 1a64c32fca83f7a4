"""The default executor: each sample has its own seed, so workers can share batches and load on into the next epoch."""

import os
import sys
from collections.abc import Callable
from typing import Any

from unstall._config.settings import Settings
from unstall._errors import name_indices
from unstall._executor.base import try_wider_replacements
from unstall._executor.delivery import Delivery
from unstall._executor.dispatcher import Dispatcher
from unstall._executor.scheduling.records import Batch
from unstall._executor.worker_factory import WorkerFactory
from unstall._executor.worker_manager import WorkerManager
from unstall._pool.waits import Awaited, TimedOutError, Wait
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.predictor import PassOrigin


class SharedExecutor:
    """An `Executor` that takes the batches of one pass from a dispatcher, which may outlive it.

    A later iterator of the same loader takes the dispatcher over, unless its workers hold state for this one. If this
    one is used again after that, it starts its own.
    """

    def __init__(
        self,
        settings: Settings,
        cursor: SamplerCursor,
        origin: PassOrigin,
        worker_manager: WorkerManager,
        factory: WorkerFactory,
        delivery: Delivery,
    ) -> None:
        self._settings = settings
        self._cursor = cursor
        self._origin = origin
        self._worker_manager = worker_manager
        self._delivery = delivery
        self._owner_pid = os.getpid()
        self._starting_seconds = 0.0  # from the factory's inspection until loading had begun
        self._dispatcher: Dispatcher | None = None
        self._dispatcher = worker_manager.dispatcher(factory, cursor)

    @property
    def closed(self) -> bool:
        if self._dispatcher is None:
            return True
        if self._is_taken_over(self._dispatcher):  # only the factory is needed to go on
            return self._dispatcher.factory.closed
        return self._dispatcher.supervisor.closed

    def _is_taken_over(self, dispatcher: Dispatcher) -> bool:
        return dispatcher.cursor is not self._cursor

    def begin(self) -> None:
        assert self._dispatcher is not None
        self._delivery.reset()
        self._dispatcher.begin(self._cursor, self._origin)
        self._starting_seconds = self._dispatcher.clock() - self._dispatcher.factory.lifetime.start

    def take(self) -> Any:
        dispatcher = self._dispatcher
        assert dispatcher is not None
        if dispatcher.cursor is not self._cursor:  # a later iterator has taken it over
            if self._cursor.finished:
                raise StopIteration
            reason = "two iterators are in use at once"
            dispatcher = self._worker_manager.new_dispatcher(dispatcher.factory, self._cursor, reason)
            self._dispatcher = dispatcher
            self.begin()

        asked_at = dispatcher.clock()
        self._worker_manager.cost_model.observe_request(asked_at, is_first_of_pass=not self._cursor.delivered)
        try:
            batch = self._wait_for_batch(dispatcher)
            if batch is not None:
                dispatcher.deliver(batch)
                dispatcher.refill(lazily=True)
        except TimedOutError as error:
            dispatcher.has_timed_out = True
            raise RuntimeError(str(error)) from None
        except Exception:  # a death, or a signal's handler that may have cost a message
            dispatcher.supervisor.close()
            raise
        if batch is None:
            raise StopIteration

        if dispatcher.factory.lifetime.restart_seconds is None:
            slowest_start = max(dispatcher.supervisor.start_seconds.values(), default=0.0)
            waited = max(slowest_start, dispatcher.clock() - asked_at)
            dispatcher.factory.lifetime.restart_seconds = self._starting_seconds + waited
        if self._cursor.steps_left == 0 and not dispatcher.carries_state():
            dispatcher.schedule_idle_stop()
        if batch.bad:
            self._cursor.bad += [(key, failure.rebuild()) for key, failure in batch.bad]
        opened = self._delivery.open(batch.outcome, batch.slot)
        if self._delivery.has_transfer:
            self._delivery.start_transfers(dispatcher.scheduler.requested)
        return opened

    def _wait_for_batch(self, dispatcher: Dispatcher) -> Batch | None:
        """Return the next batch once it is ready, or None at the end of the pass."""
        scheduler = dispatcher.scheduler
        in_order = self._settings.in_order
        wait = None
        if dispatcher.supervisor.has_renewals or not scheduler.can_answers_wait():
            dispatcher.poll()
        while True:
            batch = scheduler.next_ready(in_order)
            if batch is None:
                # As in torch, every worker has run worker_init_fn by the end of the epoch.
                if not scheduler.requested and not dispatcher.supervisor.awaits_starts:
                    return None
            elif batch.first_draws is not None:
                dispatcher.adopt_first_draws(batch.first_draws)
                self._delivery.reset()
            elif batch.tie_uses and not dispatcher.check_ties(batch):
                self._delivery.reset()
            elif batch.bad and try_wider_replacements(batch.request, batch.outcome, batch.bad, self._cursor):
                dispatcher.reload_whole(batch)
            else:
                return batch

            if wait is None:
                wait = Wait(self._settings.timeout, self._awaited)
            dispatcher.refill()
            if scheduler.next_ready(in_order) is None:  # a batch may have needed no task
                dispatcher.poll(wait)

    def _awaited(self) -> Awaited:
        assert self._dispatcher is not None
        window = self._cursor.window
        description = name_indices(window[0].keys) if window else "the workers to start"
        return Awaited(description, self._dispatcher.scheduler.tasks_of_due_batch())

    def begin_epoch(self, settings: Settings) -> None:
        self._settings = settings
        dispatcher = self._dispatcher
        assert dispatcher is not None
        may_stay = settings.workers > 0 and dispatcher.factory.policy.keeps_workers and not dispatcher.has_timed_out
        limits_age = not dispatcher.carries_state()
        if not may_stay or self._worker_manager.factory(settings, limits_age) is not dispatcher.factory:
            self.close()
        elif not self._is_taken_over(dispatcher):
            dispatcher.refill()

    def abort(self) -> None:
        if self._dispatcher is not None and not self._is_taken_over(self._dispatcher):
            self._dispatcher.supervisor.close()
        self.close()

    def close(self) -> None:
        dispatcher = self._dispatcher
        self._dispatcher = None
        if dispatcher is not None and not self._is_taken_over(dispatcher):
            dispatcher.is_serving = False
            dispatcher.schedule_idle_stop()

    def __del__(self, getpid: Callable[[], int] = os.getpid, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # The functions are default arguments because a loader can outlive the modules' globals.
        if self._owner_pid == getpid() and not exiting():
            self.close()
