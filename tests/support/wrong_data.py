"""Loaders that give wrong data, and ones that only look as if they did. Each is built from a class of loader."""

import itertools
import random
import warnings

import numpy as np
import torch
from torch.utils import data

import unstall

from toys import Apply, Shards, draws


def said(run):
    """The texts of the DataWarnings that `run` gives."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(one.message) for one in caught if one.category is unstall.DataWarning]


def read(loader, epochs=3, trains=False, limit=None, before_epoch=int):
    weight = torch.ones(1, requires_grad=True)
    for number in range(epochs):
        before_epoch(number)
        for _ in itertools.islice(loader, limit):
            if trains:
                (weight * 2).backward()


class Whole(data.IterableDataset):
    def __init__(self, size=100, transform=int):
        self.size, self.transform = size, transform

    def __iter__(self):
        return map(self.transform, range(self.size))


class Split(Whole):
    def __iter__(self):
        worker = data.get_worker_info()
        return map(self.transform, range(worker.id, self.size, worker.num_workers))


def sized(stream, length):
    stream.__class__ = type(type(stream).__name__, (type(stream),), {"__len__": lambda _: length})
    return stream


class Noise:
    """Draws an uneven amount from a generator that it stores."""

    def __init__(self, generator):
        self.generator = generator

    def __call__(self, index):
        if isinstance(self.generator, torch.Generator):
            return index + torch.rand(1 + index % 7, generator=self.generator).sum()
        return index + sum(self.generator.random() for _ in range(1 + index % 7))


class Reseeded(Noise):
    def __call__(self, index):
        getattr(self.generator, "manual_seed", self.generator.seed)(index)
        return super().__call__(index)


class Table(Noise):
    table = None

    def __call__(self, index):
        if self.table is None:
            self.table = self.generator.random()
        return index * self.table


class Buffered(Split):
    """Each worker shuffles its own share, with the same seed."""

    def __init__(self):
        super().__init__()
        self.random = random.Random(0)

    def __iter__(self):
        buffer = list(super().__iter__())
        while buffer:
            yield buffer.pop(self.random.randrange(len(buffer)))


class OwnDraws(Buffered):
    def __iter__(self):
        return ((item, self.random.random()) for item in Split.__iter__(self))


def noisy(transform, **options):
    """As torch seeds it."""

    def build(make):
        mode = {"mode": "torch"} if make is unstall.DataLoader else {}
        return make(Apply(48, transform()), 4, **{"num_workers": 2, **mode, **options})

    return build


def stored(generator):
    return noisy(lambda: Noise(generator()), persistent_workers=True)


def seeded(seed):
    return lambda worker: np.random.seed(seed(worker))


# Each has its kind of finding, and words of the cure.
WRONG = {
    "a whole stream": (lambda make: make(Whole(), 10, num_workers=2), "duplicate-stream", "unstall.shard"),
    "an augmented whole stream": (
        lambda make: make(sized(Whole(transform=draws), 100), 10, num_workers=2),
        "duplicate-stream",
        "unstall.shard",
    ),
    "no set_epoch": (
        lambda make: make(Apply(40), sampler=data.DistributedSampler(range(40), 2, 0)),
        "same-shuffle",
        "set_epoch",
    ),
    "dropped remainders": (
        lambda make: make(sized(Split(), 100), 16, num_workers=4, drop_last=True),
        "dropped-samples",
        "drop_last=False",
    ),
    "no whole batch": (lambda make: make(Apply(3), 4, drop_last=True), "short-epoch", "drop_last=False"),
    "a length that is too long": (lambda make: make(sized(Whole(), 200), 10), "short-epoch", "__len__"),
    "a length that is too short": (lambda make: make(sized(Whole(), 50), 10), "wrong-length", "__len__"),
    "NumPy's Generator": (stored(np.random.default_rng), "repeated-draws", "worker_init_fn"),
    "NumPy's RandomState": (stored(np.random.RandomState), "repeated-draws", "worker_init_fn"),
    "Python's Random": (stored(random.Random), "repeated-draws", "dataset.function.generator"),
    "torch's Generator": (stored(torch.Generator), "repeated-draws", "worker_init_fn"),
    "one worker, each epoch": (
        noisy(lambda: Noise(random.Random()), num_workers=1, shuffle=True),
        "repeated-draws",
        "In each epoch",
    ),
    "one seed for all workers": (
        noisy(lambda: draws, worker_init_fn=seeded(lambda _: 7)),
        "repeated-draws",
        "fixed seed",
    ),
    "one seed for all epochs": (
        noisy(lambda: draws, worker_init_fn=seeded(int), shuffle=True),
        "repeated-draws",
        "NumPy's global",
    ),
    "a stream's transform": (
        lambda make: make(Split(transform=Noise(random.Random())), 4, num_workers=2),
        "repeated-draws",
        "dataset.transform.generator",
    ),
    "a stream's own draws": (lambda make: make(OwnDraws(), 4, num_workers=2), "repeated-draws", "dataset.random"),
}
RIGHT = {
    "global draws": noisy(lambda: draws, shuffle=True),
    "a seed for each sample": noisy(lambda: Reseeded(random.Random())),
    "a seed for each sample, in NumPy": noisy(lambda: Reseeded(np.random.RandomState()), shuffle=True),
    "a seed for each sample, in torch": noisy(lambda: Reseeded(torch.Generator())),
    "a table that is drawn once": noisy(lambda: Table(random.Random(0)), shuffle=True),
    "a sharded stream": lambda make: make(Shards(30, 41), 4, num_workers=2),
    "shares that are shuffled alike": lambda make: make(Buffered(), 4, num_workers=2),
    "one worker": lambda make: make(Whole(), 10, num_workers=1),
    "constant samples": lambda make: make(Whole(transform=bool), 4, num_workers=2),
    "a few dropped samples": lambda make: make(sized(Split(9999), 9999), 16, num_workers=2, drop_last=True),
    "validation": lambda make: make(Apply(40), 4, sampler=data.DistributedSampler(range(40), 2, 0, shuffle=False)),
    "a fixed order": lambda make: make(Apply(40), 4, sampler=torch.randperm(40).tolist()),
    "two samples": lambda make: make(Apply(2), 1, True),
}
