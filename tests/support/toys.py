"""Small datasets and helpers for the tests."""

import os
import random
import time

import numpy as np
import psutil
import torch
from torch.utils import data


class Apply(data.Dataset):
    """Sample i is ``function(i)``."""

    def __init__(self, size, function=int):
        self.size, self.function = size, function

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


class Shards(data.IterableDataset):
    """Worker w gives ``sizes[w]`` items, each with a random draw."""

    def __init__(self, *sizes):
        self.sizes = sizes

    def __iter__(self):
        info = data.get_worker_info()
        worker = info.id if info else 0
        for item in range(self.sizes[worker % len(self.sizes)]):
            yield 100 * worker + item, random.random()


class Diary:
    """A file that workers write to, and that outlives them."""

    def __init__(self, path):
        self.path = str(path)
        open(self.path, "w").close()

    def write(self, value):
        with open(self.path, "a") as file:
            file.write(f"{value}\n")
        return value

    def read(self):
        with open(self.path) as file:
            return [int(line) for line in file]

    def wait_for(self, count):
        wait_until(lambda: len(self.read()) >= count)

    def settled(self):
        """What was written, once the writers have fallen quiet."""
        seen = None
        while seen != (seen := self.read()):
            time.sleep(0.25)
        return seen


def slowly(function=int, seconds=0.002):
    """Makes samples expensive enough for workers to share a batch."""

    def load(index):
        time.sleep(seconds)
        return function(index)

    return load


def draws(index):
    values = [index, torch.rand((), dtype=torch.float64).item(), random.random(), np.random.random()]
    return torch.tensor(values, dtype=torch.float64)


def pid(_index):
    return os.getpid()


def plain(value):
    """Nested batches as built-in data that keeps types, dtypes and shapes, and compares with ``==``."""
    if isinstance(value, torch.Tensor):
        dense = value.to_dense() if value.is_sparse else value
        return type(value).__name__, str(value.dtype), tuple(value.shape), dense.tolist()
    if isinstance(value, np.ndarray):
        return "ndarray", str(value.dtype), value.shape, value.tolist()
    if isinstance(value, dict):
        return type(value).__name__, [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [plain(item) for item in value]
    return value


def epoch(loader):
    return [plain(batch) for batch in loader]


def values(loader):
    return [value for batch in loader for value in batch.tolist()]


def decisions(loader, kind):
    made = loader._iterators().state.events.stats().decisions
    return [decision.reason for decision in made.elements() if decision.kind == kind]


def starts(loader):
    return len(decisions(loader, "workers-started"))


def kill_descendant(target, ancestor):
    """Fails the test if `target` is any other process, as the parent of an orphaned worker would be."""
    process = psutil.Process(target)
    assert ancestor in [parent.pid for parent in process.parents()], f"The test did not start {process}."
    process.kill()


def descendants():
    """Leaves out multiprocessing's own helpers, which stay until the interpreter ends."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        try:
            if "resource_tracker" not in " ".join(process.cmdline()):
                found.add(process.pid)
        except psutil.NoSuchProcess:
            continue
    return found


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
