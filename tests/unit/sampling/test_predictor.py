"""Predictions equal the real sampler's later passes, and making them moves no real generator."""

import gc
import weakref

import pytest
import torch
from torch.utils import data

from unstall._sampling.history import PassHistory
from unstall._sampling.predictor import OrderPredictor, PassOrigin
from unstall._sampling.rng_offset import RngOffset, draw_steps

from unit.sampling.builders import count_draws, settings_for, started_cursor, take

SAMPLERS = {
    "shuffle": lambda generator: data.RandomSampler(range(11), generator=generator),
    "with replacement": lambda generator: data.RandomSampler(range(11), True, 9, generator),
    "subset": lambda generator: data.SubsetRandomSampler(range(20, 31), generator),
    "weighted": lambda generator: data.WeightedRandomSampler([1.0, 2.0, 3.0], 11, generator=generator),
    "sequential": lambda _: data.SequentialSampler(range(11)),
    "range": lambda _: range(11),
}


def begin_pass(settings, history, resumed=None):
    cursor = started_cursor(settings, history, resumed)
    origin = PassOrigin(cursor, history)
    origin.settle(cursor)
    return cursor, origin


def rest_of_pass(predictor):
    return [request.keys for request in iter(predictor.read, None)]


def predict_passes(predictor, count):
    """The seeds and the batches of each pass."""
    passes = [(predictor.pass_info, rest_of_pass(predictor))]
    while len(passes) < count:
        predictor.next_pass()
        passes.append((predictor.pass_info, rest_of_pass(predictor)))
    return passes


def real_pass(settings, history):
    cursor, origin = begin_pass(settings, history)
    return origin.pass_info, take(cursor)


def shuffled(**changes):
    return settings_for(data.RandomSampler(range(11)), workers=1, **changes)


