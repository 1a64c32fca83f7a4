"""Every kind of generator is read, restored and seeded in the same way."""

import random

import numpy as np
import pytest
import torch

from unstall._rng import generators
from unstall._util import typed_json

KINDS = {
    "torch": lambda seed: torch.Generator().manual_seed(seed),
    "random": random.Random,
    "RandomState": np.random.RandomState,
    "RandomState over PCG64": lambda seed: np.random.RandomState(np.random.PCG64(seed)),
    "Generator": np.random.default_rng,
    "BitGenerator": np.random.Philox,
}
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def draw(generator):
    return generators.controls_of(generator).draw()


@every_kind
def test_a_state_survives_being_saved_as_text(make):
    original = make(0)
    draw(original)
    restored = make(1)
    generators.set_state(restored, typed_json.read(typed_json.write(generators.get_state(original))))
    assert draw(restored) == draw(original)


@every_kind
@pytest.mark.parametrize("describe", [generators.digest_of, generators.comparable_state])
def test_digests_and_comparable_states_change_only_with_a_draw(make, describe):
    generator = make(0)
    before = describe(generator)
    assert describe(generator) == describe(make(0)) == before
    draw(generator)
    assert describe(generator) != before


@every_kind
def test_seeding_gives_the_draws_of_a_new_generator_with_that_seed(make):
    generator = make(0)
    controls = generators.controls_of(generator)
    controls.draw()
    controls.seed(42)
    assert controls.draw() == draw(make(42))


@pytest.mark.parametrize(("name", "bits"), [("torch", 63), ("RandomState", 32), ("random", 64), ("Generator", 64)])
def test_each_library_gets_as_much_of_a_seed_as_it_always_has(name, bits):
    generator = KINDS[name](0)
    generators.controls_of(generator).seed(2**64 - 1)
    assert generators.digest_of(generator) == generators.digest_of(KINDS[name](2**bits - 1))


@every_kind
def test_a_new_generator_like_another_is_separate_and_follows_the_same_seed(make):
    original = generators.controls_of(make(0))
    similar = generators.controls_of(generators.new_like(make(1)))
    original.seed(7)
    similar.seed(7)
    assert [original.draw(), original.draw()] == [similar.draw(), similar.draw()]


def test_spawning_counts_as_a_use_and_follows_the_seed():
    generator = np.random.default_rng(0)
    before = generators.comparable_state(generator)
    generator.bit_generator.seed_seq.spawn(1)
    assert generators.comparable_state(generator) != before
    generators.controls_of(generator).seed(3)
    assert generator.spawn(1)[0].random() == np.random.default_rng(3).spawn(1)[0].random()


@every_kind
@pytest.mark.parametrize(
    "guard",
    [
        lambda generator: generators.untouched({"name": generator}),
        lambda generator: generators.restored_if_moved([generator]),
    ],
    ids=["untouched", "restored_if_moved"],
)
def test_draws_in_a_guarded_block_leave_no_trace_even_if_it_raises(make, guard):
    generator = make(0)

    def draw_and_fail():
        with guard(generator):
            draw(generator)
            raise KeyError

    with pytest.raises(KeyError):
        draw_and_fail()
    assert draw(generator) == draw(make(0))


def test_a_generator_that_has_not_moved_is_not_written_to():
    class ReadOnly(random.Random):
        def setstate(self, state):
            pytest.fail("the state was set")

    with generators.restored_if_moved([ReadOnly(0)]):
        pass


def test_only_states_and_generators_with_a_name_in_common_meet():
    kept = random.Random(0)
    restored = random.Random(0)
    states = generators.get_states({"restored": random.Random(1), "gone": np.random.default_rng(0)})
    generators.set_states({"kept": kept, "restored": restored}, states)
    assert (kept.random(), restored.random()) == (random.Random(0).random(), random.Random(1).random())


def test_names_are_those_in_saved_states():
    assert [generators.name_of(position, make(0)) for position, make in enumerate(KINDS.values())] == [
        "0:Generator:cpu",
        "1:Random:cpu",
        "2:RandomState:cpu",
        "3:RandomState:cpu",
        "4:PCG64:cpu",
        "5:Philox:cpu",
    ]


def test_numpys_generators_show_the_bit_generator_that_they_share():
    bits = np.random.PCG64(0)
    for holder in (bits, np.random.Generator(bits), np.random.RandomState(bits)):
        assert generators.bit_generator_of(holder) is bits


def test_the_global_generators_are_those_behind_each_librarys_functions():
    def draw_from_all():
        return torch.rand(()).item(), random.random(), np.random.rand()

    with generators.restored_if_moved(generators.global_generators()):
        first = draw_from_all()
    assert draw_from_all() == first
    assert all(map(generators.is_global_generator, generators.global_generators()))
    assert not generators.is_global_generator(random.Random(0))
