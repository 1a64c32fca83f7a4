"""Generated training loops give the same batches, and leave the same random state, as with torch's loader."""

import itertools
import random

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

import unstall
from unstall._sampling import predictor
from unstall._sampling.shuffle import open_sampler

from toys import Apply, Shards, decisions, draws, epoch, plain, slowly
from unit.sampling.builders import count_draws


class Drawing(data.Sampler):
    """Of a type that the loader does not know, and draws from the global generator at each index."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return (int(torch.randint(self.size, ())) for _ in range(self.size))


class Eager(data.Sampler):
    """Draws inside ``iter()`` itself."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(torch.randperm(self.size).tolist())


SAMPLERS = {
    "sequential": lambda d, g: {},
    "shuffle": lambda d, g: {"shuffle": True},
    "own generator": lambda d, g: {"sampler": data.RandomSampler(d, generator=torch.Generator().manual_seed(1))},
    "global generator": lambda d, g: {"sampler": data.RandomSampler(d, generator=torch.default_generator)},
    "replacement": lambda d, g: {"sampler": data.RandomSampler(d, True, 70, generator=g)},
    "longer": lambda d, g: {"sampler": data.RandomSampler(d, num_samples=len(d) + 3, generator=g)},
    "subset": lambda d, g: {"sampler": data.SubsetRandomSampler(list(range(0, len(d), 2)), generator=g)},
    "weighted": lambda d, g: {"sampler": data.WeightedRandomSampler(range(1, len(d) + 1), 9, generator=g)},
    "distributed": lambda d, g: {"sampler": data.DistributedSampler(d, 2, 1)},
    "drawing": lambda d, g: {"sampler": Drawing(len(d))},
    "eager": lambda d, g: {"sampler": Eager(len(d))},
}


class Labels(data.Dataset):
    def __init__(self, size, load):
        self.labels, self.load = np.arange(size), load

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.load(int(self.labels[index]))


DATASETS = {
    "cheap": lambda size: Labels(size, int),
    "expensive": lambda size: Labels(size, slowly(seconds=0.001)),
    "tensor": lambda size: torch.arange(size),
    "subset": lambda size: data.Subset(data.TensorDataset(torch.arange(size + 2)), list(range(size))[::-1]),
}


def relabel(dataset):
    if isinstance(dataset, data.Subset):
        dataset.indices[0] = (dataset.indices[0] + 1) % len(dataset)
    else:
        getattr(dataset, "labels", dataset)[::2] += 100


EPOCHS = st.fixed_dictionaries(
    {
        "stop_after": st.sampled_from([None, None, None, 0, 1, 3, "len"]),
        "reseed": st.sampled_from([None, None, None, 1, 2]),
        "set_epoch": st.sampled_from(["next", "next", 0, 5]),
        "step_draws": st.booleans(),
        "relabel": st.sampled_from([False, False, True]),
    }
)
ARGUMENTS = st.fixed_dictionaries(
    {
        "batch_size": st.sampled_from([None, 1, 3, 8]),
        "drop_last": st.booleans(),
        "num_workers": st.sampled_from([0, 1, 2, 3]),
        "prefetch_factor": st.sampled_from([None, None, 1, 3]),
        "persistent_workers": st.sampled_from([None, None, False, True]),
    }
)


def valid(arguments, make):
    arguments = dict(arguments)
    if not arguments["num_workers"]:
        arguments.update(prefetch_factor=None, persistent_workers=None)
    if arguments["batch_size"] is None:
        arguments["drop_last"] = False
    if make is data.DataLoader:
        arguments["persistent_workers"] = bool(arguments["persistent_workers"])
    return arguments


def train(loader, generator, epochs, changes=True):
    history = []
    for number, plan in enumerate(epochs):
        if plan["reseed"] is not None:
            torch.manual_seed(plan["reseed"])
            if generator:
                generator.manual_seed(plan["reseed"])
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(number if plan["set_epoch"] == "next" else plan["set_epoch"])
        if plan["relabel"] and changes:
            relabel(loader.dataset)
        stop = plan["stop_after"]
        if stop == "len":
            stop = len(loader) if hasattr(loader.sampler, "__len__") else None
        for batch in itertools.islice(iter(loader), stop):
            history.append((plain(batch), torch.rand(()).item() if plan["step_draws"] else None))
        history.append((torch.get_rng_state().tolist(), generator and generator.get_state().tolist()))
    return history


@pytest.mark.parametrize("kind", DATASETS)
@given(
    size=st.sampled_from([2, 7, 16, 33]),
    sampler=st.sampled_from(["shuffle", "shuffle", *SAMPLERS]),
    seeded=st.booleans(),
    arguments=ARGUMENTS,
    epochs=st.lists(EPOCHS, min_size=3, max_size=6),
)
@pytest.mark.filterwarnings("ignore::unstall.DataWarning")
def test_batches_and_generators_are_torchs(kind, size, sampler, seeded, arguments, epochs):
    def history(make):
        torch.manual_seed(0)
        dataset, generator = DATASETS[kind](size), torch.Generator().manual_seed(7) if seeded else None
        loader = make(dataset, generator=generator, **SAMPLERS[sampler](dataset, generator), **valid(arguments, make))
        return train(loader, generator, epochs, changes=not arguments["persistent_workers"])

    assert history(unstall.DataLoader) == history(data.DataLoader)


