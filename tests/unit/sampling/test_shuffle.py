"""Batches that are cut from a drawn order are torch's own, with the same draws and the same errors."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from unstall._sampling.shuffle import open_sampler

SAMPLERS = {
    "weighted": lambda size, generator: data.WeightedRandomSampler(range(1, 6), size, generator=generator),
    "weighted, each once": lambda size, generator: data.WeightedRandomSampler(range(1, 9), size, False, generator),
    "negative weights": lambda size, generator: data.WeightedRandomSampler([1, -1], size, generator=generator),
    "subset list": lambda size, generator: data.SubsetRandomSampler(list(range(1, size)), generator),
    "subset array": lambda size, generator: data.SubsetRandomSampler(np.arange(size) * 2, generator),
    "subset tensor": lambda size, generator: data.SubsetRandomSampler(torch.arange(size) * 2, generator),
}


def history(begin, batching, generator=None, between=lambda: None):
    """What each ``next()`` gives or raises, and the generator's state before it."""
    generator = generator or torch.default_generator
    generator.manual_seed(0)
    batches = begin(batching)
    seen = []
    for _ in range(15):
        seen.append(generator.get_state().numpy().tobytes())
        try:
            seen.append(repr(next(batches)))
        except Exception as error:
            seen.append(repr(error))
        between()
    return seen


@pytest.mark.parametrize("name", SAMPLERS)
@given(size=st.integers(1, 12), batch_size=st.integers(1, 5), drop_last=st.booleans(), own_generator=st.booleans())
def test_a_random_sampler_is_cut_as_torch_cuts_it(name, size, batch_size, drop_last, own_generator):
    generator = torch.Generator() if own_generator else None
    batching = data.BatchSampler(SAMPLERS[name](size, generator), batch_size, drop_last)
    assert history(open_sampler, batching, generator) == history(iter, batching, generator)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("growth", [0, -2, 1, 4])
def test_each_rank_gets_torchs_share_or_torchs_error(shuffle, drop_last, growth):
    for size in (0, 1, 2, 7, 10):
        for rank in range(5):
            sampler = data.DistributedSampler(range(size), 5, rank, shuffle, seed=3, drop_last=drop_last)
            sampler.set_epoch(size)
            sampler.dataset = range(size + growth)
            batching = data.BatchSampler(sampler, 2, drop_last=False)
            assert history(open_sampler, batching) == history(iter, batching)


def test_a_subsets_indices_are_looked_up_as_each_batch_is_read():
    def changing_history(begin):
        sampler = data.SubsetRandomSampler(list(range(9)))

        def change():
            sampler.indices = [index + 10 for index in sampler.indices]

        return history(begin, data.BatchSampler(sampler, 2, drop_last=False), between=change)

    assert changing_history(open_sampler) == changing_history(iter)


@pytest.mark.parametrize(
    "sampler",
    [data.WeightedRandomSampler([1], 4), data.SubsetRandomSampler([1]), data.DistributedSampler(range(4), 1, 0)],
    ids=["weighted", "subset", "distributed"],
)
def test_a_replaced_method_is_still_called(monkeypatch, sampler):
    monkeypatch.setattr(type(sampler), "__iter__", lambda _self: iter([5, 5, 0]))
    assert list(open_sampler(data.BatchSampler(sampler, 2, drop_last=False))) == [[5, 5], [0]]
