"""Runs ``worker_init_fn``, and notices when its work should not outlast the epoch.

torch runs it again for each epoch, with a new seed. So a worker may stay only if all that the function stored is known
to be the same next time: generators, which are seeded for each sample; and handles, unless chance may have chosen them.
"""

import re
from typing import Any, NamedTuple

from unstall._inspect import kinds
from unstall._inspect.call_trace import CallTrace
from unstall._inspect.fingerprint import fingerprint_data, fingerprint_worker
from unstall._inspect.walk import Fingerprint
from unstall._rng.generators import digest_of, global_generators
from unstall._transport.messages import UserObjects, WorkerConfig
from unstall._util.user_calls import calls_user_code

# Chance that leaves the global generators as they were. These names only ever cost a restart.
_CHANCE = re.compile("seed|rand|rng|uuid|^time|^now$|getpid")


class Effects(NamedTuple):
    may_differ: bool = False  # it stored something that could be different in the next epoch
    untouched: set[int] | None = None  # the ids of the trainer's stored generators that it did not use; None for all


@calls_user_code("other")
def initialise(user_objects: UserObjects, config: WorkerConfig, worker_id: int) -> Effects:
    if user_objects.worker_init_fn is None:
        return Effects()
    must_judge = config.shared and config.verify and not config.keeps_state
    if not must_judge and not config.own_seeds:
        user_objects.worker_init_fn(worker_id)
        return Effects()
    roots = [user_objects.dataset, user_objects.collate_fn]
    generators = fingerprint_worker(roots, config.inspection_budget, False).generators if config.own_seeds else []
    before = fingerprint_data(roots, config.inspection_budget) if must_judge else None
    states = _global_states()
    with CallTrace(generators) as trace:
        user_objects.worker_init_fn(worker_id)
    if before is None:
        return Effects(False, trace.untouched)

    names = fingerprint_worker([user_objects.worker_init_fn], config.inspection_budget, False).names
    had_chance = states != _global_states() or any(map(_CHANCE.search, names))
    after = fingerprint_data(roots, config.inspection_budget, None if had_chance else before)
    # What it stored may happen to equal what was there, as an epoch's number does at first.
    may_have_stored = _assigned_data(trace, before, after) or (trace.stores_items and (had_chance or before.live))
    return Effects(after.digest != before.digest or may_have_stored or not trace.is_complete, trace.untouched)


def _global_states() -> list[int]:
    return list(map(digest_of, global_generators()))


def _assigned_data(trace: CallTrace, before: Fingerprint, after: Fingerprint) -> bool:
    values = [space.get(name) for space, name in trace.globals if name in after.names]
    if trace.attributes:
        for owner in after.objects.values():
            attributes = kinds.attributes_of(owner)
            values += [attributes[name] for name in trace.attributes if name in attributes]
    return any(_is_data(value, before) for value in values)


def _is_data(value: Any, before: Fingerprint) -> bool:
    if value is None or kinds.kind_of(type(value)) is kinds.Kind.GENERATOR:
        return False
    return id(value) in before.objects or not kinds.looks_like_handle(value, before.objects)
