"""What is loaded ahead, how far, and that it is only ever a cache."""

import multiprocessing
import time

import numpy as np
import pytest
import torch
from torch.utils import data

import unstall
from unstall._inspect.batching import can_split

from toys import Apply, Diary, decisions, pid, slowly, starts, values


@pytest.fixture
def diary(tmp_path):
    return Diary(tmp_path / "loads")


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"shuffle": True},
        lambda: {"shuffle": True, "persistent_workers": True},
        lambda: {"shuffle": True, "generator": torch.Generator()},
        lambda: {"sampler": data.DistributedSampler(range(8), 1, 0)},
        lambda: {"sampler": data.WeightedRandomSampler([1] * 8, 8)},
        lambda: {"sampler": data.SubsetRandomSampler(range(8))},
    ],
)
def test_tiny_epochs_are_predicted_several_ahead(system, diary, options):
    loader = unstall.DataLoader(Apply(8, diary.write), 4, num_workers=2, **options())
    for number in range(10):
        getattr(loader.sampler, "set_epoch", int)(number)
        assert len(values(loader)) == 8
    diary.wait_for(8 * 11 + 4)
    assert (starts(loader), decisions(loader, "forecast-missed")) == (1, [])


def test_samples_are_loaded_ahead_when_the_order_cannot_be_predicted(system, diary):
    loader = unstall.DataLoader(Apply(12, slowly(diary.write)), 4, True, num_workers=2)

    def train():
        """Steps take time, or the workers would have none to spare."""
        return values(time.sleep(0.05) or batch for batch in loader)

    for count in (1, 2, 3):
        train(), torch.rand(count)
    before = len(diary.settled())
    for count in range(4, 9):
        assert sorted(train()) == list(range(12))
        torch.rand(count)
    loads = diary.settled()
    assert len(loads) - before == 5 * 12, "no sample is loaded in vain"
    assert len(loads) >= 9 * 12
    assert len(decisions(loader, "forecast-missed")) == 1


@pytest.mark.many_cases
@pytest.mark.parametrize("persistent", [None, True])
@pytest.mark.parametrize(
    "between",
    [lambda: list(data.DataLoader(range(2))), lambda: torch.randn(3), lambda: torch.rand(5000)],
    ids=["validation", "few draws", "many draws"],
)
def test_draws_that_are_alike_in_each_epoch_do_not_hinder_the_prediction(diary, between, persistent):
    def history(make, load, persistent):
        torch.manual_seed(0)
        loader = make(Apply(40, load), 2, True, num_workers=1, persistent_workers=persistent)
        return loader, [(values(loader), between(), between())[0] for _ in range(8)]

    loader, orders = history(unstall.DataLoader, diary.write, persistent)
    assert orders == history(data.DataLoader, int, bool(persistent))[1]
    assert len(decisions(loader, "forecast-missed")) <= 1
    loads, order = diary.settled(), values(loader)
    assert any(loads[start : start + 6] == order[:6] for start in range(8 * 40, len(loads))), "it was loaded ahead"


@pytest.mark.slow
def test_a_change_in_those_draws_costs_one_miss_and_no_batch():
    def history(make):
        torch.manual_seed(0)
        loader = make(Apply(40), 2, True, num_workers=1)
        return loader, [(values(loader), torch.rand(count))[0] for count in [1] * 6 + [7] * 6]

    loader, orders = history(unstall.DataLoader)
    assert orders == history(data.DataLoader)[1]
    assert len(decisions(loader, "forecast-missed")) == 2


def test_a_sampler_that_is_edited_beats_the_prediction():
    sampler = data.WeightedRandomSampler([1, 0, 0], 6)
    loader = unstall.DataLoader(Apply(3), 2, sampler=sampler, num_workers=1)
    for index in (0, 0, 2, 1):
        sampler.weights[:] = torch.eye(3)[index]
        assert values(loader) == [index] * 6


def test_a_sampler_that_is_edited_in_mid_epoch_beats_the_prediction():
    def history(make):
        torch.manual_seed(0)
        indices = list(range(60))
        batches = iter(make(Apply(0), 2, sampler=data.SubsetRandomSampler(indices), num_workers=2))
        head = [next(batches).tolist() for _ in range(8)]
        indices[:] = range(100, 160)
        return head, values(batches)

    assert history(unstall.DataLoader) == history(data.DataLoader)


