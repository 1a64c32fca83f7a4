import collections
import concurrent.futures
import copy
import gc
import hashlib
import io
import os
import pickle
import random
import signal
import sys
import threading
import time

import cloudpickle
import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils import data

import unstall
from unstall._datasets import changes
from unstall._errors import UsageError

from toys import Apply, Diary, Shards, draws, epoch, plain, slowly, starts, values

LOADERS = pytest.mark.parametrize("make", [unstall.DataLoader, data.DataLoader], ids=["unstall", "torch"])


class Counted(data.Dataset):
    """Keeps a count and a memo of its own, and opens a file at the first load."""

    classes = ("cat", "dog")

    def __init__(self, size=12):
        self.labels, self.scale, self.table = list(range(size)), 1, torch.zeros(size, dtype=torch.int64)
        self.loads, self.memo, self.file = 0, {}, None

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        self.loads += 1
        self.file = self.file or io.BytesIO()
        self.memo[index] = True
        return self.labels[index] * self.scale + int(self.table[index])


def jitter(sample):
    return sample + (torch.rand(()).item() + random.random() + np.random.rand()) / 4


@LOADERS
def test_each_sample_is_loaded_once_and_transformed_each_time(make, system, tmp_path):
    diary = Diary(tmp_path / "loads")
    loader = make(unstall.cache(Apply(24, slowly(diary.write)), jitter), 4, True, num_workers=3)
    epochs = [sorted(values(loader)) for _ in range(3)]
    assert [list(map(int, one)) for one in epochs] == [list(range(24))] * 3
    assert len({value for one in epochs for value in one}) == 72
    assert sorted(diary.read()) == list(range(24))


def test_workers_stay_and_load_ahead_as_the_cache_fills():
    with unstall.DataLoader(unstall.cache(Apply(8)), 4, num_workers=2) as loader:
        assert [values(loader) for _ in range(3)] == [list(range(8))] * 3
        assert starts(loader) == 1
    found = unstall._inspect.fingerprint.fingerprint_main([loader.dataset], 0.1)
    assert (found.has_shared_memory, found.unverifiable_reason) == (False, None)


def test_a_generator_on_the_transform_is_seeded_for_each_sample():
    def run(workers):
        torch.manual_seed(0)
        rng = np.random.default_rng(0)
        return values(
            unstall.DataLoader(unstall.cache(Apply(16), lambda _: rng.random()), 4, True, num_workers=workers)
        )

    assert run(1) == run(3)
    assert len(set(run(3))) == 16


def test_samples_are_the_same_copies_on_a_miss_and_on_a_hit():
    point = collections.namedtuple("Local", "x y")
    grid = torch.arange(24.0).view(2, 3, 4)
    samples = [
        {"image": grid.permute(2, 0, 1), "boxes": [np.arange(4, dtype=">i2")], "name": "é", "none": None},
        point(grid[0].bfloat16(), np.float32(2)),
        (torch.eye(2).to_sparse(), torch.empty(0, 4), np.array(["a", 1], object), np.array(3)),
        None,
    ]
    cached = unstall.cache(samples)
    for _ in range(2):
        assert plain(list(cached)) == plain(samples)
        assert (type(cached[1]), cached[0]["image"].stride()) == (point, samples[0]["image"].stride())
        cached[0]["image"].zero_(), cached[0]["boxes"][0].fill(0)
    assert grid.sum() == 276


@pytest.mark.parametrize(
    ("mode", "kind"),
    [*((mode, "PNG") for mode in ("1", "L", "P", "RGBA", "I;16")), ("CMYK", "JPEG"), ("P", "GIF"), ("F", "TIFF")],
)
def test_images_keep_their_mode_palette_and_notes(mode, kind):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 7, 4), np.uint8))
    made, file = noise.quantize(9) if mode == "P" else noise.convert("L" if mode == "I;16" else mode), io.BytesIO()
    made.convert(mode).save(file, kind)

    def load(index):
        return Image.open(io.BytesIO(file.getvalue())) if index else made

    def facts(image):
        pixels = image.convert("RGBA").tobytes(), image.tobytes()
        return pixels, image.mode, image.size, image.getpalette(), image.info, image.format

    cached = unstall.cache(Apply(2, load))
    assert [facts(cached[index]) for index in (0, 1, 0, 1)] == [facts(load(index)) for index in (0, 1, 0, 1)]


