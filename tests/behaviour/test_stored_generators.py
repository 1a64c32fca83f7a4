"""Generators that a dataset stores: whose draws stay equal, whose differ, and what seeding them costs."""

import copy
import functools
import gc
import itertools
import pickle
import random
import types

import numpy as np
import pytest
import scipy.stats.sampling
import torch
from torch.utils import data

import unstall
from unstall._worker.seeding import seeded_generator

from toys import Apply, Diary, decisions, slowly, starts

KINDS = {
    "random": random.Random,
    "RandomState": np.random.RandomState,
    "Generator": np.random.default_rng,
    "torch": lambda seed: torch.Generator().manual_seed(seed),
}
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), dtype=torch.float64, generator=generator).item()
    return generator.random()


def loader_of(load, size=32, workers=2, **options):
    order = torch.Generator().manual_seed(0)
    return unstall.DataLoader(
        Apply(size, load), 4, True, num_workers=workers, generator=order, collate_fn=list, **options
    )


def samples(loader, epochs=2):
    return [sample for _ in range(epochs) for batch in loader for sample in batch]


@pytest.mark.many_cases
@every_kind
def test_its_own_seed_counts(make):
    def run(seed):
        generator = make(seed)
        return samples(loader_of(lambda _: draw(generator)))

    assert run(1) == run(1)
    assert set(run(1)).isdisjoint(run(2))


@pytest.mark.filterwarnings("ignore::unstall.DataWarning")
def test_a_pass_repeats_only_if_the_generators_are_seeded_alike_for_it():
    generator = random.Random()
    loader = loader_of(lambda _: generator.random())

    def run(seed):
        loader.generator.manual_seed(0)
        generator.seed(seed)
        return samples(loader, 1)

    assert run(1) == run(1) != run(2)


def test_generators_that_are_seeded_between_epochs_join_and_part():
    first, second = random.Random(1), random.Random(2)
    loader = loader_of(lambda _: first.random() == second.random())
    seen = []
    for seeds in [(1, 2), (3, 3), (4, 4), (5, 6)]:
        first.seed(seeds[0])
        second.seed(seeds[1])
        seen.append(set(samples(loader, 1)))
    assert seen == [{False}, {True}, {True}, {False}]


def test_a_new_pair_does_not_inherit_the_parting_of_an_old_one():
    loader = loader_of(None)
    for extra_draws, expected in [(1, {False}), (0, {True})]:
        pair = np.random.default_rng(7), np.random.default_rng(7)
        loader.dataset.function = lambda _, pair=pair, size=1 + extra_draws: pair[0].random() == pair[1].random(size)[0]
        assert set(samples(loader, 1)) == expected


@pytest.mark.slow
@every_kind
def test_what_worker_init_fn_seeds_does_not_depend_on_the_worker(make):
    """The first worker's seed is the one that the generator had."""

    def run(workers, replace):
        held = [make(42)]

        def initialise(worker):
            if replace or isinstance(held[0], np.random.Generator):
                held[0] = make(42 + worker)
            else:
                (held[0].manual_seed if isinstance(held[0], torch.Generator) else held[0].seed)(42 + worker)

        return samples(loader_of(slowly(lambda _: draw(held[0])), workers=workers, worker_init_fn=initialise))

    assert run(1, False) == run(3, False) == run(3, True)


def test_a_worker_init_fn_that_leaves_it_alone_changes_nothing():
    def run(**options):
        generators = [make(3) for make in KINDS.values()]
        return samples(loader_of(lambda _: list(map(draw, generators)), **options))

    assert run(worker_init_fn=random.seed) == run()


def test_one_that_a_class_holds_is_seeded():
    class Transform:
        generator = np.random.RandomState(0)

    assert len(set(samples(loader_of(lambda _: Transform().generator.random())))) == 64


@pytest.mark.many_cases
@every_kind
@pytest.mark.parametrize("seconds", [0, 0.002])
def test_two_that_merely_start_alike_part_for_any_number_of_workers(make, seconds):
    def run(workers):
        crop, colour = make(7), make(7)
        return samples(loader_of(slowly(lambda _: (draw(crop), draw(crop), draw(colour)), seconds), workers=workers))

    drawn = run(1)
    assert len(set(itertools.chain(*drawn))) == 3 * 64
    assert run(3) == drawn


