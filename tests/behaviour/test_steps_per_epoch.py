import itertools

import pytest
import torch
from torch.utils import data

import unstall

from toys import Apply, Diary, Shards, draws, epoch, plain, slowly, values

WORKERS = [
    {},
    {"num_workers": 2},
    {"num_workers": 2, "persistent_workers": False},
    {"num_workers": 2, "mode": "torch"},
]


@pytest.mark.many_cases
@pytest.mark.parametrize("options", WORKERS, ids=str)
@pytest.mark.parametrize(
    "dataset", [Apply(10), Apply(10, slowly()), torch.arange(10)], ids=["cheap", "expensive", "tensor"]
)
@pytest.mark.parametrize("steps", [2, 7])
def test_the_stream_is_torchs_epochs_end_to_end(dataset, options, steps):
    def with_draws(batches):
        return [(batch.tolist(), torch.rand(()).item()) for batch in batches]

    torch.manual_seed(0)
    loader = unstall.DataLoader(dataset, 4, True, steps_per_epoch=steps, **options)
    ours = [with_draws(loader) for _ in range(4)]
    torch.manual_seed(0)
    stream = itertools.chain.from_iterable(itertools.repeat(data.DataLoader(dataset, 4, True)))
    assert ours == [with_draws(itertools.islice(stream, steps)) for _ in range(4)]
    assert len(loader) == len(iter(loader)) == steps


@pytest.mark.many_cases
@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_wrap_k_has_epoch_k_and_only_delivered_batches_count(options):
    dataset = Apply(8)
    sampler = data.DistributedSampler(dataset, 1, 0)
    expected = [index for wrap in range(4) for index in (sampler.set_epoch(wrap) or sampler)]
    loader, seen = unstall.DataLoader(dataset, 2, sampler=sampler, steps_per_epoch=5, **options), []
    for taken in (5, 0, 2, 5, 4):
        sampler.set_epoch(99)
        batches = iter(loader)
        sampler.set_epoch(98)
        seen += values(itertools.islice(batches, taken))
    assert seen == expected


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_a_change_shows_at_once_in_mid_wrap(options):
    dataset = Apply(20)
    loader = unstall.DataLoader(dataset, 2, steps_per_epoch=2, **options)
    assert values(loader) == [0, 1, 2, 3]
    dataset.function = lambda index: -index
    assert values(loader) == [-4, -5, -6, -7]
    dataset.size = 3
    assert values(loader) == [0, -1, -2]


@pytest.mark.parametrize("options", WORKERS[1:], ids=str)
def test_augmentation_never_repeats(options):
    loader = unstall.DataLoader(Apply(12, draws), 2, steps_per_epoch=4, **options)
    drawn = torch.cat([batch[:, 1:] for _ in range(4) for batch in loader])
    assert len(drawn.unique()) == drawn.numel() == 96


@pytest.mark.parametrize("workers", [0, 2])
def test_an_iterable_dataset_wraps(workers):
    one_pass = [plain(items) for items, _ in data.DataLoader(Shards(5, 2), 2, num_workers=workers)]
    loader = unstall.DataLoader(Shards(5, 2), 2, num_workers=workers, steps_per_epoch=5)
    assert [plain(items) for _ in range(2) for items, _ in loader] == (one_pass * 4)[:10]


def test_an_iterable_dataset_is_not_read_beyond_the_epoch(tmp_path):
    diary = Diary(tmp_path / "reads")

    class Endless(data.IterableDataset):
        def __iter__(self):
            return map(diary.write, itertools.count())

    loader = unstall.DataLoader(Endless(), num_workers=1, steps_per_epoch=3)
    assert values(loader) + values(loader) == diary.settled() == list(range(6))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [Apply(0), Apply(3), Shards(3)])
def test_an_empty_wrap_raises(dataset, workers):
    with pytest.raises(RuntimeError, match="steps_per_epoch"):
        epoch(unstall.DataLoader(dataset, 4, drop_last=True, num_workers=workers, steps_per_epoch=2))


def test_a_failed_batch_counts_as_a_step():
    loader = unstall.DataLoader(Apply(9, lambda index: index // (index != 1)), num_workers=1, steps_per_epoch=3)
    batches = iter(loader)
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert (values(batches), values(loader)) == ([2], [3, 4, 5])


def test_a_stream_whose_workers_were_stopped_warns_that_it_begins_again():
    loader = unstall.DataLoader(Shards(20), 2, num_workers=1, steps_per_epoch=2)
    first = [plain(items) for items, _ in loader]
    loader.close()
    with pytest.warns(UserWarning, match="the rest of its pass is left out"):
        assert [plain(items) for items, _ in loader] == first
