"""Works out the limits that a dispatcher's scheduler and autoscaler must keep to."""

from unstall import _system, _torch
from unstall._executor.scheduling.autoscaler import Capacity
from unstall._executor.scheduling.sizing import Limits
from unstall._executor.worker_factory import WorkerFactory
from unstall._system.topology import local_ranks

# Each growth of "auto" may take this share of the free memory, since young workers have yet to grow.
_WORKERS_MEMORY_SHARE = 0.25
_MIN_WORKER_BYTES = 16 << 20


def limits_for(factory: WorkerFactory, workers: int) -> Limits:
    """Return what the loader's arguments and the facts allow the scheduler to do, with this many workers."""
    settings = factory.inspection.settings
    max_batches = settings.read_ahead if settings.prefetch_factor else None
    min_batches = 0
    if factory.takes_turns and factory.policy.keeps_state and settings.threads == 1:
        # What such workers load and never deliver changes their state, so it must be what torch's would load.
        min_batches = settings.read_ahead
        max_batches = settings.read_ahead
    return Limits(
        workers=workers,
        threads=factory.policy.threads,
        tolerates_bad_samples=settings.on_error != "raise",
        splits_batches=factory.policy.splits_batches,
        has_default_collation=_torch.is_default_collation(settings.collate_fn),
        max_bytes=factory.max_buffer_bytes,
        is_max_bytes_strict=settings.max_buffer_bytes is not None,
        max_batches=max_batches,
        min_batches=min_batches,
        takes_turns=factory.takes_turns,
        forks_ahead=factory.forks_ahead,
        is_first_round=factory.takes_turns and not factory.facts.is_known,
    )


def measure_capacity(factory: WorkerFactory, worker_pid: int | None, batch_bytes: int) -> Capacity:
    """Return this rank's room for more workers like the one with this pid."""
    if factory.ray_launcher is not None:  # each actor brings the cores that it asks for
        more_actors = factory.ray_launcher.room() / factory.inspection.settings.topology.world_size
        return Capacity(cores=factory.max_workers, more_workers=int(min(factory.max_workers, more_actors)))

    private_bytes = 0 if worker_pid is None else _system.private_bytes(worker_pid)
    bytes_per_worker = max(_MIN_WORKER_BYTES, private_bytes) + batch_bytes
    free_bytes = int(_system.free_bytes() * _WORKERS_MEMORY_SHARE) // local_ranks()
    return Capacity(cores=_system.cores_of_this_rank(), more_workers=free_bytes // bytes_per_worker)
