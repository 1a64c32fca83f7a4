"""Lightning and Fabric, which rebuild, abandon, save and tear down a loader."""

import functools
import pickle

import lightning
import pytest
import torch
from lightning.fabric import strategies as fabric_strategies
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data

import unstall
from unstall._doctor.recording.trainers import split_by_trainer

from rebuilt import CHOICES, options_of
from toys import Apply, descendants, draws, pid, plain, values, wait_until

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:.*LeafSpec.* is deprecated:FutureWarning",  # between Lightning and torch
)


class OneOfTwo(strategies.SingleDeviceStrategy):
    """Has the trainer inject a DistributedSampler, in this one process."""

    is_distributed = True


class Trainer(lightning.Trainer):
    distributed_sampler_kwargs = property(lambda self: {"num_replicas": 2, "rank": 0})


class FabricOneOfTwo(fabric_strategies.SingleDeviceStrategy):
    distributed_sampler_kwargs = Trainer.distributed_sampler_kwargs


def trainer(sharded=True, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    strategy = OneOfTwo() if sharded else "auto"
    return Trainer(accelerator="cpu", strategy=strategy, enable_model_summary=False, **{**quiet, **options})


class Model(lightning.LightningModule):
    """Builds its loaders in hooks, and notes what it is given."""

    def __init__(self, build=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = []
        if build is not None:
            self.train_dataloader = self.val_dataloader = self.predict_dataloader = build

    def note(self, stage, batch):
        self.seen.append((stage, self.current_epoch, batch.tolist()))

    def training_step(self, batch):
        self.note("train", batch)
        return self.weight.sum()

    def validation_step(self, batch):
        self.note("validate", batch)

    def predict_step(self, batch):
        return batch

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Passing(unstall.DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


def by_trainer(build, in_hook):
    model = Model(build if in_hook else None)
    model.note = lambda *_: None
    fitting = trainer(max_steps=1, limit_val_batches=0)
    fitting.fit(model, None if in_hook else build())
    return fitting.train_dataloader


def by_fabric(build, in_hook):
    fabric, wrappers = lightning.Fabric(accelerator="cpu", strategy=FabricOneOfTwo()), []

    def set_up(fabric):
        wrappers.extend(fabric.setup_dataloaders(*build()))

    fabric.launch(set_up) if in_hook else set_up(fabric)
    return [wrapper._dataloader for wrapper in wrappers]


@pytest.mark.parametrize("kind", [unstall.DataLoader, Passing])
@pytest.mark.parametrize("in_hook", [False, True])
@pytest.mark.parametrize("rebuild", [by_trainer, by_fabric])
def test_each_option_survives_the_rebuild(rebuild, in_hook, kind):
    def build():
        return [kind(torch.arange(8), 2, shuffle=True, **options) for options in CHOICES]

    for rebuilt, given in zip(rebuild(build, in_hook), build(), strict=True):
        assert (type(rebuilt), type(rebuilt.sampler)) == (kind, data.DistributedSampler)
        assert options_of(rebuilt) == options_of(pickle.loads(pickle.dumps(rebuilt))) == options_of(given)


@pytest.mark.parametrize(
    ("sharded", "options"),
    [
        (True, {}),
        (False, {"limit_train_batches": 2, "limit_val_batches": 1, "limit_predict_batches": 2}),
        (True, {"reload_dataloaders_every_n_epochs": 1, "val_check_interval": 4}),
    ],
)
def test_fit_validate_and_predict_see_what_they_see_with_torch(sharded, options):
    def observe(kind):
        torch.manual_seed(0)
        model = Model(lambda: kind(Apply(14), batch_size=2, shuffle=True, num_workers=1))
        running = trainer(sharded, max_epochs=2, **options)
        running.fit(model)
        running.validate(model, verbose=False)
        return model.seen, values(running.predict(model)), torch.rand(()).item()

    assert observe(unstall.DataLoader) == observe(data.DataLoader)


@pytest.fixture(params=["ours", "installed"])
def kind(request):
    if request.param == "installed":
        unstall.install()
    yield unstall.DataLoader if request.param == "ours" else data.DataLoader
    unstall.uninstall()


@pytest.mark.parametrize("options", [{}, {"limit_train_batches": 1, "limit_val_batches": 1}])
def test_workers_stay_until_teardown(kind, options):
    model, before = Model(lambda: kind(Apply(8, pid), 2, num_workers=1)), descendants()
    fitting = trainer(max_epochs=3, **options)
    fitting.fit(model)
    assert len({(stage, worker) for stage, _, batch in model.seen for worker in batch}) == 2
    wait_until(lambda: descendants() <= before)
    assert len(values(fitting.train_dataloader)) == 4


def sharded(workers):
    return unstall.DataLoader(Apply(16, draws), 2, shuffle=True, num_workers=workers)


def stream(workers):
    return unstall.DataLoader(Apply(12, draws), 2, shuffle=True, num_workers=workers, steps_per_epoch=4)


def seeded(workers, rows=8):
    generator = torch.Generator().manual_seed(0)
    return unstall.DataLoader(Apply(rows, draws), 2, shuffle=True, num_workers=workers, generator=generator)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (sharded, {"max_epochs": 3}),
        (sharded, {"max_steps": 12}),
        (stream, {"max_epochs": 3}),
        (seeded, {"max_epochs": 3, "sharded": False}),
        (functools.partial(seeded, rows=30), {"max_epochs": 3, "sharded": False, "limit_train_batches": 4}),
    ],
    ids=["sharded", "max_steps", "stream", "generator", "limited"],
)
@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_a_resumed_run_sees_the_batches_of_the_unbroken_one(tmp_path, build, options):
    def fit(workers, checkpoint=None, **more):
        torch.manual_seed(workers)
        model = Model(functools.partial(build, workers))
        trainer(limit_val_batches=0, **options, **more).fit(model, ckpt_path=checkpoint)
        return [batch for _, _, batch in model.seen]

    savers = [
        ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2),
        ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
    ]
    whole = fit(1, callbacks=savers, enable_checkpointing=True)
    assert len(whole) == 12
    checkpoints = {"step=4": 4, "step=6": 6, "epoch=1": 8}  # at the last batch, in mid-epoch, at the end of an epoch
    if "max_steps" in options:  # Lightning then loses its own count of epochs, with any loader
        del checkpoints["epoch=1"]
    for name, steps in checkpoints.items():
        assert fit(2, tmp_path / f"{name}.ckpt") == whole[steps:], name


