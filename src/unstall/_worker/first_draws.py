"""Keeps torch's values for a generator that the dataset draws from to fill something that stays, such as a table.

With a seed for each sample, every worker and epoch would fill it differently. So when a task first changes the dataset
and also draws from a stored generator, the worker loads it again to see what kind of change that was. The main process
then starts new workers, which act on the answer.
"""

import contextlib
from collections.abc import Callable

from unstall._errors import UserCodeError
from unstall._inspect.shallow import WalkLimits, fingerprint_shallow
from unstall._inspect.snapshot import Snapshot
from unstall._transport.messages import FirstDraws, LoadTask
from unstall._worker.fetching import fetch
from unstall._worker.worker_context import WorkerContext


def find_first_draws(worker: WorkerContext, task: LoadTask, run_again: Callable[[], object]) -> FirstDraws | None:
    """Examine the task that has just changed the dataset. Returns None if it drew from no stored generator.

    Otherwise this worker has loaded samples twice, and must be replaced.
    """
    assert worker.seeder is not None
    used_at_first = worker.seeder.take_used()
    if not used_at_first:
        return None
    run_again()
    used_again = worker.seeder.take_used()

    roots = [worker.dataset, worker.collate_fn]
    snapshot = Snapshot(fingerprint_shallow(roots, WalkLimits(*worker.config.walk_limits), hashing=False))
    load_first_sample(worker, task)
    has_settled = not snapshot.changes()
    return FirstDraws(
        unseeded=tuple(sorted(used_at_first - used_again)),
        warms_up=has_settled and not used_at_first.isdisjoint(used_again),
    )


def load_first_sample(worker: WorkerContext, task: LoadTask) -> None:
    """Load a task's first sample without seeding anything, and throw it away."""
    keys = task.first_keys(worker.config.batched)[:1]
    with contextlib.suppress(UserCodeError):  # the task will meet it too
        fetch.load_batch(worker.dataset, keys, batched=True)
