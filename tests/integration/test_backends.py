"""The same tests over local workers and Ray's. An actor takes seconds to start, so each test does a lot with a few."""

import collections
import os
import random
import signal
import threading
import time
import typing

import numpy as np
import pytest
import torch
from torch.utils import data

import unstall

import toys
from toys import Apply, Diary, Shards, decisions, draws, epoch, plain, slowly, starts, values

pytestmark = pytest.mark.timeout(600)  # on a busy machine, each actor's imports take many seconds


@pytest.fixture
def make(backend):
    made = []

    def make_loader(*args, **options):
        made.append(unstall.DataLoader(*args, **{"num_workers": 1, **options}, backend=backend))
        return made[-1]

    yield make_loader
    for loader in made:
        loader.close()


def reference(*args, **options):
    return unstall.DataLoader(*args, **{**options, "num_workers": 1})


def test_batches_depend_on_nothing_but_the_seed(make):
    """Cheap, expensive and large batches travel in different ways: bundled, in parts, and whole."""

    class Sample(typing.NamedTuple):
        draws: torch.Tensor
        image: torch.Tensor
        name: str
        more: dict

    def load(index):
        time.sleep(0.004 * (64 <= index < 160))
        image = torch.rand(3, 200, 200) if index >= 112 else torch.rand(2)
        return Sample(draws(index), image, f"{index}.jpg", {"mask": np.arange(3) > index % 3})

    def history(build):
        torch.manual_seed(0)
        loader = build(Apply(160, load), 8, num_workers=2)
        batches = [batch for _ in range(2) for batch in loader]
        assert starts(loader) == 1
        return batches

    for ours, theirs in zip(history(make), history(reference), strict=True):
        assert type(ours) is Sample
        assert torch.equal(ours.image, theirs.image)
        assert plain(ours._replace(image=None)) == plain(theirs._replace(image=None))


def test_shared_batches_go_through_the_users_collation_and_resume_exactly(make):
    def collate(samples):
        return torch.stack(samples), random.random(), data.get_worker_info() is not None

    def build(make_loader):
        generator = torch.Generator().manual_seed(0)
        return make_loader(
            Apply(48, slowly(draws, 0.01)), 8, True, collate_fn=collate, generator=generator, num_workers=2
        )

    local = build(reference)
    first = iter(local)
    next(first), next(first)
    state = local.state_dict()
    expected = [epoch(first), epoch(local), epoch(local)]
    loader = build(make)
    loader.load_state_dict(state)
    assert [epoch(loader) for _ in range(3)] == expected


def test_batches_are_writable_and_stay_the_users(make):
    loader = make(Apply(200, lambda index: (torch.full((50_000,), index), np.full(9, index))), 2, device="cpu")
    kept = []
    for number, (large, small) in enumerate(loader):
        large += 1
        small += 1
        if number % 10 == 0:
            kept.append((large, small))
    loader.close()
    expected = [[index + 1, index + 2] for index in range(0, 200, 20)]
    assert [large.unique().tolist() for large, _ in kept] == [small.unique().tolist() for _, small in kept] == expected


class Shifted:
    """Found by its name, in a module that an actor imports for itself."""

    shift = 0
    MISSING = object()

    def __init__(self, diary):
        self.diary, self.offset = diary, 0

    def __len__(self):
        return 4

    def __getitem__(self, index, given=MISSING):
        assert given is self.MISSING
        surroundings = self.shift + getattr(toys, "OFFSET", 0) + CONFIG["offset"] + int(os.environ.get("OFFSET", 0))
        return self.diary.write(index) + self.offset + surroundings


CONFIG = {"offset": 0}


def test_loading_goes_on_across_epochs_until_the_dataset_changes(make, tmp_path, monkeypatch):
    dataset = Shifted(diary := Diary(tmp_path / "loads"))
    loader = make(dataset, 2)
    assert values(loader) == [0, 1, 2, 3]
    diary.wait_for(8)
    assert values(loader) == [0, 1, 2, 3]
    dataset.offset = 10
    monkeypatch.setenv("OFFSET", "100")
    monkeypatch.setattr(Shifted, "shift", 1000)
    monkeypatch.setattr(toys, "OFFSET", 10_000, raising=False)
    monkeypatch.setitem(CONFIG, "offset", 100_000)
    assert values(loader) == values(loader) == [111_110, 111_111, 111_112, 111_113]
    assert decisions(loader, "workers-started") == ["the first epoch", "the dataset changed"]


