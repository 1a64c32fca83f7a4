"""Keeps torch's values for a generator that the dataset draws from to fill something that stays, such as a table.

With a seed for each sample, every worker and epoch would fill it differently. So when a task is the first to use a
stored generator, and also changes something that no task has changed before, the worker loads it again to see what kind
of change that was. The main process then starts new workers, which act on the answer.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Set

from unstall._errors import UserCodeError
from unstall._inspect import children
from unstall._inspect.shallow import ShallowFingerprint, WalkLimits, fingerprint_shallow
from unstall._inspect.snapshot import Change, Snapshot
from unstall._transport.messages import FirstDraws, LoadTask
from unstall._worker.fetching import fetch
from unstall._worker.seeding.seeder import GeneratorUse
from unstall._worker.worker_context import WorkerContext

# Examining a generator restarts the workers. So with more than this many in one role, one stands for the others.
_MAX_EXAMINED_IN_ROLE = 4


def find_first_draws(
    worker: WorkerContext,
    task: LoadTask,
    used_at_first: GeneratorUse,
    new_changes: list[Change],
    run_again: Callable[[], object],
) -> FirstDraws:
    """Examine a task that has just made `new_changes`, and return that with all that was known before.

    This worker then has loaded samples twice, and must be replaced.
    """
    assert worker.seeder is not None
    roots = [worker.dataset, worker.collate_fn]
    snapshot = Snapshot(fingerprint_shallow(roots, WalkLimits(*worker.config.walk_limits), hashing=False))
    worker.seeder.note_use_again(used_at_first)
    run_again()
    used_again = worker.seeder.take_used()
    later_places = {change.place for change in snapshot.changes()}
    load_first_sample(worker, task)  # the whole task may have ended with the same values as before
    later_places |= {change.place for change in snapshot.changes()}

    used_once = used_at_first.keys() - used_again.keys()
    # These serve each sample too, and drew more the first time.
    drew_more = {position for position, state in used_at_first.items() if used_again.get(position, state) != state}
    is_any_set_once = any(change.is_attribute and change.place not in later_places for change in new_changes)
    if later_places and not is_any_set_once:
        drew_more = set()
    # A sample that is thrown away would leave a trace in a dataset that keeps changing. With threads, a generator would
    # stay unseeded for a whole task without it.
    warms_up = bool(drew_more) and (not later_places or worker.config.threads > 1)
    # A container may be a cache with draws for each sample, which must not repeat. With threads, the generator may
    # have been another task's.
    never_seeded = used_once if is_any_set_once and worker.config.threads == 1 else set()

    known = worker.config.first_draws
    return FirstDraws(
        examined=known.examined | _with_same_role(worker, used_at_first.keys()),
        never_seeded=known.never_seeded | _with_same_role(worker, never_seeded),
        seeded_late=known.seeded_late | _with_same_role(worker, (used_once | drew_more) - never_seeded),
        warms_up=known.warms_up or warms_up,
    )


def _with_same_role(worker: WorkerContext, positions: Set[int]) -> frozenset[int]:
    """Add the generators that other objects of the same class hold under the same name, if they are many."""
    fingerprint = worker.fingerprint
    if not isinstance(fingerprint, ShallowFingerprint):
        return frozenset(positions)
    roles = [_role_of(generator, fingerprint.parents[id(generator)]) for generator in fingerprint.generators]
    counts = Counter(roles)
    wanted = {roles[position] for position in positions if counts[roles[position]] > _MAX_EXAMINED_IN_ROLE}
    return frozenset(positions).union(position for position, role in enumerate(roles) if role in wanted)


def _role_of(generator: object, holder: object) -> tuple[int, object]:
    for name, value in children.attributes_of(holder).items():
        if value is generator:
            return id(type(holder)), name
    return id(holder), None


def load_first_sample(worker: WorkerContext, task: LoadTask) -> None:
    """Load a task's first sample without seeding anything, and throw it away."""
    keys = task.first_keys(worker.config.batched)[:1]
    with contextlib.suppress(UserCodeError):  # the task will meet it too
        fetch.load_batch(worker.dataset, keys, batched=True)
