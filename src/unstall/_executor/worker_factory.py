"""The dataset at one moment, what the watch made of it, and the means to start workers on it."""

import multiprocessing
import weakref
from typing import TYPE_CHECKING, Any

from unstall._config.settings import Settings
from unstall._doctor.recording.events import Events
from unstall._inspect.fingerprint import fingerprint_main, thread_modes
from unstall._inspect.walk import Fingerprint
from unstall._pool.base import Launcher
from unstall._pool.round_trips import RoundTripEstimator
from unstall._pool.supervisor import Supervisor
from unstall._rng.generators import digest_of
from unstall._sampling import samplers
from unstall._system import cores_of_this_rank, default_buffer_bytes
from unstall._transport.arena import Arena
from unstall._transport.memory import MemfdStore
from unstall._transport.messages import UserObjects, WorkerConfig, WorkerState
from unstall._transport.pickling import register_classes
from unstall._worker.fetching import fetch

if TYPE_CHECKING:
    from unstall._pool.ray.pool import RayLauncher

# A check may cost about as much as the restart that it saves.
_FORK_SURVEY_SECONDS = 0.1
_SPAWN_SURVEY_SECONDS = 1.5
_MOST_AUTO_ACTORS = 256  # one rank can hardly take in what more of them would make


def default_context() -> Any:
    # Asking for the default context would fix it, and a later set_start_method would fail.
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return multiprocessing.get_context(method)


def most_auto_workers(settings: Settings) -> int:
    """Workers that wait on storage need no core each. Beyond this, threads are the cheaper way to wait."""
    return max(32, 2 * int(cores_of_this_rank())) if settings.ray is None else _MOST_AUTO_ACTORS