def test_a_dataset_that_edits_itself_starts_clean_each_epoch(make):
    boxes = torch.ones(4, 5000)
    loader = make(Apply(4, lambda index: boxes[index].mul_(2)[0]), 2)
    assert values(loader) == values(loader) == [2] * 4


def fails_at_five(index):
    if index == 5:
        raise KeyError("no such label")
    return index


def test_errors_and_timeouts_name_the_sample_and_iteration_goes_on(make):
    def load(index):
        time.sleep(600 * (index == 9))
        return fails_at_five(index)

    batches = iter(loader := make(Apply(10, load), 2, sampler=[0, 1]))
    assert values(batches) == [0, 1]
    loader.sampler[:], loader.timeout = [4, 5, 6, 7], 60
    batches = iter(loader)
    with pytest.raises(KeyError, match=r"(?s)no such label.*dataset index 5.*fails_at_five"):
        next(batches)
    assert values(batches) == [6, 7]
    loader.sampler[:] = [2, 3]
    assert values(loader) == [2, 3]  # this pass has new workers, which may take longer to start than the next timeout
    loader.sampler[:], loader.timeout = [8, 9], 3
    with pytest.raises(RuntimeError, match=r"(?s)timed out.*dataset index 9.*in load"):
        next(iter(loader))


def test_bad_and_poisoned_samples_are_replaced_alike(make):
    def load(index):
        if index == 10:
            os.kill(os.getpid(), signal.SIGKILL)
        return fails_at_five(index)

    def history(build, function):
        torch.manual_seed(0)
        loader = build(Apply(16, function), 4, on_error="replace", max_errors=2)
        with pytest.warns(UserWarning, match="."):
            return values(loader), {bad.index: str(bad.error) for bad in loader.bad_samples}

    batches, bad = history(make, load)
    assert batches == history(reference, lambda index: fails_at_five(5 if index == 10 else index))[0]
    assert list(bad) == [5, 10]
    assert "died 2 times while loading dataset index 10" in bad[10]


def test_threads_fill_up_from_several_batches_and_the_report_sees_the_wait(make):
    def load(index):
        if index < 8:
            vars(threading).setdefault("test_barrier", threading.Barrier(8)).wait(60)
        time.sleep(0.05)
        return index

    loader = make(Apply(400, load), 4, threads_per_worker=8, persistent_workers=False)
    assert values(loader) == list(range(400))
    report = loader.report()
    assert report.wait_share > 0.5
    assert report.findings


def test_torchs_mode_gives_torchs_draws(make):
    def history(build, **options):
        torch.manual_seed(0)
        loader = build(Apply(24, draws), 2, True, num_workers=2, persistent_workers=True, **options)
        return epoch(loader), epoch(loader)

    assert history(make, mode="torch") == history(data.DataLoader)


class ByEpoch(Shards):
    """Keeps its epoch in shared memory, as a ``datasets.IterableDataset`` does."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.epoch = torch.tensor(0).share_memory_()

    def __iter__(self):
        return ((item + 1000 * int(self.epoch), draw) for item, draw in super().__iter__())


def test_a_stream_is_torchs_and_sees_its_shared_epoch(make):
    def history(build):
        torch.manual_seed(0)
        loader = build(dataset := ByEpoch(5, 8), 2, num_workers=2, persistent_workers=True)
        seen = [epoch(loader), epoch(loader)]
        dataset.epoch += 1
        return seen, [item for items, _ in loader for item in items.tolist()]

    assert history(make) == history(data.DataLoader)


def test_packed_lists_and_caches_serve_all_workers(make, tmp_path):
    diary, names = Diary(tmp_path / "loads"), unstall.PackedList(f"{number:09}.jpg" for number in range(20_000))
    dataset = unstall.cache(Apply(40, slowly(lambda index: names[diary.write(index) * 500])), transform=str.upper)
    loader = make(dataset, 4, True, num_workers=2)
    for _ in range(4):
        assert sorted(name for batch in loader for name in batch) == [f"{500 * n:09}.JPG" for n in range(40)]
    assert max(collections.Counter(diary.read()).values()) <= (
        2 if loader.backend == "ray" else 1
    )  # once for each node
    assert starts(loader) == 1


def test_the_buffer_keeps_within_its_bytes(make, tmp_path):
    diary = Diary(tmp_path / "loads")
    loader = make(Apply(100, lambda index: torch.zeros(25_000) + diary.write(index)), max_buffer_bytes=350_000)
    batches = iter(loader)
    for _ in range(10):
        next(batches)
    assert 10 <= len(diary.settled()) <= 13
