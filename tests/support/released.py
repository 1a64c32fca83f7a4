"""The objects behind the files in ``saved/``. Pickles name this module, so its name and its classes must stay.

``python released.py pickles FOLDER`` and ``python released.py seeds FILE`` write new samples with whichever unstall
is imported. Samples that a release wrote are never written again.
"""

import itertools
import json
import pathlib
import pickle
import random
import sys
import warnings

import numpy as np
import torch
import xxhash
from PIL import Image
from torch.utils import data

import unstall
from unstall._util import typed_json

FUNCTIONS = ("cache", "install", "pack", "prefetch", "uninstall")


class Label:
    def __init__(self, name):
        self.name = name


class Marked(torch.Tensor):
    """A subclass is pickled through its storage."""


def things():
    """One value for each way in which `PackedList` and `cache` encode something."""
    return [
        torch.arange(4),
        torch.eye(2).to_sparse(),
        torch.arange(3.0).as_subclass(Marked),
        np.arange(3),
        Image.new("P", (2, 2), 3),
        Label("cat"),
        {"box": [1, 2]},
    ]


def show(thing):
    if isinstance(thing, Image.Image):
        return repr(thing.tobytes())
    return repr(vars(thing) if isinstance(thing, Label) else thing)


class Things:
    loads = 0

    def __len__(self):
        return len(things())

    def __getitem__(self, index):
        Things.loads += 1
        return things()[index]


def write_pickles(folder):
    """The pickled cache gets a relative directory, so that it opens wherever the folder is."""
    cached = unstall.cache(Things(), max_bytes=0, directory=folder / "cache", key="things")
    for index in range(len(cached)):
        cached[index]
    cached._keeper._store._disk.folder = str(pathlib.Path(cached._keeper._store._disk.folder).relative_to(folder))

    unstall.install()
    installed = data.DataLoader(range(4), 2, num_workers=1)
    list(installed)
    skipping = unstall.DataLoader(OneBad(), 2, num_workers=1, on_error="skip")
    list(skipping)
    samples = {
        "packed-list": unstall.PackedList(things()),
        "packed-strings": unstall.PackedList(["a", "bc"]),
        "cache": cached,
        "loader": unstall.DataLoader(range(4), 2, num_workers=1),
        "auto-loader": unstall.DataLoader(range(4), 2, num_workers="auto"),
        "installed-loader": installed,
        "sized-prefetch": unstall.prefetch([1, 2]),
        "prefetch": unstall.prefetch(iter([1, 2])),
        "bad-sample": unstall.BadSample(3, ValueError("bad")),
        "workers-bad-samples": skipping.bad_samples,
        "functions": [getattr(unstall, name) for name in FUNCTIONS],
    }
    for name, sample in samples.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(sample))
    unstall.uninstall()

    from accelerate import Accelerator, DataLoaderConfiguration

    for name, dispatch in (("accelerate-shard", False), ("accelerate-dispatcher", True)):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        prepared = accelerator.prepare(unstall.DataLoader(range(4), 2))
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(prepared))

    from unstall.integrations.lightning import StallMonitor

    (folder / "stall-monitor.pickle").write_bytes(pickle.dumps(StallMonitor()))


def draws():
    """The worker's seed less its id, and a draw from each global generator."""
    worker = data.get_worker_info()
    return [worker.seed - worker.id, torch.randint(1 << 30, ()).item(), random.getrandbits(30), np.random.randint(999)]


class Noisy:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return [index, *draws()]


class NoisyBatches(Noisy):
    def __getitems__(self, indices):
        return [[index, *draws()] for index in indices]


class OneBad(Noisy):
    def __getitem__(self, index):
        if index == 2:
            raise ValueError
        return super().__getitem__(index)


class Stored(Noisy):
    def __init__(self):
        self.python = random.Random(1)
        self.legacy = np.random.RandomState(2)
        self.numpy = np.random.default_rng(3)
        self.torch = torch.Generator().manual_seed(4)

    def __getitem__(self, index):
        from_torch = torch.randint(999, (), generator=self.torch).item()
        return [index, self.python.randrange(999), self.legacy.randint(999), int(self.numpy.integers(999)), from_torch]


