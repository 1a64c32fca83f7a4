"""Checks a loader's arguments, in the constructor and again before an epoch."""

import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

from torch.utils import data

from unstall._config.arguments import AutoWorkers, given_prefetch_factor, given_workers
from unstall._config.options import OPTIONS, check_choice, check_whole_number

_MAX_WRAPPERS = 3  # that are looked through for a shard


class SkipsBadItems:
    """Marks the iterable dataset that can go on after a bad item: the one that ``unstall.shard`` returns."""

    stream: Any


def check_added_arguments(loader: Any, dataset: Any, workers: Any) -> None:
    """Make the checks that torch's constructor does not make.

    The options are read from the loader. The dataset and the workers are given, since they may not be stored yet.
    """
    _check_each_value(loader, workers)
    _check_ray(loader, workers)
    if isinstance(dataset, data.IterableDataset):
        _check_for_iterable_dataset(loader, dataset, workers)
    if loader.mode == "torch":
        _check_for_torch_mode(loader, workers)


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


def _check_each_value(loader: Any, workers: Any) -> None:
    for option in OPTIONS:
        if option.choices and not option.is_unset(getattr(loader, option.name)):
            check_choice(option.name, getattr(loader, option.name), option.choices)
    check_whole_number("num_workers", workers, alternative=", or 'auto'")
    for option in OPTIONS:
        value = getattr(loader, option.name)
        if option.check is not None and not option.is_unset(value):
            option.check(option.name, value)


def _check_ray(loader: Any, workers: Any) -> None:
    uses_ray = loader.backend == "ray"
    options = loader.ray_options
    if options is not None and not (uses_ray and isinstance(options, Mapping)):
        raise ValueError(f"ray_options should be a dict, and needs backend='ray', but got {options!r}")
    if uses_ray and not workers:
        raise ValueError("backend='ray' needs num_workers > 0, which is the number of actors")
    if uses_ray and loader.image_cache_bytes:
        raise ValueError("image_cache_bytes cannot be used with backend='ray', whose actors share no memory")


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


def _check_for_torch_mode(loader: Any, workers: Any) -> None:
    def refuse(argument: str) -> NoReturn:
        raise ValueError(
            f"{argument} cannot be used with mode='torch', "
            "whose random draws depend on which worker loads each sample, and in which order."
        )

    if type(workers) is AutoWorkers:
        refuse("num_workers='auto'")
    if loader.threads_per_worker > 1:
        refuse("threads_per_worker")
