"""Starts workers on the dataset as it was at one inspection."""

import sys
import weakref
from typing import TYPE_CHECKING

from unstall._config.settings import Settings
from unstall._doctor.recording.events import Events
from unstall._executor.inspection import Inspection
from unstall._executor.lifetime import Lifetime
from unstall._executor.loading_facts import LoadingFacts
from unstall._executor.worker_policy import Seeding, WorkerPolicy
from unstall._inspect.shallow import FORKED_LIMITS, WalkLimits
from unstall._pool.base import Launcher
from unstall._pool.round_trips import RoundTripEstimator
from unstall._pool.stream_tracker import StreamTracker
from unstall._pool.supervisor import Supervisor
from unstall._sampling.cursor import SamplerCursor
from unstall._system import cores_of_this_rank, default_buffer_bytes
from unstall._transport.arena import Arena
from unstall._transport.image_cache import ImageCache
from unstall._transport.memory import MemfdStore
from unstall._transport.messages import WorkerConfig
from unstall._transport.pickling import register_classes
from unstall._transport.worker_state import WorkerState
from unstall._util.own_state import has_state
from unstall._worker.fused import switch

if sys.platform == "linux":  # now, or the first batch would wait for these modules
    from unstall._pool.linux.pool import LinuxLauncher
if TYPE_CHECKING:
    from unstall._pool.ray.pool import RayLauncher

