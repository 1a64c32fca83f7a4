"""Keeps torch's values for a generator that the dataset draws from to fill something that stays, such as a table.

With a seed for each sample, every worker and epoch would fill it differently. So when a task first changes the dataset
and also draws from a stored generator, the worker loads it again to see what kind of change that was. The main process
then starts new workers, which act on the answer.
"""

import contextlib
from collections.abc import Callable

from unstall._errors import UserCodeError
from unstall._inspect.shallow import WalkLimits, fingerprint_shallow
from unstall._inspect.snapshot import Change, Snapshot
from unstall._transport.messages import FirstDraws, LoadTask
from unstall._worker.fetching import fetch
from unstall._worker.seeding.seeder import GeneratorUse
from unstall._worker.worker_context import WorkerContext


def find_first_draws(
    worker: WorkerContext, task: LoadTask, used_at_first: GeneratorUse, run_again: Callable[[], object]
) -> FirstDraws:
    """Examine a task that has just changed the dataset and drawn from stored generators.

    This worker then has loaded samples twice, and must be replaced.
    """
    assert worker.seeder is not None
    assert worker.change_check is not None
    run_again()
    used_again = worker.seeder.take_used()
    used_once = used_at_first.keys() - used_again.keys()
    used_twice = used_at_first.keys() & used_again.keys()

    roots = [worker.dataset, worker.collate_fn]
    snapshot = Snapshot(fingerprint_shallow(roots, WalkLimits(*worker.config.walk_limits), hashing=False))
    load_first_sample(worker, task)
    later_changes = snapshot.changes()
    if not later_changes:
        return FirstDraws(tuple(sorted(used_once)), warms_up=bool(used_twice))
    # The dataset keeps changing, so a sample that is thrown away would leave a trace in it.
    if _is_any_set_once(worker.change_check.first_changes, later_changes):
        used_once |= {position for position in used_twice if used_at_first[position] != used_again[position]}
    return FirstDraws(tuple(sorted(used_once)))


def _is_any_set_once(first_changes: list[Change], later_changes: list[Change]) -> bool:
    later_places = {change.place for change in later_changes}
    return any(type(change.key) is str and change.place not in later_places for change in first_changes)


def needs_warm_up(worker: WorkerContext) -> bool:
    """Whether a worker is to call `load_first_sample` before it seeds anything.

    Threads use the generators at any moment, so with those nothing can be found out, and it always is.
    """
    config = worker.config
    if config.threads > 1:
        return bool(worker.fingerprint.generators)
    return config.first_draws is not None and config.first_draws.warms_up


def load_first_sample(worker: WorkerContext, task: LoadTask) -> None:
    """Load a task's first sample without seeding anything, and throw it away."""
    keys = task.first_keys(worker.config.batched)[:1]
    with contextlib.suppress(UserCodeError):  # the task will meet it too
        fetch.load_batch(worker.dataset, keys, batched=True)
