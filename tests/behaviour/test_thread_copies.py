"""With ``threads_per_worker``, no sample gets a value that was stored for another."""

import functools
import threading
import time

import numpy as np
import pytest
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


class Buffered(data.Dataset):
    def __init__(self):
        self.buffer = np.full(1, -1)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.buffer[0] = index
        time.sleep(0.005)
        return self.buffer[0]


SHARED = Remember()
SHARED.stored = -1


def through_closure():
    steps = {"train": (Remember(),)}
    return Apply(64, lambda index: steps["train"][0](index))


DATASETS = {
    "transform": lambda: Apply(64, Remember()),
    "method": lambda: Apply(64, Remember().apply),
    "partial": lambda: Apply(64, functools.partial(Remember.apply, Remember())),
    "closure": through_closure,
    "buffer": Buffered,
    "Subset": lambda: data.Subset(Buffered(), range(64)),
}


def threaded(dataset, workers):
    return unstall.DataLoader(dataset, 8, num_workers=workers, threads_per_worker=8)


@in_every_process
@pytest.mark.parametrize("name", DATASETS)
def test_each_thread_has_its_own_copy_of_what_loading_changes(name, workers):
    loader = threaded(DATASETS[name](), workers)
    assert values(loader) == values(loader) == list(range(64))


def test_so_it_has_of_a_transform_that_stores_only_now_and_then():
    assert values(threaded(Apply(64, Remember(first=20)), 2)) == list(range(64))


def test_in_the_main_process_that_gives_a_warning():
    with pytest.warns(UserWarning, match=r"changes dataset\.function\.stored, which the threads .* share"):
        list(threaded(Apply(128, Remember(first=20)), 0))


@in_every_process
def test_what_cannot_be_copied_turns_the_threads_off(workers):
    SHARED.stored = -1
    with pytest.warns(UserWarning, match=r"threads_per_worker is off: loading changes SHARED\.stored"):
        assert values(threaded(Apply(32, lambda index: SHARED(index)), workers)) == list(range(32))


class Guarded(data.Dataset):
    def __init__(self):
        self.lock = threading.Lock()
        self.calls = 0

    def __len__(self):
        return 64

    def __getitem__(self, _index):
        with self.lock:
            self.calls += 1
            return self.calls


def test_what_a_lock_guards_and_a_cache_stay_shared():
    assert sorted(values(threaded(Guarded(), 1))) == list(range(1, 65))
    cache = {}
    list(threaded(Apply(64, lambda index: cache.setdefault(index, index)), 0))
    assert len(cache) == 64


def test_an_edit_in_mid_epoch_reaches_the_main_process_threads():
    dataset = Apply(256, Remember())
    batches = iter(threaded(dataset, 0))
    next(batches)
    dataset.function = lambda _: -1
    assert values(batches)[-1] == -1