switch.import_ahead()  # for the same reason. Pillow may be imported later, so each factory does it too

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
        facts: LoadingFacts,
        lifetime: Lifetime,
        arena: Arena,
        events: Events,
        round_trips: RoundTripEstimator,
        image_cache: ImageCache | None = None,
    ) -> None:
        settings = inspection.settings
        self.inspection = inspection
        self.policy = policy
        self.facts = facts
        self.lifetime = lifetime
        self.arena = arena
        self.events = events
        self.max_buffer_bytes = settings.max_buffer_bytes or default_buffer_bytes()
        self.max_workers = max_auto_workers(settings) if settings.auto_workers else settings.workers
        # Once an exception has reached the user, the next epoch starts anew from the main process.
        self.has_failed = False
        self._supervisors: weakref.WeakSet[Supervisor] = weakref.WeakSet()
        self._config = self._make_config()

        if inspection.forks:
            classes = inspection.fingerprint.classes
            register_classes((id(cls), cls) for cls in classes if "<locals>" in cls.__qualname__)
            if settings.fuse:
                switch.import_ahead()
        self.ray_launcher: RayLauncher | None = None
        launcher: Launcher
        if settings.ray_options is None:
            launcher = _local_launcher(inspection, arena, image_cache)
        else:
            self.ray_launcher = _ray_launcher(inspection, arena, round_trips)
            launcher = self.ray_launcher
        self._launcher: Launcher | None = launcher
        self.renews_workers = launcher.renews_workers
        # Whatever makes the next factory quicker to start, for as long as something refers to it.
        self.reusable_part = None if inspection.forks else launcher.reusable_part()

    def _make_config(self) -> WorkerConfig:
        settings = self.inspection.settings
        policy = self.policy
        inspection_budget = 2 * self.inspection.budget
        # A worker that has unpickled the dataset copies nothing by reading it, and is costly to replace.
        is_worth_reading_whole = not self.inspection.forks and policy.keeps_workers
        limits = WalkLimits(inspection_budget) if is_worth_reading_whole else FORKED_LIMITS
        rank, world_size = settings.topology
        return WorkerConfig(
            workers=settings.workers,
            max_workers=self.max_workers,
            threads=policy.threads,
            on_error=settings.on_error,
            iterable=settings.iterable,
            batched=settings.batched,
            stream_options=settings.stream_options,
            seeds_each_sample=policy.seeding is Seeding.PER_SAMPLE,
            checks_for_changes=policy.keeps_workers,
            keeps_state=policy.keeps_state,
            walk_limits=limits,
            stored_generators=len(self.inspection.fingerprint.generators),
            inspection_budget=inspection_budget,
            max_kept_heap_bytes=self.max_buffer_bytes // self.max_workers,
            rank=rank,
            world_size=world_size,
            fuse=settings.fuse,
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

    # What follows from the facts, for workers that seed each sample

    @property
    def takes_turns(self) -> bool:
        """Whether batches go whole to each worker in turn. They do at first, until loading has been seen."""
        if self.facts.is_known:
            return self.facts.depends_on_worker
        # With "auto", Ray may never place a worker, and its turn would hold up the others.
        return self.ray_launcher is None or not self.inspection.settings.auto_workers

    @property
    def why_needs_clean_workers(self) -> str | None:
        """Why a worker that has loaded a sample must not load it again, as in the next pass. None if it may."""
        return None if self.policy.keeps_state else self.facts.why_used_workers_differ

    @property
    def forks_ahead(self) -> bool:
        """Whether the next pass needs clean workers, and those can be started before it begins."""
        return self.why_needs_clean_workers is not None and self.renews_workers and not self.facts.init_may_differ

    @property
    def serves_next_pass_early(self) -> bool:
        """Whether loading for a pass that has not begun is exact, and does no harm if it turns out to be in vain."""
        if not self.policy.keeps_workers or not self.facts.is_current:
            return False
        if self.policy.keeps_state:
            return not self.facts.depends_on_worker
        return self.why_needs_clean_workers is None or self.forks_ahead

    @property
    def why_workers_are_irreplaceable(self) -> str | None:
        """Why a new worker cannot take the place of one in the middle of a pass. None if it can."""
        facts = self.facts
        if facts.changed is not None:
            return f"loading changes {facts.changed}"
        if facts.why_in_turn is not None:
            return facts.why_in_turn
        if self.policy.keeps_state and facts.why_unchecked is not None:
            return f"persistent_workers is True, and {facts.why_unchecked}"
        return None if self.renews_workers else "workers take long to start here"

    def start_workers(
        self,
        reason: str,
        cursor: SamplerCursor,
        *,
        base_seed: int,
        worker_states: tuple[WorkerState | None, ...] = (),
        workers: int | None = None,
        own_seeds: dict[int, int] | None = None,
    ) -> Supervisor:
        """Start a pool in the cursor's pass. The caller owns it through the supervisor. `reason` goes into the report.

        The other arguments are fields of `WorkerConfig`. Without `workers`, the number is that of the settings.
        """
        assert self._launcher is not None
        self.events.decide("workers-started", reason)
        config = self._config._replace(
            base_seed=base_seed,
            pipe_seed=cursor.pipe_seed,
            worker_states=worker_states,
            copy_states=cursor.copy_states.to_load,
            copy_states_pass=cursor.number,
            workers=workers or self._config.workers,
            own_seeds=own_seeds,
            first_draws=self.facts.first_draws,
        )
        streams = self._track_streams(worker_states) if config.iterable else None
        supervisor = Supervisor(
            self._launcher.start(config if streams is None else config._replace(worker_states=())),
            config,
            self.events,
            forked=self.inspection.forks,
            replaces_dead_workers=self.policy.replaces_dead_workers,
            streams=streams,
            dataset=self.inspection.settings.dataset,
        )
        self._supervisors.add(supervisor)
        return supervisor

    def _track_streams(self, worker_states: tuple[WorkerState | None, ...]) -> StreamTracker:
        settings = self.inspection.settings
        uses_states = settings.resume == "state"
        is_replayable = settings.resume == "replay" or (uses_states and has_state(settings.dataset))
        return StreamTracker(worker_states or [None] * settings.workers, is_replayable, uses_states)

    def close(self) -> None:
        """Stop every pool that it has started, and release the launcher."""
        for supervisor in list(self._supervisors):
            supervisor.close()
        self._launcher = None
        self.ray_launcher = None
        self.reusable_part = None


# The other kinds of pool are imported only where they are used. Ray is an extra.


def _ray_launcher(inspection: Inspection, arena: Arena, round_trips: RoundTripEstimator) -> "RayLauncher":
    from unstall._pool.ray.pool import RayLauncher

    return RayLauncher(inspection.user_objects, inspection.settings, arena, round_trips)


def _local_launcher(inspection: Inspection, arena: Arena, image_cache: ImageCache | None) -> Launcher:
    user_objects = inspection.user_objects._replace(image_cache=image_cache)
    if sys.platform == "linux" and isinstance(arena.store, MemfdStore):
        return LinuxLauncher(user_objects, inspection.context, arena)
    from unstall._pool.portable import PortableLauncher

    return PortableLauncher(user_objects, inspection.context, arena)
