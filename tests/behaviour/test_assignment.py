"""Which worker loads what. Where loading changes something, the batches are torch's, whenever that is found out."""

import codecs
import collections
import functools
import itertools
import mmap
import os
import random
import signal
import time
import types
import weakref
import zipfile

import numpy as np
import pytest
import torch
from torch.utils import data

import unstall

from toys import Apply, Diary, decisions, epoch, pid, slowly, starts, values

CALLS = 0


def jitter():
    time.sleep(random.SystemRandom().random() / 500)


def training(loader):
    """Steps must take time, or no workers would be forked ahead."""
    return (time.sleep(0.003) or batch for batch in loader)


class Holds(data.Dataset):
    """Sample i is ``step(self, i)``, which may change `held`."""

    def __init__(self, held, step, size=48):
        self.held = held
        self.step = step
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        jitter()
        return int(self.step(self, index))


def count(dataset, _index):
    dataset.held += 1
    return dataset.held


def count_in_attribute(dataset, _index):
    dataset.held.calls += 1
    return dataset.held.calls


def count_in_item(dataset, _index):
    dataset.held[0] += 1
    return dataset.held[0]


def count_in_last(dataset, _index):
    dataset.held[-1] += 1
    return dataset.held[-1]


def count_in_global(_dataset, _index):
    global CALLS
    CALLS += 1
    return CALLS


def count_in_class(dataset, _index):
    type(dataset.held).calls += 1
    return dataset.held.calls


def count_late(dataset, index):
    return count(dataset, index) if index > 30 or dataset.held else 0


def keep_recent(dataset, index):
    dataset.held.append(index)
    return sum(dataset.held)


def fill_cache(dataset, index):
    dataset.held[index] = index
    return sum(entry is not None for entry in dataset.held[:48])


def edit_record(dataset, index):
    dataset.held[index]["visits"] += 1
    return dataset.held[index]["visits"]


def edit_row(dataset, index):
    dataset.held[index] += 1
    return dataset.held[index, 0]


def counter():
    calls = 0

    def step(_dataset, _index):
        nonlocal calls
        calls += 1
        return calls

    return step


def cached():
    remember = functools.lru_cache(4)(lambda index: index)
    return lambda _dataset, index: remember(index) + remember.cache_info().misses


class Slotted:
    __slots__ = ("calls",)

    def __init__(self):
        self.calls = 0


class Counted:
    calls = 0


class Settings(dict):
    calls = 0


def count_late_in_attribute(dataset, index):
    return count_in_attribute(dataset, index) if index > 40 or dataset.held.calls else 0


def read_on(open_file, read):
    """A dataset that opens this file, and then reads the next piece of it for each sample."""

    def step(dataset, _index):
        dataset.held = dataset.held or open_file(__file__)
        return len(read(dataset.held))

    return Holds(None, step), {}, "position in a file"


def mapped(path):
    with open(path) as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def line_or_rewind(file):
    line = file.readline()
    if not line:
        file.seek(0)
    return line


def store_id(worker):
    data.get_worker_info().dataset.held = worker


def open_own_file(worker):
    data.get_worker_info().dataset.held = open([os, random, np][worker].__file__)  # noqa: SIM115


def read_own_file(dataset, _index):
    return len(dataset.held.name)


def set_variable(worker):
    os.environ["WORKER"] = str(worker)


