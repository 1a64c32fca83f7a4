"""Checks a loader's attributes, and reads them into `Settings`."""

import numbers
import operator
import weakref
from collections.abc import Mapping
from typing import Any

from torch.utils import data

from unstall._config.devices import check_device
from unstall._config.settings import TORCH_PREFETCH_FACTOR, Settings

# "auto" starts with so many workers, and reads the sampler as torch would with so many, on any machine.
AUTO_FIRST_WORKERS = 2
_AUTO_READS_FOR = 8

# All that `read_settings` reads through the loader's attributes.
_read_attributes = operator.attrgetter(
    *("dataset", "sampler", "batch_sampler", "batch_size", "drop_last", "collate_fn", "num_workers", "in_order"),
    *("persistent_workers", "timeout", "worker_init_fn", "multiprocessing_context", "generator"),
    *("steps_per_epoch", "mode", "max_buffer_bytes", "threads_per_worker", "on_error", "max_errors"),
    *("backend", "ray_options"),
)


class DefaultFactor(int):
    """Stored as ``prefetch_factor`` when the user gave none. It equals torch's default, and is no cap."""

    def __new__(cls, value: int = TORCH_PREFETCH_FACTOR) -> "DefaultFactor":
        return super().__new__(cls, value)


class AutoWorkers(int):
    """Stored as ``num_workers`` for ``"auto"``. It equals the present number of workers."""


class PrefetchFactor:
    """The attribute ``prefetch_factor``. It reads as a plain integer, since ``torch.load`` refuses a subclass.

    Libraries rebuild a loader from its attributes, which would turn the default into a cap. So the attribute
    remembers the loader whose default was read last, and knows that default when it comes back with the same dataset.
    """

    _last_read: "weakref.ref[Any] | None" = None

    def __get__(self, loader: Any, kind: type | None = None) -> Any:
        if loader is None:
            return self
        if "prefetch_factor" not in vars(loader):
            raise AttributeError(f"{type(loader).__name__!r} object has no attribute 'prefetch_factor'")
        factor = vars(loader)["prefetch_factor"]
        if type(factor) is not DefaultFactor:
            return factor
        PrefetchFactor._last_read = weakref.ref(loader)
        return int(factor)

    def __set__(self, loader: Any, factor: Any) -> None:
        vars(loader)["prefetch_factor"] = factor

    @classmethod
    def mark_default(cls, loader: Any, given: Any) -> None:
        """Call it after torch's constructor, with the argument that it was given."""
        if type(vars(loader).get("prefetch_factor")) is not int:
            return
        source = None if cls._last_read is None else cls._last_read()
        is_copied = source is not None and source.dataset is loader.dataset and given == TORCH_PREFETCH_FACTOR
        if is_copied:
            cls._last_read = None
        if given is None or is_copied:
            vars(loader)["prefetch_factor"] = DefaultFactor()


def given_factor(loader: Any) -> Any:
    """The ``prefetch_factor`` that the user chose, or None."""
    is_default = type(vars(loader).get("prefetch_factor")) is DefaultFactor
    return None if is_default else loader.prefetch_factor


def given_workers(loader: Any) -> Any:
    """``num_workers``, as `AutoWorkers` if it is ``"auto"``."""
    is_auto = type(vars(loader).get("num_workers")) is AutoWorkers
    return vars(loader)["num_workers"] if is_auto else read_workers(loader.num_workers)


def read_attributes(loader: Any) -> tuple[Any, ...]:
    """While these are the same objects, `read_settings` need not run again."""
    stored = vars(loader)
    return *_read_attributes(loader), stored.get("num_workers"), stored.get("prefetch_factor")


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
    workers = given_workers(loader)
    factor = given_factor(loader)
    check_additions(loader, loader.dataset, workers)
    _check_whole("num_workers", workers, least=0)
    if workers and factor is not None:
        _check_whole("prefetch_factor", factor, least=1)
    if loader.timeout < 0 or (loader.timeout and not workers):
        raise ValueError(f"timeout={loader.timeout!r} should be 0, or positive with num_workers > 0")


def read_settings(loader: Any, index_sampler: Any) -> Settings:
    workers = given_workers(loader)
    factor = given_factor(loader)
    auto = type(workers) is AutoWorkers
    workers = AUTO_FIRST_WORKERS if auto else int(workers)
    factor = factor if workers else None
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