def test_it_stands_in_for_the_dataset():
    class Batched(Counted):
        def __getitems__(self, indices):
            raise AssertionError

    cached = unstall.cache(dataset := Batched(), str)
    assert (len(cached), cached.classes, cached.labels) == (12, ("cat", "dog"), dataset.labels)
    assert epoch(data.DataLoader(data.Subset(cached, [3, 1]), 2)) == [("list", ["3", "1"])]
    twin = copy.copy(cached)
    twin.transform = float
    assert (twin[3], cached[3], dataset.loads) == (3.0, "3", 2)
    with pytest.raises(IndexError):
        cached[12]


def test_other_indices_are_cached_too():
    loads = []
    cached = unstall.cache(Apply(3, lambda index: loads.append(index) or index))
    keys = [-1, 2, 10**30, "2", (2, 64), (2, "64"), *map(str, range(100, 400))]
    assert [cached[key] for key in keys * 2] == keys * 2
    assert (cached[np.int64(2)], cached[torch.tensor(2)], loads) == (2, 2, keys)
    with pytest.warns(UserWarning, match="anew each time"):
        assert cached[1:] == slice(1, None)


def test_an_index_that_carries_more_than_its_value_is_not_cached():
    small, large = map(type("Sized", (int,), {}), (1, 1))
    small.size, large.size = 32, 64
    cached = unstall.cache(Apply(3, lambda index: index.size))
    with pytest.warns(UserWarning, match="anew each time"):
        assert [cached[small], cached[large]] == [32, 64]


def test_an_unpicklable_sample_is_passed_on_with_a_warning():
    cached = unstall.cache(Apply(2, lambda index: lambda: index))
    with pytest.warns(UserWarning, match="index 0 cannot be pickled"):
        assert [cached[0](), cached[1](), cached[0]()] == [0, 1, 0]


def test_a_full_cache_keeps_what_it_has():
    loads = []
    cached = unstall.cache(Apply(10, lambda index: loads.append(index) or bytes([index]) * 10_000), max_bytes=45_000)
    assert [cached[index][0] for index in [*range(10), *range(9, -1, -1)]] == [*range(10), *range(9, -1, -1)]
    assert loads[10:] == [9, 8, 7, 6, 5, 4]


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"dataset": Shards(1)}, TypeError, "map-style"),
        ({"dataset": iter([])}, TypeError, "map-style"),
        ({"transform": 3}, TypeError, "callable"),
        ({"max_bytes": "4G"}, TypeError, "max_bytes"),
        ({"max_bytes": -1}, ValueError, "max_bytes"),
        ({"max_bytes": float("nan")}, ValueError, "max_bytes"),
        ({"directory": "."}, ValueError, "needs key="),
        ({"directory": ".", "key": 1}, TypeError, "key"),
        ({"directory": __file__, "key": "a"}, FileExistsError, "test_cache"),
    ],
)
def test_bad_arguments_are_named(arguments, error, text):
    with pytest.raises(error, match=text):
        unstall.cache(**{"dataset": [1], **arguments})


class Draws(data.Dataset):
    def __init__(self, generator, draw):
        self.parts = {"generator": generator}
        self.draw = draw

    def __getitem__(self, index):
        self.draw(self.parts["generator"])
        return index


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (None, lambda _: torch.rand(1)),
        (None, lambda _: random.random()),
        (None, lambda _: np.random.randint(2)),
        (torch.Generator(), lambda generator: torch.rand(1, generator=generator)),
        (random.Random(), random.Random.random),
        (np.random.RandomState(), lambda generator: generator.normal()),
        (np.random.default_rng(), lambda generator: generator.integers(2)),
    ],
)
def test_a_dataset_that_draws_is_refused(generator, draw):
    cached = unstall.cache(Draws(generator, draw))
    with pytest.raises(UsageError, match=r"index \d+ drew random numbers.*transform="):
        [cached[index] for index in range(20)]


@pytest.mark.parametrize("workers", [0, 2])
def test_draws_that_the_user_vouches_for_are_allowed(workers, tmp_path):
    diary = Diary(tmp_path / "loads")
    cached = unstall.cache(Apply(8, lambda index: diary.write(index + int(random.random()))), deterministic=True)
    loader = unstall.DataLoader(cached, 2, num_workers=workers)
    assert values(loader) == values(loader) == sorted(diary.settled()) == list(range(8))


