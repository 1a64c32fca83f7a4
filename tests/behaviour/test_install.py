"""``install()``: torch's own loaders, run by unstall."""

import copy
import functools
import gc
import io
import multiprocessing
import os
import pickle

import pytest
import torch
from torch.utils import data

import unstall
from unstall.integrations._install import delegate_of

from toys import Apply, Diary, Shards, descendants, draws, epoch, pid, values, wait_until


@pytest.fixture(autouse=True)
def installed():
    unstall.install()
    yield
    unstall.uninstall()


def pids(kind=data.DataLoader, **options):
    return kind(Apply(4, pid), 2, num_workers=1, **options)


def workers_seen(loader):
    return {worker for _ in range(3) for worker in values(loader)}


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "num_workers": 2, "batch_size": 3},
        {"shuffle": True, "num_workers": 2, "persistent_workers": True, "batch_size": None},
        {"batch_sampler": [[3, 1], [0]], "num_workers": 1},
        {"dataset": Shards(3, 2), "num_workers": 2, "batch_size": 2},
    ],
)
def test_batches_and_draws_are_torchs(options):
    def observe():
        torch.manual_seed(0)
        loader = data.DataLoader(**{"dataset": Apply(7), **options})
        return [epoch(loader) for _ in range(3)], torch.rand(()).item(), delegate_of(loader) is not None

    *ours, served = observe()
    unstall.uninstall()
    assert served
    assert observe() == (*ours, False)


def test_it_holds_for_a_loader_made_before_and_until_uninstall():
    unstall.uninstall()
    loader, before, environment = pids(), dict(vars(data.DataLoader)), dict(os.environ)
    unstall.install()
    unstall.install()
    (worker,) = workers_seen(loader)
    unstall.uninstall()
    unstall.uninstall()
    wait_until(lambda: worker not in descendants())
    assert len(workers_seen(loader)) == 3
    assert (dict(vars(data.DataLoader)), dict(os.environ)) == (before, environment)


def test_an_epoch_under_way_survives_uninstall():
    batches = iter(data.DataLoader(Shards(4), 2, num_workers=1))
    next(batches)
    unstall.uninstall()
    assert [items.tolist() for items, _ in batches] == [[2, 3]]


def test_the_loader_stays_torchs_own():
    loader = pids()
    public = {name for name in dir(loader) if name[0] != "_"}
    list(loader)
    assert type(loader) is data.DataLoader
    assert loader.persistent_workers is False
    assert loader.prefetch_factor == 2
    assert {name for name in dir(loader) if name[0] != "_"} == public
    assert "state_dict" not in public


def saved_and_loaded(loader):
    torch.save(loader, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded])
def test_a_copy_gets_workers_of_its_own(clone, persistent):
    loader = pids(persistent_workers=persistent)
    first, second = workers_seen(loader), workers_seen(clone(loader))
    assert len(first) == len(second) == 1
    assert first != second
    assert workers_seen(loader) == first


def test_changes_to_the_loader_and_the_dataset_are_seen():
    rows = [1, 2]
    loader = data.DataLoader(rows, 2, num_workers=1)
    assert values(loader) == [1, 2]
    rows[0], loader.collate_fn = 5, sum
    assert list(loader) == [7]


def test_only_a_given_prefetch_factor_is_a_cap(tmp_path):
    free, capped = Diary(tmp_path / "free"), Diary(tmp_path / "capped")
    passes = [
        iter(data.DataLoader(Apply(50, diary.write), num_workers=1, prefetch_factor=factor))
        for diary, factor in ((free, None), (capped, 2))
    ]
    for batches in passes * 5:
        next(batches)
    free.wait_for(8)
    assert len(capped.settled()) <= 7


def test_workers_end_when_the_loader_is_dropped_or_a_trainer_clears_it():
    dropped, cleared, circular = pids(), pids(persistent_workers=True), pids()
    circular.dataset.loader = circular
    workers = {*values(dropped), *values(cleared), *values(circular)}
    assert len(workers & descendants()) == 3
    gc.disable()
    try:
        del dropped, circular
        cleared._iterator = None
        wait_until(lambda: len(workers & descendants()) == 1)
    finally:
        gc.enable()
    gc.collect()
    wait_until(lambda: not workers & descendants())
    assert len(workers_seen(cleared)) == 1


@pytest.mark.slow
def test_loaders_that_are_used_once_and_kept_do_not_pile_up_workers():
    """transformers.Trainer makes one for each evaluation, and Accelerate keeps them all."""
    again, under_way = pids(), iter(pids())
    lasting, first = workers_seen(again), next(under_way).tolist()
    kept = [pids() for _ in range(6)]
    workers = [values(loader)[0] for loader in kept]
    wait_until(lambda: set(workers) & descendants() == set(workers[-3:]))
    assert (workers_seen(again), values(under_way)) == (lasting, first)
    assert len(workers_seen(kept[0])) == 1


