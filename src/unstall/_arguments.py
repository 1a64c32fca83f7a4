"""Checks a loader's attributes, and reads them into `Settings`."""

import numbers
import operator
from collections.abc import Mapping
from typing import Any

from torch.utils import data

from unstall._device.movers import check_device
from unstall._settings import TORCH_PREFETCH_FACTOR, Settings

# "auto" starts with so many workers, and reads the sampler as torch would with so many, on any machine.
AUTO_FIRST_WORKERS = 2
_AUTO_READS_FOR = 8

# All that `read_settings` reads. While they are the same objects, it need not run again.
read_attributes = operator.attrgetter(
    *("dataset", "sampler", "batch_sampler", "batch_size", "drop_last", "collate_fn", "num_workers", "in_order"),
    *("prefetch_factor", "persistent_workers", "timeout", "worker_init_fn", "multiprocessing_context", "generator"),
    *("steps_per_epoch", "mode", "max_buffer_bytes", "threads_per_worker", "on_error", "max_errors"),
    *("backend", "ray_options"),
)


class DefaultFactor(int):
    """Reads as torch's default, and is still known to be no cap after a trainer has rebuilt the loader from it."""

    def __new__(cls, value: int = TORCH_PREFETCH_FACTOR) -> "DefaultFactor":
        return super().__new__(cls, value)


class AutoWorkers(int):
    """Reads as the present number of workers, and is still ``"auto"`` after a trainer has rebuilt the loader."""


def read_workers(value: Any) -> Any:
    return AutoWorkers(AUTO_FIRST_WORKERS) if isinstance(value, str) and value == "auto" else value


def check_additions(loader: Any, dataset: Any, workers: Any) -> None:
    """Those of the checks that torch's constructor does not make."""
    _check_choice("mode", loader.mode, "shared", "torch")
    _check_choice("on_error", loader.on_error, "raise", "skip", "replace")
    _check_choice("backend", loader.backend, "local", "ray")
    _check_whole("num_workers", workers, other=", or 'auto'")
    _check_whole("threads_per_worker", loader.threads_per_worker, least=1)
    if loader.steps_per_epoch is not None:
        _check_whole("steps_per_epoch", loader.steps_per_epoch, least=1)
    if loader.max_buffer_bytes is not None:
        _check_whole("max_buffer_bytes", loader.max_buffer_bytes, least=1, floats=True)
    if loader.max_errors is not None:
        _check_whole("max_errors", loader.max_errors, least=0, floats=True)
    if loader.device is not None:
        check_device(loader.device)
    if loader.ray_options is not None and (loader.backend != "ray" or not isinstance(loader.ray_options, Mapping)):
        raise ValueError(f"ray_options should be a dict, and needs backend='ray', but got {loader.ray_options!r}")
    if loader.backend == "ray" and not workers:
        raise ValueError("backend='ray' needs num_workers > 0, which is the number of actors")
    auto, threads = type(workers) is AutoWorkers, loader.threads_per_worker > 1
    if isinstance(dataset, data.IterableDataset):
        for used, name, why in (
            (auto, "num_workers='auto'", "its shards, and so its batches, depend on the number of workers"),
            (threads, "threads_per_worker", "its iterator gives one sample at a time"),
            (loader.on_error != "raise", f"on_error={loader.on_error!r}", "its iterator cannot go on after an error"),
        ):
            if used:
                raise ValueError(f"{name} cannot be used with an IterableDataset: {why}.")
    if loader.mode == "torch" and (auto or threads):
        raise ValueError(
            f"{'num_workers=' + repr('auto') if auto else 'threads_per_worker'} cannot be used with mode='torch', "
            "whose random draws depend on which worker loads each sample, and in which order."
        )


def check_for_iteration(loader: Any) -> None:
    """Most attributes can be assigned at any time, so they are checked again for an epoch."""
    workers, factor = read_workers(loader.num_workers), loader.prefetch_factor
    check_additions(loader, loader.dataset, workers)
    _check_whole("num_workers", workers, least=0)
    if workers and factor is not None:
        _check_whole("prefetch_factor", factor, least=1)
    if loader.timeout < 0 or (loader.timeout and not workers):
        raise ValueError(f"timeout={loader.timeout!r} should be 0, or positive with num_workers > 0")


def read_settings(loader: Any, index_sampler: Any) -> Settings:
    workers, factor = read_workers(loader.num_workers), loader.prefetch_factor
    auto = type(workers) is AutoWorkers
    workers = AUTO_FIRST_WORKERS if auto else int(workers)
    factor = None if type(factor) is DefaultFactor or not workers else factor
    return Settings(
        dataset=loader.dataset,
        iterable=isinstance(loader.dataset, data.IterableDataset),
        index_sampler=index_sampler,
        batched=loader.batch_sampler is not None,
        batch_size=loader.batch_size,
        drop_last=loader.drop_last,
        collate_fn=loader.collate_fn,
        workers=workers,
        auto=auto,
        threads=int(loader.threads_per_worker),
        prefetch_factor=factor,
        lead=factor * workers if factor else TORCH_PREFETCH_FACTOR * (_AUTO_READS_FOR if auto else workers),
        persistent=None if loader.persistent_workers is None else bool(loader.persistent_workers),
        torch_mode=loader.mode == "torch",
        in_order=loader.in_order,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        context=loader.multiprocessing_context,
        generator=loader.generator,
        max_buffer_bytes=None if loader.max_buffer_bytes is None else int(loader.max_buffer_bytes),
        on_error=loader.on_error,
        max_errors=None if loader.max_errors is None else int(loader.max_errors),
        ray=dict(loader.ray_options or {}) if loader.backend == "ray" else None,
    )


def _check_choice(name: str, value: Any, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
        raise ValueError(f"{name} should be {listed}, but got {name}={value!r}")


def _check_whole(name: str, value: Any, least: int | None = None, floats: bool = False, other: str = "") -> None:
    is_whole = isinstance(value, numbers.Integral)
    if floats and isinstance(value, float):  # people write 2e9
        is_whole = value.is_integer()
    if not is_whole or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least}"
        raise ValueError(f"{name} should be a whole number{bound}{other}, but got {name}={value!r}")
