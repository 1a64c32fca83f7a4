"""Starts workers on the dataset as it was at one inspection."""

import weakref
from typing import TYPE_CHECKING

from unstall._config.settings import Settings
from unstall._doctor.recording.events import Events
from unstall._executor.inspection import Inspection
from unstall._executor.worker_policy import Seeding, WorkerPolicy
from unstall._pool.base import Launcher
from unstall._pool.round_trips import RoundTripEstimator
from unstall._pool.supervisor import Supervisor
from unstall._system import cores_of_this_rank, default_buffer_bytes
from unstall._transport.arena import Arena
from unstall._transport.memory import MemfdStore
from unstall._transport.messages import WorkerConfig, WorkerState
from unstall._transport.pickling import register_classes

if TYPE_CHECKING:
    from unstall._pool.ray.pool import RayLauncher

_MAX_AUTO_ACTORS = 256  # one rank can hardly take in what more of them would make


def max_auto_workers(settings: Settings) -> int:
    """Return the number of workers beyond which ``num_workers="auto"`` does not grow."""
    if settings.ray_options is not None:
        return _MAX_AUTO_ACTORS
    # Workers that wait on storage need no core each. Beyond this, threads are the cheaper way to wait.
    return max(32, 2 * int(cores_of_this_rank()))


class WorkerFactory:
    """Owns a launcher, and starts any number of pools from it, each under a supervisor.

    The executors and dispatchers that use it keep it alive. If its workers may stay between epochs, so does the worker
    manager, until an inspection finds a reason to restart them.
    """

    def __init__(
        self,
        inspection: Inspection,
        policy: WorkerPolicy,
        arena: Arena,
        events: Events,
        round_trips: RoundTripEstimator,
    ) -> None:
        settings = inspection.settings
        self.inspection = inspection
        self.policy = policy
        self.arena = arena
        self.events = events
        self.max_buffer_bytes = settings.max_buffer_bytes or default_buffer_bytes()
        self.max_workers = max_auto_workers(settings) if settings.auto_workers else settings.workers
        # Once a worker has found its copy changed, nothing is loaded for a pass before that pass begins.
        self.loading_changes_dataset = False
        # Once an exception has reached the user, the next epoch starts anew from the main process.
        self.has_failed = False
        self._supervisors: weakref.WeakSet[Supervisor] = weakref.WeakSet()
        self._config = self._make_config()

        if inspection.forks:
            classes = inspection.fingerprint.classes
            register_classes((id(cls), cls) for cls in classes if "<locals>" in cls.__qualname__)
        self.ray_launcher: RayLauncher | None = None
        launcher: Launcher
        if settings.ray_options is None:
            launcher = _local_launcher(inspection, arena)
        else:
            self.ray_launcher = _ray_launcher(inspection, arena, round_trips)
            launcher = self.ray_launcher
        self._launcher: Launcher | None = launcher
        # Whatever makes the next factory quicker to start, for as long as something refers to it.
        self.reusable_part = None if inspection.forks else launcher.reusable_part()

    def _make_config(self) -> WorkerConfig:
        settings = self.inspection.settings
        fingerprint = self.inspection.fingerprint
        policy = self.policy
        # Walking a dataset copies its pages into the worker, so workers skip it unless it serves a purpose.
        is_walk_useful = bool(fingerprint.generators) or fingerprint.unverifiable_reason is None
        rank, world_size = settings.topology
        return WorkerConfig(
            workers=settings.workers,
            max_workers=self.max_workers,
            threads=policy.threads,
            on_error=settings.on_error,
            iterable=settings.iterable,
            batched=settings.batched,
            batch_size=settings.batch_size,
            drop_last=settings.drop_last,
            seeds_each_sample=policy.seeding is Seeding.PER_SAMPLE,
            checks_for_changes=policy.keeps_workers,
            keeps_state=policy.keeps_state,
            inspection_budget=2 * self.inspection.budget if is_walk_useful else 0.0,
            max_kept_heap_bytes=self.max_buffer_bytes // self.max_workers,
            rank=rank,
            world_size=world_size,
        )

    @property
    def closed(self) -> bool:
        return self._launcher is None

    def is_usable(self) -> bool:
        """Return whether it can serve another epoch, if the dataset and the arguments are unchanged."""
        return not self.has_failed and self._launcher is not None and self._launcher.is_alive()

    def why_unusable(self) -> str:
        """Return the reason for the report, once `is_usable` has returned False."""
        if self.has_failed:
            return "the last epoch raised an exception"
        if self.ray_launcher is not None and self.ray_launcher.remote_dataset.is_stale():
            return "the dataset's shared memory changed"
        return "the workers were lost"

    def start_workers(
        self,
        reason: str,
        *,
        base_seed: int,
        pipe_seed: int | None = None,
        worker_states: tuple[WorkerState | None, ...] = (),
        workers: int | None = None,
        own_seeds: dict[int, int] | None = None,
    ) -> Supervisor:
        """Start a pool, which the caller owns through the supervisor. `reason` goes into the report.

        The other arguments are fields of `WorkerConfig`. Without `workers`, the number is that of the settings.
        """
        assert self._launcher is not None
        self.events.decide("workers-started", reason)
        config = self._config._replace(
            base_seed=base_seed,
            pipe_seed=pipe_seed,
            worker_states=worker_states,
            workers=workers or self._config.workers,
            own_seeds=own_seeds,
        )
        supervisor = Supervisor(
            self._launcher.start(config),
            config,
            self.events,
            forked=self.inspection.forks,
            replaces_dead_workers=self.policy.replaces_dead_workers,
        )
        self._supervisors.add(supervisor)
        return supervisor

    def close(self) -> None:
        """Stop every pool that it has started, and release the launcher."""
        for supervisor in list(self._supervisors):
            supervisor.close()
        self._launcher = None
        self.ray_launcher = None
        self.reusable_part = None


# Each kind of pool is imported only where it is used: Ray is an extra, and Linux's pool needs Linux.


def _ray_launcher(inspection: Inspection, arena: Arena, round_trips: RoundTripEstimator) -> "RayLauncher":
    from unstall._pool.ray.pool import RayLauncher

    return RayLauncher(inspection.user_objects, inspection.settings, arena, round_trips)


def _local_launcher(inspection: Inspection, arena: Arena) -> Launcher:
    if isinstance(arena.store, MemfdStore):
        from unstall._pool.linux.pool import LinuxLauncher

        return LinuxLauncher(inspection.user_objects, inspection.context, arena)
    from unstall._pool.portable import PortableLauncher

    return PortableLauncher(inspection.user_objects, inspection.context, arena)
