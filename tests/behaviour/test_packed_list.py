import collections
import copy
import gc
import io
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import threading
import weakref

import cloudpickle
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import unstall
from unstall._inspect.fingerprint import fingerprint_main

import paths
from toys import plain, starts, values

SAVED = paths.SAVED / "packed-list-1.pickle"
ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.binary()
ITEMS = st.recursive(ATOMS, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner))
EDGES = st.sampled_from([2**63 - 1, 2**63, -(2**63), -(2**63) - 1, "", "\x80", "\ud800", -0.0])
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def paths(count=20_000, word="train"):
    return [f"{word}/{number:09d}.jpg" for number in range(count)]


def file_of(packed):
    return os.fstat(packed._column.parts[0]._file.descriptor).st_ino


@given(st.lists(ITEMS | EDGES, max_size=8) | st.lists(st.integers() | EDGES) | st.lists(st.floats()), st.data())
def test_it_reads_as_the_list_does(items, data):
    packed, part = unstall.PackedList(iter(items)), data.draw(st.slices(len(items)))
    places = range(-len(items), len(items))
    assert repr([packed[place] for place in places]) == repr(items + items)
    assert repr((list(packed), list(reversed(packed)), packed[part])) == repr((items, items[::-1], items[part]))
    for place in (len(items), -len(items) - 1):
        with pytest.raises(IndexError, match="out of range"):
            packed[place]


def test_it_serves_where_a_list_is_read():
    packed = unstall.PackedList(range(50))
    assert packed == list(range(50)) == packed.copy()
    assert packed != list(range(49))
    assert (packed[np.int64(3)], packed[torch.tensor(4)], packed.index(7), 49 in packed) == (3, 4, 7, True)
    assert ([0] + packed + packed, packed * 2) == ([0, *range(50), *range(50)], [*range(50)] * 2)  # noqa: RUF005
    assert torch.tensor(packed).tolist() == np.array(packed).tolist() == np.arange(60)[packed].tolist() == packed
    assert torch.arange(60)[packed].tolist() == sorted(random.sample(packed, 50))
    with pytest.raises(TypeError, match="read-only"):
        packed[0] = 1
    with pytest.raises(TypeError):
        packed["0"]


def test_items_come_out_as_copies():
    items = [{"box": [1]}, torch.arange(6).view(2, 3).t(), np.ones((2, 2), np.float16), np.float32(2), True]
    packed = unstall.PackedList(items)
    packed[0]["box"].append(2), packed[1].add_(1), packed[2].fill(0)
    assert plain(list(packed)) == plain(items)
    assert [type(item) for item in packed] == [type(item) for item in items]


def test_a_row_does_not_bring_its_whole_tensor():
    assert len(pickle.dumps(unstall.PackedList(torch.zeros(1000, 4)))) < 200_000


def test_items_are_let_go_as_they_come():
    alive = weakref.WeakSet()

    class Record:
        pass

    def records():
        row = [0]
        for row[0] in range(100):
            assert len(alive) <= 2
            alive.add(record := Record())
            record.row = row
            yield record

    assert [record.row for record in unstall.PackedList(records())] == [[number] for number in range(100)]


def test_an_unpicklable_item_is_named():
    with pytest.raises(TypeError, match=r"item 2, a dict: cannot pickle '_thread\.lock'"):
        unstall.PackedList([1, 2, {"lock": threading.Lock()}])


def test_local_classes_and_lambdas_keep_their_identity():
    point, function = collections.namedtuple("Local", "x"), lambda: 5
    packed = unstall.PackedList([point(1), function])
    assert (type(packed[0]), packed[1]) == (point, function)
    assert pickle.loads(cloudpickle.dumps(packed))[1]() == 5


