"""The default mode: a crew shares the samples of each batch, and loads on into the next epoch."""

from time import perf_counter
from typing import Any

from unstall._config.settings import Settings
from unstall._errors import name_indices
from unstall._executor.base import lacks_replacements
from unstall._executor.delivery import Delivery
from unstall._executor.dispatcher import Dispatcher
from unstall._executor.scheduling.records import Batch
from unstall._executor.worker_factory import WorkerFactory
from unstall._executor.worker_manager import WorkerManager
from unstall._pool.supervisor import TimedOutError, Wait
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.predictor import PassOrigin

# With this many batches finished, the workers' news can wait for the next step.
_IN_HAND = 3


class SharedExecutor:
    def __init__(
        self,
        settings: Settings,
        cursor: SamplerCursor,
        origin: PassOrigin,
        worker_manager: WorkerManager,
        factory: WorkerFactory,
        delivery: Delivery,
    ) -> None:
        self._settings, self._cursor, self._origin = settings, cursor, origin
        self._worker_manager, self._delivery = worker_manager, delivery
        self._dispatcher: Dispatcher | None = worker_manager.dispatcher(factory, cursor)

    @property
    def closed(self) -> bool:
        return self._dispatcher is None or (
            self._dispatcher.factory.closed if self._displaced() else self._dispatcher.supervisor.closed
        )

    def _displaced(self) -> bool:
        return self._dispatcher is not None and self._dispatcher.cursor is not self._cursor

    def begin(self) -> None:
        assert self._dispatcher is not None
        self._delivery.reset()
        self._dispatcher.begin(self._cursor, self._origin)

    def take(self) -> Any:
        dispatcher = self._dispatcher
        assert dispatcher is not None
        if dispatcher.cursor is not self._cursor:
            if self._cursor.finished:
                raise StopIteration
            dispatcher = self._dispatcher = self._worker_manager.new_dispatcher(
                dispatcher.factory, self._cursor, "two iterators are in use at once"
            )
            self.begin()
        self._worker_manager.cost_model.observe_request(perf_counter())
        try:
            batch = self._wait(dispatcher)
            if batch is not None:
                dispatcher.deliver(batch)
                dispatcher.top_up(lazily=True)
        except TimedOutError as error:
            dispatcher.stuck = True
            raise RuntimeError(str(error)) from None
        except Exception:  # a death, or a signal's handler that may have cost a message
            dispatcher.supervisor.close()
            raise
        if batch is None:
            raise StopIteration
        if batch.bad:
            self._cursor.bad += [(key, failure.rebuild()) for key, failure in batch.bad]
        opened = self._delivery.open(batch.outcome, batch.slot)
        if self._delivery.moves:
            self._delivery.prepare(dispatcher.scheduler.wanted)
        return opened

    def _wait(self, dispatcher: Dispatcher) -> Batch | None:
        in_order, wait = self._settings.in_order, None
        if not dispatcher.scheduler.has_in_hand(_IN_HAND):
            dispatcher.poll()
        while True:
            if (batch := dispatcher.scheduler.ready(in_order)) is not None:
                if batch.tie_uses and not dispatcher.accept_ties(batch):
                    self._delivery.reset()
                elif batch.bad and lacks_replacements(batch.request, batch.outcome, batch.bad, self._cursor):
                    dispatcher.scheduler.redo(batch)
                else:
                    return batch
            # As in torch, every worker has run worker_init_fn by the end of the epoch.
            elif not dispatcher.scheduler.wanted and not dispatcher.supervisor.starting:
                return None
            wait = wait or Wait(self._settings.timeout, self._awaited)
            dispatcher.top_up()
            if dispatcher.scheduler.ready(in_order) is None:  # a batch may have needed no task
                dispatcher.poll(wait)

    def _awaited(self) -> tuple[str, set[int]]:
        assert self._dispatcher is not None
        window = self._cursor.window
        return name_indices(
            window[0].keys
        ) if window else "the workers to start", self._dispatcher.scheduler.tasks_for_next()

    def begin_epoch(self, settings: Settings) -> None:
        dispatcher, self._settings = self._dispatcher, settings
        assert dispatcher is not None
        may_stay = settings.workers and dispatcher.factory.keeps and not dispatcher.stuck
        if not may_stay or self._worker_manager.factory(settings) is not dispatcher.factory:
            self.close()
        elif not self._displaced():
            dispatcher.top_up()

    def abort(self) -> None:
        if self._dispatcher is not None and not self._displaced():
            self._dispatcher.supervisor.close()
        self.close()

    def close(self) -> None:
        self._dispatcher = None
