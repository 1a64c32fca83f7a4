"""Decides, at each epoch, whether the workers that a loader has can serve it."""

import weakref

from unstall._config.settings import Settings
from unstall._doctor.recording.events import Events
from unstall._executor.dispatcher import Dispatcher
from unstall._executor.scheduling.autoscaler import Autoscaler
from unstall._executor.scheduling.cost_model import CostModel
from unstall._executor.worker_factory import Inspection, WorkerFactory, most_auto_workers
from unstall._pool.round_trips import RoundTripEstimator
from unstall._pool.supervisor import Supervisor
from unstall._sampling.cursor import SamplerCursor
from unstall._transport.arena import Arena
from unstall._transport.messages import WorkerState


class WorkerManager:
    """Owns the shared memory and the workers that stay. Others belong to their feed, and end with it."""

    def __init__(self, events: Events) -> None:
        self.cost_model = CostModel()
        self.autoscaler: Autoscaler | None = None
        self._events = events
        self._arena: Arena | None = None
        self._factory: WorkerFactory | None = None
        self._snapshots: weakref.WeakSet[WorkerFactory] = weakref.WeakSet()
        self._imports: object = None
        self._dispatcher: Dispatcher | None = None
        self._supervisor: Supervisor | None = None
        self._reason = "the first epoch"

    def factory(self, settings: Settings) -> WorkerFactory:
        """The snapshot in use, if it still holds; or else a new one."""
        inspection = Inspection(settings)
        if self._factory is not None:
            reason = inspection.differs_from(self._factory.inspection)
            if reason is None and self._factory.is_usable():
                return self._factory
            self._reason = reason or self._factory.why_unusable()
        self._factory = self._dispatcher = self._supervisor = None
        if inspection.fixed_noise:
            self._events.decide("torch-mode", "the loader does not shuffle, and its dataset stores a generator")
        self._arena = self._arena or Arena()
        if settings.ray is None:
            self.cost_model.round_trips = RoundTripEstimator()
        factory = WorkerFactory(inspection, self._arena, self._events, self.cost_model.round_trips)
        self._snapshots.add(factory)
        self._imports = factory.imports
        if factory.keeps:
            self._factory = factory
        else:
            self._reason = inspection.why_not_keep() or self._reason
        return factory

    def dispatcher(self, factory: WorkerFactory, cursor: SamplerCursor) -> Dispatcher:
        dispatcher = self._dispatcher
        if dispatcher is None or dispatcher.factory is not factory or dispatcher.supervisor.closed or dispatcher.stuck:
            self._dispatcher = dispatcher = None
            dispatcher = self.new_dispatcher(factory, cursor, self._take_reason())
            if factory is self._factory:
                self._dispatcher = dispatcher
        return dispatcher

    def new_dispatcher(self, factory: WorkerFactory, cursor: SamplerCursor, reason: str) -> Dispatcher:
        settings = cursor.settings
        most = most_auto_workers(settings)
        if not settings.auto:
            self.autoscaler = None
        elif self.autoscaler is None or self.autoscaler.most != most:
            self.autoscaler = Autoscaler(settings.workers, most)
        return Dispatcher(factory, self.cost_model, self.autoscaler, cursor, reason)

    def supervisor(
        self, factory: WorkerFactory, cursor: SamplerCursor, base_seed: int, states: tuple[WorkerState | None, ...] = ()
    ) -> Supervisor:
        supervisor = self._supervisor if factory is self._factory else None
        if supervisor is not None and supervisor.closed and not states and not cursor.settings.iterable:
            # Those that replace persistent workers go on with their draws, and do not repeat them.
            base_seed, states = supervisor.base_seed, tuple(mark and mark.carried_over() for mark in supervisor.states)
        if supervisor is None or supervisor.closed:
            supervisor = factory.start_workers(base_seed, cursor.pipe_seed, self._take_reason(), states)
            if factory is self._factory:
                self._supervisor = supervisor
        return supervisor

    def note_error(self) -> None:
        """An exception has reached the user, who may mend its cause in a way that no check can see."""
        if self._factory is not None and not self._factory.keeps_state:
            self._factory.has_failed = True

    def _take_reason(self) -> str:
        reason, self._reason = self._reason, "the workers were stopped after an error"
        return reason

    def stop(self, reason: str, spare_streams: bool = False) -> None:
        """Stop the workers. An iterable dataset's cannot be replaced in mid-pass, so its iterator may keep them."""
        for factory in list(self._snapshots):
            if not (spare_streams and factory.inspection.settings.iterable):
                factory.close()
        self.let_go(reason)

    def let_go(self, reason: str) -> None:
        """The next pass gets new workers. The present ones end with the passes that use them."""
        self._factory = self._dispatcher = self._supervisor = None
        self._reason = reason

    def close(self) -> None:
        self.stop("the loader was closed")
        self._imports = None
        if self._arena is not None:
            self._arena.close()
            self._arena = None
