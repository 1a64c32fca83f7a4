"""``unstall.shard`` gives each item of a stream once, to the workers and the ranks."""

import os
import pickle
import random
import warnings

import pytest
import torch
from torch import distributed
from torch.utils import data

import unstall

import streams
from ranks import on_ranks
from streams import Counted, assert_resumes
from toys import epoch, values


@pytest.mark.parametrize("kind", [unstall.DataLoader, data.DataLoader])
@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("stream", [range(26), Counted(), streams.Shuffled(), streams.PicksFromBuffer()])
def test_each_item_comes_once_even_from_a_stream_that_splits_or_shuffles_itself(kind, workers, stream):
    loader = kind(unstall.shard(stream, int), 4, num_workers=workers)
    assert sorted(values(loader)) == list(range(26))


def test_each_worker_transforms_only_its_share_with_its_own_draws():
    def transform(row):
        return int(row), data.get_worker_info().id, random.random()

    loader = unstall.DataLoader(unstall.shard(streams.Shuffled(), transform), None, num_workers=2)
    first, second = list(loader), list(loader)
    assert [worker for _, worker, _ in first] == [0, 1] * 13
    assert len({draw for _, _, draw in first + second}) == 52
    assert [row for row, _, _ in first] != [row for row, _, _ in second]


@pytest.mark.many_cases
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("kind", streams.KINDS)
def test_it_resumes(kind, options):
    assert_resumes(lambda: unstall.DataLoader(unstall.shard(kind(), abs), 4, **options), [3, 6])


def inverse(row):
    return row + 0 // (row % 25)


@pytest.mark.parametrize("workers", [0, 2])
def test_bad_items_are_skipped_and_listed_also_after_the_last_batch(workers):
    loader = unstall.DataLoader(unstall.shard(range(26), inverse), 4, num_workers=workers, on_error="skip")
    with pytest.warns(UserWarning, match="item 0 of the stream raised ZeroDivisionError"):
        batches = [batch.tolist() for batch in loader]
    assert sorted(row for batch in batches for row in batch) == list(range(1, 25))
    assert set(map(len, batches)) == {4}
    assert [sample.index for sample in loader.bad_samples] == [0, 25]


@pytest.mark.filterwarnings("ignore:A bad sample")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_replay_skips_the_same_items_and_does_not_list_them_again(workers):
    def build():
        return unstall.DataLoader(unstall.shard(range(26), inverse), 4, num_workers=workers, on_error="skip")

    loader = build()
    batches = iter(loader)
    next(batches), next(batches)
    resumed = streams.load(build(), streams.save(loader))
    assert epoch(resumed) == epoch(batches)
    assert [sample.index for sample in resumed.bad_samples] == [25]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_endless_run_of_bad_items_is_an_error(workers):
    stream = unstall.shard(range(10**12), lambda _: 1 / 0)
    with pytest.raises(RuntimeError, match="max_errors is 3"):
        list(unstall.DataLoader(stream, 4, num_workers=workers, on_error="skip", max_errors=3))


@pytest.mark.parametrize("workers", [0, 1])
def test_without_skipping_the_error_names_the_item(workers):
    with pytest.raises(ZeroDivisionError, match="transforming item 0 of the stream"):
        list(unstall.DataLoader(unstall.shard(range(26), inverse), 4, num_workers=workers))


class Unseeded(data.IterableDataset):
    def __iter__(self):
        return iter(random.Random(os.getpid()).sample(range(1000), 1000))


class ShufflesLate(data.IterableDataset):
    def __iter__(self):
        yield from range(100)
        yield from random.sample(range(100, 1000), 900)