@every_kind
def test_a_pair_stays_in_step_beside_a_third_that_parts(make):
    for_image, for_mask, for_colour = make(7), make(7), make(7)
    drawn = samples(loader_of(lambda _: (draw(for_image), draw(for_mask), draw(for_colour), draw(for_colour))))
    assert all(image == mask != colour for image, mask, colour, _ in drawn)


@every_kind
def test_one_that_is_used_now_and_then_parts_from_the_one_that_decides(make):
    gate, strength = make(7), make(7)
    drawn = samples(loader_of(lambda _: draw(strength) if draw(gate) < 0.5 else -1, 400), 1)
    assert 70 < sum(value > 0.5 for value in drawn) < 130


@pytest.mark.parametrize("kind", ["random", "Generator"])
def test_parts_of_a_dataset_that_have_one_seed_are_loaded_once(kind):
    generators = [KINDS[kind](7) for _ in range(40)]
    loader = loader_of(lambda index: draw(generators[index % 40]), 200)
    assert len(set(samples(loader))) == 400
    assert (starts(loader), decisions(loader, "reloaded")) == (1, [])


@pytest.mark.many_cases
@every_kind
@pytest.mark.parametrize("seconds", [0, 0.001])
def test_many_that_part_one_by_one_do_so_for_any_number_of_workers(make, seconds):
    def run(workers):
        generators = [make(7) for _ in range(6)]

        def load(index):
            return [draw(generator) for place, generator in enumerate(generators) if index % 23 != place]

        return samples(loader_of(slowly(load, seconds), 64, workers))

    drawn = run(1)
    assert len(set(drawn[-1])) == len(drawn[-1])
    assert run(3) == drawn


def test_untying_that_goes_on_for_long_is_explained():
    pairs = [(random.Random(7), random.Random(7)) for _ in range(96)]
    loader = loader_of(lambda index: (draw(pairs[index][0]), draw(pairs[index][0]), draw(pairs[index][1])), 96)
    with pytest.warns(UserWarning, match="give them different seeds") as caught:
        drawn = samples(loader, 1)
    assert len(caught) == 1
    assert len(set(itertools.chain(*drawn))) == 3 * 96


class Records(data.Dataset):
    """It has more objects than a walk can visit, and a pair of generators at two depths."""

    def __init__(self, records):
        self.records = records
        self.for_image = np.random.default_rng(5)
        self.for_mask = types.SimpleNamespace(steps=[{"flip": functools.partial(draw, np.random.default_rng(5))}])

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return draw(self.for_image), self.for_mask.steps[0]["flip"]()


class Record:
    def __init__(self):
        self.boxes = np.zeros(4)
        self.masks = [np.zeros(4)]


@pytest.mark.slow
def test_many_records_do_not_hide_a_deeper_generator():
    records = [Record() for _ in range(100_000)]

    def run(workers):
        order = torch.Generator().manual_seed(0)
        loader = unstall.DataLoader(Records(records), 4, True, num_workers=workers, generator=order, collate_fn=list)
        return samples(loader, 1)

    drawn = run(1)
    assert all(image == mask for image, mask in drawn)
    assert len(set(drawn)) == 32
    assert run(2) == drawn


def test_a_bad_sample_does_not_part_a_pair():
    for_image, for_mask = random.Random(7), random.Random(7)

    def load(index):
        image = for_image.random()
        return 1 / index and image == for_mask.random()

    with pytest.warns(UserWarning, match="skipped"):
        assert set(samples(loader_of(load, on_error="skip"))) == {True}


def test_two_loaders_stay_in_step():
    for_image, for_mask = random.Random(7), random.Random(7)
    images, masks = loader_of(lambda _: for_image.random()), loader_of(lambda _: for_mask.random())
    assert all(image == mask for _ in range(2) for image, mask in zip(images, masks, strict=True))