# Each is a dataset, further arguments for the loader, and words that the report must have.
STATEFUL = {
    "counter": lambda: (Holds(0, count), {}, "changes dataset.held,"),
    "late counter": lambda: (Holds(0, count_late), {}, "changes dataset.held,"),
    "namespace": lambda: (Holds(types.SimpleNamespace(calls=0), count_in_attribute), {}, "dataset.held.calls"),
    "slot": lambda: (Holds(Slotted(), count_in_attribute), {}, "dataset.held.calls"),
    "class attribute": lambda: (Holds(Counted(), count_in_class), {}, "Counted.calls"),
    "global": lambda: (Holds(0, count_in_global), {}, "changes CALLS"),
    "closure": lambda: (Holds(0, counter()), {}, "changes calls"),
    "list": lambda: (Holds([0], count_in_item), {}, "changes dataset.held,"),
    "dict": lambda: (Holds({0: 0}, count_in_item), {}, "changes dataset.held,"),
    "array": lambda: (Holds(np.zeros(1), count_in_item), {}, "changes dataset.held,"),
    "tensor": lambda: (Holds(torch.zeros(9999), count_in_item), {}, "changes dataset.held,"),
    "deque": lambda: (Holds(collections.deque(maxlen=3), keep_recent), {}, "changes dataset.held,"),
    "lru_cache": lambda: (Holds(0, cached()), {}, "changes remember"),
    "long cache": lambda: (Holds([None] * 200_000, fill_cache), {}, "changes dataset.held,"),
    "records": lambda: (Holds([{"visits": 0} for _ in range(30_000)], edit_record), repeats(), "dataset.held,"),
    "rows": lambda: (Holds(np.zeros((48, 999)), edit_row), repeats(), "changes dataset.held,"),
    "long dict": lambda: (Holds(dict.fromkeys(range(-999, 1), 0), count_in_last), {}, "within the dataset"),
    "long array": lambda: (Holds(np.zeros(9999), count_in_last), {}, "within the dataset"),
    "dict's attribute": lambda: (Holds(Settings(), count_late_in_attribute), {"shuffle": False}, "dataset.held,"),
    "text in sequence": lambda: read_on(open, next),
    "rewound file": lambda: read_on(open, line_or_rewind),
    "nested file": lambda: read_on(lambda path: {"a": [open(path, "rb")]}, lambda held: held["a"][0].readline()),  # noqa: SIM115
    "wrapped file": lambda: read_on(lambda path: codecs.getreader("utf8")(open(path, "rb")), next),  # noqa: SIM115
    "mapped file": lambda: read_on(mapped, mmap.mmap.readline),
    "worker's file": lambda: (Holds(None, read_own_file), {"worker_init_fn": open_own_file}, "worker_init_fn"),
    "worker's variable": lambda: (Holds(0, lambda *_: os.environ["WORKER"]), {"worker_init_fn": set_variable}, "_fn"),
    "iterator": lambda: (Holds(itertools.count(), lambda dataset, _: next(dataset.held)), {}, "advance dataset.held"),
    "worker's id": lambda: (Holds(0, lambda *_: data.get_worker_info().id), {}, "reads the worker's id"),
    "worker_init_fn": lambda: (Holds(0, lambda dataset, _: dataset.held), {"worker_init_fn": store_id}, "_init_fn"),
    "collate_fn": lambda: (Holds(0, lambda *_: 0), {"collate_fn": Collator()}, "changes collate_fn.calls"),
    "Subset": lambda: (data.Subset(Holds(0, count), range(40)), {}, "dataset.dataset.held"),
}


def repeats():
    return {"sampler": data.WeightedRandomSampler([1] * 6, 48), "shuffle": False}


class Collator:
    calls = 0

    def __call__(self, _samples):
        self.calls += 1
        return torch.tensor([self.calls])


def history(make, name, **more):
    """Four epochs, of which the second is broken off, and the loader."""
    torch.manual_seed(0)
    dataset, options, _ = STATEFUL[name]()
    loader = make(dataset, **{"batch_size": 4, "shuffle": True, "num_workers": 3, **options, **more})
    return [epoch(itertools.islice(training(loader), steps)) for steps in (None, 2, None, None)], loader


@pytest.mark.many_cases
@pytest.mark.parametrize("persistent", [None, True, False])
@pytest.mark.parametrize("name", STATEFUL)
def test_batches_that_depend_on_their_worker_are_torchs(name, persistent):
    expected, _ = history(data.DataLoader, name, persistent_workers=bool(persistent))
    batches, loader = history(unstall.DataLoader, name, persistent_workers=persistent)
    assert batches == expected
    assert STATEFUL[name]()[2] in decisions(loader, "assignment")[-1]


