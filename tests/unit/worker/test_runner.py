"""A runner in this process, on a clock that only the dataset moves."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils import data

from unstall import _torch
from unstall._transport.memory import Block
from unstall._transport.messages import BatchSpec, CopyFacts, LoadBatches, Retry, UserObjects
from unstall._transport.status import TASK
from unstall._worker import runner, worker_context
from unstall._worker.tasks import batch_maker, context

from unit.worker.messages import make_config, make_header

BLOCK_BYTES = 1 << 16


class Rig:
    """Stands for a worker's loop and its pool. Each sample takes one second, and each collation ten."""

    def __init__(self, folder):
        self.folder = folder
        self.now = 0.0
        self.urgent_tasks = []
        self.urgent_replies = []
        self.thread_status = [0, 0, 0]

    def __getitem__(self, key):
        self.now += 1
        if key < 0:
            raise ValueError("a bad sample")
        return key, random.random(), data.get_worker_info().seed, self.thread_status[TASK]

    def collate(self, samples):
        self.now += 10
        return samples

    def start(self, dataset=None, collate_fn=None, **options):
        user_objects = UserObjects(self if dataset is None else dataset, collate_fn or self.collate, None)
        config = make_config(**{"checks_for_changes": False, "on_error": "skip", "inspection_budget": 0.0, **options})
        self.worker = worker_context.WorkerContext(user_objects, config, 0, None, self.thread_status)
        self.runner = runner.Runner(self.worker, self.run_urgent_tasks)

    def run_urgent_tasks(self, paused):
        while self.urgent_tasks:
            self.urgent_replies.append(self.runner.run_between_samples(self.urgent_tasks.pop(), paused))

    def task(self, task_id, keys, header):
        file = self.folder / f"block-{task_id}"
        file.write_bytes(bytes(BLOCK_BYTES))
        return LoadBatches(task_id, Block(str(file), BLOCK_BYTES), header, [BatchSpec(0, 0, keys)])

    def batch_of(self, task, reply):
        address = self.worker.mappings.open(task.block).address
        return reply.outcomes[0].decode(address, lambda offset, _size: address + offset)


@pytest.fixture
def rig(monkeypatch, tmp_path):
    """Setting a worker up changes its whole process, so those steps are left out or undone."""
    rig = Rig(tmp_path)
    for module in (runner, context, batch_maker):
        monkeypatch.setattr(module, "perf_counter", lambda: rig.now)
    monkeypatch.setattr(worker_context, "Heap", mock.Mock())
    monkeypatch.setattr(worker_context, "Profiler", mock.Mock())
    monkeypatch.setattr(worker_context.ImageSwitch, "update", mock.Mock())
    monkeypatch.setattr(_torch, "replace_tensor_collation", mock.Mock())
    monkeypatch.setattr(data._utils.worker, "_worker_info", None)
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield rig
    random.setstate(python_state)
    np.random.set_state(numpy_state)


def bad_keys(reply):
    return [key for key, _failure in reply.bad[0]]


def test_a_nested_task_leaves_the_outer_tasks_samples_alone(rig):
    rig.start()
    outer = rig.task(1, [10, 11, 12], make_header(seed=1))
    undisturbed = rig.batch_of(outer, rig.runner.run(outer))

    inner = rig.task(2, [20], make_header(attempt=1, seed=2))
    rig.urgent_tasks.append(inner)
    batch = rig.batch_of(outer, rig.runner.run(outer))

    [(key, _draw, worker_seed, shown_task)] = rig.batch_of(inner, rig.urgent_replies[0])
    assert (key, worker_seed, shown_task) == (20, 200, 2)
    assert batch == undisturbed
    assert [sample[2:] for sample in batch] == [(100, 1)] * 3
    assert rig.worker.change_check.attempt == 0


def test_each_task_is_charged_only_its_own_time(rig):
    rig.start()
    rig.urgent_tasks.append(rig.task(2, [20, 21], make_header()))
    outer = rig.runner.run(rig.task(1, [10, 11, 12], make_header())).cost
    inner = rig.urgent_replies[0].cost
    assert (outer.samples, outer.loading, outer.collating, outer.total) == (3, 3, 10, 13)
    assert (inner.samples, inner.loading, inner.collating, inner.total) == (2, 2, 10, 12)


def test_each_task_has_its_own_bad_samples_and_poisoned_positions(rig):
    rig.start()
    rig.urgent_tasks.append(rig.task(2, [20, 21, 22, -2], make_header(poisoned={(0, 1): "it crashed"})))
    outer = rig.runner.run(rig.task(1, [-1, 11, 12, 13], make_header(poisoned={(0, 2): "it crashed"})))
    assert bad_keys(outer) == [-1, 12]
    assert bad_keys(rig.urgent_replies[0]) == [21, -2]
    assert rig.runner.run(rig.task(3, [30, 31, 32], make_header())).bad is None


def test_a_changed_dataset_gets_a_retry(rig):
    dataset = [0, 1]
    rig.start(dataset, data.default_collate, checks_for_changes=True, inspection_budget=1.0)
    rig.runner.run(rig.task(1, [0, 1], make_header(attempt=0)))
    dataset[0] = 5
    assert rig.runner.run(rig.task(2, [0, 1], make_header(attempt=1))) == Retry(2, "changed", CopyFacts("dataset"))


def test_a_batch_that_the_fast_fetcher_declines_is_loaded_sample_by_sample(rig):
    rig.start(torch.arange(10, 15), data.default_collate)
    assert rig.worker.fast_fetcher.fetch([0, -1]) is None
    task = rig.task(1, [0, -1], make_header())
    assert rig.batch_of(task, rig.runner.run(task)).tolist() == [10, 14]
