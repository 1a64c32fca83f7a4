"""With ``threads_per_worker``, no sample gets a value that was stored for another."""

import functools
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data

import unstall

from toys import Apply, values

in_every_process = pytest.mark.parametrize("workers", [0, 2])


class Remember:
    """Stores its input and returns it later, as a crop is kept between an image and its label."""

    def __init__(self, first=0):
        self.first = first

    def __call__(self, index):
        if index < self.first:
            return index
        self.stored = index
        time.sleep(0.005)
        return self.stored

    def apply(self, index):
        return self(index)


class Holds(data.Dataset):
    """Sample i is ``step(self, i)``."""

    def __init__(self, step, **attributes):
        self.step = step
        vars(self).update(attributes)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return int(self.step(self, index))


def through_attribute(dataset, index):
    dataset.latest = index
    time.sleep(0.005)
    return dataset.latest


def through_item(dataset, index):
    dataset.buffer[0] = index
    time.sleep(0.005)
    return dataset.buffer[0]


SHARED = Remember()


def through_closure():
    steps = {"train": (Remember(),)}
    return Apply(64, lambda index: steps["train"][0](index))


def as_key():
    transform = Remember()
    return Holds(lambda dataset, index: dataset.factors[transform] * transform(index), factors={transform: 1})


def after_the_lock(dataset, index):
    with dataset.lock:
        dataset.calls += 1
    return through_attribute(dataset, index)


ATTRIBUTES = {
    "dataset": lambda: Holds(through_attribute),
    "transform": lambda: Apply(64, Remember()),
    "now and then": lambda: Apply(64, Remember(first=20)),
    "method": lambda: Apply(64, Remember().apply),
    "partial": lambda: Apply(64, functools.partial(Remember.apply, Remember())),
    "closure": through_closure,
    "global": lambda: Apply(64, lambda index: SHARED(index)),
    "key": as_key,
    "beside a lock": lambda: Holds(lambda dataset, i: dataset.crop(i), crop=Remember(), lock=threading.Lock()),
    "outside the lock": lambda: Holds(after_the_lock, lock=threading.RLock(), calls=0),
    "Subset": lambda: data.Subset(Holds(through_attribute), range(64)),
}


def threaded(dataset, workers, **options):
    return unstall.DataLoader(dataset, 8, num_workers=workers, threads_per_worker=8, **options)


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_each_thread_of_a_worker_has_its_own_value_of_an_attribute_that_loading_overwrites(name):
    loader = threaded(ATTRIBUTES[name](), 2)
    assert values(loader) == values(loader) == list(range(64))


@pytest.mark.parametrize("name", ["dataset", "outside the lock"])
def test_without_workers_the_threads_then_load_one_at_a_time(name):
    dataset = ATTRIBUTES[name]()
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"is off from here on: loading overwrites dataset\.latest.*num_workers"):
            assert values(threaded(dataset, 0)) == list(range(64))


@in_every_process
@pytest.mark.parametrize("buffer", [dict, lambda: [0], lambda: np.zeros(9999), lambda: torch.zeros(9)])
def test_so_they_do_for_a_buffer(buffer, workers):
    with pytest.warns(UserWarning, match=r"loading overwrites dataset\.buffer"):
        assert values(threaded(Holds(through_item, buffer=buffer()), workers)) == list(range(64))


def test_what_is_overwritten_only_later_gives_a_warning():
    dataset = Holds(lambda dataset, index: through_attribute(dataset, index) if index > 8 else index)
    with pytest.warns(UserWarning, match=r"changes dataset\.latest.*may have got another's value"):
        list(threaded(dataset, 0, sampler=range(128)))


def test_it_does_so_after_a_cache_has_grown_for_long():
    def load(dataset, index):
        dataset.cache[min(index, 200)] = True
        if index > 200:
            return through_attribute(dataset, index)
        time.sleep(0.005)
        return index

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match=r"changes dataset\.latest"):
            list(threaded(Holds(load, cache={}), 0, sampler=range(1 << 14)))


def count_under_lock(dataset, index):
    with dataset.lock:
        dataset.calls += 1
        return dataset.crop(dataset.calls)


@pytest.mark.parametrize("lock", [threading.Lock, threading.RLock, threading.Condition])
def test_what_a_lock_guards_stays_shared(lock):
    dataset = Holds(count_under_lock, lock=lock(), calls=0, crop=Remember())
    assert sorted(values(threaded(dataset, 1))) == list(range(1, 65))


@in_every_process
@pytest.mark.parametrize("table", [dict, lambda: [None] * 64, lambda: np.zeros(64), lambda: torch.zeros(64)])
def test_a_cache_stays_shared(table, workers):
    def load(dataset, index):
        if index not in dataset.loaded:
            dataset.table[index] = index
            dataset.loaded.add(index)
            dataset.log.append(index)
        return dataset.table[index] + 100 * (len(dataset.log) > 64)

    options = {"persistent_workers": True} if workers else {}
    loader = threaded(Holds(load, table=table(), loaded=set(), log=[]), min(workers, 1), **options)
    assert values(loader) == values(loader) == list(range(64))


def test_threads_see_what_collate_fn_sets():
    def collate(samples):
        dataset.size = 2
        return torch.tensor(samples)

    dataset = Holds(lambda dataset, index: dataset.crop(dataset.size), size=1, crop=Remember())
    assert values(threaded(dataset, 1, collate_fn=collate, sampler=range(640)))[-1] == 2


def test_a_file_that_is_opened_late_and_sought_in_gives_a_warning():
    def load(dataset, index):
        dataset.file = dataset.file or open(__file__, "rb")  # noqa: SIM115
        return dataset.file.seek(index)

    with pytest.warns(UserWarning, match="holds an open file and calls seek"):
        list(threaded(Holds(load, file=None), 1))
