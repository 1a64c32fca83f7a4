"""Reads a live loader's configuration into a `Setup`, and makes the report that ``loader.report()`` returns."""

import os
from collections.abc import Iterable
from typing import Any

from torch.utils import data

from unstall import _system
from unstall._config.arguments import given_prefetch_factor
from unstall._datasets.caching import CachedDataset
from unstall._doctor.diagnosis import diagnose
from unstall._doctor.recording import probes
from unstall._doctor.recording.events import Events
from unstall._doctor.recording.records import Setup
from unstall._doctor.report import Report
from unstall._inspect import batching
from unstall._inspect.fingerprint import scan_contents
from unstall._inspect.python_objects import heaviest_attribute
from unstall._inspect.sources import number_of_shards, ranks_that_share
from unstall._sampling import samplers
from unstall._system.cores import allowed_cores
from unstall._system.topology import current_topology, local_ranks
from unstall._util.lengths import length_of
from unstall._util.package import package_of

_CLUSTER_CORES = 1024.0  # for workers on other machines: as many as any advice could use
# The transforms of the first two keep their draws in attributes. h5py lets only one thread read at a time.
_NOT_FOR_THREADS = frozenset({"monai", "albumentations", "h5py"})


def report_for(loader: Any, events: Events, is_ours: bool) -> Report:
    """Reports on what `events` has recorded so far. `loader` and `is_ours` are as for `setup_of`."""
    setup = setup_of(loader, events.made_at, is_ours)
    return Report(diagnose(setup, events.snapshot()))


def setup_of(loader: Any, made_at: str | None, is_ours: bool) -> Setup:
    """Describes a ``DataLoader``, or what ``prefetch`` returns. `is_ours` says that it is an ``unstall.DataLoader``."""
    is_remote = is_ours and loader.backend != "local"
    common: dict[str, Any] = {
        "made_at": made_at,
        "rank": _rank(),
        "local_ranks": local_ranks(),
        "cores": _CLUSTER_CORES if is_remote else _system.cores_of_this_rank() * local_ranks(),
        "allowed_cores": 0.0 if is_remote else allowed_cores(),
        "remote": is_remote,
    }
    if isinstance(loader, data.DataLoader):
        return _data_loader_setup(loader, is_ours, common)
    source = probes.source_of(loader)
    return Setup(kind="prefetch", dataset=probes.name_of(source), iterable=True, by_sample=False, **common)


def _data_loader_setup(loader: Any, is_ours: bool, common: dict[str, Any]) -> Setup:
    dataset = loader.dataset
    is_iterable = probes.is_stream(loader)
    sampler_layers = list(samplers.layers(probes.index_sampler_of(loader)))

    # The report names the user's own dataset, and not what wraps it.
    named_dataset: Any = dataset
    if type(dataset) is data.Subset:
        named_dataset = dataset.dataset
    is_cached = isinstance(named_dataset, CachedDataset)
    if is_cached:
        named_dataset = named_dataset.dataset

    batch_size = None
    if type(sampler_layers[0]) is data.BatchSampler:
        batch_size = getattr(loader.batch_sampler, "batch_size", None)

    collate_fn = None
    if loader.collate_fn not in (data.default_collate, data.default_convert):
        collate_fn = probes.name_of(loader.collate_fn)

    contents = scan_contents([dataset])
    packages = _packages_of(contents.objects.values())
    batches_per_epoch = probes.certain_length(loader)
    return Setup(
        kind="unstall" if is_ours else "torch",
        dataset=probes.name_of(named_dataset),
        workers=int(loader.num_workers),
        threads=loader.threads_per_worker if is_ours else 1,
        batch_size=batch_size,
        batches_per_epoch=batches_per_epoch,
        dataset_length=None if batches_per_epoch is None or is_iterable else length_of(dataset),
        image_cache_bytes=int(loader.image_cache_bytes) if is_ours else 0,
        iterable=is_iterable,
        by_sample=not is_iterable and not _loads_whole_batches(loader),
        shards=_shards_of_this_rank(dataset) if is_iterable else None,
        shuffled=not is_iterable and not samplers.is_unshuffled(sampler_layers[0]),
        # Threads would cost a dataset that stores generators its seeds for each sample.
        suits_threads=not contents.generators and packages.isdisjoint(_NOT_FOR_THREADS),
        has_image_transforms="torchvision" in packages,
        installed=probes.SERVED_LOADER in vars(loader),
        cached=is_cached,
        torch_mode=is_ours and loader.mode == "torch",
        persistent=loader.persistent_workers,
        has_prefetch_factor=is_ours and given_prefetch_factor(loader) is not None,
        sampler=probes.sampler_name(sampler_layers),
        collate_fn=collate_fn,
        python_objects=heaviest_attribute(dataset) if loader.num_workers else None,
        **common,
    )


def _shards_of_this_rank(dataset: Any) -> int | None:
    shards = number_of_shards(dataset)
    return None if shards is None else max(1, shards // ranks_that_share(dataset, current_topology().world_size))


def _packages_of(objects: Iterable[Any]) -> set[str]:
    return {package_of(base.__module__) for value in objects for base in type(value).__mro__}


def _loads_whole_batches(loader: Any) -> bool:
    return loader.batch_sampler is not None and batching.takes_batches(loader.dataset)


def _rank() -> int:
    rank, world_size = current_topology()
    from_launcher = os.environ.get("RANK", "")  # the script may make no process group
    if world_size == 1 and from_launcher.isdecimal():
        return int(from_launcher)
    return rank
