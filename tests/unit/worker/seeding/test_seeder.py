"""The seeder of one worker, run in this process on a fake clock."""

import random
import types

import numpy as np
import pytest
import torch

from unstall._inspect.walk import Fingerprint
from unstall._rng.generators import controls_of, digest_of, global_generators, restored_if_moved
from unstall._rng.seeds import PassInfo
from unstall._sampling.stored_seeds import StoredSeeds
from unstall._transport.messages import TaskHeader
from unstall._worker.seeding import seeder as seeder_module
from unstall._worker.seeding.seeder import Seeder

TASK = 1
TRIAL_CALLS = 64
LAZY_KINDS = [random.Random, np.random.RandomState, np.random.default_rng]


def torch_generator(seed):
    return torch.Generator().manual_seed(seed)


ALL_KINDS = [*LAZY_KINDS, torch_generator]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(seeder_module, "perf_counter", lambda: clock.now)
    with restored_if_moved(global_generators()):
        yield clock


def header(pass_seed=100, seed_all=False, groups=()):
    return TaskHeader(PassInfo(0, pass_seed, False, 0), 0, seed_all, False, groups)


def seeder_for(stored=(), *, own_seeds=None, untouched=None, threaded=False, names=(), reachable=()):
    """By default the generators are as the main process first saw them."""
    if own_seeds is None:
        own_seeds = {digest_of(generator): digest_of(generator) for generator in stored}
    objects = {id(value): value for value in reachable}
    fingerprint = Fingerprint(generators=list(stored), names=set(names), objects=objects)
    seeder = Seeder(fingerprint, own_seeds, untouched, threaded)
    seeder.adopt(header())
    return seeder


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator).item()
    return generator.random()


def draw_globals():
    return torch.rand(()).item(), random.random(), np.random.rand()


def call(seeder, position, load, purpose="sample"):
    seeder.seed(purpose, position, (TASK, position))
    return load()


def run_trial(seeder, load=lambda: None):
    for position in range(TRIAL_CALLS):
        call(seeder, position, load)
    seeder.end_task(TASK)


@pytest.mark.parametrize("make", ALL_KINDS)
def test_draws_do_not_depend_on_the_worker_or_on_what_it_loaded_before(make):
    def draws_of_a_new_worker(positions):
        stored = make(0)
        seeder = seeder_for([stored])
        return {position: call(seeder, position, lambda: (*draw_globals(), draw(stored))) for position in positions}

    in_order = draws_of_a_new_worker([0, 1, 2, 3])
    assert draws_of_a_new_worker([3, 1]) == {3: in_order[3], 1: in_order[1]}
    assert len({value for values in in_order.values() for value in values}) == 16


def test_each_pass_and_purpose_has_its_own_draws():
    seeder = seeder_for()
    first = call(seeder, 5, draw_globals)
    collation = call(seeder, 5, draw_globals, purpose="collate")
    seeder.adopt(header(pass_seed=101))
    next_pass = call(seeder, 5, draw_globals)
    assert len({*first, *collation, *next_pass}) == 9
    seeder.adopt(header())
    assert call(seeder, 5, draw_globals) == first


def first_draw(stored, **options):
    return call(seeder_for([stored], **options), 0, lambda: draw(stored))


def test_a_stored_generator_follows_its_own_seed_and_not_its_present_state():
    def with_own_seed(stored, own_seed):
        return first_draw(stored, own_seeds={digest_of(stored): own_seed})

    assert with_own_seed(random.Random(1), 7) == with_own_seed(random.Random(2), 7)
    assert with_own_seed(random.Random(1), 7) != with_own_seed(random.Random(1), 8)


def test_a_generator_that_each_worker_seeded_for_itself_draws_alike_in_all():
    assert first_draw(random.Random(1), own_seeds={}) == first_draw(random.Random(2), own_seeds={})
    # One worker may happen to seed it into the state that the main process has.
    assert first_draw(random.Random(1), untouched=set()) == first_draw(random.Random(2), own_seeds={})


@pytest.mark.parametrize("make", LAZY_KINDS)
def test_seeding_on_first_use_gives_the_draws_of_seeding_before_the_call(make):
    def two_calls(threaded):
        stored = make(0)
        seeder = seeder_for([stored], threaded=threaded)
        return [call(seeder, position, lambda: [draw(stored), draw(stored)]) for position in (0, 1)]

    assert two_calls(threaded=False) == two_calls(threaded=True)


def test_a_lazy_generator_is_not_seeded_until_it_is_used():
    bits = np.random.PCG64(0)
    stored = np.random.Generator(bits)
    seeder = seeder_for([stored])
    call(seeder, 0, draw_globals)
    assert bits.state == np.random.PCG64(0).state
    assert draw(stored) != draw(np.random.default_rng(0))


def test_a_generator_whose_method_is_stored_is_seeded_before_the_call():
    stored = random.Random(0)
    method = stored.random
    assert call(seeder_for([stored], reachable=[method]), 0, method) == first_draw(random.Random(0))


