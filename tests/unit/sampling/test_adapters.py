"""What the adapters say of each type of sampler is true of the sampler itself."""

import numpy as np
import pytest
import torch
from torch.utils import data

from unstall._sampling import adapters, samplers

from unit.sampling.builders import settings_for

DRAWING = {
    "random": lambda generator: data.RandomSampler(range(10), generator=generator),
    "subset": lambda generator: data.SubsetRandomSampler(range(10), generator),
    "weighted": lambda generator: data.WeightedRandomSampler([1.0] * 10, 10, generator=generator),
}


def distributed(rank=0, kind=data.DistributedSampler, **options):
    return kind(range(20), num_replicas=2, rank=rank, **options)


def adapter_of(sampler):
    return adapters.adapter_for(sampler, batched=False)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


class Subclass(data.DistributedSampler):
    pass


def test_only_exact_types_under_torchs_own_batching_are_known():
    class Batching(data.BatchSampler):
        pass

    sampler = distributed()
    assert adapters.adapter_for(data.BatchSampler(sampler, 2, False), batched=True).sampler is sampler
    assert adapters.adapter_for(Batching(sampler, 2, False), batched=True) is None
    assert adapters.adapter_for(sampler, batched=True) is None
    assert adapter_of(distributed(kind=Subclass)) is None
    assert adapter_of([0, 1]) is None


@pytest.mark.parametrize("name", DRAWING)
def test_a_drawing_sampler_names_its_generator_as_saved_states_do(name):
    generator = seeded(0)
    with_own = adapter_of(DRAWING[name](generator))
    with_global = adapter_of(DRAWING[name](None))
    assert with_own.generator() is generator
    assert with_global.generator() is torch.default_generator
    assert with_own.named_generators() == {"0:Generator:cpu": generator}
    assert with_global.named_generators() == {"torch": torch.default_generator}
    assert (with_own.draws_one_seed(), with_global.draws_one_seed()) == (False, name == "random")


@pytest.mark.parametrize("sampler", [range(4), data.SequentialSampler(range(4)), distributed()])
def test_the_other_samplers_move_no_generator(sampler):
    state = torch.get_rng_state()
    list(sampler)
    assert torch.equal(torch.get_rng_state(), state)
    assert adapter_of(sampler).generator() is None
    assert adapter_of(sampler).named_generators() == {}


@pytest.mark.parametrize("name", DRAWING)
def test_a_copy_draws_from_the_generator_that_it_is_given(name):
    sampler = DRAWING[name](seeded(0))
    assert list(adapter_of(sampler).copy_with(seeded(1), ())) == list(DRAWING[name](seeded(1)))
    assert list(sampler) == list(DRAWING[name](seeded(0)))


def test_a_copy_of_a_distributed_sampler_has_its_own_epoch_and_the_same_batching():
    sampler = distributed()
    settings = settings_for(sampler, batch_size=3)
    copied = samplers.copy_sampler(settings, None, (6,))
    assert sampler.epoch == 0
    sampler.set_epoch(6)
    assert list(copied) == list(settings.index_sampler)


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (data.RandomSampler(range(3)), [0, 1, 2]),
        (data.RandomSampler(range(3), replacement=True), None),
        (data.RandomSampler(range(3), num_samples=2), None),
        (data.SubsetRandomSampler([7, 3, 5]), [7, 3, 5]),
        (data.SubsetRandomSampler(torch.tensor([7, 3, 5])), [7, 3, 5]),
        (data.SubsetRandomSampler([7, 3, 7]), None),
        (data.SubsetRandomSampler(["a", "b"]), None),
        (data.WeightedRandomSampler([1.0] * 3, 3, replacement=False), None),
        (data.SequentialSampler(range(3)), None),
        (distributed(), None),
    ],
)
def test_only_a_shuffle_that_visits_each_index_once_has_shuffled_indices(sampler, expected):
    indices = adapter_of(sampler).shuffled_indices()
    assert (None if indices is None else list(indices)) == expected


def test_all_ranks_of_a_distributed_sampler_share_an_order_digest():
    def digest(**options):
        return adapter_of(distributed(**options)).shared_order_digest()

    assert digest(rank=0) == digest(rank=1)
    assert len({digest(), digest(seed=1), digest(shuffle=False)}) == 3


def test_epochs_are_found_and_restored_in_every_layer():
    class Wrapper:
        def __init__(self, sampler):
            self.sampler = sampler
            self._epoch = 0

    wrapper = Wrapper(distributed(rank=1))
    batching = data.BatchSampler(wrapper, 2, False)
    samplers.set_epoch(batching, 3)
    assert samplers.epochs_of(batching) == (0, 3)
    samplers.restore_epochs(batching, (8, 9))
    assert (wrapper._epoch, wrapper.sampler.epoch) == (8, 9)
    assert samplers.rank_of(batching) == 1


def test_an_unknown_sampler_may_draw_from_any_global_generator_or_one_that_it_stores():
    class Custom:
        def __init__(self):
            self.rng = seeded(0)

    assert list(samplers.generators_of(settings_for(Custom()))) == ["torch", "random", "numpy", "1:Generator:cpu"]


@pytest.mark.parametrize(
    ("indices", "is_plain_shuffle"),
    [
        ([3, -1, 2], True),
        ((3, 1, 3), False),
        ([], False),
        ([0, True], False),
        ([1, 2.0], False),
        ([np.int64(1)], False),
        ([2**70, 2**70 + 1], True),
        ([2**70, 2**70], False),
        (range(5, 0, -2), True),
        (range(0), False),
        (np.array([3, 1, 2], np.uint8), True),
        (np.array([3, 1, 3]), False),
        (np.array([3, 1], object), True),
        (np.array([], int), False),
        (np.array([[1], [2]]), False),
        (np.array([True, False]), False),
        (torch.tensor([3, 1, 2]), True),
        (torch.tensor([3, 1, 2], dtype=torch.int16), True),
        (torch.tensor([3, 1, 3]), False),
        (torch.tensor([1.0, 2.0]), False),
    ],
    ids=str,
)
def test_only_distinct_integers_make_a_subset_a_plain_shuffle(indices, is_plain_shuffle):
    before = repr(indices)
    answer = adapters.adapter_for(data.SubsetRandomSampler(indices), batched=False).shuffled_indices()
    assert answer is (indices if is_plain_shuffle else None)
    assert repr(indices) == before