class Counting(data.IterableDataset):
    """It has no length, so Lightning reads it one batch ahead."""

    def __init__(self):
        self.given = 0

    def __iter__(self):
        while self.given < 8:
            self.given += 1
            yield self.given
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class SavesEverywhere(lightning.Callback):
    """Also with a batch fetched and not trained on, as after an exception or SLURM's signal."""

    def __init__(self, folder):
        self.folder, self.steps = folder, {}

    def save(self, trainer, model, hook):
        self.steps[path := self.folder / f"{hook}-{len(model.seen)}.ckpt"] = len(model.seen)
        trainer.save_checkpoint(path)

    def on_train_batch_start(self, trainer, model, *_):
        self.save(trainer, model, "batch-start")

    def on_train_batch_end(self, trainer, model, *_):
        self.save(trainer, model, "batch-end")

    def on_validation_end(self, trainer, model):
        self.save(trainer, model, "validation-end")

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer, model, "epoch-end")


LOADERS = {
    "sized": lambda: seeded(1),
    "steps": lambda: unstall.DataLoader(Apply(6), 2, steps_per_epoch=4),
    "unsized": lambda: unstall.DataLoader(Counting(), 2),
    "unsized-workers": lambda: unstall.DataLoader(Counting(), 2, num_workers=1),
    "cycled": lambda: CombinedLoader([seeded(1), seeded(1, rows=4)], "max_size_cycle"),
    "uneven": lambda: CombinedLoader([seeded(1), seeded(1, rows=4)], "max_size"),
}


@pytest.mark.parametrize("loaders", LOADERS)
def test_no_batch_is_lost_or_repeated_wherever_the_checkpoint_is_made(tmp_path, loaders):
    def fit(checkpoint=None, **more):
        model = Model(LOADERS[loaders])
        model.val_dataloader, model.validation_step = lambda: [0], lambda *_: None
        model.note = lambda _, batch: model.seen.append(plain(batch))
        trainer(False, max_epochs=2, val_check_interval=2, num_sanity_val_steps=0, **more).fit(
            model, ckpt_path=checkpoint
        )
        return model.seen

    whole = fit(callbacks=[saver := SavesEverywhere(tmp_path)])
    assert len(whole) == 8
    for checkpoint, steps in saver.steps.items():
        if steps <= 4:
            assert fit(checkpoint) == whole[steps:], checkpoint.name


def test_a_batch_sampler_of_the_users_own_is_not_counted_at_each_step():
    class Buckets:
        counted = 0

        def __iter__(self):
            return ([index] for index in range(50))

        def __len__(self):
            self.counted += 1
            return 50

    trainer(False, max_epochs=1, limit_val_batches=0).fit(
        Model(), unstall.DataLoader(Apply(50), batch_sampler=(buckets := Buckets()))
    )
    assert buckets.counted < 20


def test_fabric_gives_torchs_batches_and_keeps_the_workers(kind):
    def observe(kind):
        torch.manual_seed(0)
        fabric = lightning.Fabric(accelerator="cpu", strategy=FabricOneOfTwo())
        loader = fabric.setup_dataloaders(kind(Apply(12, lambda i: (i, pid(i))), 2, shuffle=True, num_workers=1))
        indices, workers = zip(*(batch for _ in range(3) for batch in loader), strict=True)
        return values(indices), len(set(values(workers)))

    indices, workers = observe(kind)
    unstall.uninstall()
    assert (workers, observe(data.DataLoader)) == (1, (indices, 3))


def test_a_sampler_that_lightning_shards_again_is_found():
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

    class OwnSampler(list):
        num_replicas = 2

    loader = unstall.DataLoader(range(8), sampler=DistributedSamplerWrapper(OwnSampler(range(4)), 2, 0))
    assert split_by_trainer(loader, 2) == ("Lightning", 2, "OwnSampler", 2)
