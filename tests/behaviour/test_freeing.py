"""Memory is freed when a loader is closed or dropped, without waiting for the garbage collector."""

import gc
import threading
import weakref

import pytest
import torch
from torch.utils import data

import unstall
from unstall._transport.arena import Slot

from toys import Apply, slowly


@pytest.fixture(autouse=True)
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


class Numbers(data.IterableDataset):
    def __iter__(self):
        return iter(range(400))


DATASETS = {
    "cheap": lambda: Apply(400, int),
    "slow": lambda: Apply(48, slowly(int, 0.002)),
    "stream": Numbers,
}


@pytest.mark.many_cases
@pytest.mark.parametrize("make", DATASETS.values(), ids=DATASETS)
@pytest.mark.parametrize("epochs", [0, 2], ids=["after one batch", "after two epochs"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 0},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "mode": "torch"},
        {"num_workers": 2, "steps_per_epoch": 3},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::unstall.DataWarning")
def test_a_dropped_loader_does_not_keep_its_dataset(make, epochs, options):
    dataset = make()
    reference = weakref.ref(dataset)
    loader = unstall.DataLoader(dataset, 8, not isinstance(dataset, Numbers), **options)
    next(iter(loader))
    for _ in range(epochs):
        list(loader)
    del dataset, loader
    assert reference() is None


def test_threads_keep_the_dataset_only_until_their_samples_are_loaded():
    dataset, freed = DATASETS["slow"](), threading.Event()
    weakref.finalize(dataset, freed.set)
    next(iter(unstall.DataLoader(dataset, 8, True, threads_per_worker=2)))
    del dataset
    assert freed.wait(30)


def slots():
    return sum(type(one) is Slot for one in gc.get_objects())


@pytest.mark.parametrize("options", [{}, {"mode": "torch"}, {"steps_per_epoch": 20}], ids=str)
def test_close_frees_the_batches_that_a_live_iterator_had_loaded_ahead(options):
    before = slots()
    loader = unstall.DataLoader(Apply(80, lambda index: torch.full((40_000,), index)), 4, num_workers=2, **options)
    batches = iter(loader)
    next(batches), next(batches)
    assert slots() > before
    loader.close()
    assert slots() == before
    assert [batch[0, 0].item() for batch in batches] == list(range(8, 80, 4))
