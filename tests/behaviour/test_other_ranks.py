"""A ``DistributedSampler``'s pass goes on with another number of ranks, or another batch size."""

import collections
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import unstall
from unstall._iterator.state_format import decode_state, encode_state

from toys import Apply, draws, values


def build(size, ranks, rank, batch_size, shuffle=True, drop_last=False, function=int, **options):
    sampler = data.DistributedSampler(range(size), ranks, rank, shuffle, seed=3, drop_last=drop_last)
    return unstall.DataLoader(Apply(size, function), batch_size, sampler=sampler, **options)


def run(state, steps, size, ranks, batch_size, **options):
    """Returns every rank's batches, and rank 0's state after them."""
    batches = []
    for rank in reversed(range(ranks)):
        loader = build(size, ranks, rank, batch_size, **options)
        if state is None:
            loader.sampler.set_epoch(2)
        else:
            loader.load_state_dict(json.loads(state))
        batches.append([batch.tolist() for batch in itertools.islice(loader, steps)])
    return batches, json.dumps(loader.state_dict())


def flat(batches):
    return [row for of_rank in batches for batch in of_rank for row in batch]


@settings(max_examples=60)
@given(
    size=st.integers(100, 130),
    stages=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(0, 2)), min_size=1, max_size=4),
    last=st.tuples(st.integers(1, 5), st.integers(1, 4)),
    shuffle=st.booleans(),
    ending=st.sampled_from([{}, {"drop_last": True}, {"uneven": "allow"}]),
)
def test_no_sample_comes_twice_or_never(size, stages, last, shuffle, ending):
    state, seen = None, []
    for ranks, batch_size, steps in stages:
        batches, state = run(state, steps, size, ranks, batch_size, shuffle=shuffle, **ending)
        seen += flat(batches)
    batches, _ = run(state, None, size, *last, shuffle=shuffle, **ending)
    counts = collections.Counter(seen + flat(batches))
    twice, never = counts.total() - len(counts), size - len(counts)
    assert twice < (last[0] if not ending else 1)
    assert never < (last[0] if "drop_last" in ending else 1)
    assert "uneven" in ending or len(set(map(len, batches))) == 1


@pytest.mark.parametrize("options", [{}, {"mode": "torch"}, {"steps_per_epoch": 100}], ids=str)
def test_workers_repeat_no_draw_and_the_next_epoch_is_whole(options):
    first, state = run(None, 3, 48, 2, 4, function=draws, num_workers=1, **options)
    loader = build(48, 1, 0, 6, function=draws, num_workers=2, **options)
    loader.load_state_dict(json.loads(state))
    rows = flat(first) + [row for batch in itertools.islice(loader, 4) for row in batch.tolist()]
    assert sorted(row[0] for row in rows) == list(range(48))
    assert len({row[2] for row in rows}) == 48
    loader.sampler.set_epoch(3)
    assert sorted(row[0] for batch in itertools.islice(loader, 8) for row in batch.tolist()) == list(range(48))


def test_a_pass_that_was_over_goes_on_with_a_whole_one():
    _, state = run(None, 2, 24, 2, 4)
    _, state = run(state, 1, 24, 4, 2)
    loader = build(24, 3, 0, 2)
    loader.load_state_dict(json.loads(state))
    loader.sampler.set_epoch(3)
    assert len(values(loader)) == 8


def test_a_state_from_before_version_3_goes_by_its_world_size_if_that_fits():
    batches, state = run(None, 2, 48, 2, 4)
    saved = decode_state(json.loads(state))._replace(replicas=None)
    rest, _ = run(json.dumps(encode_state(saved)), None, 48, 4, 2)
    assert sorted(flat(batches) + flat(rest)) == list(range(48))
    with_peers = saved._replace(shape=saved.shape._replace(world_size=8))
    with pytest.raises(ValueError, match="does not say between how many ranks"):
        build(48, 4, 0, 2).load_state_dict(encode_state(with_peers))


class Subclass(data.DistributedSampler):
    pass


def test_what_cannot_be_dealt_out_anew_is_refused_with_the_reason_and_changes_nothing():
    def of_subclass(ranks):
        return unstall.DataLoader(range(48), 4, sampler=Subclass(range(48), ranks, 0))

    first = of_subclass(2)
    next(iter(first))
    _, state = run(None, 2, 48, 2, 4)
    for make, saved, words in [
        (lambda: of_subclass(4), first.state_dict(), "not a subclass"),
        (lambda: build(48, 4, 0, 4, in_order=False), json.loads(state), "in_order=False"),
        (lambda: build(49, 4, 0, 4), json.loads(state), "dataset length was 48 and is 49"),
    ]:
        loader = make()
        with pytest.raises(ValueError, match=words):
            loader.load_state_dict(saved)
        assert values(loader) == values(make())