@pytest.mark.parametrize("count", [0, 3, 100_000])
def test_copies_outlive_the_original(system, count):
    packed, file = unstall.PackedList(paths(count)), io.BytesIO()
    torch.save(packed, file)
    pickles = [pickle.dumps(packed, protocol) for protocol in (2, 4, 5)]
    pickles.append(multiprocessing.reduction.ForkingPickler.dumps(packed))
    copies = [copy.copy(packed), copy.deepcopy(packed)]
    del packed
    assert copies == [paths(count)] * 2
    del copies
    assert [pickle.loads(data) for data in pickles] == [paths(count)] * 4
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False) == paths(count)


def test_a_buffer_that_travels_beside_the_pickle_is_not_copied():
    buffers = []
    stream = cloudpickle.dumps(unstall.PackedList(paths()), 5, buffer_callback=buffers.append)
    received = bytearray(buffers[0])
    packed = pickle.loads(stream, buffers=[received])
    assert len(stream) < 500
    assert packed == paths()
    received[:5] = b"valid"
    assert packed[0] == "valid/000000000.jpg"


def test_a_list_saved_in_format_1_is_read():
    numbers, mixed = pickle.loads(SAVED.read_bytes())
    assert numbers == [1, -2, 3]
    assert plain(list(mixed)) == plain(["é", {"box": [1.5]}, torch.tensor([1, 2]), np.array([3], np.uint8)])
    with pytest.raises(ValueError, match="newer unstall"):
        mixed.__setstate__((2,))


@pytest.mark.skipif(sys.platform == "win32", reason="counts descriptors")
def test_descriptors_are_bounded_and_given_back(system):
    gc.collect()
    before = psutil.Process().num_fds()
    lists = [unstall.PackedList(range(start, start + 10_000)) for start in range(400)]
    assert psutil.Process().num_fds() <= before + 300
    assert [packed[0] for packed in lists] == list(range(400))
    del lists
    assert psutil.Process().num_fds() <= before


def test_change_detection_finds_it_free_to_verify_and_sees_it_replaced():
    class Rows:
        rows = unstall.PackedList(range(300_000))

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.rows[index]

    found = fingerprint_main([unstall.PackedList(paths(200_000))], 1e-4)
    assert (found.unverifiable_reason, found.has_shared_memory) == (None, False)
    with unstall.DataLoader(dataset := Rows(), 2, num_workers=1) as loader:
        assert (values(loader), values(loader), starts(loader)) == ([0, 1, 2, 3], [0, 1, 2, 3], 1)
        dataset.rows = unstall.PackedList(range(1, 300_001))
        assert values(loader) == [1, 2, 3, 4]


@pytest.mark.slow
@linux_only
def test_unrelated_processes_that_make_the_same_list_share_one_block(tmp_path):
    program = """if True:
        import os, sys, unstall
        packed = unstall.PackedList(f"{sys.argv[1]}/{number:09d}.jpg" for number in range(20_000))
        print(os.fstat(packed._column.parts[0]._file.descriptor).st_ino, flush=True)
        input()
    """
    word = str(tmp_path)
    with subprocess.Popen([sys.executable, "-c", program, word], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        theirs = int(rank.stdout.readline())
        same, other = unstall.PackedList(paths(word=word)), unstall.PackedList(paths(word=word[:-1] + "!"))
        broadcast = pickle.loads(pickle.dumps(same))
        rank.kill()
    assert file_of(same) == file_of(broadcast) == theirs != file_of(other)
    assert same == paths(word=word) == unstall.PackedList(paths(word=word))


@linux_only
def test_a_collection_in_a_worker_does_not_copy_the_main_process_objects():
    class Collects:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            before = psutil.Process().memory_full_info().uss
            gc.collect()
            return psutil.Process().memory_full_info().uss - before

    rows = [[number] for number in range(500_000)]
    (theirs,) = values(torch.utils.data.DataLoader(Collects(), num_workers=1))
    (ours,) = values(unstall.DataLoader(Collects(), num_workers=1))
    assert theirs > 40 * len(rows) > 10 * ours
