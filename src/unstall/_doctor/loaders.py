"""From a live loader to its report."""

import os
from typing import Any

from torch.utils import data

from unstall import _system, _torch
from unstall._arguments import given_factor
from unstall._datasets.caching import CachedDataset
from unstall._doctor.holdings import heaviest
from unstall._doctor.report import Report, report_on
from unstall._events import Events
from unstall._loader import DataLoader
from unstall._plan import samplers
from unstall._recording import probes
from unstall._recording.records import Setup
from unstall._samples import fetch

_CLUSTER_CORES = 1024.0  # for workers on other machines: as many as any advice could use


def report_for(loader: Any, events: Events) -> Report:
    return report_on(describe(loader, events.made_at), events.snapshot())


def describe(loader: Any, made_at: str | None) -> Setup:
    """`loader` is a ``DataLoader`` of either kind, or what ``prefetch`` returns."""
    is_remote = isinstance(loader, DataLoader) and loader.backend != "local"
    common: dict[str, Any] = {
        "made_at": made_at,
        "rank": _rank(),
        "local_ranks": _system.local_ranks(),
        "cores": _CLUSTER_CORES if is_remote else _system.cores_of_this_rank() * _system.local_ranks(),
    }
    if not isinstance(loader, data.DataLoader):
        return Setup("prefetch", _name_of(probes.source_of(loader)), iterable=True, by_sample=False, **common)
    dataset, iterable, is_ours = loader.dataset, probes.is_stream(loader), isinstance(loader, DataLoader)
    *_, sampler = layers = list(samplers.layers(probes.index_sampler_of(loader)))
    sampler = next((layer for layer in layers if not type(layer).__module__.startswith("torch.")), sampler)
    inner = dataset.dataset if type(dataset) is data.Subset else dataset
    is_default = loader.collate_fn in (data.default_collate, data.default_convert)
    return Setup(
        kind="unstall" if is_ours else "torch",
        dataset=_name_of(inner.dataset if isinstance(inner, CachedDataset) else inner),
        workers=int(loader.num_workers),
        remote=is_remote,
        threads=loader.threads_per_worker if isinstance(loader, DataLoader) else 1,
        batch_size=getattr(loader.batch_sampler, "batch_size", None) if type(layers[0]) is data.BatchSampler else None,
        batches=probes.certain_length(loader),
        iterable=iterable,
        by_sample=not iterable and not (loader.batch_sampler is not None and fetch.takes_batches(dataset)),
        cached=isinstance(inner, CachedDataset),
        torch_mode=isinstance(loader, DataLoader) and loader.mode == "torch",
        persistent=loader.persistent_workers,
        capped=is_ours and given_factor(loader) is not None,
        sampler=_name_of(sampler),
        collate_fn=None if is_default else _name_of(loader.collate_fn),
        holding=heaviest(dataset) if loader.num_workers else None,
        **common,
    )


def _rank() -> int:
    rank, ranks = _torch.world()
    given = os.environ.get("RANK", "")  # by a launcher, to a script that may make no process group
    return int(given) if ranks == 1 and given.isdecimal() else rank


def _name_of(value: Any) -> str:
    """A function's or a generator's own name, or else its class's. No ``__getattr__`` of the user's runs."""
    is_named = type(value).__name__ in ("function", "method", "generator")
    return str(value.__name__ if is_named else type(value).__name__)