@pytest.mark.parametrize("name", ["counter", "late counter"])
def test_so_they_are_on_every_system(system, name):
    assert history(unstall.DataLoader, name)[0] == history(data.DataLoader, name)[0]


@pytest.mark.slow
def test_so_they_are_with_spawn():
    spawned, _ = history(unstall.DataLoader, "counter", multiprocessing_context="spawn")
    assert spawned == history(data.DataLoader, "counter")[0]


def test_draws_between_epochs_that_spoil_the_prediction_leave_no_trace_in_the_workers():
    def counts(make):
        torch.manual_seed(0)
        loader = make(Holds(0, lambda dataset, index: 100 * count(dataset, index) + index), 4, True, num_workers=2)
        return [(values(training(loader)), torch.rand(draws))[0] for draws in (1, 2, 3, 3, 3, 3, 1)]

    assert counts(unstall.DataLoader) == counts(data.DataLoader)


def test_contents_that_the_slowest_first_batch_edits_are_known_before_any_batch_is_delivered():
    def load(dataset, index):
        time.sleep(0.5 * (index == 0))  # the other worker gets to the end of the epoch meanwhile
        dataset.held[-1] += index % 8 == 1
        return dataset.held[-1]

    def counts(make):
        return values(make(Holds(np.zeros(9999), load, 16), 4, num_workers=2))

    assert counts(unstall.DataLoader) == counts(data.DataLoader)


def test_two_iterators_each_keep_their_workers_state():
    def pairs(make):
        loader = make(Holds(0, count), 4, num_workers=2)
        first = iter(loader)
        head = [next(first).tolist() for _ in range(3)]
        return head, [(one.tolist(), other.tolist()) for one, other in zip(first, loader, strict=False)]

    assert pairs(unstall.DataLoader) == pairs(data.DataLoader)


def test_the_next_epoch_is_loaded_ahead_by_clean_workers(tmp_path):
    diary = Diary(tmp_path / "counts")
    loader = unstall.DataLoader(Holds(0, lambda *call: diary.write(count(*call)), 16), 4, num_workers=2)
    expected = [1, 2, 3, 4] * 2 + [5, 6, 7, 8] * 2
    for _ in range(2):
        assert values(time.sleep(0.3) or batch for batch in loader) == expected
    assert sorted(diary.settled()) == sorted(expected * 3)


def test_a_change_in_the_main_process_reaches_workers_that_were_forked_ahead():
    loader = unstall.DataLoader(dataset := Holds(0, count, 8), 4, num_workers=1)
    assert values(training(loader)) == values(training(loader)) == list(range(1, 9))
    dataset.held = 10
    assert values(loader) == list(range(11, 19))


@pytest.mark.parametrize("size", [30_000, 200_000])
def test_records_edited_out_of_sight_start_clean_each_epoch_and_batches_are_still_shared(size):
    def load(index):
        record = records[-1 - index]
        record["visits"] += 1
        return record["visits"], os.getpid()

    records = [{"visits": 0} for _ in range(size)]
    loader = unstall.DataLoader(Apply(96, slowly(load, 0.005)), 16, num_workers=2)
    batches = [batch for _ in range(3) for batch in training(loader)]
    assert torch.cat([visits for visits, _ in batches]).unique().tolist() == [1]
    assert max(len(pids.unique()) for _, pids in batches) == 2
    assert "records is too large" in decisions(loader, "assignment")[0]


def test_long_lists_of_constants_keep_the_workers():
    samples = [(f"{index}.jpg", index) for index in range(30_000)]
    loader = unstall.DataLoader(Apply(8, lambda index: samples[index][1]), 4, num_workers=2)
    assert [values(loader) for _ in range(3)] == [list(range(8))] * 3
    assert starts(loader) == 1


@pytest.mark.parametrize("is_alive", [True, False])
def test_a_weak_proxy_is_no_iterator(is_alive):
    target = Counted()
    loader = unstall.DataLoader(Holds(weakref.proxy(target), lambda _, index: index), 4, num_workers=2)
    if not is_alive:
        del target
    assert values(loader) == list(range(48))
    assert "any worker" in decisions(loader, "assignment")[0]


