"""The cursor reads the real sampler when torch would, and can be rewound, saved and started anew."""

import random

import pytest
import torch
from torch.utils import data

from unstall._sampling import cursor as cursor_module
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.history import PassHistory

from unit.sampling.builders import new_timing, settings_for, started_cursor, take, window_of


class Counting:
    """Yields 0, 1, 2 ..., and counts how many it has been asked for. It raises `error` in place of its last index."""

    def __init__(self, length, error=None):
        self.length = length
        self.error = error
        self.reads = 0

    def __iter__(self):
        for index in range(self.length):
            if self.error is not None and index == self.length - 1:
                raise self.error
            self.reads += 1
            yield index


class ShuffledAtIter:
    """Draws as soon as ``iter()`` is called, from the ``random`` module and from torch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        indices = torch.randperm(12).tolist()
        random.shuffle(indices)
        return iter(indices)


def distributed(rank=0, seed=0):
    return data.DistributedSampler(range(24), num_replicas=2, rank=rank, seed=seed)


def test_without_workers_nothing_is_read_until_a_batch_is_wanted():
    sampler = Counting(10)
    cursor = started_cursor(settings_for(sampler), PassHistory())
    assert sampler.reads == 0
    assert cursor.advance().keys == [0, 1]
    assert sampler.reads == 2


def test_with_workers_start_reads_the_lead_and_each_delivery_one_more():
    sampler = Counting(20)
    cursor = SamplerCursor(settings_for(sampler, workers=2), PassHistory(), new_timing(), None)
    assert sampler.reads == 0
    cursor.start()
    assert window_of(cursor) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert take(cursor, 1) == [[0, 1]]
    assert sampler.reads == 10


def test_requests_are_numbered_and_the_last_may_be_short():
    cursor = started_cursor(settings_for(range(5), workers=2), PassHistory())
    described = [(request.number, request.offset, request.size) for request in cursor.window]
    assert described == [(0, 0, 2), (1, 2, 2), (2, 4, 1)]
    assert cursor.ended
    assert not cursor.finished
    take(cursor)
    assert cursor.finished


@pytest.mark.parametrize("batch_size", [None, 5])
@pytest.mark.parametrize("make_sampler", [lambda: data.RandomSampler(range(12)), ShuffledAtIter])
def test_the_order_and_the_draws_are_those_of_torchs_loader(make_sampler, batch_size):
    def run(read_pass):
        torch.manual_seed(1)
        random.seed(1)
        return [read_pass(), read_pass(), torch.rand(()).item(), random.random()]

    loader = data.DataLoader(range(12), batch_size, sampler=make_sampler(), collate_fn=lambda keys: keys)
    settings = settings_for(make_sampler(), batch_size)
    history = PassHistory()
    assert run(lambda: take(started_cursor(settings, history))) == run(lambda: list(loader))


def test_persistent_workers_draw_one_base_seed_for_all_passes():
    settings = settings_for(range(4), workers=1, persistent=True)
    history = PassHistory()
    first = started_cursor(settings, history)
    state = torch.get_rng_state()
    second = started_cursor(settings, history)
    assert torch.equal(torch.get_rng_state(), state)
    assert (first.drawn_seed, second.drawn_seed) == (first.base_seed, None)
    assert second.base_seed != first.base_seed


def test_only_the_time_inside_the_sampler_is_counted(monkeypatch):
    sampler = Counting(10)
    elsewhere = []
    monkeypatch.setattr(cursor_module, "perf_counter", lambda: 0.25 * sampler.reads + sum(elsewhere))
    timing = new_timing()
    cursor = SamplerCursor(settings_for(sampler), PassHistory(), timing, None)
    cursor.start()
    cursor.advance()
    elsewhere.append(100.0)
    cursor.advance()
    assert timing.sampler_seconds == 1.0


def test_a_samplers_exception_waits_for_its_turn():
    error = ValueError("no more")
    cursor = started_cursor(settings_for(Counting(5, error), workers=1), PassHistory())
    cursor.advance()
    assert [(request.keys, request.error) for request in cursor.window] == [
        ([0, 1], None),
        ([2, 3], None),
        (None, error),
    ]


def test_each_delivery_takes_a_step_of_the_epoch():
    cursor = SamplerCursor(settings_for(range(10)), PassHistory(), new_timing(), 3)
    cursor.start()
    take(cursor, 2)
    assert (cursor.delivered, cursor.steps_left) == (2, 1)


def test_looking_at_upcoming_batches_reads_no_further_and_loses_none():
    sampler = Counting(10)
    cursor = started_cursor(settings_for(sampler, workers=1), PassHistory())
    upcoming = cursor.upcoming(after=0)
    assert [next(upcoming), next(upcoming)] == [[2, 3], [4, 5]]
    assert sampler.reads == 6
    assert take(cursor) == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]


def test_replacements_are_widened_once_to_the_nearest_batches_on_both_sides():
    cursor = started_cursor(settings_for(range(8), on_error="replace"), PassHistory())
    take(cursor, 2)
    request = cursor.advance()
    assert cursor.batch_spec(request).replacements in ([0, 1], [2, 3])
    assert cursor.widen_replacements(request)
    assert cursor.batch_spec(request).replacements == [2, 3, 0, 1, 6, 7]
    assert not cursor.widen_replacements(request)


def test_rewinding_puts_back_the_batch_that_was_being_delivered():
    cursor = started_cursor(settings_for(range(8), workers=1), PassHistory())
    take(cursor, 2)
    cursor.rewind(1)
    cursor.rewind(1)
    assert cursor.delivered == 1
    assert take(cursor) == [[2, 3], [4, 5], [6, 7]]


def test_rewinding_a_call_that_delivered_nothing_repeats_no_batch():
    cursor = started_cursor(settings_for(range(8), workers=1), PassHistory())
    take(cursor, 2)
    cursor.rewind(2)
    assert take(cursor) == [[4, 5], [6, 7]]


def test_an_interruption_inside_the_sampler_ends_the_pass_with_an_error():
    cursor = started_cursor(settings_for(Counting(4, KeyboardInterrupt())), PassHistory())
    take(cursor, 1)
    with pytest.raises(KeyboardInterrupt):
        cursor.advance()
    cursor.rewind(1)
    assert cursor.position().read == 1
    assert "Ctrl-C interrupted the sampler" in str(cursor.advance().error)


def test_a_rewound_copy_leaves_the_cursor_as_it_is():
    cursor = started_cursor(settings_for(range(12), workers=1), PassHistory())
    take(cursor, 2)
    earlier = cursor.copy_at(1).position()
    current = cursor.position()
    assert (earlier.delivered, earlier.waiting) == (1, (1, 2, 3))
    assert (current.delivered, current.waiting) == (2, (2, 3))


RESUMED_SAMPLERS = {
    "shuffle": lambda: data.RandomSampler(range(12)),
    "own generator": lambda: data.RandomSampler(range(12), generator=torch.Generator().manual_seed(3)),
    "weighted": lambda: data.WeightedRandomSampler([1.0] * 12, 12),
    "distributed": distributed,
    "the user's own": ShuffledAtIter,
}


@pytest.mark.parametrize("taken", [1, 5])
@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("name", RESUMED_SAMPLERS)
def test_a_replay_gives_the_rest_of_the_pass_and_moves_no_generator(name, batch_size, taken):
    def new_settings():
        return settings_for(RESUMED_SAMPLERS[name](), batch_size, workers=1)

    cursor = started_cursor(new_settings(), PassHistory())
    take(cursor, taken)
    position = cursor.position()
    rest = take(cursor)

    torch.manual_seed(99)
    random.seed(99)
    torch_state = torch.get_rng_state()
    python_state = random.getstate()
    resumed = started_cursor(new_settings(), PassHistory(), position)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state
    assert (resumed.delivered, resumed.base_seed) == (taken, cursor.base_seed)
    assert take(resumed) == rest


def test_a_replay_keeps_the_batches_that_a_later_one_overtook():
    cursor = started_cursor(settings_for(range(10), workers=2), PassHistory())
    cursor.deliver(cursor.window[2])
    resumed = started_cursor(settings_for(range(10), workers=2), PassHistory(), cursor.position())
    assert take(resumed) == [[0, 1], [2, 3], [6, 7], [8, 9]]


def test_a_replay_restores_the_saved_epoch():
    sampler = distributed()
    sampler.set_epoch(7)
    position = started_cursor(settings_for(sampler, workers=1), PassHistory()).position()
    new_sampler = distributed()
    resumed = started_cursor(settings_for(new_sampler, None, workers=1), PassHistory(), position)
    assert new_sampler.epoch == 7
    assert take(resumed) == list(sampler)


@pytest.mark.parametrize(
    ("saved", "replayed"), [([0, 1, 2, 3], [3, 2, 1, 0]), (distributed(seed=0), distributed(rank=1, seed=1))]
)
def test_a_replay_that_gives_another_order_warns(saved, replayed):
    position = started_cursor(settings_for(saved, workers=1), PassHistory()).position()
    with pytest.warns(UserWarning, match="did not give the saved pass again"):
        started_cursor(settings_for(replayed, workers=1), PassHistory(), position)


def test_another_rank_replays_its_own_share_without_a_warning():
    cursor = started_cursor(settings_for(distributed(rank=0), None, workers=1), PassHistory())
    take(cursor, 3)
    resumed = started_cursor(settings_for(distributed(rank=1), None, workers=1), PassHistory(), cursor.position())
    assert take(resumed) == list(distributed(rank=1))[3:]


def test_set_epoch_after_start_begins_the_order_anew():
    sampler = distributed()
    cursor = started_cursor(settings_for(sampler, None, workers=1), PassHistory())
    assert not cursor.follow_set_epoch()
    sampler.set_epoch(3)
    assert cursor.follow_set_epoch()
    assert not cursor.has_new_epoch()
    assert cursor.identity() == (0, (3,))
    assert take(cursor) == list(sampler)


def test_reading_again_for_set_epoch_leaves_no_trace_in_torchs_generator():
    sampler = ShuffledAtIter()
    cursor = started_cursor(settings_for(sampler, workers=1), PassHistory())
    state = torch.get_rng_state()
    sampler.set_epoch(1)
    assert cursor.follow_set_epoch()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_sampler_that_advances_its_own_epoch_is_not_read_again():
    class Advancing:
        epoch = 0

        def __iter__(self):
            self.epoch += 1
            yield from range(8)

    cursor = started_cursor(settings_for(Advancing(), workers=1), PassHistory())
    assert cursor.epochs == (0,)
    assert not cursor.follow_set_epoch()