def holding(thing, diary):
    dataset = Apply(40, diary.write)
    dataset.thing = thing
    return dataset


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "make",
    [
        lambda diary, _: (holding(torch.zeros(1).share_memory_(), diary), {}),
        lambda diary, _: (holding(multiprocessing.Value("i"), diary), {}),
        lambda diary, _: (holding(multiprocessing.RawArray("i", 2), diary), {}),
        lambda diary, folder: (holding(np.memmap(folder / "map", mode="w+", shape=4)[1:], diary), {}),
        lambda diary, _: (Apply(40, diary.write), {"sampler": list(range(40))}),
    ],
    ids=["shared tensor", "value", "raw array", "memory map", "unknown sampler"],
)
def test_live_data_is_read_no_further_ahead_than_by_torch(diary, tmp_path, make):
    dataset, options = make(diary, tmp_path)
    loader = unstall.DataLoader(dataset, 1, num_workers=2, **options)
    batches = iter(loader)
    for _ in range(10):
        next(batches)
    assert sorted(diary.settled()) == list(range(14))
    list(batches)
    assert len(diary.settled()) == 40
    assert (len(values(loader)), starts(loader)) == (40, 1)


def test_prefetch_factor_is_a_hard_cap(diary):
    batches = iter(unstall.DataLoader(Apply(100, diary.write), 1, num_workers=2, prefetch_factor=3))
    for _ in range(20):
        next(batches)
    assert 20 < len(diary.settled()) <= 26


@pytest.mark.parametrize("mode", ["shared", "torch"])
@pytest.mark.parametrize(("budget", "most"), [(1, 1), (3.5e6, 3)])
def test_the_buffer_is_bounded_in_bytes_and_admits_one_batch(diary, mode, budget, most):
    dataset = Apply(100, lambda index: torch.full((250_000,), float(diary.write(index))))
    batches = iter(unstall.DataLoader(dataset, 1, num_workers=4, max_buffer_bytes=budget, mode=mode))
    assert [next(batches)[0, 0].item() for _ in range(10)] == list(range(10))
    assert 10 < len(diary.settled()) <= 10 + most


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": False}], ids=str)
def test_nothing_crosses_the_boundary_without_lasting_workers(diary, options):
    loader = unstall.DataLoader(Apply(8, diary.write), 2, **options)
    assert values(loader) == sorted(diary.settled())


@pytest.mark.many_cases
@pytest.mark.parametrize("collate_fn", [None, torch.tensor])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: data.Subset(dataset, range(64))])
def test_workers_share_an_expensive_batch(system, collate_fn, wrap):
    loader = unstall.DataLoader(wrap(Apply(64, slowly(pid, 0.004))), 16, num_workers=3, collate_fn=collate_fn)
    list(loader)
    assert max(len(batch.unique()) for batch in loader) > 1


def test_cheap_batches_travel_whole():
    loader = unstall.DataLoader(Apply(4000, pid), 8, num_workers=2)
    list(loader)
    assert {len(batch.unique()) for batch in loader} == {1}


@pytest.mark.slow
def test_an_arrow_dataset_is_checked_for_changes_and_gives_torchs_batches():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"x": list(range(40))}).with_format("torch")
    loader = unstall.DataLoader(dataset, 8, num_workers=2)
    for _ in range(3):
        assert values(batch["x"] for batch in loader) == list(range(40))
    assert starts(loader) == 1
    dataset.set_transform(lambda rows: {"x": [len(rows["x"])] * len(rows["x"])})
    assert values(batch["x"] for batch in loader) == [8] * 40


@pytest.mark.parametrize(("last", "splits"), [(8, True), (None, False)])
@pytest.mark.parametrize("nest", [lambda n: n, lambda n: [n], lambda n: {"a": [n]}])
def test_an_arrow_dataset_is_split_unless_missing_numbers_would_change_dtypes(last, splits, nest):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"x": [nest(n) for n in [*range(7), last]]})
    assert can_split(dataset)
    assert can_split(dataset.with_format("torch")) is splits
