"""``install(**options)`` and ``unstall.report``, for loaders that a library builds."""

import logging
import os

import pytest
import torch
from torch.utils import data

import unstall
from unstall._config import install_options

from ranks import on_ranks
from toys import Apply, Shards, draws, epoch, pid, values


@pytest.fixture(autouse=True)
def uninstalled_afterwards():
    yield
    unstall.uninstall()


def logged(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def test_options_act_as_on_unstalls_own_loader():
    def run(make, **options):
        torch.manual_seed(0)
        loader = make(Apply(10, draws), 3, True, num_workers=2, **options)
        return len(loader), epoch(loader), epoch(loader)

    options = {"mode": "torch", "steps_per_epoch": 3, "device": "cpu"}
    expected = run(unstall.DataLoader, **options)
    unstall.install(**options)
    assert run(data.DataLoader) == expected
    assert len(unstall.DataLoader(range(5))) == 5


def test_skipped_samples_are_listed_on_torchs_loader():
    unstall.install(on_error="skip", max_errors=1)
    loader = data.DataLoader(Apply(4, lambda index: index + 0 // (index - 2)), 2, num_workers=1)
    with pytest.warns(UserWarning, match="loader.bad_samples"):
        assert values(loader) == [0, 1, 3]
    assert [bad.index for bad in loader.bad_samples] == [2]


def test_later_calls_add_options_and_uninstall_forgets_them():
    loader = data.DataLoader(range(5))
    unstall.install(steps_per_epoch=2)
    unstall.install(fuse=False)
    assert (len(loader), values(loader)) == (2, [0, 1])
    unstall.install(steps_per_epoch=None)
    assert (len(loader), values(loader)) == (5, [0, 1, 2, 3, 4])
    unstall.install(steps_per_epoch=2)
    unstall.uninstall()
    assert "UNSTALL_OPTIONS" not in os.environ
    unstall.install()
    assert len(values(loader)) == 5


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"batch_size": 4}, TypeError),
        ({"on_error": "ignore"}, ValueError),
        ({"persistent_workers": True}, ValueError),
        ({"mode": "torch", "num_workers": "auto"}, ValueError),
        ({"ray_options": {}}, ValueError),
    ],
)
def test_a_bad_option_changes_nothing(options, error):
    original = data.DataLoader.__iter__
    with pytest.raises(error):
        unstall.install(**options)
    assert (data.DataLoader.__iter__, "UNSTALL_SETUP" in os.environ) == (original, False)


def test_an_option_that_does_not_suit_a_loader_is_left_out_and_logged_once(caplog):
    unstall.install(threads_per_worker=2, on_error="skip")
    loader = data.DataLoader(Shards(2), None, num_workers=1)
    assert [len(list(loader)) for _ in range(2)] == [2, 2]
    first, second = logged(caplog)
    assert "give on_error to DataLoader(Shards)" in first
    assert "give threads_per_worker" in second


def test_workers_may_be_automatic_or_new_in_each_epoch():
    def workers_seen():
        loader = data.DataLoader(Apply(2, pid), 2, num_workers=1)
        return {worker for _ in range(3) for worker in values(loader)}, unstall.report(loader).to_dict()["workers"]

    unstall.install(persistent_workers=False)
    assert len(workers_seen()[0]) == 3
    unstall.uninstall()
    unstall.install(num_workers="auto")
    assert workers_seen()[1] == 2


def test_fixed_steps_warn_of_an_evaluation():
    unstall.install(steps_per_epoch=2)
    with torch.no_grad(), pytest.warns(UserWarning, match="not the whole dataset"):
        iter(data.DataLoader(range(5)))


def test_padding_is_left_out_and_the_length_agrees():
    def body(_):
        unstall.install(uneven="allow")
        loader = data.DataLoader(range(5), sampler=data.DistributedSampler(range(5), shuffle=False))
        return len(loader), values(loader)

    assert on_ranks(2, body) == [(3, [0, 2, 4]), (2, [1, 3])]


def test_a_value_that_cannot_reach_a_new_process_is_named_there(caplog):
    install_options.pass_on({"backend": "local", "device": torch.device("cpu"), "ray_options": {"where": object()}})
    assert install_options.inherited() == ({"backend": "local", "device": "cpu"}, ["ray_options"])
    unstall.install()
    list(data.DataLoader(range(2)))
    assert ["ray_options cannot be passed" in text for text in logged(caplog)] == [True]


class OwnIterator(data.DataLoader):
    def __iter__(self):
        return data.dataloader._SingleProcessDataLoaderIter(self)


class OwnOrder(data.DataLoader):
    _index_sampler = property(lambda self: [[0, 1], [2, 3]])


def started():
    loader = data.DataLoader(range(4), num_workers=1, persistent_workers=True)
    list(loader)
    return loader


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: OwnIterator(range(4)), "an iterator of its own"),
        (lambda: OwnOrder(range(4)), "chooses the indices"),
        (started, "already started"),
    ],
)
def test_a_loader_that_is_left_to_torch_is_logged_once(make, reason, caplog):
    loader = make()
    unstall.install()
    assert values(loader) == values(loader) == [0, 1, 2, 3]
    assert [reason in text for text in logged(caplog)] == [True]
    with pytest.raises(ValueError, match=reason):
        unstall.report(loader)


class Wrapper:
    def __init__(self, *loaders):
        self.loaders = loaders

    def __iter__(self):
        yield from self.loaders[0]


def test_a_report_is_found_behind_a_wrapper():
    stock = data.DataLoader(range(3))
    with pytest.raises(ValueError, match="not in force"):
        unstall.report(stock)
    unstall.install()
    assert unstall.report(stock).to_dict()["steps"] == 0
    with unstall.prefetch(range(3)) as prefetched:
        for loader in (stock, unstall.DataLoader(range(3)), prefetched):
            list(Wrapper(loader))
            assert unstall.report(loader).to_dict() == unstall.report(Wrapper(loader)).to_dict()
            assert unstall.report(loader).to_dict()["steps"] == 3
    with pytest.raises(ValueError, match="holds 2 loaders"):
        unstall.report(Wrapper(stock, prefetched))
    with pytest.raises(TypeError, match="got a range"):
        unstall.report(range(3))


class Forever:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class Endless(data.DataLoader):
    """The shape of Ultralytics' loader."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        object.__setattr__(self, "batch_sampler", Forever(self.batch_sampler))
        self.batches = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.batches)


def test_the_epochs_of_an_endless_loader_are_counted_and_it_keeps_its_length(caplog):
    unstall.install(steps_per_epoch=2)
    loader = Endless(range(40), 8, True, num_workers=1)
    assert [len(list(loader)) for _ in range(8)] == [5] * 8
    report = unstall.report(loader).to_dict()
    assert (report["epochs"], report["steps"]) == (8, 40)
    assert "a __len__ of its own" in logged(caplog)[0]
