"""With ``threads_per_worker``, no sample gets a value that was stored for another."""

import concurrent.futures
import functools
import io
import itertools
import mmap
import multiprocessing
import os
import random
import sqlite3
import threading
import time
import warnings
from random import seed as reseed

import numpy as np
import pytest
import torch
from torch.utils import data

import unstall
from unstall._worker.fetching import attribute_lock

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
def test_the_threads_of_a_worker_take_turns_with_an_attribute_that_loading_overwrites(name):
    loader = threaded(ATTRIBUTES[name](), 2)
    assert values(loader) == values(loader) == list(range(64))


def test_they_still_wait_side_by_side_before_they_use_it():
    def load(dataset, index):
        if index >= 8:
            dataset.together.wait(10)
        return dataset.crop(index)

    dataset = Holds(load, crop=Remember(), together=threading.Barrier(8))
    assert values(threaded(dataset, 1, persistent_workers=False)) == list(range(64))


def test_a_transforms_own_threads_see_what_it_has_stored():
    class Helped:
        def __call__(self, index):
            self.stored = index
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                return pool.submit(lambda: self.stored).result()

    assert values(threaded(Apply(64, Helped()), 2)) == list(range(64))


def test_a_transform_sets_itself_up_once():
    class Lazy:
        def __init__(self):
            self.is_ready = False
            self.steps = []

        def __call__(self, index):
            if not self.is_ready:
                self.steps.append(1)
                self.is_ready = True
            time.sleep(0.002)
            return index * len(self.steps)

    assert values(threaded(Apply(64, Lazy()), 2)) == list(range(64))


@pytest.mark.parametrize("make_lock", [threading.Lock, threading.Semaphore, multiprocessing.Lock])
def test_an_attribute_keeps_describing_a_decoder_that_a_global_lock_guards(make_lock):
    lock = make_lock()

    def load(dataset, index):
        with lock:
            if dataset.current != index % 11:  # the first samples all differ, whichever threads get them
                os.environ["VIDEO"] = str(index % 11)  # state that no check can see
                dataset.current = index % 11
            time.sleep(0.001)
            return os.environ["VIDEO"]

    assert values(threaded(Holds(load, current=None), 1)) == [index % 11 for index in range(64)]


def test_threads_that_wait_for_each_others_locks_go_on_with_a_warning(monkeypatch):
    monkeypatch.setattr(attribute_lock, "_MAX_HOLD_SECONDS", 0.2)

    def load(dataset, index):
        for _ in range(2):
            with semaphore:
                dataset.latest = index
            time.sleep(0.005)
        return index

    semaphore = threading.Semaphore()
    with pytest.warns(UserWarning, match=r"changes dataset\.latest.*one sample at a time"):
        assert values(threaded(Holds(load), 1)) == list(range(64))


def test_replacing_an_attribute_that_other_calls_have_read_gives_a_warning():
    class Videos:
        current = None

        def __call__(self, index):
            if self.current != index // 12:
                self.current = index // 12
            time.sleep(0.05)
            return self.current

    with pytest.warns(UserWarning, match=r"changes dataset\.function\.current.*may have got another's value"):
        list(threaded(Apply(24, Videos()), 1))


@in_every_process
@pytest.mark.parametrize("library", ["torch", "numpy", "random", "alias"])
def test_a_sample_that_seeds_a_global_generator_loads_alone(library, workers):
    def seeded_by_torch(index):
        torch.manual_seed(index)
        time.sleep(0.002)
        return torch.rand(()).item()

    def seeded_by_numpy(index):
        np.random.seed(index)
        time.sleep(0.002)
        return np.random.random()

    def seeded_by_random(index):
        random.seed(index)
        time.sleep(0.002)
        return random.random()

    def seeded_by_alias(index):
        reseed(index)
        time.sleep(0.002)
        return random.random()

    load = locals()[f"seeded_by_{library}"]
    with pytest.warns(UserWarning, match=f"seeded_by_{library} seeds a generator"):
        assert values(threaded(Apply(32, load), workers)) == list(map(load, range(32)))


@in_every_process
def test_so_it_does_if_the_first_samples_leave_that_transform_out(workers):
    class Seeded:
        def __call__(self, index):
            random.seed(index)
            time.sleep(0.002)
            return random.randrange(1000)

    dataset = Holds(lambda dataset, index: dataset.transform(index) if index > 20 else 0, transform=Seeded())
    with pytest.warns(UserWarning, match="Seeded.__call__ seeds a generator"):
        assert values(threaded(dataset, workers)) == [dataset[index] for index in range(64)]


def test_writing_to_an_objects_dict_is_seen_though_its_methods_assign_to_that_attribute():
    class Updated(Remember):
        def reset(self):
            self.stored = None

        def __call__(self, index):
            vars(self).update(stored=index)
            time.sleep(0.005)
            return self.stored

    with pytest.warns(UserWarning, match=r"is off from here on: loading overwrites dataset\.function\.stored"):
        assert values(threaded(Apply(64, Updated()), 1)) == list(range(64))


def test_an_entry_that_is_overwritten_only_later_gives_a_warning_within_a_few_batches():
    dataset = Holds(lambda dataset, index: through_item(dataset, index) if index > 8 else index, buffer={})
    with pytest.warns(UserWarning, match=r"changes dataset\.buffer.*may have got another's value"):
        list(unstall.DataLoader(dataset, 16, sampler=range(192), threads_per_worker=16))