def test_such_draws_do_not_move_the_augmentation_on_a_miss():
    cached = unstall.cache(Apply(1, lambda _: int(random.random())), jitter, deterministic=True)
    results = []
    for _ in range(2):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        results.append(cached[0])
    assert results[0] == results[1]


def test_a_generator_made_at_the_first_load_is_found():
    class Lazy(data.Dataset):
        def __getitem__(self, index):
            return vars(self).setdefault("rng", np.random.default_rng()).random()

    with pytest.raises(UsageError, match="transform="):
        unstall.cache(Lazy())[0]


def test_the_check_moves_no_generator():
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist(), rng.getstate()

    rng = random.Random()
    before = states()
    assert unstall.cache(Draws(rng, id))[1] == 1
    assert states() == before


def in_threads(cached, indices):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        return list(pool.map(cached.__getitem__, indices))


def test_other_threads_draws_are_not_held_against_the_dataset(system, tmp_path):
    diary = Diary(tmp_path / "loads")
    cached, indices = unstall.cache(Apply(200, slowly(diary.write)), jitter), sorted([*range(200)] * 3)
    assert list(map(int, in_threads(cached, indices))) == indices
    assert 200 <= len(diary.read()) <= 225


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loaders_threads_share_the_cache(workers, tmp_path):
    diary = Diary(tmp_path / "loads")
    cached = unstall.cache(Apply(200, slowly(diary.write)), jitter)
    with unstall.DataLoader(cached, 20, True, num_workers=workers, threads_per_worker=4) as loader:
        assert [sorted(map(int, values(loader))) for _ in range(3)] == [list(range(200))] * 3
    assert len(diary.read()) <= 230


@pytest.mark.parametrize(("workers", "threads"), [(0, 1), (1, 1), (1, 4)])
def test_the_refusal_is_not_skipped_as_a_bad_sample(workers, threads):
    cached = unstall.cache(Apply(40, draws))
    options = {"num_workers": workers, "threads_per_worker": threads, "on_error": "skip", "max_errors": 100}
    with unstall.DataLoader(cached, 8, **options) as loader, pytest.raises(UsageError, match="transform="):
        next(iter(loader))


def test_a_coin_toss_is_caught_among_threads(system):
    cached = unstall.cache(Apply(400, slowly(lambda index: (index, random.random() < 0.5))), lambda _: jitter(0))
    with pytest.raises(UsageError, match="transform="):
        in_threads(cached, range(400))
    with pytest.raises(UsageError, match="transform="):
        cached[399]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_an_idle_thread_does_not_blunt_the_check():
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        test_a_dataset_that_draws_is_refused(None, lambda _: random.random())
    finally:
        done.set()