@pytest.mark.parametrize("kind", [Unseeded, ShufflesLate])
def test_a_stream_whose_order_differs_between_workers_warns(kind):
    with pytest.warns(UserWarning, match="is not alike"):
        list(unstall.DataLoader(unstall.shard(kind()), 100, num_workers=2))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_peek_on_one_rank_that_moves_its_shuffle_on_is_warned_of(workers):
    def body(rank):
        loader = unstall.DataLoader(unstall.shard(streams.Shuffled(), int), num_workers=workers)
        if rank == 0:
            next(iter(loader))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            for _ in loader:
                distributed.barrier()
        return any("Another rank has begun more passes" in str(one.message) for one in caught)

    assert on_ranks(2, body) == [False, True]


def test_a_stream_whose_order_differs_between_ranks_warns_on_the_later():
    def body(rank):
        loader = unstall.DataLoader(unstall.shard(Unseeded()), 100)
        if rank == 0:
            list(loader)
        distributed.barrier()
        if rank == 1:
            with pytest.warns(UserWarning, match="is not alike"):
                list(loader)

    on_ranks(2, body)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [((3,), "iterate over"), ((iter([1]),), "only once"), (([1], "upper"), "transform should be a function")],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(TypeError, match=words):
        unstall.shard(*arguments)


def test_it_has_only_the_methods_that_its_stream_has_and_can_be_pickled():
    assert not hasattr(unstall.shard([1]), "state_dict")
    assert pickle.loads(pickle.dumps(unstall.shard(streams.Stateful()))).state_dict() == {"at": 0}


@pytest.mark.parametrize("kind", [unstall.DataLoader, data.DataLoader])
def test_ranks_that_are_seeded_differently_share_a_shuffled_stream(kind):
    def body(rank):
        streams.seed_all(rank)
        return values(kind(unstall.shard(streams.Shuffled(), int), 4, num_workers=2))

    first, second = on_ranks(2, body)
    assert (sorted(first + second), len(first)) == (list(range(26)), 13)


def test_a_rank_that_repeats_its_data_keeps_sharing_the_shuffle():
    def body(_):
        loader = unstall.DataLoader(unstall.shard(streams.Shuffled(25), int), uneven="repeat")
        return [[distributed.barrier() or batch.item() for batch in loader] for _ in range(3)]

    for first, second in zip(*on_ranks(2, body), strict=True):
        assert (len(first), len(second), set(first + second)) == (13, 13, set(range(25)))


def test_the_process_group_decides_the_shares():
    def body(rank):
        groups = [distributed.new_group([0, 2]), distributed.new_group([1, 3])]
        torch.manual_seed(0)
        stream = unstall.shard(range(9), lambda row: row + random.random() / 2)
        return values(unstall.DataLoader(stream, num_workers=1, process_group=groups[rank % 2], uneven="stop"))

    first, first_peer, second, second_peer = on_ranks(4, body)
    assert (first, second) == (first_peer, second_peer)
    assert sorted(map(int, first + second)) == list(range(8))


def test_a_new_loader_for_each_epoch_needs_set_epoch_on_several_ranks():
    def body(rank):
        if rank == 0:
            unstall.shard(range(3))
        stream = unstall.shard(streams.Shuffled(), int)
        epochs = [stream.set_epoch(number) or values(unstall.DataLoader(stream)) for number in range(2)]
        with pytest.warns(UserWarning, match="same shuffle as an earlier loader's"):
            assert values(unstall.DataLoader(stream)) == epochs[1]
        return epochs

    first, second = on_ranks(2, body)
    assert first[0] != first[1]
    assert [sorted(ours + theirs) for ours, theirs in zip(first, second, strict=True)] == [list(range(26))] * 2


def test_a_rank_that_restarts_its_pass_shares_the_later_shuffles():
    def body(_):
        loader = unstall.DataLoader(unstall.shard(streams.Shuffled(), int))
        next(iter(loader))
        distributed.broadcast_object_list(states := [loader.state_dict()])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The IterableDataset restarts")
            loader.load_state_dict(states[0])
        list(loader)
        distributed.barrier()
        return values(loader)

    first, second = on_ranks(2, body)
    assert sorted(first + second) == list(range(26))
