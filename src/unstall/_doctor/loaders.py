"""From a live loader to its report."""

import os
from typing import Any

from torch.utils import data

from unstall import _system
from unstall._config.arguments import given_factor
from unstall._datasets.caching import CachedDataset
from unstall._doctor.recording import probes
from unstall._doctor.recording.events import Events
from unstall._doctor.recording.records import Setup
from unstall._doctor.report import Report, report_on
from unstall._inspect.python_objects import heaviest
from unstall._sampling import samplers
from unstall._system.topology import current_topology, local_ranks
from unstall._worker.fetching import fetch

_CLUSTER_CORES = 1024.0  # for workers on other machines: as many as any advice could use


def report_for(loader: Any, events: Events, is_ours: bool) -> Report:
    return report_on(describe(loader, events.made_at, is_ours), events.snapshot())


def describe(loader: Any, made_at: str | None, is_ours: bool) -> Setup:
    """`loader` is a ``DataLoader``, or what ``prefetch`` returns. `is_ours` says it is an ``unstall.DataLoader``."""
    is_remote = is_ours and loader.backend != "local"
    common: dict[str, Any] = {
        "made_at": made_at,
        "rank": _rank(),
        "local_ranks": local_ranks(),
        "cores": _CLUSTER_CORES if is_remote else _system.cores_of_this_rank() * local_ranks(),
    }
    if not isinstance(loader, data.DataLoader):
        return Setup("prefetch", _name_of(probes.source_of(loader)), iterable=True, by_sample=False, **common)
    ours: Any = loader
    dataset, iterable = loader.dataset, probes.is_stream(loader)
    *_, sampler = layers = list(samplers.layers(probes.index_sampler_of(loader)))
    sampler = next((layer for layer in layers if not type(layer).__module__.startswith("torch.")), sampler)
    inner = dataset.dataset if type(dataset) is data.Subset else dataset
    is_default = loader.collate_fn in (data.default_collate, data.default_convert)
    return Setup(
        kind="unstall" if is_ours else "torch",
        dataset=_name_of(inner.dataset if isinstance(inner, CachedDataset) else inner),
        workers=int(loader.num_workers),
        remote=is_remote,
        threads=ours.threads_per_worker if is_ours else 1,
        batch_size=getattr(loader.batch_sampler, "batch_size", None) if type(layers[0]) is data.BatchSampler else None,
        batches=probes.certain_length(loader),
        iterable=iterable,
        by_sample=not iterable and not (loader.batch_sampler is not None and fetch.takes_batches(dataset)),
        cached=isinstance(inner, CachedDataset),
        torch_mode=is_ours and ours.mode == "torch",
        persistent=loader.persistent_workers,
        capped=is_ours and given_factor(loader) is not None,
        sampler=_name_of(sampler),
        collate_fn=None if is_default else _name_of(loader.collate_fn),
        holding=heaviest(dataset) if loader.num_workers else None,
        **common,
    )


def _rank() -> int:
    rank, ranks = current_topology()
    given = os.environ.get("RANK", "")  # by a launcher, to a script that may make no process group
    return int(given) if ranks == 1 and given.isdecimal() else rank


def _name_of(value: Any) -> str:
    """A function's or a generator's own name, or else its class's. No ``__getattr__`` of the user's runs."""
    is_named = type(value).__name__ in ("function", "method", "generator")
    return str(value.__name__ if is_named else type(value).__name__)