class Inspection:
    """What workers would be given now, and what may be done with it."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.context = settings, settings.context or default_context()
        self.user_objects = UserObjects(settings.dataset, settings.collate_fn, settings.worker_init_fn)
        self.forks = settings.ray is None and self.context.get_start_method() == "fork"
        if settings.ray is not None:
            from unstall._pool.ray.cluster import join

            join()  # before the survey, since it sets environment variables
        self.budget = _FORK_SURVEY_SECONDS if self.forks else _SPAWN_SURVEY_SECONDS
        self.watched = not (settings.torch_mode or settings.iterable)
        self.fingerprint = Fingerprint()
        if self.watched:
            self.fingerprint = fingerprint_main(
                list(self.user_objects), self.budget, settings.persistent is not False, self.forks
            )
        self.generator_digests = _digests(self.fingerprint.generators, settings)
        self._modes = thread_modes() if self.forks else ()
        # Such a generator gives fixed validation noise, which a seed for each lap would change.
        self.fixed_noise = bool(self.fingerprint.generators) and samplers.is_unshuffled(settings.index_sampler)
        self.shared = self.watched and not self.fixed_noise

    def why_not_keep(self) -> str | None:
        """Why workers cannot serve a second epoch."""
        if self.settings.persistent is not None:
            return None if self.settings.persistent else "persistent_workers is False"
        return self.fingerprint.doubt if self.shared else "workers start anew in torch's mode"

    def differs_from(self, earlier: "Inspection") -> str | None:
        if reason := earlier.why_not_keep() or self.why_not_keep():
            return reason
        if self._arrangement() != earlier._arrangement():
            return "the loader's arguments changed"
        if self.fingerprint.digest != earlier.fingerprint.digest:
            return "the dataset changed"
        if self.settings.persistent:  # the workers' own state counts for more than the rest
            return None
        if self.generator_digests != earlier.generator_digests:
            return "a generator of the dataset was seeded or drawn from"
        return "autocast, grad mode or another mode of torch changed" if self._modes != earlier._modes else None

    def _arrangement(self) -> tuple[Any, ...]:
        settings = self.settings
        buffer = (settings.prefetch_factor, settings.max_buffer_bytes) if self.shared else ()
        staffing = settings.workers, settings.auto, settings.threads, self.context.get_start_method(), settings.ray
        return staffing, settings.on_error, self.shared, buffer


def _digests(generators: list[Any], settings: Settings) -> tuple[int, ...]:
    """Those that the sampler shares are left out, since every epoch moves them."""
    if not generators:
        return ()
    shared = set(map(id, samplers.own_generators(settings).values()))
    return tuple(digest_of(generator) for generator in generators if id(generator) not in shared)


class WorkerFactory:
    def __init__(self, inspection: Inspection, arena: Arena, events: Events, round_trips: RoundTripEstimator) -> None:
        self.inspection, self.arena, self.events = inspection, arena, events
        settings, fingerprint = inspection.settings, inspection.fingerprint
        self.keeps = inspection.why_not_keep() is None
        self.keeps_state = bool(settings.persistent)
        self.spoils = False  # loading changes a worker's copy, so nothing is loaded for a lap before it begins
        self.has_failed = False  # the next epoch starts anew from the trainer
        self.splittable = inspection.shared and settings.batched and fetch.can_split(settings.dataset)
        if settings.on_error != "raise" and fetch.takes_batches(settings.dataset):  # a bad one fails its whole part
            self.splittable = False
        self.most_bytes = settings.max_buffer_bytes or default_buffer_bytes()
        self.supervisors: weakref.WeakSet[Supervisor] = weakref.WeakSet()
        # Walking a dataset copies its pages into the worker, so workers skip it unless it serves a purpose.
        thorough = fingerprint.generators or fingerprint.doubt is None
        rank, ranks = settings.topology
        self.most_workers = most_auto_workers(settings) if settings.auto else settings.workers
        self._config = WorkerConfig(
            workers=settings.workers,
            most_workers=self.most_workers,
            threads=settings.threads if inspection.shared else 1,
            on_error=settings.on_error,
            iterable=settings.iterable,
            batched=settings.batched,
            batch_size=settings.batch_size,
            drop_last=settings.drop_last,
            shared=inspection.shared,
            verify=self.keeps,
            keeps_state=self.keeps_state,
            inspection_budget=2 * inspection.budget if thorough else 0.0,
            spare_bytes=self.most_bytes // self.most_workers,
            rank=rank,
            ranks=ranks,
        )
        if inspection.forks:
            register_classes((id(kind), kind) for kind in fingerprint.classes if "<locals>" in kind.__qualname__)
        self.cluster = None if settings.ray is None else _remote_launcher(inspection, arena, round_trips)
        launcher = self.cluster or _launcher(inspection, arena)
        self._launcher: Launcher | None = launcher
        self.imports = None if inspection.forks else launcher.lasting_part()

    @property
    def closed(self) -> bool:
        return self._launcher is None

    def is_usable(self) -> bool:
        return not self.has_failed and self._launcher is not None and self._launcher.is_alive()

    def why_unusable(self) -> str:
        if self.has_failed:
            return "the last epoch raised an exception"
        is_stale = self.cluster is not None and self.cluster.remote_dataset.is_stale()
        return "the dataset's shared memory changed" if is_stale else "the workers were lost"

    def start_workers(
        self,
        base_seed: int,
        pipe_seed: int | None,
        reason: str,
        states: tuple[WorkerState | None, ...] = (),
        workers: int | None = None,
        own_seeds: dict[int, int] | None = None,
    ) -> Supervisor:
        assert self._launcher is not None
        self.events.decide("workers-started", reason)
        config = self._config._replace(
            base_seed=base_seed,
            pipe_seed=pipe_seed,
            worker_states=states,
            workers=workers or self._config.workers,
            own_seeds=own_seeds,
        )
        self.supervisors.add(
            supervisor := Supervisor(self._launcher.start(config), config, self.inspection.forks, self.events)
        )
        return supervisor

    def close(self) -> None:
        for supervisor in list(self.supervisors):
            supervisor.close()
        self._launcher = self.cluster = self.imports = None


def _remote_launcher(inspection: Inspection, arena: Arena, round_trips: RoundTripEstimator) -> "RayLauncher":
    from unstall._pool.ray.pool import RayLauncher

    return RayLauncher(inspection.user_objects, inspection.settings, arena, round_trips)


def _launcher(inspection: Inspection, arena: Arena) -> Launcher:
    if isinstance(arena.store, MemfdStore):
        from unstall._pool.linux.pool import LinuxLauncher

        return LinuxLauncher(inspection.user_objects, inspection.context, arena)
    from unstall._pool.portable import PortableLauncher

    return PortableLauncher(inspection.user_objects, inspection.context, arena)
