"""``uneven=`` and ``process_group=``, on real gloo processes."""

import itertools
import os
import random
import signal
import time

import pytest
import torch
from torch import distributed
from torch.utils import data

import unstall

import streams
from ranks import on_ranks
from streams import Counted
from toys import Apply, draws, epoch, values

pytestmark = pytest.mark.filterwarnings("ignore:All . ranks read the same samples")  # only their lengths differ


def steps(loader, limit=None):
    """The values of an epoch whose every step sums gradients."""
    found = []
    for batch in itertools.islice(loader, limit):
        distributed.all_reduce(torch.ones(1))
        found += batch.tolist()
    return found


SOURCES = {
    "stream": lambda count: {"dataset": Counted(count)},
    "tensor": lambda count: {"dataset": torch.arange(count)},
    "unsized sampler": lambda count: {"dataset": Apply(99), "sampler": Counted(count)},
}


@pytest.mark.parametrize("uneven", ["stop", "repeat"])
def test_ranks_end_together(uneven):
    cases = list(itertools.product(SOURCES, [0, 2]))

    def body(rank):
        results = []
        for source, workers in cases:
            loader = unstall.DataLoader(**SOURCES[source]((11, 4, 7)[rank]), num_workers=workers, uneven=uneven)
            results.append([steps(loader), steps(loader, 2), steps(loader, 0), steps(loader)])
        return results

    for count, results in zip((11, 4, 7), on_ranks(3, body), strict=True):
        whole = [row % count for row in range(4 if uneven == "stop" else 11)]
        assert results == [[whole, [0, 1], [], whole]] * len(cases)


@pytest.mark.parametrize("uneven", ["stop", "repeat"])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_a_stream_that_keeps_its_position_begins_each_epoch_at_its_start(uneven, options):
    def body(rank):
        loader = unstall.DataLoader(streams.Stateful((17, 12)[rank]), uneven=uneven, **options)
        return steps(loader), steps(loader)

    for first, second in on_ranks(2, body):
        assert first == second


@pytest.mark.parametrize("workers", [0, 1])
def test_a_rank_without_data_is_named(workers):
    def body(rank):
        with pytest.warns(UserWarning, match="Rank 1 had no batch at all"):
            assert steps(unstall.DataLoader(Counted(5 - 5 * rank), num_workers=workers, uneven="stop")) == []
        with pytest.raises(RuntimeError, match=r"Rank 1 had no batch at all.*nothing to repeat"):
            steps(unstall.DataLoader(Counted(5 - 5 * rank), num_workers=workers, uneven="repeat"))
        return steps(unstall.DataLoader(Counted(0), num_workers=workers, uneven="repeat"))

    assert on_ranks(2, body) == [[], []]


def test_a_rank_that_dies_is_named_long_before_the_timeout():
    def body(rank):
        with pytest.raises(RuntimeError, match="Rank 1 ended while the DataLoader waited"):  # noqa: PT012
            for step, _ in enumerate(unstall.DataLoader(Counted(1000), uneven="stop", timeout=3600)):
                if (rank, step) == (1, 3):
                    os.kill(os.getpid(), signal.SIGKILL)
        return step

    assert on_ranks(2, body, dying=[1]) == [3, None]


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_rank_that_never_answers_is_named_after_the_timeout(has_begun):
    def body(rank):
        loader = unstall.DataLoader(Counted(9), uneven="stop", timeout=2)
        if has_begun:
            distributed.barrier()
            steps(loader)
        if rank == 0:
            with pytest.raises(RuntimeError, match="Rank 1 did not say whether it has another batch within 2 seconds"):
                list(loader)

    on_ranks(2, body)


def test_an_iterator_that_one_rank_never_uses_does_no_harm():
    def body(rank):
        loader = unstall.DataLoader(Counted(5 + rank), num_workers=1, uneven="stop")
        if rank:
            iter(loader)
            time.sleep(0.2)
        return steps(loader)

    assert on_ranks(2, body) == [list(range(5))] * 2


@pytest.mark.parametrize("uneven", ["stop", "repeat"])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["stream", "shuffle"])
def test_every_rank_resumes_at_every_step(uneven, workers, kind):
    def body(rank):
        count = (5, 2)[rank]

        def build():
            if kind == "stream":
                return unstall.DataLoader(streams.ShufflesAndAugments(count), num_workers=workers, uneven=uneven)
            return unstall.DataLoader(Apply(count, draws), shuffle=True, num_workers=workers, uneven=uneven)

        for taken in range(7):
            streams.assert_resumes(build, [taken], more=6)

    on_ranks(2, body)


