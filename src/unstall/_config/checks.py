"""Checks a loader's arguments, in the constructor and again before an epoch."""

import warnings
from typing import Any, NoReturn

from torch.utils import data

from unstall._config.arguments import AutoWorkers, given_prefetch_factor, given_workers
from unstall._config.combinations import check_combination
from unstall._config.options import OPTIONS, check_option, check_whole_number

_MAX_WRAPPERS = 3  # that are looked through for a shard


class SkipsBadItems:
    """Marks the iterable dataset that can go on after a bad item: the one that ``unstall.shard`` returns."""

    stream: Any


def check_added_arguments(loader: Any, dataset: Any, workers: Any) -> None:
    """Make the checks that torch's constructor does not make.

    The options are read from the loader. The dataset and the workers are given, since they may not be stored yet.
    """
    for option in OPTIONS:
        if option.choices:
            check_option(option, getattr(loader, option.name))
    check_whole_number("num_workers", workers, alternative=", or 'auto'")
    for option in OPTIONS:
        if not option.choices:
            check_option(option, getattr(loader, option.name))
    if isinstance(dataset, data.IterableDataset):
        _check_for_iterable_dataset(loader, dataset, workers)
    check_combination(loader, has_workers=bool(workers), has_auto_workers=type(workers) is AutoWorkers)


def check_for_iteration(loader: Any) -> None:
    """Check a loader again before an epoch, since most of its attributes can be assigned at any time."""
    workers = given_workers(loader)
    factor = given_prefetch_factor(loader)
    check_added_arguments(loader, loader.dataset, workers)
    check_whole_number("num_workers", workers, minimum=0)
    if workers and factor is not None:
        check_whole_number("prefetch_factor", factor, minimum=1)
    if loader.image_cache_bytes and not workers:
        warnings.warn("image_cache_bytes has no effect with num_workers=0: only workers use the cache.", stacklevel=2)
    waits_for_others = workers or loader.uneven in ("stop", "repeat")
    if loader.timeout < 0 or (loader.timeout and not waits_for_others):
        raise ValueError(f"timeout={loader.timeout!r} should be 0, or positive with num_workers > 0")


def _check_for_iterable_dataset(loader: Any, dataset: Any, workers: Any) -> None:
    def refuse(argument: str, reason: str) -> NoReturn:
        raise ValueError(f"{argument} cannot be used with an IterableDataset: {reason}.")

    if type(workers) is AutoWorkers:
        refuse("num_workers='auto'", "its shards, and so its batches, depend on the number of workers")
    if loader.threads_per_worker > 1:
        refuse("threads_per_worker", "its iterator gives one sample at a time")
    if loader.on_error == "replace":
        refuse("on_error='replace'", "it has no other samples to choose from")
    if loader.on_error == "skip" and not shards_in(dataset):
        refuse(
            "on_error='skip'",
            "its iterator cannot go on after an error. Move the work that may fail to unstall.shard(stream, transform)",
        )


def shards_in(dataset: Any, depth: int = _MAX_WRAPPERS) -> list[Any]:
    """Return the results of ``unstall.shard`` that an iterable dataset is, or holds in its attributes."""
    if isinstance(dataset, SkipsBadItems):
        return [dataset]
    if not depth or not isinstance(dataset, data.IterableDataset):
        return []
    members: list[Any] = []
    for value in getattr(dataset, "__dict__", {}).values():
        is_list_of_datasets = type(value) in (list, tuple) and value and isinstance(value[0], data.IterableDataset)
        members += value if is_list_of_datasets else [value]
    return [shard for member in members for shard in shards_in(member, depth - 1)]