EDITS = {
    "scale": lambda cached: setattr(cached, "scale", 2),
    "labels": lambda cached: cached.dataset.labels.reverse(),
    "table": lambda cached: cached.table.add_(5),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("field", EDITS)
@pytest.mark.parametrize("workers", [0, 2])
@LOADERS
def test_a_change_to_the_dataset_drops_the_samples(make, workers, field):
    dataset = Counted()
    loader = make(cached := unstall.cache(dataset), 4, num_workers=workers)
    assert values(loader) == values(loader) == list(range(12))
    EDITS[field](cached)
    with pytest.warns(UserWarning, match=f"dataset.{field} has changed"):
        assert values(loader) == values(loader) == list(copy.deepcopy(dataset))


@LOADERS
def test_a_new_transform_or_dataset_takes_effect(make, tmp_path):
    diary = Diary(tmp_path / "loads")
    loader = make(cached := unstall.cache(Apply(4, diary.write)), 2, num_workers=1)
    assert values(loader) == [0, 1, 2, 3]
    cached.transform = lambda sample: -sample
    assert (values(loader), len(diary.read())) == ([0, -1, -2, -3], 4)
    cached.dataset = [5, 6]
    assert values(loader) == [-5, -6]


@pytest.mark.parametrize("read", [list, lambda cached: in_threads(cached, range(len(cached)))])
def test_what_loading_changes_is_no_change(read):
    cached = unstall.cache(dataset := Counted(100))
    assert read(cached) == list(range(100))
    dataset.loads = 0
    dataset.table.share_memory_()
    assert [cached[index] for index in range(100)] == list(range(100))
    assert dataset.loads == 0


def test_a_change_to_a_dataset_that_is_expensive_to_check_shows_at_the_next_epoch():
    dataset = Counted(100)
    dataset.ballast = [str(number) for number in range(300_000)]
    cached = unstall.cache(dataset)
    assert [cached[index] for index in range(100)] == list(range(100))
    dataset.labels[7] = 8
    with pytest.warns(UserWarning, match="labels"):
        assert cached[7] == 8
    dataset.scale = 3
    with pytest.warns(UserWarning, match="scale"):
        assert cached[9] == 27


@LOADERS
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_each_start_of_workers_looks_once_however_soon_it_follows_the_last(make, monkeypatch, tmp_path):
    diary, check = Diary(tmp_path / "looks"), changes.DatasetMonitor.check
    monkeypatch.setattr(changes.DatasetMonitor, "check", lambda *arguments: (diary.write(0), check(*arguments))[1])
    monkeypatch.setattr(changes, "monotonic", lambda: 0.0)
    monkeypatch.setattr(changes, "_CHEAP_SECONDS", 0.0)
    gc.collect()
    loader = make(unstall.cache(labels := [0]), num_workers=2, persistent_workers=False)
    assert (values(loader), diary.read()) == ([0], [0])
    labels[0] = 1
    with pytest.warns(UserWarning, match="has changed"):
        assert values(loader) == [1]


def test_an_assignment_is_a_change_unless_the_value_is_surely_the_same(monkeypatch):
    monkeypatch.setattr(changes, "_BUDGET_SECONDS", 0.005)
    dataset = Counted()
    dataset.opaque, dataset.long = hashlib.sha1(b"old"), [0] * 200_000
    cached = unstall.cache(dataset)
    for name, value in {"opaque": hashlib.sha1(b"new"), "long": [0] * 199_999 + [1]}.items():
        assert cached[1] == 1
        setattr(dataset, name, value)
        with pytest.warns(UserWarning, match=f"dataset.{name} has changed"):
            assert cached[1] == 1
    dataset.labels = dataset.labels.copy()
    assert (cached[1], dataset.loads) == (1, 3)


def test_a_change_after_a_peek_is_seen():
    cached = unstall.cache(dataset := Counted())
    assert (list(cached), cached[5]) == (list(range(12)), 5)
    dataset.labels[0] = 50
    with pytest.warns(UserWarning, match="labels"):
        assert cached[0] == 50


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda cached: pickle.loads(pickle.dumps(cached))])
def test_a_copy_goes_its_own_way(clone):
    cached = unstall.cache(Counted(), str)
    assert cached[2] == "2"
    other = clone(cached)
    other.scale = 5
    assert (other[2], other[3], cached[2], cached[3]) == ("10", "15", "2", "3")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_workers_that_each_unpickle_a_copy_share_one_cache(tmp_path):
    diary, copies = Diary(tmp_path / "loads"), []
    sent = cloudpickle.dumps(unstall.cache(Apply(4, diary.write)))

    def load(index):
        copies[:] = copies or [pickle.loads(sent)]
        return copies[0][index % 4]

    loader = data.DataLoader(Apply(24, load), 4, num_workers=3, persistent_workers=True)
    assert values(loader) == [0, 1, 2, 3] * 6
    assert len(diary.read()) == 4


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_writer_that_is_killed_holds_nobody_up(system, monkeypatch):
    cached = unstall.cache(Apply(4, lambda index: bytes([index]) * 1000))
    for index in range(3):  # before the count of bytes, the sample and the entry are complete
        if not (child := os.fork()):
            write, calls = os.pwrite, iter(range(3))

            def dies(descriptor, data, offset, write=write, calls=calls, index=index):
                if next(calls) == index:
                    write(descriptor, data[: len(data) * 3 // 4], offset)
                    os.kill(os.getpid(), signal.SIGKILL)
                return write(descriptor, data, offset)

            monkeypatch.setattr(os, "pwrite", dies)
            try:
                cached[index]
            finally:
                os._exit(0)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
    monkeypatch.setattr(time, "sleep", None)
    assert [cached[index] for index in [0, 1, 2] * 2] == [bytes([index]) * 1000 for index in [0, 1, 2] * 2]


@pytest.mark.skipif(sys.platform == "win32", reason="counts descriptors")
def test_dropping_the_cache_frees_its_memory(system):
    gc.collect()
    before = psutil.Process().num_fds()
    cached = unstall.cache(Counted())
    assert (cached[1], psutil.Process().num_fds()) == (1, before + 1)
    del cached
    assert psutil.Process().num_fds() == before