def test_assigning_an_equal_value_is_no_change():
    def load(dataset, index):
        dataset.held = (float(len(dataset)), str(len(dataset)))
        return index

    loader = unstall.DataLoader(Holds((48.0, "48"), load), 4, num_workers=2)
    assert values(loader) == values(loader) == list(range(48))
    assert starts(loader) == 1


@pytest.mark.parametrize("kind", ["seek", "pread", "archive"])
def test_a_file_that_is_read_by_position_is_no_change(tmp_path, kind):
    def by_seek(dataset, index):
        dataset.held = dataset.held or path.open("rb")
        dataset.held.seek(index)
        return dataset.held.read(1)[0]

    def by_pread(dataset, index):
        dataset.held = dataset.held or path.open("rb")
        return os.pread(dataset.held.fileno(), 1, index)[0]

    def from_archive(dataset, index):
        dataset.held = dataset.held or zipfile.ZipFile(tmp_path / "all.zip")
        return dataset.held.read("bytes")[index]

    path = tmp_path / "bytes"
    path.write_bytes(bytes(range(48)))
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(path, "bytes")
    step = {"seek": by_seek, "pread": by_pread, "archive": from_archive}[kind]
    loader = unstall.DataLoader(Holds(None, step), 4, num_workers=2)
    assert values(loader) == values(loader) == list(range(48))
    assert starts(loader) == 1


def test_loading_may_detach_a_file():
    def load(dataset, index):
        if index == 20:
            dataset.held.detach()
        return index

    with open(__file__) as file:
        assert values(unstall.DataLoader(Holds(file, load), 4, num_workers=2)) == list(range(48))


def test_what_an_older_iterators_workers_see_does_not_hide_the_edits_of_a_newer_ones():
    def load(dataset, index):
        record = dataset.held[-1 - index % 4]
        record["visits"] += len(dataset.held) > 4
        return record["visits"]

    def newest_epochs(make):
        loader = make(dataset := Holds([{"visits": 0} for _ in range(4)], load, 4), 4, num_workers=1)
        older = iter(loader)
        dataset.held = [{"visits": 0} for _ in range(30_000)]
        newer = iter(loader)
        return values(older), values(newer), values(loader), values(loader)

    assert newest_epochs(unstall.DataLoader) == newest_epochs(data.DataLoader)


# The other features, where loading changes the dataset


def test_a_dead_worker_is_replaced_and_takes_its_turns(tmp_path):
    def load(dataset, index):
        dataset.held = index
        if index == 21 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    loader = unstall.DataLoader(Holds(0, load), 4, num_workers=2)
    with pytest.warns(UserWarning, match="has been replaced"):
        assert [values(training(loader)) for _ in range(3)] == [list(range(48))] * 3


def test_bad_samples_are_skipped():
    loader = unstall.DataLoader(
        Holds(0, lambda dataset, index: count(dataset, index) // (index % 5)),
        4,
        num_workers=2,
        on_error="skip",
        max_errors=10,
    )
    with pytest.warns(UserWarning, match="index 0"):
        first, second = values(loader), values(loader)
    assert (len(first), first) == (38, second)


def test_auto_adds_workers():
    def load(dataset, index):
        dataset.held = index
        time.sleep(0.01)
        return index

    loader = unstall.DataLoader(Holds(0, load, 400), 4, num_workers="auto")
    assert values(loader) == values(loader) == list(range(400))
    assert loader.num_workers > 2


def test_a_resumed_epoch_has_the_right_samples_and_says_what_is_lost():
    def build():
        torch.manual_seed(0)
        dataset = Holds(0, lambda dataset, index: count(dataset, index) and 1000 * index + random.randrange(1000))
        return unstall.DataLoader(dataset, 4, True, num_workers=2)

    loader = build()
    batches = iter(loader)
    next(batches)
    resumed = build()
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match=r"changes dataset\.held, and a saved state does not hold that"):
        assert values(resumed) == values(batches)


# Generators that fill something once

