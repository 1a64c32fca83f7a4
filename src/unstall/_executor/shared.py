"""The default mode: a crew shares the samples of each batch, and loads on into the next epoch."""

from time import perf_counter
from typing import Any

from unstall._config.settings import Settings
from unstall._errors import name_indices
from unstall._executor.base import lacks_spares
from unstall._executor.delivery import Delivery
from unstall._executor.dispatcher import Crew
from unstall._executor.scheduling.records import Batch
from unstall._executor.worker_factory import Snapshot
from unstall._executor.worker_manager import Staff
from unstall._pool.supervisor import TimedOutError, Wait
from unstall._sampling.cursor import Order
from unstall._sampling.predictor import Origin

# With this many batches finished, the workers' news can wait for the next step.
_IN_HAND = 3


class SharedFeed:
    def __init__(
        self, settings: Settings, order: Order, origin: Origin, staff: Staff, snapshot: Snapshot, delivery: Delivery
    ) -> None:
        self._settings, self._order, self._origin = settings, order, origin
        self._staff, self._delivery = staff, delivery
        self._crew: Crew | None = staff.crew(snapshot, order)

    @property
    def closed(self) -> bool:
        return self._crew is None or (self._crew.snapshot.closed if self._displaced() else self._crew.team.closed)

    def _displaced(self) -> bool:
        return self._crew is not None and self._crew.order is not self._order

    def begin(self) -> None:
        assert self._crew is not None
        self._delivery.reset()
        self._crew.begin(self._order, self._origin)

    def take(self) -> Any:
        crew = self._crew
        assert crew is not None
        if crew.order is not self._order:
            if self._order.finished:
                raise StopIteration
            crew = self._crew = self._staff.new_crew(crew.snapshot, self._order, "two iterators are in use at once")
            self.begin()
        self._staff.pace.observe_request(perf_counter())
        try:
            batch = self._wait(crew)
            if batch is not None:
                crew.deliver(batch)
                crew.top_up(lazily=True)
        except TimedOutError as error:
            crew.stuck = True
            raise RuntimeError(str(error)) from None
        except Exception:  # a death, or a signal's handler that may have cost a message
            crew.team.close()
            raise
        if batch is None:
            raise StopIteration
        if batch.bad:
            self._order.bad += [(key, failure.rebuild()) for key, failure in batch.bad]
        opened = self._delivery.open(batch.outcome, batch.slot)
        if self._delivery.moves:
            self._delivery.prepare(crew.schedule.wanted)
        return opened

    def _wait(self, crew: Crew) -> Batch | None:
        in_order, wait = self._settings.in_order, None
        if not crew.schedule.has_in_hand(_IN_HAND):
            crew.hear()
        while True:
            if (batch := crew.schedule.ready(in_order)) is not None:
                if batch.tie_uses and not crew.accept_ties(batch):
                    self._delivery.reset()
                elif batch.bad and lacks_spares(batch.request, batch.outcome, batch.bad, self._order):
                    crew.schedule.redo(batch)
                else:
                    return batch
            # As in torch, every worker has run worker_init_fn by the end of the epoch.
            elif not crew.schedule.wanted and not crew.team.starting:
                return None
            wait = wait or Wait(self._settings.timeout, self._awaited)
            crew.top_up()
            if crew.schedule.ready(in_order) is None:  # a batch may have needed no task
                crew.hear(wait)

    def _awaited(self) -> tuple[str, set[int]]:
        assert self._crew is not None
        window = self._order.window
        return name_indices(window[0].keys) if window else "the workers to start", self._crew.schedule.tasks_for_next()

    def begin_epoch(self, settings: Settings) -> None:
        crew, self._settings = self._crew, settings
        assert crew is not None
        may_stay = settings.workers and crew.snapshot.keeps and not crew.stuck
        if not may_stay or self._staff.snapshot(settings) is not crew.snapshot:
            self.close()
        elif not self._displaced():
            crew.top_up()

    def abort(self) -> None:
        if self._crew is not None and not self._displaced():
            self._crew.team.close()
        self.close()

    def close(self) -> None:
        self._crew = None
