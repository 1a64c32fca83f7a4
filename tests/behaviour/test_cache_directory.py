import multiprocessing
import os
import pickle
import shutil
import signal
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data

import unstall

import paths
from toys import Apply, Diary, plain

SAVED = paths.SAVED / "cache-1"
needs_fork = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")


def row(index):
    return [index] * 2000


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new" / "cache"


@pytest.fixture
def one_run(tmp_path, folder):
    """Reads two epochs through a new cache, checks them, and returns the indices that were loaded."""

    def read(size=6, key="rows", **options):
        diary = Diary(tmp_path / f"loads-{os.getpid()}")
        cached = unstall.cache(Apply(size, lambda index: row(diary.write(index))), directory=folder, key=key, **options)
        assert [cached[index] for index in [*range(size)] * 2] == [row(index) for index in range(size)] * 2
        return diary.read()

    return read


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("max_bytes", [None, 0, 10_000])
def test_a_later_run_loads_nothing(one_run, max_bytes):
    assert (one_run(max_bytes=max_bytes), one_run(max_bytes=max_bytes)) == (list(range(6)), [])


def test_another_key_or_length_has_its_own_samples(one_run, folder):
    runs = [{}, {"size": 5}, {"key": "ROWS"}, {"key": "../../rows"}, {"key": "é" * 300}]
    assert [len(one_run(**options)) for options in runs * 2] == [6, 5, 6, 6, 6] + [0] * 5
    assert (len(files(folder)), os.listdir(folder.parent)) == (29, ["cache"])


@pytest.mark.parametrize("wrap", [lambda part: part, lambda part: data.ConcatDataset([data.Subset(part, range(3))])])
def test_each_subset_has_its_own_samples_under_one_key(wrap, folder, tmp_path):
    diary = Diary(tmp_path / "loads")
    for indices in ([0, 2, 4], range(1, 6, 2), np.array([0, 2, 4])):
        cached = unstall.cache(wrap(data.Subset(Apply(6, diary.write), indices)), directory=folder, key="train")
        assert [cached[index] for index in range(3)] == list(indices)
    assert diary.read() == [0, 2, 4, 1, 3, 5]


def test_a_damaged_file_costs_one_reload(one_run, folder):
    one_run()
    paths = files(folder)
    whole = paths[0].read_bytes()
    cut = [whole[:size] for size in (0, 5, 36, 100, len(whole) - 1)]
    flipped = [whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :] for place in (0, 8, 12, 20, 1000)]
    for damaged in [*cut, *flipped, whole + b"\n", bytes(len(whole)), paths[1].read_bytes()]:
        paths[0].write_bytes(damaged)
        assert (one_run(), one_run()) == ([0], [])


def test_a_file_from_another_key_is_not_served(one_run, folder):
    one_run(1, "a"), one_run(1, "b")
    shutil.copy(*files(folder))
    assert one_run(1, "b") == [0]


def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    return child


def limit_file_size(size, action):
    import resource

    signal.signal(signal.SIGXFSZ, action)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@needs_fork
def test_a_kill_in_mid_write_costs_one_reload(one_run, folder):
    child = in_child(lambda: (limit_file_size(1000, signal.SIG_DFL), one_run()))
    child.join()
    assert (child.exitcode, [path.stat().st_size for path in files(folder)]) == (-signal.SIGXFSZ, [1000])
    assert (len(one_run()), one_run(), len(files(folder))) == (6, [], 6)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_a_warning(one_run, folder, monkeypatch):
    def full(path, mode, **options):
        return open("/dev/full" if "w" in mode and path.endswith("2") else path, mode, **options)

    monkeypatch.setattr("unstall._datasets.on_disk.open", full, raising=False)
    with pytest.warns(UserWarning, match="No space left") as caught:
        assert one_run(max_bytes=0) == [0, 1, 2, 3, 4, 5, 2, 3, 4, 5]
    assert (len(caught), len(files(folder))) == (1, 2)


@needs_fork
def test_ranks_fill_one_directory_together(one_run):
    ranks = [in_child(lambda: one_run(300, max_bytes=0)) for _ in range(3)]
    assert [rank.join() or rank.exitcode for rank in ranks] == [0, 0, 0]
    assert one_run(300) == []


def test_a_changed_dataset_neither_reads_nor_writes_the_directory(folder):
    cached = unstall.cache(rows := [1, 2], directory=folder, key="rows")
    assert cached[0] == 1
    rows[:] = [3, 4]
    with pytest.warns(UserWarning, match="no longer uses its directory"):
        assert (cached[0], cached[1]) == (3, 4)
    assert list(unstall.cache([1, 2], directory=folder, key="rows")) == [1, 2]


def test_a_pickled_cache_finds_its_directory_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    diary = Diary(tmp_path / "loads")
    cached = unstall.cache(Apply(1, diary.write), directory="here", key="one")
    monkeypatch.chdir(tmp_path / "here")
    assert (cached[0], pickle.loads(pickle.dumps(cached))[0], diary.read()) == (0, 0, [0])
    assert len(files(tmp_path / "here")) == 1


def test_samples_saved_in_format_1_are_read(folder):
    shutil.copytree(SAVED, folder)
    cached = unstall.cache(Apply(2, None), directory=folder, key="saved sample")
    assert plain(cached[0]) == plain({"image": torch.tensor([[1.0, 2.0]]), "box": np.array([3], np.int16), "name": "é"})
    assert isinstance(cached[1], Image.Image)
    assert (cached[1].mode, cached[1].convert("RGBA").getpixel((0, 0))) == ("P", (1, 2, 3, 4))
    assert cached["extra", 1] == 7