def test_two_loaders_that_may_fall_out_of_step_warn():
    colour, for_image, for_mask = (random.Random(7) for _ in range(3))
    images = loader_of(lambda _: (colour.random(), colour.random(), for_image.random()))
    masks = loader_of(lambda _: for_mask.random())
    with pytest.warns(UserWarning, match="fall out of step"):
        list(zip(images, masks, strict=True))


def loader_in_one_order(seed, order_seed=0, **options):
    generator = random.Random(seed)
    sampler = data.DistributedSampler(range(32), 1, 0, seed=order_seed)
    return unstall.DataLoader(Apply(32, lambda _: generator.random()), 4, sampler=sampler, num_workers=1, **options)


def test_two_loaders_with_one_order_and_other_base_seeds_warn_once():
    images, masks = loader_in_one_order(7), loader_in_one_order(7)
    with pytest.warns(UserWarning, match="mode='torch' to both") as caught:
        [list(zip(images, masks, strict=True)) for _ in range(2)]
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_the_cure_that_the_warning_names_keeps_them_in_step():
    images, masks = loader_in_one_order(7, mode="torch"), loader_in_one_order(7, mode="torch")
    assert all(torch.equal(image, mask) for image, mask in zip(images, masks, strict=True))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("seed", "order_seed"), [(8, 0), (7, 1)])
def test_loaders_with_another_seed_or_order_are_no_pair(seed, order_seed):
    pairs = zip(loader_in_one_order(7), loader_in_one_order(seed, order_seed), strict=True)
    assert not any(torch.equal(one, other) for one, other in pairs)


@pytest.mark.filterwarnings("error")
def test_loaders_that_run_one_after_the_other_are_no_pair():
    first, second = loader_in_one_order(7), loader_in_one_order(7)
    assert set(torch.cat(list(first)).tolist()).isdisjoint(torch.cat(list(second)).tolist())


def test_a_dropped_loader_causes_no_such_warning():
    colour, for_image, for_mask = (random.Random(7) for _ in range(3))
    cycle = [loader_of(lambda _: for_mask.random())]
    cycle.append(cycle)
    samples(cycle[0], 1)
    gc.collect()  # what survives is in the oldest generation, which is seldom collected
    del cycle
    drawn = samples(loader_of(lambda _: (colour.random(), colour.random(), for_image.random())), 1)
    assert len(set(itertools.chain(*drawn))) == 3 * 32


@pytest.mark.many_cases
@pytest.mark.parametrize("persistent", [None, True, False])
@pytest.mark.parametrize("between", [lambda generator, _: generator.random(), random.Random.seed], ids=["draw", "seed"])
def test_a_resumed_run_has_the_same_draws_whatever_the_loop_does_between_epochs(persistent, between):
    def run(epochs, state=None):
        generator = random.Random()
        loader = loader_of(lambda _: generator.random(), persistent_workers=persistent)
        if state is not None:
            loader.load_state_dict(state)
        for number in epochs:
            between(generator, number)
            yield samples(loader, 1), loader.state_dict()

    drawn, states = zip(*run(range(4)), strict=True)
    assert [one for one, _ in run([2, 3], states[1])] == list(drawn[2:])


def late_parting():
    """Its generators have no seed, and draw alike but for one sample."""
    first = np.random.default_rng()
    second = copy.deepcopy(first)
    return loader_of(lambda index: (first.random(), second.random(1 + (index == 5))[0].item()))


@pytest.mark.parametrize("taken", [1, 7, 9])
def test_a_resumed_run_has_the_same_draws_and_ties(taken):
    loader = late_parting()
    batches = itertools.chain.from_iterable([loader] * 3)
    list(itertools.islice(batches, taken))
    resumed = late_parting()
    resumed.load_state_dict(loader.state_dict())
    rest = list(batches)
    assert list(itertools.islice(itertools.chain.from_iterable([resumed] * 3), len(rest))) == rest
    assert all(one != other for one, other in rest[-1])


# ---- Seeding on first use ----