class Paired(Noisy):
    def __init__(self, second_draws):
        self.first = random.Random(1)
        self.second = random.Random(1)
        self.second_draws = second_draws

    def __getitem__(self, index):
        return [index, self.first.randrange(999), [self.second.randrange(999) for _ in range(self.second_draws)]]


class MadeInWorker(Noisy):
    def __getitem__(self, index):
        return [index, self.rng.randrange(999)]


def make_generator(worker_id):
    data.get_worker_info().dataset.rng = random.Random(worker_id)


def noisy_collate(samples):
    return [samples, draws()]


def loader_of(dataset, **options):
    options = {"batch_size": 2, "num_workers": 2, "collate_fn": list, **options}
    return unstall.DataLoader(dataset, generator=torch.Generator().manual_seed(7), **options)


def two_epochs(loader):
    with loader, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [list(loader), list(loader)]


def of_one_rank():
    sampler = data.DistributedSampler(Noisy(), 2, 1)
    with loader_of(Noisy(), sampler=sampler) as loader:
        first = list(loader)
        sampler.set_epoch(5)
        return [first, list(loader)]


def with_new_workers_in_mid_pass():
    with loader_of(Noisy(), mode="torch") as loader:
        batches = iter(loader)
        first = next(batches)
        loader.refresh()
        return [first, *batches]


def with_threads():
    """Threads share the generators, so only a single sample repeats."""
    return two_epochs(loader_of(data.Subset(Noisy(), [0]), num_workers=1, threads_per_worker=2))[0]


def state_after_one_batch(**options):
    """The checksum of every key and value that the state had in version 2."""
    torch.manual_seed(0)
    with loader_of(Noisy(), shuffle=True, **options) as loader:
        list(itertools.islice(loader, 1))
        saved = typed_json.read(loader.state_dict()["content"].partition(" ")[2])
    saved = first_keys(saved, 9) | {"past": first_keys(saved["past"], 6), "position": first_keys(saved["position"], 13)}
    if saved["bookmarks"]:
        saved["bookmarks"]["marks"] = tuple(mark and first_keys(mark, 4) for mark in saved["bookmarks"]["marks"])
    return xxhash.xxh3_64_hexdigest(typed_json.write(saved).encode())


def first_keys(mapping, count):
    return dict(itertools.islice(mapping.items(), count))


SEEDED = {
    "by position": lambda: two_epochs(loader_of(Noisy())),
    "by index": lambda: two_epochs(loader_of(Noisy(), shuffle=True)),
    "collation": lambda: two_epochs(loader_of(Noisy(), collate_fn=noisy_collate)),
    "whole batches": lambda: two_epochs(loader_of(NoisyBatches())),
    "replacements": lambda: two_epochs(loader_of(OneBad(), on_error="replace")),
    "stored generators": lambda: two_epochs(loader_of(Stored(), shuffle=True)),
    "tied generators": lambda: two_epochs(loader_of(Paired(1), shuffle=True)),
    "untied generators": lambda: two_epochs(loader_of(Paired(2), shuffle=True)),
    "made in a worker": lambda: two_epochs(loader_of(MadeInWorker(), shuffle=True, worker_init_fn=make_generator)),
    "persistent workers": lambda: two_epochs(loader_of(Noisy(), persistent_workers=True)),
    "fixed steps": lambda: two_epochs(loader_of(Noisy(), shuffle=True, steps_per_epoch=3)),
    "one rank": of_one_rank,
    "new workers in mid-pass": with_new_workers_in_mid_pass,
    "threads": with_threads,
    "state": state_after_one_batch,
    "state in torch's mode": lambda: state_after_one_batch(mode="torch"),
    "state of fixed steps": lambda: state_after_one_batch(steps_per_epoch=3),
}


def write_seeds(file):
    lines = [f"{json.dumps(name)}: {json.dumps(run())}" for name, run in SEEDED.items()]
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    import released

    writers = {"pickles": released.write_pickles, "seeds": released.write_seeds}
    writers[sys.argv[1]](pathlib.Path(sys.argv[2]).resolve())