@in_every_process
def test_several_threads_may_fill_one_entry_of_a_cache(workers):
    def load(dataset, index):
        if index // 8 not in dataset.cache:
            time.sleep(0.004 * (index % 8))
            dataset.cache[index // 8] = np.array(index // 8)
        return dataset.cache[index // 8]

    loader = unstall.DataLoader(Holds(load, cache={}), 2, num_workers=workers, threads_per_worker=4)
    assert values(loader) == [index // 8 for index in range(64)]


@pytest.mark.parametrize("name", ["dataset", "outside the lock"])
def test_without_workers_the_threads_then_load_one_at_a_time(name):
    dataset = ATTRIBUTES[name]()
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"is off from here on: loading overwrites dataset\.latest.*num_workers"):
            assert values(threaded(dataset, 0)) == list(range(64))


@in_every_process
@pytest.mark.parametrize(
    "buffer",
    [
        dict,
        lambda: [0],
        lambda: np.zeros(9999),
        lambda: np.zeros(64),
        lambda: torch.zeros(9),
        lambda: bytearray(1),
        lambda: np.zeros(3 << 20),
    ],
)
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


class Cached(data.Dataset):
    @functools.cached_property
    def file(self):
        return io.BytesIO(bytes(64))

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.file.seek(index)


def opened_in_a_later_sample(dataset, index):
    if index < 16:
        return index
    dataset.file = dataset.file or mmap.mmap(-1, 64)
    dataset.file.seek(index)
    return index


def cursor_holder():
    cursor = sqlite3.connect(":memory:", check_same_thread=False).cursor()
    return Holds(lambda dataset, index: index or dataset.cursor.execute("select 0").fetchone()[0], cursor=cursor)


@in_every_process
@pytest.mark.parametrize("make", [Cached, lambda: Holds(opened_in_a_later_sample, file=None), cursor_holder])
def test_so_does_any_other_handle_that_has_a_position(make, workers):
    with pytest.warns(UserWarning, match="the threads share"):
        list(threaded(make(), workers))


class SeedsLate(data.Dataset):
    """Seeds a generator twice for one sample, in a method that the first samples do not call."""

    def __init__(self, has_own):
        self.rng = random.Random()
        self.draw = self.draw_own if has_own else self.draw_global

    def __len__(self):
        return 64

    def draw_global(self, index):
        random.seed(index)
        time.sleep(0.002)
        return random.random()

    def draw_own(self, index):
        self.rng.seed(index)
        time.sleep(0.002)
        return self.rng.random()

    def __getitem__(self, index):
        return int(index < 16 or self.draw(index) == self.draw(index))


@in_every_process
@pytest.mark.parametrize("has_own", [False, True])
def test_seeding_is_found_in_any_method_that_loading_may_call(has_own, workers):
    with pytest.warns(UserWarning, match=r"SeedsLate\.draw_\w+ seeds a generator"):
        assert values(threaded(SeedsLate(has_own), workers, shuffle=True)) == [1] * 64


def test_seeding_in_a_method_that_loading_never_calls_leaves_the_threads_on():
    class Seeded(Holds):
        def set_epoch(self, epoch):
            random.seed(epoch)

    assert values(threaded(Seeded(lambda _, index: index), 1)) == list(range(64))


@in_every_process
def test_a_buffer_that_is_overwritten_only_later_gives_a_warning(workers):
    dataset = Holds(lambda dataset, index: through_item(dataset, index) if index > 16 else 0, buffer=np.zeros(9999))
    with pytest.warns(UserWarning, match=r"changes dataset\.buffer.*may have got another's value"):
        list(threaded(dataset, workers, sampler=range(128)))


@in_every_process
def test_a_lock_excuses_a_buffer_only_if_it_is_held_for_the_write(workers):
    def inside(dataset, index):
        with dataset.lock:
            return through_item(dataset, index)

    def outside(dataset, index):
        with dataset.lock:
            pass
        return through_item(dataset, index)

    parts = {"buffer": np.zeros(9999), "lock": threading.Lock()}
    assert values(threaded(Holds(inside, **parts), workers)) == list(range(64))
    with pytest.warns(UserWarning, match=r"loading overwrites dataset\.buffer"):
        assert values(threaded(Holds(outside, **parts), workers)) == list(range(64))


def test_only_one_call_fills_an_attribute_that_is_first_needed_late():
    class Opens:
        handle = None

        def __call__(self, index):
            if index >= 16 and self.handle is None:
                time.sleep(0.02)
                self.handle = next(counter)
            return self.handle if index >= 16 else 0

    counter = itertools.count()
    assert values(threaded(Apply(64, Opens()), 1)) == [0] * 64


def test_what_a_helper_thread_overwrites_is_seen():
    def load(dataset, index):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(dataset.crop, index).result()

    with pytest.warns(UserWarning, match=r"loading overwrites dataset\.crop\.stored"):
        assert values(threaded(Holds(load, crop=Remember()), 1)) == list(range(64))


def test_a_lock_that_is_borrowed_is_kept_once_an_attribute_needs_it():
    lock = attribute_lock.AttributeLock()
    attribute = attribute_lock.LockedAttribute(lock, str)
    with lock.borrowed(attribute):
        pass
    with lock.borrowed(attribute):
        attribute.before_write(is_replacing=False)
    with lock.borrowed(attribute):
        pass
    assert lock.turns == 2