@pytest.mark.parametrize("persistent", [None, True])
@pytest.mark.parametrize("source", ["global", "the sampler's", "shared with the loader"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_predictions_equal_the_real_passes_and_move_no_generator(name, source, persistent):
    generator = None if source == "global" else torch.Generator().manual_seed(5)
    settings = settings_for(SAMPLERS[name](generator), workers=1, persistent=persistent)
    if source == "shared with the loader":
        settings = settings._replace(generator=generator)
    history = PassHistory()
    cursor, origin = begin_pass(settings, history)

    real_generators = [torch.default_generator, generator or torch.default_generator]
    states = [real.get_state().tolist() for real in real_generators]
    predicted = predict_passes(OrderPredictor(origin, 0), 3)
    assert [real.get_state().tolist() for real in real_generators] == states

    first = (origin.pass_info, take(cursor))
    assert predicted == [first, real_pass(settings, history), real_pass(settings, history)]


def draws_whole_order(name, size):
    return {
        "shuffle": lambda: data.RandomSampler(range(size)),
        "subset": lambda: data.SubsetRandomSampler(range(size)),
        "weighted": lambda: data.WeightedRandomSampler(torch.ones(size), size),
        "few of many weights": lambda: data.WeightedRandomSampler(torch.ones(size), size // 2),
        "distributed": lambda: data.DistributedSampler(range(size), 2, 1),
    }[name]()


every_whole_order = pytest.mark.parametrize(
    "name", ["shuffle", "subset", "weighted", "few of many weights", "distributed"]
)


@every_whole_order
@pytest.mark.parametrize("is_resumed", [False, True])
def test_the_current_pass_is_predicted_without_another_draw(monkeypatch, name, is_resumed):
    settings = settings_for(draws_whole_order(name, 30), workers=1)
    history = PassHistory()
    position = started_cursor(settings, history).position() if is_resumed else None
    sizes = count_draws(monkeypatch)
    cursor, origin = begin_pass(settings, history, position)
    assert rest_of_pass(OrderPredictor(origin, 0)) == take(cursor)
    assert len(sizes) == 1


@every_whole_order
def test_no_pass_is_predicted_after_a_long_one(monkeypatch, name):
    sizes = count_draws(monkeypatch)
    cursor, origin = begin_pass(settings_for(draws_whole_order(name, 250_002), 10_000, workers=1), PassHistory())
    predictor = OrderPredictor(origin, 0)
    first, *later = predict_passes(predictor, 3)
    assert first == (origin.pass_info, take(cursor))
    assert later == [(origin.pass_info, [])] * 2
    assert len(sizes) == 1


def test_a_long_draw_is_not_repeated_once_the_sampler_has_given_all_its_batches(monkeypatch):
    sizes = count_draws(monkeypatch)
    sampler = data.WeightedRandomSampler(torch.ones(250_002), 2)
    cursor, origin = begin_pass(settings_for(sampler, workers=1), PassHistory())
    assert cursor.ended
    assert OrderPredictor(origin, cursor.reader.count).read() is None
    assert len(sizes) == 1


def test_a_long_pass_in_sequence_costs_no_draw_so_the_next_is_predicted():
    _, origin = begin_pass(settings_for(data.SequentialSampler(range(250_002)), 10_000, workers=1), PassHistory())
    (_, first), (_, second) = predict_passes(OrderPredictor(origin, 0), 2)
    assert second == first


@every_whole_order
def test_a_finished_pass_holds_no_order_and_can_still_be_predicted(monkeypatch, name):
    cursor, origin = begin_pass(settings_for(draws_whole_order(name, 30), workers=1), PassHistory())
    batches = take(cursor)
    sizes = count_draws(monkeypatch)
    assert rest_of_pass(OrderPredictor(origin, 0)) == batches
    assert len(sizes) == 1


def test_only_the_first_pass_skips_batches():
    _, origin = begin_pass(settings_for(range(6), workers=1), PassHistory())
    passes = predict_passes(OrderPredictor(origin, 2), 2)
    assert [batches for _, batches in passes] == [[[4, 5]], [[0, 1], [2, 3], [4, 5]]]


def test_a_distributed_sampler_is_expected_to_get_the_next_epoch():
    sampler = data.DistributedSampler(range(24), num_replicas=2, rank=1)
    sampler.set_epoch(4)
    settings = settings_for(sampler, workers=1)
    history = PassHistory()
    _, origin = begin_pass(settings, history)
    _, predicted = predict_passes(OrderPredictor(origin, 0), 2)
    assert sampler.epoch == 4
    sampler.set_epoch(5)
    assert predicted == real_pass(settings, history)


def test_an_epoch_that_the_user_leaves_alone_is_expected_to_stay():
    settings = settings_for(data.DistributedSampler(range(24), num_replicas=2, rank=1), workers=1)
    history = PassHistory()
    real_pass(settings, history)
    _, origin = begin_pass(settings, history)
    _, predicted = predict_passes(OrderPredictor(origin, 0), 2)
    assert predicted == real_pass(settings, history)


def test_a_pass_that_was_resumed_from_a_shuffles_seed_is_predicted():
    history = PassHistory()
    position = started_cursor(shuffled(), history).position()._replace(shuffle_seed=17)
    cursor, origin = begin_pass(shuffled(), history, position)
    expected = torch.randperm(11, generator=torch.Generator().manual_seed(17)).split(2)
    assert rest_of_pass(OrderPredictor(origin, 0)) == take(cursor) == [batch.tolist() for batch in expected]


def test_a_subclass_of_a_known_sampler_is_not_predicted():
    class Subclass(data.RandomSampler):
        pass

    _, origin = begin_pass(settings_for(Subclass(range(11)), workers=1), PassHistory())
    assert origin.core is None
    assert not origin.pass_info.by_index


@pytest.mark.parametrize(("draws_between", "expected"), [(0, True), (1, False)])
def test_a_predictor_can_tell_whether_it_would_have_been_right(draws_between, expected):
    history = PassHistory()
    cursor, origin = begin_pass(shuffled(), history)
    predictor = OrderPredictor(origin, 0)
    rest_of_pass(predictor)
    take(cursor)
    torch.rand(draws_between)
    _, next_origin = begin_pass(shuffled(), history)
    assert predictor.expects(next_origin) is expected


def test_seeding_torch_again_repeats_the_seed_of_a_pass_under_a_new_number():
    history = PassHistory()
    origins = []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        origins.append(begin_pass(shuffled(), history)[1])
    first, second, third = (origin.pass_info for origin in origins)
    assert second.seed != first.seed
    assert third == first._replace(number=2)
    assert [origin.fresh for origin in origins] == [True, True, False]


def test_a_predictor_in_mid_pass_keeps_no_sampler_alive_in_a_cycle():
    sampler = data.RandomSampler(range(11))
    predictor = OrderPredictor(begin_pass(settings_for(sampler, workers=1), PassHistory())[1], 0)
    predictor.read()
    reference = weakref.ref(sampler)
    gc.disable()
    try:
        del sampler, predictor
        assert reference() is None
    finally:
        gc.enable()


def test_with_the_rng_offset_predictions_allow_for_other_draws():
    history = PassHistory()
    offset = RngOffset()

    def run_epoch():
        cursor, origin = begin_pass(shuffled(), history)
        offset.observe(cursor.number, origin.state, False)
        batches = take(cursor)
        torch.rand(7)
        return origin, batches

    for _ in range(3):
        origin, _ = run_epoch()
    assert offset.steps == 11  # two steps for the shuffle's seed, seven for the floats, and two for the base seed
    _, *predicted = predict_passes(OrderPredictor(origin, 0, offset.steps), 3)
    assert [batches for _, batches in predicted] == [run_epoch()[1], run_epoch()[1]]


def observe_distances(offset, distances):
    """Begin pass 0, and then one pass after each distance. Returns the numbers of those that the offset explains."""
    generator = torch.Generator().manual_seed(0)
    explained = []
    for number, distance in enumerate([0, *distances]):
        draw_steps(generator, distance)
        if offset.observe(number, generator.get_state(), False):
            explained.append(number)
    return explained


@pytest.mark.parametrize(
    ("distances", "explained", "steps"),
    [
        ([5], [], None),
        ([5, 5], [2], 5),
        ([5, 6, 5], [], None),
        ([5, 5, 9, 5], [2, 4], 5),
        ([5, 5, 9, 9], [2, 4], 9),
        ([3000, 3000], [2], 3000),
        ([70_000, 70_000], [], None),
    ],
)
def test_an_rng_offset_is_a_distance_that_came_twice_in_a_row(distances, explained, steps):
    offset = RngOffset()
    assert observe_distances(offset, distances) == explained
    assert offset.steps == steps


def test_after_several_different_distances_the_offset_is_measured_only_now_and_then():
    assert observe_distances(RngOffset(), [1, 2, 3, 4, *[5] * 14]) == [17]