@given(iterable=st.booleans(), arguments=ARGUMENTS, epochs=st.lists(EPOCHS, min_size=2, max_size=3))
@pytest.mark.filterwarnings("ignore::unstall.DataWarning")
def test_torch_mode_gives_torchs_random_draws(iterable, arguments, epochs):
    def history(make, **mode):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        options = {"dataset": Shards(5, 0, 12)} if iterable else {"dataset": Apply(20, draws), "shuffle": True}
        return train(make(**options, **valid(arguments, make), **mode), None, epochs, changes=False)

    assert history(unstall.DataLoader, mode="torch") == history(data.DataLoader)


def test_without_workers_random_draws_are_torchs():
    def history(make):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return epoch(make(Apply(20, draws), 3, True))

    assert history(unstall.DataLoader) == history(data.DataLoader)


class WholeBatches(Apply):
    def __getitems__(self, indices):
        return {"indices": indices, "count": len(indices)}


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "options",
    [
        {"dataset": WholeBatches(9), "batch_size": 4, "collate_fn": dict},
        {"dataset": data.Subset(WholeBatches(9), [8, 2, 5]), "batch_size": 2, "collate_fn": dict},
        {"dataset": Apply(9, slowly(str)), "sampler": ["a", ("b", 1), 2.5, None], "batch_size": 4},
        {"dataset": Apply(9, slowly()), "batch_sampler": [(3, 1), np.array([4]), torch.tensor([1, 5, 8]), range(2)]},
        {"dataset": torch.arange(9), "sampler": [[1, 2], [5]], "batch_size": None},
        {"dataset": torch.arange(9), "sampler": [-1, 3, -9], "batch_size": 2},
        {"dataset": Apply(0), "batch_size": 2},
        {"dataset": data.ConcatDataset([Apply(3), Apply(4)]), "batch_size": 2},
        {"dataset": data.StackDataset(a=Apply(5), b=Apply(5, float)), "batch_size": 2},
        {"dataset": data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter(), "batch_size": 3},
        {"dataset": data.datapipes.map.SequenceWrapper(list(range(7))), "batch_size": 3, "shuffle": True},
    ],
)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore::unstall.DataWarning")
def test_unusual_datasets_and_keys(options, workers):
    def history(make):
        torch.manual_seed(0)
        loader = make(**options, num_workers=workers)
        return epoch(loader), epoch(loader), torch.rand(()).item()

    assert history(unstall.DataLoader) == history(data.DataLoader)


def test_an_endless_sampler_is_read_only_as_far_as_torch_reads():
    def position(make):
        sampler = itertools.count()
        batches = iter(make(Apply(0), 2, sampler=sampler, num_workers=2))
        return [next(batches).tolist() for _ in range(5)], next(sampler)

    assert position(unstall.DataLoader) == position(data.DataLoader)


def test_a_batch_sampler_may_refill_one_list():
    def refilled():
        batch = []
        for start in range(0, 12, 3):
            batch[:] = range(start, start + 3)
            yield batch

    batches = list(unstall.DataLoader(Apply(12), batch_sampler=refilled(), num_workers=2))
    assert torch.cat(batches).tolist() == list(range(12))


def test_persistent_workers_in_torch_mode_have_one_iterator():
    def pairs(make, **mode):
        loader = make(Apply(8), 2, num_workers=2, persistent_workers=True, **mode)
        return epoch(zip(loader, loader, strict=False))

    assert pairs(unstall.DataLoader, mode="torch") == pairs(data.DataLoader)


@given(
    size=st.integers(1, 12),
    batch_size=st.integers(1, 5),
    drop_last=st.booleans(),
    own_generator=st.booleans(),
    growth=st.integers(0, 7),
)
def test_a_shuffle_is_cut_as_torch_cuts_it_with_the_same_draws(size, batch_size, drop_last, own_generator, growth):
    def history(begin):
        torch.manual_seed(0)
        rows, generator = [0] * size, torch.Generator().manual_seed(1) if own_generator else None
        batches, seen = (
            begin(data.BatchSampler(data.RandomSampler(rows, generator=generator), batch_size, drop_last)),
            [],
        )
        for _ in range(22):
            seen.append(
                (
                    xxhash.xxh64_intdigest((generator or torch.default_generator).get_state().numpy()),
                    next(batches, None),
                )
            )
            rows[size:] = [0] * growth
        return seen

    assert history(open_sampler) == history(iter)


@pytest.mark.parametrize("name", ["shuffle", "weighted", "subset", "distributed"])
@pytest.mark.filterwarnings("ignore::unstall.DataWarning")
def test_a_long_pass_is_drawn_once_and_no_prediction_is_missed(monkeypatch, name):
    def history(make):
        torch.manual_seed(0)
        dataset = Apply(40)
        loader = make(dataset, 2, num_workers=2, **SAMPLERS[name](dataset, None))
        return [(epoch(loader), torch.rand(()).item()) for _ in range(3)], loader

    expected, _ = history(data.DataLoader)
    monkeypatch.setattr(predictor, "_MAX_SIZE_TO_DRAW_AHEAD", 10)
    sizes = count_draws(monkeypatch)
    epochs, loader = history(unstall.DataLoader)
    assert epochs == expected
    assert len(sizes) == 3
    assert decisions(loader, "forecast-missed") == []


@pytest.mark.parametrize("dataset", [torch.arange(6), Apply(6)], ids=["tensor", "any"])
def test_a_replaced_method_of_torchs_sampler_is_still_called(monkeypatch, dataset):
    monkeypatch.setattr(data.RandomSampler, "__iter__", lambda _self: iter([5, 5, 0, 1]))
    assert [batch.tolist() for batch in unstall.DataLoader(dataset, 2, shuffle=True)] == [[5, 5], [0, 1]]
