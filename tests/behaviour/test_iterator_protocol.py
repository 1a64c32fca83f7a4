"""``iter()`` is called once a pass, and only ``next()`` after that."""

import itertools

import pytest
import torch
from torch.utils import data

import unstall

from toys import Apply


class Cursor:
    """It has no ``__iter__``. After its end it begins again, so it must not be asked twice."""

    def __init__(self, size=10):
        self.size = size
        self.place = 0

    def __next__(self):
        if self.place == self.size:
            self.place = 0
            raise StopIteration
        self.place += 1
        return self.place - 1


class Rewinds(Cursor, data.IterableDataset):
    """Its own iterator, as litdata's dataset and transformers' pipelines are."""

    def __iter__(self):
        self.place = 0
        return self


class GivesCursor(data.IterableDataset):
    def __iter__(self):
        return Cursor()


kinds = pytest.mark.parametrize("kind", [Rewinds, GivesCursor])
BATCHES = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def two_passes(loader):
    return [[torch.as_tensor(batch).tolist() for batch in itertools.islice(loader, 30)] for _ in range(2)]


@pytest.mark.many_cases
@kinds
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize(("size", "drop_last"), [(4, False), (4, True), (5, False), (None, False)])
def test_a_stream_gives_torchs_batches(kind, options, size, drop_last):
    ours, torchs = (
        make(kind(), size, drop_last=drop_last, **options) for make in (unstall.DataLoader, data.DataLoader)
    )
    assert two_passes(ours) == two_passes(torchs)


@kinds
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"threads_per_worker": 2}, {"on_error": "skip"}])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_sampler_is_read_to_its_end(kind, options, drop_last):
    loader = unstall.DataLoader(Apply(10), 4, sampler=kind(), drop_last=drop_last, **options)
    assert two_passes(loader) == [BATCHES[:2] if drop_last else BATCHES] * 2


@kinds
def test_a_sampler_is_replayed_to_its_saved_place(kind):
    loader, resumed = (unstall.DataLoader(Apply(10), 4, sampler=kind()) for _ in range(2))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert two_passes(resumed) == [BATCHES[1:], BATCHES]


@kinds
def test_prefetch_reads_a_source_to_its_end(kind):
    with unstall.prefetch(kind()) as batches:
        assert two_passes(batches) == [list(range(10))] * 2


def test_a_packed_list_takes_each_item_once():
    class Mixed(Rewinds):
        def __next__(self):
            return [1, 2, "three", 4][super().__next__()]

    assert list(unstall.PackedList(Mixed(4))) == [1, 2, "three", 4]