class Labelled(data.DataLoader):
    """Its attributes have the names of our options and methods, and other meanings."""

    mode = "train"

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.device, self.steps_per_epoch, self.close, self._epochs = "meta", 1, True, 3

    def __iter__(self):
        yield from super().__iter__()


class Wrapping(data.DataLoader):
    def _get_iterator(self):
        return map(torch.clone, super()._get_iterator())


class Asking(data.DataLoader):
    def __iter__(self):
        yield from self._get_iterator()

    def stop(self, batches):
        if hasattr(batches, "_workers"):
            batches._workers.clear()


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", [Labelled, Wrapping, Asking])
def test_a_subclass_that_wraps_torchs_iterator_runs_on_unstall(kind, persistent):
    loader = pids(kind, persistent_workers=persistent)
    assert len(workers_seen(loader)) == (3 if persistent and kind is Asking else 1)  # as torch's `_get_iterator`
    assert len(values(loader)) == 4
    assert delegate_of(loader) is not None


class Rewinding(data.DataLoader):
    def __iter__(self):
        batches = self._get_iterator()
        batches._reset(self)
        return batches


class OwnIterator(data.DataLoader):
    def _get_iterator(self):
        return data.dataloader._SingleProcessDataLoaderIter(self)


class Counting(data.DataLoader):
    def __iter__(self):
        self.batches = self._get_iterator()
        assert self.given == 0
        return self.batches

    @property
    def given(self):
        return self.batches._num_yielded


class OwnOrder(data.DataLoader):
    _index_sampler = property(lambda self: [[0, 1], [2, 3]])


def stateful(*args, **kwargs):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*args, **kwargs)


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("kind", [Rewinding, Counting, OwnIterator, OwnOrder, stateful])
def test_a_subclass_with_its_own_iterator_is_left_alone(kind):
    loader = kind(Apply(4), 2)
    assert values(loader) == values(loader) == [0, 1, 2, 3]
    assert delegate_of(loader) is None


def test_a_loader_with_a_librarys_own_context_is_left_alone():
    class Own(type(multiprocessing.get_context())):
        pass

    loader = data.DataLoader(Apply(4), 2, num_workers=1, multiprocessing_context=Own())
    assert (values(loader), delegate_of(loader)) == ([0, 1, 2, 3], None)


def test_a_loader_inside_a_worker_does_not_restart_it():
    inner = data.DataLoader(range(3), 3)
    outer = data.DataLoader(Apply(2, lambda _: (os.getpid(), next(iter(inner)).sum())), num_workers=1)
    assert len({(worker.item(), total.item()) for _ in range(3) for worker, total in outer}) == 1


def test_our_own_loader_keeps_its_options():
    assert len(workers_seen(pids(unstall.DataLoader, persistent_workers=False))) == 3


def test_augmentations_are_those_of_our_own_loader():
    def observe(kind):
        torch.manual_seed(0)
        loader = kind(Apply(6, draws), 2, True, num_workers=2)
        return epoch(loader), epoch(loader)

    assert observe(data.DataLoader) == observe(unstall.DataLoader)


def test_a_patch_on_top_of_ours_survives_uninstall_and_install():
    unstall.uninstall()
    torchs, calls = data.DataLoader.__iter__, []
    unstall.install()
    ours = data.DataLoader.__iter__
    data.DataLoader.__iter__ = functools.wraps(ours)(lambda loader: calls.append(1) or ours(loader))
    try:
        unstall.uninstall()
        assert len(workers_seen(pids())) == 3
        unstall.install()
        assert len(workers_seen(pids())) == 1
        assert len(calls) == 6
    finally:
        unstall.uninstall()
        data.DataLoader.__iter__ = torchs


def test_a_subclass_may_rewind_its_iterator_as_torch_does():
    class Rewinding(data.DataLoader):
        batches = None

        def __iter__(self):
            if self.batches is None:
                self.batches = self._get_iterator()
            else:
                self.batches._reset(self)
            return self.batches

    def history():
        torch.manual_seed(0)
        loader = Rewinding(Apply(8), 2, True, num_workers=1, persistent_workers=True)
        return [values(loader) for _ in range(3)], delegate_of(loader) is not None

    served, is_served = history()
    unstall.uninstall()
    assert is_served
    assert history() == (served, False)


@pytest.mark.parametrize("mode", ["install", "shared", "torch"])
def test_get_iterator_starts_persistent_workers_anew_as_in_torch(mode):
    def history(make):
        torch.manual_seed(0)
        loader = make(Apply(8), 2, True, num_workers=1, persistent_workers=True)
        first, second = loader._get_iterator(), loader._get_iterator()
        seen = [values(second), values(first), values(loader), values(loader)]
        loader._iterator = loader._get_iterator()
        return *seen, values(loader), torch.rand(())

    served = history(data.DataLoader if mode == "install" else functools.partial(unstall.DataLoader, mode=mode))
    unstall.uninstall()
    assert served == history(data.DataLoader)
