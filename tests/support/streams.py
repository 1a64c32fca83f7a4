"""Iterable datasets that keep their position in different ways, and a check that a loader of one resumes."""

import itertools
import json
import random

import numpy as np
import torch
from torch.utils import data

from toys import plain


def share_of(rows):
    worker = data.get_worker_info()
    return list(rows) if worker is None else list(rows)[worker.id :: worker.num_workers]


class Counted(data.IterableDataset):
    """It has no state."""

    def __init__(self, count=26):
        self.count = count

    def __iter__(self):
        return iter(share_of(range(self.count)))


class Shuffled(Counted):
    """It has no state, and draws from every global generator."""

    def __iter__(self):
        rows = share_of(range(self.count))
        random.shuffle(rows)
        for row in rows:
            yield row + (np.random.random() + torch.rand(()).item()) / 4


class ShuffledAtOnce(Counted):
    def __iter__(self):
        return iter(np.random.permutation(share_of(range(self.count))).tolist())


class CountsEpochs(Counted):
    """It shuffles by a count of its own passes, as litdata does."""

    current_epoch = 0

    def __init__(self):
        super().__init__()
        self.current_epoch = 0

    def __iter__(self):
        self.current_epoch += 1
        rows = share_of(range(self.count))
        yield from random.Random(self.current_epoch).sample(rows, len(rows))


class StoresGenerator(Counted):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(3)

    def __iter__(self):
        yield from self.generator.permutation(share_of(range(self.count))).tolist()


class CarriesPlainAttributes(Counted):
    """Its passes depend on a count, on a generator that it makes at first use, and on a list that it shuffles."""

    passes = 0
    generator = None

    def __init__(self):
        super().__init__()
        self.rows = list(range(self.count))

    def __iter__(self):
        self.passes += 1
        self.generator = self.generator or random.Random(1)
        self.generator.shuffle(self.rows)
        return (100 * self.passes + row for row in share_of(self.rows))


class Position:
    at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Stateful(Position, Counted):
    def rows(self):
        return share_of(range(self.count))

    def sample(self, row):
        return row

    def __iter__(self):
        rows = self.rows()
        while self.at < len(rows):
            self.at += 1
            yield self.sample(rows[self.at - 1])
        self.at = 0


class ShufflesAndAugments(Stateful):
    def rows(self):
        return random.sample(super().rows(), len(super().rows()))

    def sample(self, row):
        return row + random.random() / 2


class PicksFromBuffer(Stateful):
    """Its state holds its shuffle buffer, but it picks by the global generator."""

    def __init__(self):
        super().__init__()
        self.buffer = []

    def __iter__(self):
        rows = self.rows()
        while self.at < len(rows) or self.buffer:
            while self.at < len(rows) and len(self.buffer) < 6:
                self.buffer.append(rows[self.at])
                self.at += 1
            yield self.buffer.pop(random.randrange(len(self.buffer)))
        self.at = 0

    def state_dict(self):
        return {"at": self.at, "buffer": self.buffer}

    def load_state_dict(self, state):
        self.at, self.buffer = state["at"], state["buffer"]


class KeepsStateAside(Counted):
    """A loaded state waits for the next ``iter()``, as in ``datasets``."""

    at = start = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        for row in share_of(range(self.count))[self.at :]:
            self.at += 1
            yield row

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class HasResumedFlag(Counted):
    at = passes = 0
    is_resumed = False

    def __iter__(self):
        if not self.is_resumed:
            self.at, self.passes = 0, self.passes + 1
        self.is_resumed = False
        rows = share_of(random.Random(self.passes).sample(range(self.count), self.count))
        while self.at < len(rows):
            self.at += 1
            yield rows[self.at - 1]

    def state_dict(self):
        return {"at": self.at, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state, is_resumed=True)


class Cursor(Position):
    def __init__(self, count=26):
        self.rows, self.at = share_of(range(count)), 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == len(self.rows):
            raise StopIteration
        self.at += 1
        return self.rows[self.at - 1]


class StateOnIterator(Counted):
    def __iter__(self):
        return Cursor(self.count)


class OwnIterator(Cursor, data.IterableDataset):
    def __iter__(self):
        Cursor.__init__(self)
        return self


class OpenFile:
    """Stands for a file, without a descriptor that would have to be closed."""

    def __init__(self):
        self.cursor = Cursor()


class OpensItsFile(data.IterableDataset):
    """Neither of its methods works before ``iter()``."""

    def __iter__(self):
        self.file = OpenFile()
        return self

    def __next__(self):
        return next(self.file.cursor)

    def state_dict(self):
        return self.file.cursor.state_dict()

    def load_state_dict(self, state):
        self.file.cursor.load_state_dict(state)


class OpensItsFileLater(OpensItsFile):
    def __iter__(self):
        self.file = OpenFile()
        yield from self.file.cursor


KINDS = [
    *(Counted, Shuffled, ShuffledAtOnce, CountsEpochs, StoresGenerator, Stateful, ShufflesAndAugments),
    *(PicksFromBuffer, KeepsStateAside, StateOnIterator, OwnIterator, OpensItsFile, OpensItsFileLater),
    *(CarriesPlainAttributes, HasResumedFlag),
]


def endless(loader, first_epoch=None):
    """Yields each batch of one epoch after another. With `first_epoch`, the dataset is told each epoch's number."""
    for epoch in itertools.count(first_epoch or 0):
        if first_epoch is not None:
            loader.dataset.set_epoch(epoch)
        count = 0
        for count, batch in enumerate(loader, 1):  # noqa: B007
            yield epoch, plain(batch)
        assert count, "an empty epoch"


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def save(loader):
    """A checkpoint: the loader's state, through JSON, and the global generators."""
    return json.dumps(loader.state_dict()), torch.get_rng_state(), random.getstate(), np.random.get_state()


def load(loader, checkpoint):
    loader.load_state_dict(json.loads(checkpoint[0]))
    torch.set_rng_state(checkpoint[1])
    random.setstate(checkpoint[2])
    np.random.set_state(checkpoint[3])
    return loader


def batches_of(run, count):
    return [batch for _, batch in itertools.islice(run, count)]


def assert_resumes(build, stops, more=12):
    """A run that is saved and built anew after each of these numbers of batches gives those of the unbroken run."""
    seed_all(0)
    expected = batches_of(endless(build()), sum(stops) + more)
    seed_all(0)
    loader, found = build(), []
    for count in stops:
        run = endless(loader)
        found += batches_of(run, count)
        checkpoint = save(loader)
        seed_all(count + 1)
        loader = load(build(), checkpoint)
    assert found + batches_of(endless(loader), more) == expected