def test_generators_that_the_whole_trial_left_alone_are_parked():
    seeder = seeder_for()
    for position in range(TRIAL_CALLS):
        call(seeder, position, lambda: None)
        assert not seeder.idle
    seeder.end_task(TASK)
    assert seeder.idle
    state = random.getstate()
    call(seeder, 100, lambda: None)
    assert random.getstate() == state
    seeder.end_task(TASK)
    assert seeder.surprises == 0


def test_a_generator_that_the_trial_used_is_still_seeded():
    expected = call(seeder_for(), 100, random.random)
    seeder = seeder_for()
    run_trial(seeder, random.random)
    parked_state = torch.get_rng_state()
    assert call(seeder, 100, random.random) == expected
    assert torch.equal(torch.get_rng_state(), parked_state)


@pytest.mark.parametrize(("seconds", "parks"), [(0.004, True), (0.006, False)])
def test_parking_is_only_for_cheap_samples(clock, seconds, parks):
    def load():
        clock.now += seconds

    seeder = seeder_for()
    run_trial(seeder, load)
    assert seeder.idle is parks


@pytest.mark.parametrize("options", [{"threaded": True}, {"names": ["initial_seed"]}])
def test_nothing_is_parked_where_a_use_could_go_unseen(options):
    seeder = seeder_for(**options)
    run_trial(seeder)
    assert not seeder.idle


@pytest.mark.parametrize("index", range(3))
def test_a_draw_from_a_parked_generator_is_a_surprise_and_the_retry_is_seeded(index):
    load = controls_of(global_generators()[index]).draw
    expected = call(seeder_for(), 100, load)
    seeder = seeder_for()
    run_trial(seeder)
    assert call(seeder, 100, load) != expected
    seeder.end_task(TASK)
    assert seeder.surprises == 1
    assert call(seeder, 100, load) == expected
    run_trial(seeder)
    assert (seeder.surprises, seeder.idle) == (1, False)


def test_a_header_can_end_parking_without_a_surprise():
    expected = call(seeder_for(), 100, draw_globals)
    seeder = seeder_for()
    run_trial(seeder)
    seeder.adopt(header(seed_all=True))
    assert call(seeder, 100, draw_globals) == expected
    assert seeder.surprises == 0


@pytest.mark.parametrize("make", ALL_KINDS)
def test_generators_that_start_alike_get_equal_seeds_and_are_reported_in_step(make):
    stored = [make(7), make(8), make(7)]
    seeder = seeder_for(stored)
    image, unrelated, mask = call(seeder, 0, lambda: [draw(generator) for generator in stored])
    assert image == mask != unrelated
    assert seeder.end_task(TASK) == {0: {((0, 2), ())}}


@pytest.mark.parametrize("make", ALL_KINDS)
def test_unequal_draws_untie_generators_and_make_the_result_stale(make):
    first = make(7)
    second = make(7)
    seeder = seeder_for([first, second])
    call(seeder, 0, lambda: [draw(first), draw(second), draw(second)])
    uses = seeder.end_task(TASK)[0]
    assert uses == {((0, 1), ((0,), (1,)))}

    in_main_process = StoredSeeds()
    assert not in_main_process.is_stale(uses)
    in_main_process.untie(uses)
    assert in_main_process.is_stale(uses)

    seeder.adopt(header(groups=in_main_process.groups))
    assert call(seeder, 0, lambda: draw(first) != draw(second))
    assert seeder.end_task(TASK) is None


def test_untying_changes_nothing_for_a_call_that_used_one_lazy_member():
    stored = [random.Random(7), random.Random(7)]
    seeder = seeder_for(stored)
    while_tied = call(seeder, 0, lambda: draw(stored[1]))
    uses = seeder.end_task(TASK)[0]
    assert uses == {((1,), ((1,),))}

    in_main_process = StoredSeeds()
    in_main_process.untie(uses)
    assert in_main_process.groups == (0, 1)
    assert not in_main_process.is_stale(uses)
    seeder.adopt(header(groups=in_main_process.groups))
    assert call(seeder, 0, lambda: draw(stored[1])) == while_tied


def test_each_task_is_told_only_its_own_uses_of_ties():
    stored = [random.Random(7), random.Random(7)]
    seeder = seeder_for(stored)
    for task, position in [(1, 4), (2, 0)]:
        seeder.seed("sample", position, (task, position))
        list(map(draw, stored))
    assert list(seeder.end_task(2)) == [0]
    assert list(seeder.end_task(1)) == [4]


@pytest.mark.parametrize("seeds_again", [False, True])
def test_a_threads_first_draw_is_noted_though_another_task_has_ended_before_it(seeds_again):
    generator = random.Random(5)
    seeder = seeder_for([generator], threaded=True)
    seeder.adopt(header()._replace(in_turn=True))
    seeder.seed("spare", 0, (TASK, 0))
    seeder.end_task(TASK)
    assert seeder.take_used() == {}
    generator.random()
    if seeds_again:
        seeder.seed("spare", 1, (TASK + 1, 0))
    seeder.end_task(TASK + 1)
    assert list(seeder.take_used()) == [0]
