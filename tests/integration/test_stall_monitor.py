import itertools
import pickle
import time
import warnings

import pytest
import torch
from torch.utils import data

import unstall

from paths import SAVED
from toys import Apply, slowly

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    pl = pytest.importorskip("lightning.pytorch")
    from unstall.integrations.lightning import StallMonitor


class Logger(pl.loggers.Logger):
    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.values = {}

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.values.setdefault(name, []).append(value)


def model_for(package, step_seconds=0.0):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            time.sleep(step_seconds)
            return self.weight**2

        def validation_step(self, batch):
            time.sleep(0.2)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    return Model()


def fit(loader, validation=None, step_seconds=0.0, callbacks=(), package=pl, resume=None, **options):
    """The trainer, and the monitor's warnings."""
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"logger": Logger(), "max_epochs": 2, "log_every_n_steps": 2, **quiet, **options}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = package.Trainer(accelerator="cpu", callbacks=[StallMonitor(), *callbacks], **options)
        trainer.fit(model_for(package, step_seconds), loader, validation, ckpt_path=resume)
    return trainer, [str(one.message) for one in caught if str(one.message).startswith("Epoch ")]


class Claims:
    """Says that it has four batches, and gives so many in each pass."""

    def __init__(self, *passes):
        self.passes = itertools.cycle(passes)

    def __len__(self):
        return 4

    def __iter__(self):
        yield from torch.ones(next(self.passes), 1)


class ResetsAtItsEnd:
    """As old DALI iterators do."""

    taken = 0

    def __len__(self):
        return 3

    def __iter__(self):
        return self

    def __next__(self):
        self.taken = (self.taken + 1) % 4
        if not self.taken:
            raise StopIteration
        return torch.ones(1)


@pytest.mark.parametrize("make", [data.DataLoader, unstall.DataLoader])
def test_a_slow_loader_shows_in_the_log(make):
    trainer, complaints = fit(make(Apply(4, slowly(seconds=0.1))))
    values = trainer.logger.values
    assert (len(values["unstall/wait_share"]), len(values["unstall/wait_share_epoch"]), complaints) == (4, 2, [])
    assert values["unstall/wait_share_epoch"][1] > 0.6
    assert trainer.callback_metrics["unstall/wait_share_epoch"] == pytest.approx(values["unstall/wait_share_epoch"][1])


def test_a_slow_iter_is_a_wait():
    class SlowToOpen:
        def __len__(self):
            return 2

        def __iter__(self):
            time.sleep(0.3)
            return iter(torch.ones(2, 1))

    assert fit(SlowToOpen())[0].logger.values["unstall/wait_share_epoch"][1] > 0.6


def test_validation_and_other_callbacks_are_no_wait():
    class Dawdles(pl.Callback):
        def on_train_batch_end(self, *arguments):
            time.sleep(0.1)

        def on_train_epoch_start(self, *arguments):
            time.sleep(0.3)

    loader, validation = data.DataLoader(range(4)), data.DataLoader(range(1))
    trainer, complaints = fit(loader, validation, 0.05, [Dawdles()], val_check_interval=2)
    assert max(trainer.logger.values["unstall/wait_share_epoch"]) < 0.3
    assert complaints == []


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (ResetsAtItsEnd, ["Epoch 1 was empty", "Epoch 3 was empty"]),
        (lambda: iter(torch.ones(3, 1)), ["Epoch 1 was empty", "Epoch 2 was empty", "Epoch 3 was empty"]),
        (lambda: Claims(4, 4, 2), ["Epoch 2 was short"]),
        (lambda: unstall.prefetch(ResetsAtItsEnd()), []),
    ],
)
def test_empty_and_short_epochs_are_warned_of(make, expected):
    assert [one.partition(":")[0] for one in fit(make(), max_epochs=4)[1]] == expected


class Stops(pl.Callback):
    def on_train_batch_end(self, trainer, *arguments):
        trainer.should_stop = True


class Unsized(data.IterableDataset):
    def __iter__(self):
        return iter(range(3))


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (range(8), {"limit_train_batches": 2}),
        (range(8), {"limit_train_batches": 0.5}),
        (range(8), {"max_steps": 11}),
        (range(8), {"callbacks": [Stops()]}),
        (range(8), {"fast_dev_run": True}),
        (Unsized(), {"limit_train_batches": 100}),
        (Unsized(), {}),
    ],
)
def test_an_epoch_that_the_user_cut_is_not_short(dataset, options):
    assert fit(data.DataLoader(dataset), **options)[1] == []


def test_a_resumed_epoch_is_not_short(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    fit(unstall.DataLoader(range(6)), callbacks=[saver], enable_checkpointing=True)
    for step in (3, 6):
        trainer, complaints = fit(unstall.DataLoader(range(6)), resume=tmp_path / f"step={step}.ckpt")
        assert (trainer.global_step, complaints) == (12, [])


def test_the_users_profiler_works_and_is_left_as_it_was():
    trainer, _ = fit(data.DataLoader(range(3)), profiler="simple", logger=False)
    assert len(trainer.profiler.recorded_durations["[_TrainingEpochLoop].train_dataloader_next"]) == 6
    assert not {"start", "stop"} & vars(trainer.profiler).keys()


def test_it_suits_lightning_under_its_other_name():
    trainer, complaints = fit(Claims(2), package=pytest.importorskip("pytorch_lightning"), logger=False, max_epochs=1)
    assert "ended after 2 of 4 batches" in complaints[0]
    assert 0 < trainer.callback_metrics["unstall/wait_share_epoch"] < 1


def test_a_monitor_that_an_earlier_version_pickled_still_warns():
    saved = pickle.loads((SAVED / "pickles-1" / "stall-monitor.pickle").read_bytes())
    _, found = fit(Claims(4, 2), callbacks=[saved])
    assert len(found) == 2  # one from each monitor
    assert found[0] == found[1]


class Rewinds:
    """Rewinds only in the call that raises StopIteration."""

    given = 0

    def __len__(self):
        return 4

    def __iter__(self):
        return self

    def __next__(self):
        self.given = (self.given + 1) % 5
        if not self.given:
            raise StopIteration
        return torch.ones(1)


@pytest.mark.parametrize(
    ("make", "installs", "count"),
    [(Rewinds, True, 1), (Rewinds, False, 0), (lambda: iter(range(3)), True, 1), (lambda: range(3), True, 0)],
)
def test_install_names_an_empty_epoch_of_any_iterable_once(make, installs, count):
    unstall.install()
    if not installs:
        unstall.uninstall()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
            pl.Trainer(accelerator="cpu", max_epochs=4, **quiet).fit(model_for(pl), make())
    finally:
        unstall.uninstall()
    said = [str(one.message) for one in caught if one.category is unstall.DataWarning]
    assert [text.startswith("Epoch 1 was empty") and "unstall.prefetch" in text for text in said] == [True] * count


def test_a_short_loader_that_lightning_reads_again_within_an_epoch_repeats_no_shuffle():
    def build(size):
        return unstall.DataLoader(Apply(size), 4, sampler=data.DistributedSampler(range(size), 1, 0))

    loaders = {"long": build(80), "short": build(16)}
    fit(loaders, max_epochs=3)
    assert "same-shuffle" not in str(loaders["short"].report())
