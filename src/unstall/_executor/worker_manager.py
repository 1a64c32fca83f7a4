"""Keeps a loader's workers from one epoch to the next, for as long as they can serve."""

import math
import weakref
from collections.abc import Callable, Iterable
from time import perf_counter

from unstall._config.settings import Settings
from unstall._doctor.recording.events import Events
from unstall._executor.dispatcher import Dispatcher
from unstall._executor.inspection import TOO_SLOW_TO_CHECK, DataToRead, Inspection
from unstall._executor.lifetime import IDLE_MARGIN_SECONDS, Lifetime
from unstall._executor.loading_facts import LoadingFacts
from unstall._executor.scheduling.autoscaler import Autoscaler
from unstall._executor.scheduling.cost_model import CostModel
from unstall._executor.worker_factory import WorkerFactory, max_auto_workers
from unstall._pool.round_trips import RoundTripEstimator
from unstall._pool.supervisor import Supervisor
from unstall._sampling.cursor import SamplerCursor
from unstall._transport.arena import Arena
from unstall._transport.image_cache import ImageCache, make_image_cache
from unstall._transport.worker_state import WorkerState

_STOPPED_AFTER_ERROR = "the workers were stopped after an error"


class WorkerManager:
    """Owns a loader's shared memory, and the workers that stay between epochs. The loader's state owns it.

    Workers that do not stay belong to their executor, and end with it.
    """

    def __init__(self, events: Events, clock: Callable[[], float] = perf_counter) -> None:
        self.cost_model = CostModel()
        self.autoscaler: Autoscaler | None = None
        self._events = events
        self._clock = clock
        self._arena: Arena | None = None
        self._image_cache: ImageCache | None = None
        self._all_factories: weakref.WeakSet[WorkerFactory] = weakref.WeakSet()
        self._reusable_part: object = None  # of the latest factory, held so that the next one starts sooner
        self._start_reason = "the first epoch"  # for the report, when workers next start
        self._usual_start_reason = _STOPPED_AFTER_ERROR
        self._lifetime: Lifetime | None = None  # of the latest factory
        self._trusts_drafts = True  # of an inspection, until one has been wrong
        self._skips_large_data = False  # it has been read once, and that did not pay
        self._facts = LoadingFacts()  # of the latest factory
        self._facts_subject: tuple[int, ...] = ()  # the ids of the user's objects that they are about

        # The factory whose workers stay, and those workers: shared ones have a dispatcher, and others a supervisor.
        self._factory: WorkerFactory | None = None
        self._dispatcher: Dispatcher | None = None
        self._supervisor: Supervisor | None = None
        # A stream's workers do not stay. But clean ones may be forked as they end, and are then kept in the same way.
        self._forks_streams_ahead = True  # until that has been in vain
        self._latest_stream_factory: weakref.ref[WorkerFactory] | None = None  # while nothing has outdated it

    # Getting workers

    def factory(self, settings: Settings, limits_age: bool = True) -> WorkerFactory:
        """Inspect the dataset. Return the kept factory if its workers can serve this epoch, and otherwise a new one.

        With `limits_age`, old workers are not kept even if nothing is seen to have changed.
        """
        if self._dispatcher is not None:
            self._dispatcher.cancel_idle_stop()
        now = self._clock()
        are_epochs_long = self._lifetime is None or self._lifetime.seconds_left(now) <= 0
        if limits_age and self._factory is not None and are_epochs_long:
            self.release_workers("the workers were old enough for a restart to cost under 1%")
        if self._lifetime is not None and self._lifetime.is_reading_slower_than_restart():
            self._skips_large_data = True
            if limits_age and self._factory is not None:
                self.release_workers(TOO_SLOW_TO_CHECK)
        restart_seconds = math.inf
        if self._lifetime is not None and not settings.persistent:
            restart_seconds = self._lifetime.restart_seconds or math.inf
        inspection = Inspection(
            settings, self._choose_data_to_read(settings, are_epochs_long), restart_seconds, self._forks_streams_ahead
        )
        if self._factory is not None:
            reason = inspection.why_restart(self._factory.inspection)
            if reason is None and self._factory.is_usable():
                return self._factory
            self._start_reason = reason or self._factory.why_unusable()
            if reason is not None and inspection.forks_stream_ahead:
                self._forks_streams_ahead = False
        self._release_workers()
        self._lifetime = Lifetime(now, is_limited=not settings.persistent)
        return self._new_factory(inspection, self._lifetime)

    def _choose_data_to_read(self, settings: Settings, are_epochs_long: bool) -> DataToRead:
        if self._factory is not None or not self._trusts_drafts:
            return DataToRead.ALL_NOW
        if settings.persistent:
            return DataToRead.ALL_WHILE_STARTING
        if self._skips_large_data:
            return DataToRead.NONE
        if are_epochs_long or settings.persistent is False:
            return DataToRead.QUICK_WHILE_STARTING
        return DataToRead.ALL_WHILE_STARTING

    def _new_factory(self, inspection: Inspection, lifetime: Lifetime) -> WorkerFactory:
        policy = inspection.choose_policy()
        if policy.keeps_noise_fixed:
            self._events.decide("torch-mode", "the loader does not shuffle, and its dataset stores a generator")
        if self._arena is None:
            self._arena = Arena()
        if inspection.settings.ray_options is None:  # round trips to earlier Ray workers no longer count
            self.cost_model.round_trips = RoundTripEstimator()
        subject = tuple(map(id, inspection.user_objects))
        if subject != self._facts_subject:
            self._facts_subject = subject
            self._skips_large_data = False
            self._facts = LoadingFacts()
        self._facts = self._facts.for_next_factory(inspection.fingerprint.generators)
        factory = WorkerFactory(
            inspection,
            policy,
            self._facts,
            lifetime,
            self._arena,
            self._events,
            self.cost_model.round_trips,
            self._image_cache_of(inspection.settings.image_cache_bytes),
        )
        self._all_factories.add(factory)
        self._reusable_part = factory.reusable_part
        self._usual_start_reason = policy.why_not_keep or _STOPPED_AFTER_ERROR
        if inspection.forks_stream_ahead:
            self._forks_streams_ahead = factory.renews_workers
            self._latest_stream_factory = weakref.ref(factory)
        if policy.keeps_workers:
            self._factory = factory
        elif policy.why_not_keep:
            self._start_reason = policy.why_not_keep
        return factory

    def _image_cache_of(self, max_bytes: int) -> ImageCache | None:
        """Return the cache that earlier workers have filled, or a new one if its size has been changed."""
        if self._image_cache is None or self._image_cache.max_bytes != max_bytes:
            self._image_cache = make_image_cache(max_bytes)
        return self._image_cache

    def confirm(self, factory: WorkerFactory) -> bool:
        """Finish the inspection of a factory whose workers are starting. Returns False if it has had to be closed."""
        inspection = factory.inspection
        if inspection.is_finished:
            return True
        has_data_to_read = bool(inspection.fingerprint.passed_over_seconds)
        start = self._clock()
        is_confirmed = inspection.finish()
        if has_data_to_read:
            factory.lifetime.reading_seconds = self._clock() - start
            self._skips_large_data = not inspection.may_keep_workers
        if is_confirmed:
            return True
        self._trusts_drafts = False
        factory.close()
        self.release_workers("the dataset's records hold more than a few of them showed")
        return False

    def dispatcher(self, factory: WorkerFactory, cursor: SamplerCursor) -> Dispatcher:
        """Return shared workers from this factory: the kept ones if they are in good order, and otherwise new ones."""
        kept = self._dispatcher
        if kept is not None and kept.factory is factory and kept.is_usable():
            if factory.policy.keeps_state or not (kept.is_serving and kept.carries_state()):
                return kept
            self._start_reason = "the last epoch is unfinished, and its workers keep their state"
        del kept
        self._dispatcher = None  # so that the old workers can end before the new ones start
        dispatcher = self.new_dispatcher(factory, cursor, self._take_start_reason())
        if factory is self._factory:
            self._dispatcher = dispatcher
        return dispatcher

    def new_dispatcher(self, factory: WorkerFactory, cursor: SamplerCursor, reason: str) -> Dispatcher:
        """Start shared workers that only the caller owns."""
        settings = cursor.settings
        max_workers = max_auto_workers(settings)
        if not settings.auto_workers:
            self.autoscaler = None
        elif self.autoscaler is None or self.autoscaler.max_workers != max_workers:
            self.autoscaler = Autoscaler(settings.workers, max_workers)
        return Dispatcher(
            factory, cursor, reason, cost_model=self.cost_model, autoscaler=self.autoscaler, clock=self._clock
        )

    def supervisor(
        self,
        factory: WorkerFactory,
        cursor: SamplerCursor,
        base_seed: int,
        worker_states: tuple[WorkerState | None, ...] = (),
    ) -> Supervisor:
        """Return round-robin workers from this factory: the kept ones if they are running, and otherwise new ones.

        `base_seed` and `worker_states` are for new ones.
        """
        kept = self._supervisor if factory is self._factory else None
        if kept is not None and not factory.policy.keeps_workers:  # they were forked ahead, and serve one pass
            self._factory = None
            self._supervisor = None
            if not worker_states and self._take_up_clean_workers(kept, base_seed):
                return kept
        elif kept is not None and not kept.closed:
            return kept
        if kept is not None and not worker_states and not cursor.settings.iterable:
            # Those that replace persistent workers go on with their draws, and do not repeat them.
            base_seed = kept.base_seed
            worker_states = tuple(carry_over(kept.worker_states))
        supervisor = factory.start_workers(
            self._take_start_reason(), cursor, base_seed=base_seed, worker_states=worker_states
        )
        if factory is self._factory:
            self._supervisor = supervisor
        return supervisor

    def _take_up_clean_workers(self, supervisor: Supervisor, base_seed: int) -> bool:
        """Return whether a stream's waiting workers are all there, and so can serve a pass with this seed."""
        if not supervisor.begin_with_clean_workers(base_seed):
            return False
        self._events.decide("workers-started", "each pass over an IterableDataset has new workers, forked ahead of it")
        return True

    def forks_next_workers(self, factory: WorkerFactory) -> bool:
        """Return whether each of a stream's workers should be replaced by a clean one as it ends, for the next pass."""
        is_latest = self._latest_stream_factory is not None and self._latest_stream_factory() is factory
        is_young = factory.lifetime.seconds_left(self._clock()) > 0
        return is_latest and is_young and self._forks_streams_ahead and factory.inspection.may_keep_workers

    def keep_clean_workers(self, factory: WorkerFactory, supervisor: Supervisor) -> None:
        """Take over a stream's workers that have all been replaced. They stop by themselves if no pass comes."""
        if self.forks_next_workers(factory):
            supervisor.stop_after(factory.lifetime.seconds_left(self._clock()) + IDLE_MARGIN_SECONDS)
            self._factory = factory
            self._supervisor = supervisor

    def _take_start_reason(self) -> str:
        reason = self._start_reason
        self._start_reason = self._usual_start_reason  # every other cause sets its own reason
        return reason

    # Giving them up. Each `reason` is reported when workers next start.

    def note_error(self) -> None:
        """Have the next epoch start new workers, unless they keep their state, since an exception reached the user.

        The user may mend its cause in a way that no inspection can see.
        """
        self._latest_stream_factory = None
        if self._factory is not None and not self._factory.policy.keeps_state:
            self._factory.has_failed = True

    def release_workers(self, reason: str) -> None:
        """Give the next pass new workers. The present ones end with the passes that use them."""
        self._release_workers()
        self._start_reason = reason

    def stop(self, reason: str, keep_streams: bool = False) -> None:
        """Stop all the loader's workers now.

        An iterable dataset's workers cannot be replaced in the middle of a pass. With `keep_streams`, the iterator
        that uses them keeps them.
        """
        for factory in list(self._all_factories):
            if not (keep_streams and factory.inspection.settings.iterable):
                factory.close()
        self.release_workers(reason)

    def close(self) -> None:
        """Stop all workers and free the shared memory. A later epoch can start anew."""
        self.stop("the loader was closed")
        self._reusable_part = None
        self._image_cache = None
        if self._arena is not None:
            self._arena.close()
            self._arena = None

    def _release_workers(self) -> None:
        self._factory = None
        self._dispatcher = None
        self._supervisor = None
        self._latest_stream_factory = None


def carry_over(worker_states: Iterable[WorkerState | None]) -> list[WorkerState | None]:
    """Return the states of persistent workers as they apply to the next pass."""
    return [None if state is None else state.carried_over() for state in worker_states]
