"""Whatever the workers answer, the next batch is ready or under way.

The whole loader runs here, on a pool without processes that refuses, dies and answers in any order.
"""

import itertools
import random
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import unstall
from unstall._executor import worker_factory
from unstall._executor.scheduling import cost_model
from unstall._executor.scheduling.scheduler import Scheduler
from unstall._transport.messages import CopyFacts, Exited, FirstDraws, Retire, Retry, Started
from unstall._transport.status import Activity

from fakes import finish
from toys import Apply

FACTS = [CopyFacts(), CopyFacts(changed="dataset.last"), CopyFacts(why_unchecked="it is large")]


class UnrulyLauncher:
    def __init__(self, seed, trouble, sample_seconds, facts=FACTS[0], renews_workers=True):
        self.facts = facts
        self.renews_workers = renews_workers
        self.draw = random.Random(seed)
        self.trouble = trouble
        self.sample_seconds = sample_seconds
        self.deaths_left = 4  # more would rightly be an error

    def start(self, config):
        return UnrulyPool(self, config.workers, config.first_draws)

    def is_alive(self):
        return True


class UnrulyPool:
    def __init__(self, launcher, workers, first_draws):
        self.first_draws = first_draws
        self.retiring = set()
        self.launcher = launcher
        self.draw = launcher.draw
        self.workers = workers
        self.pids = itertools.count(1)  # no exit is reported with one of these
        self.replies = [Started(worker, next(self.pids), None) for worker in range(workers)]
        self.tasks = []
        self.lost = []
        self.has_straggler = self.draw.random() < 0.5
        self.queues = {}  # by the id of a task: a worker, "urgent", or None for the common queue

    def start_worker(self, worker, base_seed):
        self.retiring.discard(worker)
        self.replies.append(Started(worker, next(self.pids), None))

    def activity(self, worker):
        return Activity(self.lost, [])

    def submit(self, task, worker=None, urgent=False):
        if isinstance(task, Retire):
            self.retiring.add(worker)
            return
        self.tasks.append(task)
        self.queues[task.id] = "urgent" if urgent else worker

    def withdraw(self):
        taken = [task for task in self.tasks if self.queues[task.id] is None and self.draw.random() < 0.5]
        self.tasks = [task for task in self.tasks if task not in taken]
        return taken

    def collect(self, timeout):
        assert self.replies or self.tasks or self.retiring or not timeout, "the loop waits, and every worker is idle"
        replies = self.replies
        self.replies = []
        for worker in self.retiring - {self.queues[task.id] for task in self.tasks}:
            self.lost = []
            return [*replies, Exited(worker, 0, 0)]
        for _ in range(self.draw.randint(1 if timeout else 0, 4)):
            if self.tasks and not (replies and isinstance(replies[-1], Exited)):
                replies.append(self.answer(self.pick()))
        return replies

    def stop_after(self, seconds):
        pass

    def close(self):
        self.tasks = []

    def pick(self):
        """A slow worker may hold the oldest task until all the others are done."""
        first = 1 if self.has_straggler and len(self.tasks) > 1 else 0
        return self.tasks.pop(self.draw.randrange(first, len(self.tasks)))

    def answer(self, task):
        launcher = self.launcher
        is_late = self.has_straggler and not self.tasks
        if self.draw.random() < (0.3 if is_late and launcher.trouble else launcher.trouble):
            kind = self.draw.choice(["changed", "changed", "unseeded", "uncopyable", "death", "untying", "late"])
            if kind == "late":
                launcher.facts = FACTS[1]
                looks_into_draws = task.header.in_turn and self.first_draws is None
                return self.done(task)._replace(first_draws=FirstDraws() if looks_into_draws else None)
            if kind == "untying":
                pair = 2 * task.id, 2 * task.id + 1
                return self.done(task)._replace(tie_uses={0: {(pair, (pair[:1],))}})
            if kind != "death":
                return Retry(task.id, kind, FACTS[1] if kind == "changed" else None)
            if launcher.deaths_left:
                launcher.deaths_left -= 1
                return self.die(task)
        return self.done(task)

    def die(self, task):
        """The task is lost, with whatever waits in the queue of the worker that had it."""
        worker = self.queues[task.id]
        if worker in (None, "urgent"):
            worker = self.draw.randrange(self.workers)
        self.lost = [task.id]
        self.tasks = [other for other in self.tasks if self.queues[other.id] != worker]
        return Exited(worker, 0, -9)

    def done(self, task):
        return finish(task, self.launcher.sample_seconds, self.launcher.facts)


OPTIONS = st.fixed_dictionaries(
    {
        "num_workers": st.integers(1, 4),
        "batch_size": st.sampled_from([1, 4, 16]),
        "shuffle": st.booleans(),
        "prefetch_factor": st.sampled_from([None, None, 1, 3]),
        "persistent_workers": st.sampled_from([None, None, False, True]),
        "max_buffer_bytes": st.sampled_from([None, None, 1, 500]),
        "steps_per_epoch": st.sampled_from([None, None, 5]),
        "collate_fn": st.sampled_from([None, list]),
        "in_order": st.booleans(),
    }
)


def history(options):
    torch.manual_seed(0)
    loader = unstall.DataLoader(Apply(64), **options)
    batches = []
    for number in range(4):
        batches += [torch.as_tensor(batch).tolist() for batch in loader]
        torch.rand(number // 2)  # some predictions miss
    return batches


@settings(max_examples=8 * settings().max_examples)  # without processes, examples are cheap
@given(
    OPTIONS,
    st.integers(0, 1 << 30),
    st.sampled_from([0.02, 0.1]),
    st.sampled_from([1e-6, 5e-3]),
    st.sampled_from(FACTS),
    st.booleans(),
)
def test_every_batch_comes_despite_refusals_deaths_and_reloads(options, seed, trouble, sample_seconds, facts, renews):
    options["in_order"] |= options["steps_per_epoch"] is not None
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* It has been replaced")
        warnings.filterwarnings("ignore", ".* generators have one seed")
        patch.setattr(cost_model, "_MIN_STEP_SECONDS", 0.0)  # so that workers are forked ahead
        patch.setattr(worker_factory, "_local_launcher", lambda *_: UnrulyLauncher(seed, 0.0, sample_seconds))
        expected = history(options | {"in_order": True})
        patch.setattr(
            worker_factory, "_local_launcher", lambda *_: UnrulyLauncher(seed, trouble, sample_seconds, facts, renews)
        )
        batches = history(options)
    assert batches == expected if options["in_order"] else sorted(batches) == sorted(expected)


def test_waiting_for_idle_workers_is_an_error(system, monkeypatch):
    monkeypatch.setattr(Scheduler, "send_batches", lambda _: None)
    with pytest.raises(RuntimeError, match=r"every worker is idle.*indices \[0, 1\]"):
        list(unstall.DataLoader(Apply(8), 2, num_workers=2))
