"""Runs the user's ``worker_init_fn``."""

from unstall._inspect.worker_init import InitCheck, InitEffects
from unstall._transport.messages import UserObjects, WorkerConfig
from unstall._util.user_calls import calls_user_code


@calls_user_code("other")
def run_worker_init_fn(user_objects: UserObjects, config: WorkerConfig, worker_id: int) -> InitEffects:
    """Call ``worker_init_fn``, if there is one, and return what it did that matters for reusing and seeding the worker.

    The call is traced only as far as the config needs the answer.
    """
    worker_init_fn = user_objects.worker_init_fn
    if worker_init_fn is None:
        return InitEffects()
    # Such a worker may serve another epoch, where torch would start a new one and call the function again.
    checks_stores = config.seeds_each_sample and config.checks_for_changes and not config.keeps_state
    tracks_generators = bool(config.own_seeds)
    if not checks_stores and not tracks_generators:
        worker_init_fn(worker_id)
        return InitEffects()
    check = InitCheck(
        [user_objects.dataset, user_objects.collate_fn],
        config.inspection_budget,
        checks_stores=checks_stores,
        tracks_generators=tracks_generators,
    )
    with check.trace:
        worker_init_fn(worker_id)
    return check.effects_of(worker_init_fn)