GENERATORS = {
    "RandomState": (np.random.RandomState, lambda generator: generator.randint(1 << 30)),
    "Generator": (np.random.default_rng, lambda generator: generator.integers(1 << 30)),
    "Random": (random.Random, lambda generator: generator.randrange(1 << 30)),
    "torch": (torch.Generator().manual_seed, lambda generator: torch.randint(1 << 30, (), generator=generator)),
}


class Table(data.Dataset):
    """A sample is a number that is drawn once and kept, and another that is drawn each time."""

    def __init__(self, for_table, for_noise, draw, counts):
        self.for_table = for_table
        self.for_noise = for_noise
        self.draw = draw
        self.counts = counts
        self.calls = 0

    def __len__(self):
        return 24

    @functools.cached_property
    def table(self):
        return int(self.draw(self.for_table))

    def __getitem__(self, _index):
        self.calls += self.counts
        return self.table, int(self.draw(self.for_noise))


@pytest.mark.many_cases
@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize(("is_shared", "counts"), [(False, False), (False, True), (True, False)])
def test_what_is_drawn_once_is_torchs_and_other_draws_never_repeat(kind, batch_size, is_shared, counts):
    make, draw = GENERATORS[kind]
    expected = int(draw(make(42)))
    for_table = make(42)
    dataset = Table(for_table, for_table if is_shared else np.random.default_rng(1), draw, counts)
    if not is_shared:
        dataset.draw = lambda generator: draw(generator) if generator is for_table else generator.integers(1 << 30)
    loader = unstall.DataLoader(dataset, batch_size, True, num_workers=2)
    tables, noise = map(torch.cat, zip(*loader, *loader, *loader, strict=True))
    assert tables.unique().tolist() == [expected]
    assert len(noise.unique()) == 3 * 24


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_table_stays_torchs_though_its_generator_also_serves_a_dataset_that_keeps_changing(kind):
    make, draw = GENERATORS[kind]
    generator = make(42)
    loader = unstall.DataLoader(Table(generator, generator, draw, counts=True), 4, True, num_workers=2)
    tables, noise = map(torch.cat, zip(*loader, *loader, strict=True))
    assert tables.unique().tolist() == [int(draw(make(42)))]
    assert len(noise.unique()) == 2 * 24 - 3  # the first sample of each of the four workers has torch's draws


class LazyTable:
    """A transform that fills its table at its first call."""

    table = None

    def __init__(self, generator):
        self.generator = generator

    def __call__(self, _index):
        if self.table is None:
            self.table = self.generator.randrange(1 << 30)
        time.sleep(0.002)
        return self.table, self.generator.randrange(1 << 30)


def test_threads_share_torchs_table():
    loader = unstall.DataLoader(Apply(64, LazyTable(random.Random(42))), 8, True, num_workers=2, threads_per_worker=4)
    tables, noise = map(torch.cat, zip(*loader, *loader, strict=True))
    assert tables.unique().tolist() == [random.Random(42).randrange(1 << 30)]
    assert len(noise.unique()) == 2 * 64


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("has_cache", [False, True])
def test_a_table_that_is_first_needed_late_is_torchs_in_each_part(has_cache, threads):
    class Part(data.Dataset):
        table = None

        def __init__(self, seed):
            self.generator = random.Random(seed)

        def __len__(self):
            return 8

        def __getitem__(self, _index):
            if self.table is None:
                self.table = self.generator.randrange(1 << 30)
            return self.table

    class Backwards(data.Sampler):
        def __iter__(self):
            return iter([*range(47, -1, -1), *range(95, 47, -1)])

    def tables(make, **options):
        first = Holds({}, lambda dataset, index: dataset.held.setdefault(index, 0) if has_cache else 0)
        loader = make(
            data.ConcatDataset([first, *map(Part, range(6))]), 4, sampler=Backwards(), num_workers=2, **options
        )
        return values(loader) + values(loader)

    assert tables(unstall.DataLoader, threads_per_worker=threads) == tables(data.DataLoader)


