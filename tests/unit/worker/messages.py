"""A worker's config and a task's header, with defaults for all that a test does not care about."""

from unstall._config.settings import StreamOptions
from unstall._inspect.shallow import FORKED_LIMITS
from unstall._rng.seeds import PassInfo
from unstall._transport.messages import TaskHeader, WorkerConfig


def make_config(**changes):
    config = WorkerConfig(
        workers=1,
        max_workers=1,
        threads=1,
        on_error="raise",
        iterable=False,
        batched=True,
        stream_options=StreamOptions(batch_size=2),
        seeds_each_sample=True,
        checks_for_changes=True,
        keeps_state=False,
        walk_limits=FORKED_LIMITS,
        stored_generators=0,
        inspection_budget=1.0,
        max_kept_heap_bytes=0,
        rank=0,
        world_size=1,
    )
    return config._replace(**changes)


def make_header(attempt=0, seed=1, early=False, poisoned=None):
    pass_info = PassInfo(number=attempt, seed=seed, by_index=False, worker_seed=100 * seed)
    return TaskHeader(pass_info, attempt, seed_all=True, early=early, poisoned=poisoned)
