"""What is measured, and who takes part. The times are set so that three rounds of all take twenty minutes or so."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from . import dali, data, recipes, turbo
from .contenders import LOADERS, Contender, Job, ready_made, torch_loader, unstall_loader, with_workers
from .protocols import Audited, Steady, WholeEpoch
from .results import DALI, LIMIT, TURBOLOADER
from workloads import Ready, Waits, trains_mlp, waits_for_gpu


@dataclass(frozen=True)
class Scenario:
    title: str
    about: str
    dataset: Callable  # (a scratch folder) -> Dataset
    job: Job
    step: Callable = lambda: None  # makes the training step, if there is one
    protocol: Callable = field(default_factory=Steady)
    figures: tuple[str, ...] = ("rate", "cpu", "first")  # the first is the headline
    left_out: dict[str, str] = field(default_factory=dict)  # loaders, and why
    extra: dict[str, Contender] = field(default_factory=dict)  # added, or in place of a loader of the same name
    limit: float | None = None  # of the headline, where it is computed and not measured
    rounds: int = 3

    @property
    def contenders(self):
        return {name: loader for name, loader in LOADERS.items() if name not in self.left_out} | self.extra


def _only(*names, why):
    return {name: why for name in LOADERS if name not in ("unstall", *names)}


_LIMIT = {LIMIT: Contender(ready_made)}
_ONE_EPOCH = {"torch, persistent": "the same as torch, since no epoch ends"}
_AS_TORCH = {"torchdata, processes": "torch's workers and queues, with state added"}
_SLOW_START = {"Grain, processes": "takes seconds to start, so it runs only where workers have most to give"}
_GIL = {"torchdata, threads": "threads cannot share Python code"}
_SLEEPS = {
    "torch, no workers": "waits for one sample at a time",
    "SPDL, processes": "its threads wait as well, at less cost",
    "Grain, processes": "its threads wait as well, at less cost",
}


def _scale(title, samples=5000, batch_size=32, workers=2):
    return Scenario(
        title,
        f"one epoch of {samples:,} small pictures with Python records, batch {batch_size}, {workers} workers",
        lambda _: data.Annotated(samples),
        Job(batch_size, workers),
        protocol=WholeEpoch(),
        figures=("epoch", "first", "second", "cpu", "memory"),
        left_out=_only("torch, persistent", "SPDL, processes", why="this compares pools that fork once"),
    )


def _recipe(title, about, dataset):
    return Scenario(
        title,
        f"500x375 JPEGs, {about}, batch 32, 2 workers",
        dataset,
        Job(32, 2, "native"),
        protocol=Steady(1.6),
        left_out=_only("torch", "SPDL, threads", why="the scenario `jpeg` has every loader"),
    )


_STORAGE = Job(16, workers=2, bound="waiting", threads=32)
_STORAGE_SECONDS = 0.02

SCENARIOS = {
    "tiny": Scenario(
        "Tiny dataset",
        "100 rows, batch 64, 1 worker, training a small MLP",
        lambda _: torch.rand(100, 32),
        Job(64, 1),
        lambda: trains_mlp(32),
        left_out=_SLOW_START | _GIL,
        extra=_LIMIT,
    ),
    "short-epochs": Scenario(
        "Short epochs",
        "3 batches of 32 an epoch, 2 ms a sample, 4 workers, a 20 ms step that draws random numbers",
        lambda _: Waits(96, 0.002),
        Job(32, 4, "waiting"),
        lambda: waits_for_gpu(0.02, dropout=True),
        left_out=_SLEEPS,
        extra=_LIMIT,
    ),
    "pauses": Scenario(
        "Too few workers",
        "4 ms a sample, batch 32, 8 workers that cannot keep up with a 5 ms step",
        lambda _: Waits(32_000, 0.004),
        Job(32, 8, "waiting", by_sample=True),
        lambda: waits_for_gpu(0.005),
        figures=("evenness", "rate", "cpu", "first"),
        left_out=_SLEEPS | _ONE_EPOCH | _AS_TORCH,
        limit=1.0,
    ),
    "stragglers": Scenario(
        "Rare slow samples",
        "2 ms a sample but 200 ms for one in 200, batch 32, 8 workers, a 16 ms step",
        lambda _: Waits(32_000, 0.002, slow_share=0.005),
        Job(32, 8, "waiting"),
        lambda: waits_for_gpu(0.016),
        Steady(1.8, warm_up=0.5),
        left_out=_SLEEPS | _ONE_EPOCH | _AS_TORCH,
        extra={"torch, prefetch_factor=4": Contender(functools.partial(torch_loader, prefetch_factor=4))},
        limit=1 / 0.016,
    ),
    "storage": Scenario(
        "Slow storage",
        "20 ms a sample, batch 16, 64 reads at once: 2 workers of 32 threads, 64 threads, or torch's 64 workers",
        lambda _: Waits(64_000, _STORAGE_SECONDS),
        _STORAGE,
        protocol=Steady(warm_up=0.5),
        left_out=_SLEEPS | _ONE_EPOCH | _AS_TORCH,
        limit=_STORAGE.reads / _STORAGE_SECONDS / _STORAGE.batch_size,
    ),
    "auto": Scenario(
        'num_workers="auto"',
        '5 ms a sample, batch 32, a 20 ms step: "auto" beside torch with a guess of 2 workers, and with enough',
        lambda _: Waits(32_000, 0.005),
        Job(32, 2, "waiting"),
        lambda: waits_for_gpu(0.02),
        Steady(warm_up=1.6),
        left_out=_only("torch", why="this compares ways to choose num_workers"),
        extra={"unstall": with_workers(unstall_loader, "auto"), "torch, 10 workers": with_workers(torch_loader, 10)},
        limit=1 / 0.02,
    ),
    "no-workers": Scenario(
        "num_workers=0",
        "rows that cost nothing, batch 32, loaded in the main process",
        lambda _: Ready(50_000, 128),
        Job(32, 0),
        left_out=_only("torch", "Grain, one process", why="this compares loading in the main process's own thread"),
    ),
    "large": Scenario(
        "Large batches",
        "38 MB batches of 64 ready-made pictures, 2 workers",
        lambda _: Ready(12_800, 3, 224, 224),
        Job(64, 2, "native"),
        protocol=Steady(warm_up=0.7),  # until every buffer has been touched once
        left_out=_ONE_EPOCH | _AS_TORCH,
    ),
    "large-collate": Scenario(
        "Large, own collate_fn",
        "the same, with a collate_fn that filters the samples",
        lambda _: Ready(12_800, 3, 224, 224),
        Job(64, 2, "native", collate=data.stack_those_loaded),
        protocol=Steady(warm_up=0.7),
        left_out=_ONE_EPOCH | _AS_TORCH | _SLOW_START,
    ),
    "fields": Scenario(
        "Small dict batches",
        "dictionaries of four small tensors and a number, batch 32, 2 workers",
        lambda _: data.Fields(50_000),
        Job(32, 2),
        left_out=_SLOW_START | _GIL | _AS_TORCH,
    ),
    "tensors": Scenario(
        "TensorDataset",
        "180,000 rows of a TensorDataset from random_split, batch 1024, 2 workers",
        lambda _: data.split_table(200_000),
        Job(1024, 2),
        left_out=_SLOW_START | _GIL | _AS_TORCH,
    ),
    "text": Scenario(
        "Padded text",
        "tokenised paragraphs of 16 to 256 tokens with a padding collate_fn, batch 32, 2 workers",
        lambda _: data.Paragraphs(200_000),
        Job(32, 2, collate=data.pad),
        left_out=_SLOW_START | _ONE_EPOCH | _GIL | _AS_TORCH,
    ),
    "scale": _scale("Scale: base"),
    "scale-dataset": _scale("Scale: 10 times the dataset", samples=50_000),
    "scale-batch": _scale("Scale: 10 times the batch", batch_size=320),
    "scale-workers": _scale("Scale: 10 times the workers", workers=20),
    "mnist": Scenario(
        "Fashion-MNIST",
        "torchvision's FashionMNIST with ToTensor and Normalize, batch 64, 2 workers",
        data.fashion_mnist,
        Job(64, 2),
        left_out=_ONE_EPOCH | _GIL,
    ),
    "spawn": Scenario(
        "Spawned workers",
        "4 workers that are spawned, as under DDP's spawn, macOS and Windows, on 2,048 of Fashion-MNIST",
        lambda scratch: torch.utils.data.Subset(data.fashion_mnist(scratch), range(2048)),
        Job(64, 4, start_method="spawn"),
        protocol=WholeEpoch(),
        figures=("first", "second", "memory"),
        left_out=_only("torch", "torch, persistent", why="this compares two ways to start the same workers"),
        rounds=1,
    ),
    "jpeg": Scenario(
        "JPEG ImageFolder",
        "500x375 JPEGs with ImageNet's training augmentation, batch 32, 2 workers",
        lambda scratch: data.photos(scratch, 4096),
        Job(32, 2, "native"),
        protocol=Steady(1.6),
        left_out=_ONE_EPOCH | _AS_TORCH | {"torch, no workers": "decodes on one core"},
        extra={DALI: dali.SHUFFLED, TURBOLOADER: turbo.SHUFFLED},
    ),
    "jpeg-v2": Scenario(
        "JPEGs, v2 transforms",
        "the same, with torchvision's v2 transforms on tensors",
        lambda scratch: data.photos_for_v2(scratch, 4096),
        Job(32, 2, "native"),
        protocol=Steady(1.6),
        left_out=_ONE_EPOCH | _AS_TORCH | _SLOW_START | {"torch, no workers": "decodes on one core"},
    ),
    "jpeg-own": _recipe("JPEGs, own Dataset", "the training augmentation in a user's own class", recipes.own_class),
    "jpeg-eval": _recipe("JPEGs, evaluation", "Resize and CenterCrop", recipes.evaluation),
    "jpeg-jitter": _recipe("JPEGs, ColorJitter", "the training augmentation and ColorJitter", recipes.colour_jitter),
    "jpeg-timm": _recipe("JPEGs, timm", "timm's bicubic RandAugment recipe", recipes.timm_randaugment),
    "jpeg-trivial": _recipe("JPEGs, TrivialAugment", "v2 transforms on Pillow's images", recipes.v2_trivialaugment),
    "jpeg-tensors": _recipe("JPEGs, decode_image", "torchvision's decoder, v2 on tensors", recipes.v2_decode_image),
    "jpeg-cached": Scenario(
        "JPEGs, image cache",
        "512 of those JPEGs with the training augmentation, once image_cache_bytes holds them, batch 32, 2 workers",
        lambda scratch: data.photos(scratch, 512),
        Job(32, 2, "native"),
        protocol=Steady(1.6, warm_up=2.0),
        left_out=_only("torch", "torch, persistent", why="the scenario `jpeg` has every loader"),
        extra={"unstall": Contender(functools.partial(unstall_loader, image_cache_bytes=1 << 30))},
    ),
    "cifar": Scenario(
        "CIFAR-10",
        "torchvision's CIFAR10 with a padded crop and a flip, batch 256, 2 workers",
        recipes.cifar,
        Job(256, 2),
        left_out=_ONE_EPOCH | _GIL | _SLOW_START | _AS_TORCH,
    ),
    "prefetch": Scenario(
        "DALI's epochs",
        "DALI with and without unstall.prefetch: 8 batches of 8 JPEGs an epoch, a 20 ms step, "
        "each epoch stopped at len() and every third one half way",
        lambda scratch: data.photos(scratch, 64),
        Job(8, 2, "native"),
        lambda: waits_for_gpu(0.02),
        Audited(dali.places),
        figures=("right", "rate", "cpu"),
        left_out=_only(why="it does not wrap DALI"),
        extra={"unstall": dali.PREFETCHED, "DALI": dali.NUMBERED},
        limit=100.0,
    ),
}