USES = {
    "copy": lambda generator: copy.deepcopy(generator).random(),
    "pickle": lambda generator: pickle.loads(pickle.dumps(generator)).random(),
    "isinstance": lambda generator: isinstance(generator, type(generator)) and generator.random(),
    "type": lambda generator: (
        type(generator) in (random.Random, np.random.RandomState, np.random.Generator) and generator.random()
    ),
    "shuffle": lambda generator: (generator.shuffle(order := list(range(30))), str(order))[1],
}


@pytest.mark.many_cases
@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("kind", ["random", "RandomState", "Generator"])
def test_any_first_use_finds_it_seeded(kind, use):
    def run(workers):
        generator = KINDS[kind](0)
        return samples(loader_of(lambda _: use(generator), 100, workers))

    drawn = run(1)
    assert len(set(drawn)) == 200
    assert run(3) == drawn


@pytest.mark.parametrize("kind", ["random", "RandomState", "Generator"])
def test_a_stored_method_finds_it_seeded(kind):
    def run(workers):
        method = KINDS[kind](0).random
        return samples(loader_of(lambda _: method(), 100, workers))

    assert len(set(run(1))) == 200
    assert run(3) == run(1)


@pytest.mark.many_cases
@pytest.mark.parametrize("method", ["gauss", "randrange", "uniform", "betavariate"])
def test_any_method_of_pythons_finds_it_seeded(method):
    def run(workers):
        generator = random.Random(0)
        return samples(loader_of(lambda _: getattr(generator, method)(1, 1 << 40), 100, workers))

    assert len(set(run(1))) == 200
    assert run(3) == run(1)


def sobol(generator):
    return lambda _: scipy.stats.qmc.Sobol(1, seed=generator).random().item()


def compiled_sampler(generator):
    sampler = scipy.stats.sampling.DiscreteAliasUrn(np.ones(50), random_state=generator)
    return lambda _: str(sampler.rvs(20))


@pytest.mark.parametrize("use", [sobol, compiled_sampler])
def test_scipy_finds_it_seeded(use):
    def run(workers):
        generator = np.random.default_rng(0)
        loader = loader_of(slowly(use(generator)), workers=workers)
        loader.dataset.generator = generator
        return samples(loader)

    drawn = run(1)
    assert len(set(drawn)) == 64
    assert run(3) == drawn


@pytest.fixture
def seedings(monkeypatch, tmp_path):
    """Gets an entry whenever a forked worker seeds a generator."""
    diary = Diary(tmp_path / "seedings")
    controls = seeded_generator.controls_of

    def counted(generator):
        seed, draw_from = controls(generator)
        return lambda value: (diary.write(0), seed(value)), draw_from

    monkeypatch.setattr(seeded_generator, "controls_of", counted)
    return diary


def test_generators_that_a_sample_leaves_alone_are_not_seeded(seedings):
    generators = [make(seed) for seed in range(100) for make in (random.Random, np.random.default_rng)]
    loader = loader_of(lambda index: generators[index % 200].random(), 1000, 1, persistent_workers=False)
    assert len(set(samples(loader, 1))) == 1000
    assert 1000 <= len(seedings.read()) < 1500


def test_a_large_first_batch_is_not_seeded_in_full(seedings):
    (batch,) = unstall.DataLoader(Apply(20_000), 20_000, num_workers=1, persistent_workers=False)
    assert batch.tolist() == list(range(20_000))
    assert len(seedings.read()) < 500


def test_stored_generators_keep_the_workers():
    generators = [make(0) for make in KINDS.values()]
    loader = loader_of(lambda _: [draw(generator) for generator in generators])
    samples(loader, 4)
    assert (starts(loader), decisions(loader, "reloaded")) == (1, [])


def test_a_generator_that_the_sampler_shares_keeps_the_workers():
    generator = torch.Generator().manual_seed(0)
    dataset = Apply(16, lambda _: draw(generator))
    loader = unstall.DataLoader(dataset, 4, sampler=data.RandomSampler(dataset, generator=generator), num_workers=2)
    assert len({value for _ in range(3) for batch in loader for value in batch.tolist()}) == 48
    assert starts(loader) == 1
