import random

import numpy as np
import pytest
import torch
from torch.utils import data

import unstall
from unstall._rng.seeds import SeedSeries

from toys import Apply, decisions, draws, epoch, slowly, values


def history(dataset, epochs=3, step=lambda: None, **options):
    torch.manual_seed(0)
    loader, batches = unstall.DataLoader(dataset, **{"batch_size": 8, "shuffle": True, **options}), []
    for _ in range(epochs):
        for batch in loader:
            batches.append(batch)
            step()
    return torch.cat(batches)


def assert_all_differ(drawn):
    assert len(drawn.unique()) == drawn.numel()


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
def test_draws_depend_on_neither_workers_nor_timing_nor_lifetime(system, shuffle):
    def run(load, **options):
        counts = iter([*range(1, 10), *[1] * 12])  # at first no order can be predicted, and then each can
        return history(Apply(24, load), 7, lambda: torch.rand(next(counts)), shuffle=shuffle, **options)

    expected = run(draws, num_workers=1)
    assert_all_differ(expected[:, 1:])
    for options in ({}, {"persistent_workers": False}, {"prefetch_factor": 1}, {"max_buffer_bytes": 1}):
        assert torch.equal(run(slowly(draws), num_workers=3, **options), expected)


class Noise:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, _index):
        if isinstance(self.generator, torch.Generator):
            return torch.rand((), dtype=torch.float64, generator=self.generator)
        return self.generator.random()


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "make",
    [
        lambda seed: random.Random(seed),
        lambda seed: np.random.RandomState(seed),
        lambda seed: np.random.RandomState(np.random.PCG64(seed)),
        lambda seed: np.random.default_rng(seed),
        lambda seed: np.random.Generator(np.random.Philox(seed)),
        lambda seed: torch.Generator().manual_seed(seed),
    ],
)
def test_stored_generators_are_seeded_each_with_its_own_stream(make):
    def run(workers):
        first, second = Noise(make(0)), Noise(make(1))
        return history(
            Apply(200, lambda index: torch.tensor([first(0), second(0)], dtype=torch.float64)), num_workers=workers
        )

    drawn = run(1)
    assert torch.equal(drawn, run(3))
    assert_all_differ(drawn)


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [None, False, True])
@pytest.mark.parametrize("draw", [random.random, np.random.random, lambda: torch.rand((), dtype=torch.float64).item()])
def test_a_generator_that_is_seldom_used_is_still_seeded(draw, persistent):
    def run(seconds, workers):
        load = slowly(lambda index: draw() if index % 700 == 699 else 0.0, seconds)
        dataset = Apply(1500, load)
        return history(dataset, 2, shuffle=False, num_workers=workers, persistent_workers=persistent)

    drawn = run(0, 1)
    assert torch.equal(drawn, run(0, 3))
    assert len(drawn.unique()) == 5


@pytest.mark.parametrize("persistent", [None, False])
def test_loading_again_for_a_late_draw_does_not_edit_a_sample_twice(persistent):
    boxes = np.ones(1000)

    def load(index):
        boxes[index] *= 2 if index >= 500 else 1  # late, or the first check would see it
        return boxes[index] + (random.random() * 0 if index == 900 else 0)

    loader = unstall.DataLoader(Apply(1000, load), 10, num_workers=1, persistent_workers=persistent)
    assert values(loader) + values(loader) == ([1] * 500 + [2] * 500) * 2
    assert decisions(loader, "reloaded")


def test_each_collation_has_its_own_seed():
    def run(load, workers):
        return history(Apply(32, load), collate_fn=lambda _: draws(0)[1:], num_workers=workers)

    drawn = run(int, 1)
    assert torch.equal(drawn, run(slowly(), 3))
    assert_all_differ(drawn)


def test_draws_from_the_global_generators_are_those_of_earlier_releases():
    torch.manual_seed(0)
    loader = unstall.DataLoader(Apply(4, draws), 2, True, num_workers=1, collate_fn=lambda rows: [*rows, draws(-1)])
    _, second = (next(iter(loader)) for _ in range(2))
    assert [row.tolist() for row in second] == [
        [0, 0.4269657762607395, 0.4920511537374276, 0.5953652408942887],
        [1, 0.8551277982451346, 0.032946098644832666, 0.19412732773074415],
        [-1, 0.7588510588465526, 0.5708182855922761, 0.6697564760272409],
    ]


def test_the_seed_of_torch_fits_a_tensor():
    seeds = history(Apply(64, lambda _: torch.initial_seed()), num_workers=2)
    assert seeds.dtype == torch.int64
    assert_all_differ(seeds)


