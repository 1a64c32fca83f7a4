"""Whose word is still needed, and the channel on a store that earlier ranks have used."""

import concurrent.futures
import types

import pytest
from torch import distributed

from unstall._ranks import channel
from unstall._ranks.agreement import BatchCount, undecided_by


def going(batches):
    return BatchCount(batches, is_all=False, is_resumed=False)


def ended(batches):
    return BatchCount(batches, is_all=True, is_resumed=False)


@pytest.mark.parametrize(
    ("counts", "for_stop", "for_repeat"),
    [
        ([going(9), None, ended(0)], [1], [1]),
        ([going(9), going(6)], [], []),
        ([going(9), going(5)], [1], []),
        ([ended(5), going(5)], [], [1]),
        ([going(9), going(5), ended(2)], [], []),
        ([ended(5), ended(3)], [], []),
    ],
)
def test_who_must_say_more_before_the_sixth_step(counts, for_stop, for_repeat):
    by_rank = dict(enumerate(counts))
    assert (undecided_by(by_rank, 5, "stop"), undecided_by(by_rank, 5, "repeat")) == (for_stop, for_repeat)


@pytest.fixture
def connected_pair(monkeypatch):
    """Makes the channels of two ranks. All pairs use one store, as after a restart by torchrun."""
    store = distributed.HashStore()
    monkeypatch.setattr(channel, "store_of", lambda _: store)
    monkeypatch.setattr(distributed, "get_process_group_ranks", lambda _: [4, 6])

    def connect(rank):
        end = channel.Channel(types.SimpleNamespace(rank=lambda: rank, size=lambda: 2))
        end.connect(20, "connect")
        return end

    def make():
        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            return list(threads.map(connect, range(2)))

    return make


def test_what_earlier_ranks_posted_is_not_seen(connected_pair):
    first, second = connected_pair()
    second.post("topic", "old")
    assert first.read("topic", first.have_posted("topic", [0, 1])) == [b"old"]
    first, _ = connected_pair()
    assert first.have_posted("topic", [0, 1]) == []


def test_a_long_value_arrives_whole(connected_pair):
    first, second = connected_pair()
    value = bytes(range(256)) * 40_000
    second.post_long("topic", value)
    assert first.take_long("topic", 1) == value


def test_ranks_are_named_by_their_global_numbers(connected_pair):
    first, _ = connected_pair()
    with pytest.raises(channel.SilentRankError, match="Rank 6 did not answer within 0 seconds"):
        first.wait(lambda: [1], 0, "answer")
