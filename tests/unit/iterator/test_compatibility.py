"""How much of a saved state applies to a loader. Any warning that a test does not expect is an error."""

import pytest
import torch
from torch.utils import data

from unstall._config.settings import Settings
from unstall._iterator.compatibility import (
    applicable_state,
    shape_of,
    warn_if_earlier_epoch,
    warn_if_from_another_rank,
)
from unstall._iterator.state_format import LoaderShape
from unstall._sampling.position import Position, WorkerStates
from unstall._system.topology import Topology
from unstall._transport.worker_state import WorkerState

from unit.iterator.builders import settings_of, state_of

MID_PASS = Position(number=0, delivered=1)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(12))


def states_of(*states, rank=0):
    return WorkerStates(rank, len(states), 0, 0, states)


@pytest.fixture
def second_rank(monkeypatch):
    monkeypatch.setattr(Settings, "topology", Topology(rank=1, world_size=2))


def test_the_shape_of_a_shuffle():
    assert shape_of(settings_of(range(10), 4, True)) == LoaderShape(False, 10, 3, 4, 1, "RandomSampler", ("torch",))


def test_a_samplers_replicas_count_as_ranks():
    sampler = data.DistributedSampler(range(12), num_replicas=3, rank=0)
    assert shape_of(settings_of(range(12), 2, sampler=sampler)).world_size == 3


def test_counting_a_samplers_batches_leaves_no_trace_in_the_generators():
    class ShufflesToCount(list):
        def __len__(self):
            return len(torch.randperm(5))

    settings = settings_of(range(5), batch_sampler=ShufflesToCount())
    before = torch.get_rng_state()
    assert shape_of(settings).batches == 5
    assert torch.equal(torch.get_rng_state(), before)


def test_a_pass_goes_on_with_another_number_of_shared_workers():
    saved = state_of(settings_of(range(12), 4), position=MID_PASS)
    assert applicable_state(saved, settings_of(range(12), 4, num_workers=1)) == saved


def test_another_shape_is_refused_in_mid_pass_with_the_differences():
    saved = state_of(settings_of(range(12), 4), position=MID_PASS)
    with pytest.raises(ValueError, match=r"after 1 batches.*: batches was 3 and is 6; batch size was 4 and is 2\."):
        applicable_state(saved, settings_of(range(12), 2))


@pytest.mark.parametrize("delivered", [0, 3])
def test_another_shape_begins_a_new_pass_from_either_end_of_the_saved_one(delivered):
    between_passes = state_of(settings_of(range(12), 4))
    saved = between_passes._replace(position=Position(0, delivered), worker_states=states_of(WorkerState("g")))
    assert applicable_state(saved, settings_of(range(12), 2)) == between_passes


def test_the_states_of_other_workers_are_dropped_with_a_warning_and_the_order_goes_on():
    settings = settings_of(range(12), 4, num_workers=1, mode="torch")
    saved = state_of(settings, position=MID_PASS, worker_states=states_of(WorkerState("a"), WorkerState("b")))
    with pytest.warns(UserWarning, match="num_workers=2. With 1, the order goes on exactly"):
        assert applicable_state(saved, settings) == saved._replace(worker_states=None)


def test_the_states_of_another_rank_are_dropped_in_silence():
    settings = settings_of(range(12), 4, num_workers=1, mode="torch")
    saved = state_of(settings, position=MID_PASS, worker_states=states_of(WorkerState("a"), rank=1))
    assert applicable_state(saved, settings) == saved._replace(worker_states=None)


def test_a_stream_goes_on_from_its_own_state():
    settings = settings_of(Stream(), 4, num_workers=1)
    saved = state_of(settings, position=MID_PASS, worker_states=states_of(WorkerState(None, "at 4")))
    assert applicable_state(saved, settings) == saved


@pytest.mark.parametrize(
    ("worker_states", "reason"),
    [
        (None, "its place was not saved"),
        (states_of(None, None), "its state was saved on rank 0, with num_workers=2"),
        (states_of(WorkerState(problem="it has no state")), "it has no state"),
    ],
)
def test_a_stream_that_cannot_go_on_restarts_and_says_why_unless_it_had_given_nothing(worker_states, reason):
    settings = settings_of(Stream(), 4, num_workers=1)
    saved = state_of(settings, position=MID_PASS, worker_states=worker_states)
    with pytest.warns(UserWarning, match=f"restarts its pass from the beginning, since {reason}"):
        assert applicable_state(saved, settings).position is None
    assert applicable_state(saved._replace(position=Position(0, 0)), settings).position is None


@pytest.mark.usefixtures("second_rank")
def test_only_the_state_of_another_rank_with_another_seed_is_warned_of():
    settings = settings_of(range(12), 4, True, generator=torch.Generator().manual_seed(7))
    for harmless in [(1, 8), (0, 7), None]:
        warn_if_from_another_rank(state_of(settings, position=MID_PASS, saved_by=harmless), settings)
    with pytest.warns(UserWarning, match="Rank 1 has loaded the DataLoader state of rank 0"):
        warn_if_from_another_rank(state_of(settings, position=MID_PASS, saved_by=(0, 8)), settings)


def test_only_an_earlier_epoch_is_warned_of():
    saved = state_of(settings_of(range(12), 4), position=MID_PASS._replace(epochs=(3,)))
    warn_if_earlier_epoch(saved, (4,))
    with pytest.warns(UserWarning, match=r"middle of epoch 3, but set_epoch\(0\)"):
        warn_if_earlier_epoch(saved, (0,))