def test_repeating_leaves_the_ranks_generators_in_step_and_shuffles_anew():
    def body(rank):
        torch.manual_seed(0)
        rows = steps(unstall.DataLoader(Apply((30, 10)[rank]), shuffle=True, num_workers=1, uneven="repeat"))
        return rows, torch.rand(()).item()

    (_, first_draw), (rows, second_draw) = on_ranks(2, body)
    assert first_draw == second_draw
    assert len({tuple(rows[start : start + 10]) for start in (0, 10, 20)}) == 3


def test_there_is_a_length_only_if_all_ranks_have_the_same():
    def body(rank):
        with pytest.raises(TypeError, match="has no length"):
            len(unstall.DataLoader(range(5 + rank), uneven="stop"))
        even = unstall.DataLoader(range(9), sampler=data.DistributedSampler(range(9)), uneven="stop")
        return len(even), len(unstall.DataLoader(range(5 + rank), uneven="stop", steps_per_epoch=8))

    assert on_ranks(2, body) == [(5, 8)] * 2


@pytest.mark.parametrize("uneven", ["stop", "repeat", "allow"])
def test_one_process_is_unaffected(uneven):
    loader = unstall.DataLoader(range(5), 2, uneven=uneven)
    assert (len(loader), values(loader)) == (3, list(range(5)))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("size", "ranks", "batch_size"), [(37, 4, 3), (37, 4, None), (2, 4, 2), (12, 4, 2)])
def test_allow_counts_each_sample_once(size, ranks, batch_size, workers):
    seen = []
    for rank in range(ranks):
        sampler = data.DistributedSampler(range(size), ranks, rank)
        loader = unstall.DataLoader(Apply(size), batch_size, sampler=sampler, num_workers=workers, uneven="allow")
        first, second = list(loader), list(loader)
        assert len(loader) == len(iter(loader)) == len(first) == len(second)
        seen += [torch.as_tensor(batch).view(-1) for batch in second]
    assert sorted(torch.cat(seen).tolist()) == list(range(size))


def test_allow_drops_a_last_batch_that_only_padding_filled():
    sampler = data.DistributedSampler(range(7), 2, 1, shuffle=False)
    loader = unstall.DataLoader(range(7), 2, sampler=sampler, drop_last=True, uneven="allow")
    assert (len(loader), values(loader)) == (1, [1, 3])


def test_allow_leaves_a_shorter_rank_empty_for_the_last_step_of_a_resumed_epoch():
    def build(rank):
        return unstall.DataLoader(range(5), sampler=data.DistributedSampler(range(5), 2, rank, False), uneven="allow")

    first = build(0)
    list(itertools.islice(first, 2))
    assert [values(streams.load(build(rank), streams.save(first))) for rank in (0, 1)] == [[4], []]


def test_allow_warns_of_padding_that_it_cannot_find():
    class Own(data.Sampler):
        num_replicas = 2

        def __iter__(self):
            return iter([0, 2, 0])

    with pytest.warns(UserWarning, match="cannot tell which samples this Own adds"):
        list(unstall.DataLoader(range(4), sampler=Own(), uneven="allow"))


def test_tensor_parallel_peers_get_the_same_batches_and_other_ranks_do_not():
    def body(rank):
        group = [distributed.new_group([0, 2]), distributed.new_group([1, 3])][rank % 2]
        torch.manual_seed(0)
        with pytest.warns(UserWarning, match="between 4 ranks, but process_group has 2"):
            iter(unstall.DataLoader(range(8), sampler=data.DistributedSampler(range(8)), process_group=group))
        return epoch(unstall.DataLoader(Apply(8, draws), 4, num_workers=1, process_group=group))

    first, first_peer, second, second_peer = on_ranks(4, body)
    assert first == first_peer != second == second_peer


def test_the_ranks_of_a_group_shuffle_a_datapipe_alike():
    def body(rank):
        random.seed(rank)
        torch.manual_seed(rank)
        pipe = data.datapipes.iter.IterableWrapper(range(11)).shuffle().sharding_filter()
        return values(unstall.DataLoader(pipe, shuffle=True, num_workers=1, uneven="repeat"))

    first, second = on_ranks(2, body)
    assert (set(first + second), len(first), len(second)) == (set(range(11)), 6, 6)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"uneven": True}, "uneven should be 'stop', 'repeat' or 'allow'"),
        ({"process_group": -100}, "ProcessGroup that this rank belongs to"),
        ({"resume": "never"}, "resume should be 'state' or 'replay'"),
        ({"snapshot_every_n_steps": 0}, "at least 1"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=words):
        unstall.DataLoader(range(4), **options)