def test_visits_to_one_index_differ():
    assert_all_differ(history(Apply(1, draws), shuffle=False, sampler=[0] * 16, num_workers=2)[:, 1:])


def test_ranks_and_sampler_epochs_differ():
    def run(rank, sampler_epoch):
        sampler = data.DistributedSampler(range(16), 2, rank, shuffle=False)
        sampler.set_epoch(sampler_epoch)
        return history(Apply(16, draws), 1, shuffle=False, sampler=sampler, num_workers=1)[:, 1:]

    assert_all_differ(torch.cat([run(0, 0), run(1, 0), run(0, 1)]))


def test_seeding_in_worker_init_fn_is_overridden():
    def seed(_worker):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    dataset = Apply(24, draws)
    assert torch.equal(history(dataset, num_workers=2, worker_init_fn=seed), history(dataset, num_workers=2))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("load", [draws, slowly(draws)])
@pytest.mark.filterwarnings("ignore::unstall.DataWarning")
def test_a_reseeded_pass_repeats_whole(shuffle, load):
    loader, passes = unstall.DataLoader(Apply(16, load), 8, shuffle, num_workers=2), []
    for seed in (1, 2, 1, 1, 3, 2):
        torch.manual_seed(seed)
        passes.append(epoch(loader))
    assert [passes.index(one) for one in passes] == [0, 1, 0, 0, 4, 1]


def test_persistent_workers_do_not_take_their_one_base_seed_for_reseeding():
    assert_all_differ(history(Apply(8, draws), shuffle=False, num_workers=1, persistent_workers=True)[:, 1:])


@pytest.mark.parametrize("seed_of", [lambda: data.get_worker_info().seed, lambda: torch.initial_seed()])
def test_datasets_that_derive_their_own_seeds_get_new_ones_each_epoch(seed_of):
    dataset = Apply(200, lambda index: random.Random(seed_of() + index).random())
    assert_all_differ(history(dataset, num_workers=1))


def test_fixed_validation_noise_stays_fixed():
    dataset = Apply(12, Noise(np.random.default_rng(0)))
    loader = unstall.DataLoader(dataset, 4, num_workers=2)
    assert values(loader) == values(loader) == values(data.DataLoader(dataset, 4, num_workers=2))
    assert decisions(loader, "torch-mode")


def test_no_two_places_share_the_32_bits_that_torch_and_numpy_keep():
    series = SeedSeries(12345, 0, "sample")
    assert len({series.at(place) & 0xFFFFFFFF for place in range(300_000)}) == 300_000


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, lambda n: torch.Generator().manual_seed(n)])
def test_generators_that_start_alike_stay_in_step(make):
    for_image, for_mask = Noise(make(7)), Noise(make(7))
    dataset = Apply(200, lambda _: torch.tensor([for_image(0), for_mask(0)], dtype=torch.float64))
    image, mask = history(dataset, num_workers=2).T
    assert torch.equal(image, mask)
    assert_all_differ(image)


def test_draws_that_leave_no_trace_are_seeded():
    parent = np.random.default_rng(0)

    def load(_index):
        with torch.random.fork_rng(devices=[]):
            return torch.tensor([torch.rand((), dtype=torch.float64), parent.spawn(1)[0].random()])

    assert_all_differ(history(Apply(400, load), num_workers=2))


@pytest.mark.parametrize(
    "pick",
    [
        lambda: np.random.permutation(50),
        lambda: np.random.random(8),
        lambda: [random.randint(0, 9) for _ in range(8)],
        lambda: [data.get_worker_info().seed] * 8,
    ],
)
def test_what_worker_init_fn_draws_for_the_dataset_is_renewed_each_epoch(pick):
    def initialise(_worker):
        data.get_worker_info().dataset.pick = pick()

    def run(make):
        torch.manual_seed(0)
        dataset = Apply(8, lambda index: data.get_worker_info().dataset.pick[index])
        loader = make(dataset, 4, num_workers=1, worker_init_fn=initialise)
        return [values(loader) for _ in range(3)]

    assert run(unstall.DataLoader) == run(data.DataLoader)


def test_a_generator_made_in_worker_init_fn_keeps_the_workers():
    def initialise(_worker):
        info = data.get_worker_info()
        info.dataset.generator = np.random.default_rng(info.seed)

    dataset = Apply(8, lambda _: data.get_worker_info().dataset.generator.random())
    loader = unstall.DataLoader(dataset, 4, True, num_workers=2, worker_init_fn=initialise)
    assert_all_differ(torch.tensor([values(loader) for _ in range(3)]))
    assert len(decisions(loader, "workers-started")) == 1
