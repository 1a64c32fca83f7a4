"""Runs the user's ``worker_init_fn``, and finds the generators that the dataset stores."""

from typing import Any

from unstall._inspect.fingerprint import fingerprint_worker
from unstall._inspect.shallow import WalkLimits, fingerprint_shallow
from unstall._inspect.walk import Fingerprint
from unstall._inspect.worker_init import InitCheck, InitEffects
from unstall._transport.messages import UserObjects, WorkerConfig
from unstall._util.user_calls import calls_user_code


@calls_user_code("other")
def run_worker_init_fn(user_objects: UserObjects, config: WorkerConfig, worker_id: int) -> InitEffects:
    """Call ``worker_init_fn``, if there is one, and return what it did that matters for using and seeding the worker.

    In torch's mode nothing matters, and the call is not traced.
    """
    worker_init_fn = user_objects.worker_init_fn
    if worker_init_fn is None:
        return InitEffects()
    if not config.seeds_each_sample:
        worker_init_fn(worker_id)
        return InitEffects()
    roots = [user_objects.dataset, user_objects.collate_fn]
    limits = WalkLimits(*config.walk_limits)
    generators = []
    if config.stored_generators:
        generators = with_all_generators(fingerprint_shallow(roots, limits, hashing=False), roots, config).generators
    check = InitCheck(roots, limits, generators)
    with check.trace:
        worker_init_fn(worker_id)
    return check.effects_of(worker_init_fn)


def with_all_generators(shallow: Fingerprint, roots: list[Any], config: WorkerConfig) -> Fingerprint:
    """Return a shallow fingerprint, or a deeper one if the main process has found more generators than it has."""
    if len(shallow.generators) >= config.stored_generators:
        return shallow
    return fingerprint_worker(roots, config.inspection_budget, hashing=False)