@pytest.mark.parametrize("is_table_first", [False, True])
def test_two_parts_of_one_class_may_use_their_generators_differently(is_table_first):
    class Part(data.Dataset):
        def __init__(self, keeps):
            self.keeps = keeps
            self.generator = random.Random(int(keeps))
            self.drawn = None

        def __len__(self):
            return 24

        def __getitem__(self, _index):
            if self.drawn is None or not self.keeps:
                self.drawn = self.generator.randrange(1 << 30)
            return self.keeps, self.drawn

    class Backwards(data.Sampler):
        def __iter__(self):
            return iter(range(47, -1, -1))

    parts = data.ConcatDataset([Part(is_table_first), Part(not is_table_first)])
    loader = unstall.DataLoader(parts, 4, sampler=Backwards(), num_workers=2)
    keeps, drawn = map(torch.cat, zip(*loader, *loader, strict=True))
    assert drawn[keeps].unique().tolist() == [random.Random(1).randrange(1 << 30)]
    assert len(drawn[~keeps].unique()) == 48


def test_a_second_table_from_the_same_generator_is_torchs():
    def load(dataset, index):
        name = "first" if index < 40 else "second"
        if not hasattr(dataset, name):
            setattr(dataset, name, dataset.held.randrange(1 << 30))
        return getattr(dataset, name)

    def tables(make):
        loader = make(Holds(random.Random(42), load), 4, sampler=data.SubsetRandomSampler(range(48)), num_workers=2)
        torch.manual_seed(0)
        return values(loader) + values(loader)

    assert tables(unstall.DataLoader) == tables(data.DataLoader)


def test_a_table_that_collate_fn_draws_is_torchs():
    table = LazyTable(random.Random(42))
    loader = unstall.DataLoader(Apply(24), 4, True, num_workers=2, collate_fn=table)
    assert {drawn for drawn, _ in (*loader, *loader)} == {random.Random(42).randrange(1 << 30)}


def test_something_that_is_set_once_without_a_draw_leaves_every_sample_its_own_seed():
    def load(dataset, index):
        if not dataset.held:
            dataset.name = "opened"
        return count(dataset, index) and generator.integers(1 << 40)

    generator = np.random.default_rng(0)
    loader = unstall.DataLoader(Holds(0, load), 4, True, num_workers=2)
    assert len({*values(loader), *values(loader)}) == 2 * 48


def test_a_stored_generator_never_repeats_where_loading_keeps_changing_the_dataset():
    generator = np.random.default_rng(0)
    dataset = Holds(0, lambda dataset, index: count(dataset, index) and generator.integers(1 << 40))
    loader = unstall.DataLoader(dataset, 4, True, num_workers=2)
    assert len({*values(loader), *values(loader), *values(loader)}) == 3 * 48


# Caches that no check can see


def test_batches_stay_whole_where_each_part_would_read_the_same_chunk(tmp_path):
    def load(index):
        if os.environ.get("CHUNK") != str(index // 16):  # a worker does not see this change
            os.environ["CHUNK"] = str(index // 16)
            chunk.read_bytes()
        time.sleep(0.002)
        return os.getpid()

    chunk = tmp_path / "chunk"
    chunk.write_bytes(bytes(1 << 20))
    loader = unstall.DataLoader(Apply(16 * 40, load), 16, num_workers=4)
    assert {len(batch.unique()) for batch in loader} == {1}
    assert decisions(loader, "whole-batches") == ["each part of a batch would repeat the work of its first sample"]


def test_so_they_do_where_each_part_would_wait_for_the_same_chunk(monkeypatch):
    def load(index):
        if os.environ.get("CHUNK") != str(index // 16):
            os.environ["CHUNK"] = str(index // 16)
            time.sleep(0.1)
        time.sleep(0.001)
        return os.getpid()

    monkeypatch.undo()  # the time counts here
    assert {len(batch.unique()) for batch in unstall.DataLoader(Apply(16 * 12, load), 16, num_workers=2)} == {1}


def test_the_first_batches_are_whole_and_in_turn():
    batches = list(unstall.DataLoader(Apply(48, slowly(pid)), 16, num_workers=3))
    assert len({batch.unique().item() for batch in batches}) == 3
