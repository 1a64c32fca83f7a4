"""Reads a loader's attributes into `Settings`.

``num_workers`` and ``prefetch_factor`` must look like plain numbers to torch and to the libraries that copy them.
So ``"auto"`` and "not given" are stored as subclasses of ``int``. Pickled loaders name those two classes.
"""

import operator
import weakref
from typing import Any

from torch.utils import data

from unstall._config.options import OPTIONS, read_option_settings
from unstall._config.settings import TORCH_PREFETCH_FACTOR, Settings

# With num_workers="auto", the loader starts with this many workers.
_AUTO_FIRST_WORKERS = 2
# And it reads the sampler as far ahead as torch would with this many, so that the draws are the same on any machine.
_AUTO_READ_AHEAD_WORKERS = 8

# The attributes of torch's loader that `read_settings` depends on, apart from ``prefetch_factor``.
_TORCH_ATTRIBUTES = (
    "dataset",
    "sampler",
    "batch_sampler",
    "batch_size",
    "drop_last",
    "collate_fn",
    "num_workers",
    "in_order",
    "persistent_workers",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
)
# One call gets them all, for speed: it runs at every iter().
_get_watched = operator.attrgetter(*_TORCH_ATTRIBUTES, *(option.name for option in OPTIONS if option.is_watched))


class DefaultFactor(int):
    """Stored as ``prefetch_factor`` when the user gave none. It equals torch's default, but does not limit loading."""

    def __new__(cls, value: int = TORCH_PREFETCH_FACTOR) -> "DefaultFactor":
        return super().__new__(cls, value)


class AutoWorkers(int):
    """Stored as ``num_workers`` for ``"auto"``. It equals the number of workers when the attribute was last read."""


class PrefetchFactor:
    """The descriptor of ``prefetch_factor``, on unstall's class of loader and, after ``install()``, on torch's.

    The attribute reads as a plain integer, since ``torch.load`` refuses a subclass. But libraries rebuild a loader
    from its attributes, which would turn the default into a limit that the user never chose. So the descriptor
    remembers the loader whose default was read last, and recognises that default when it comes back to a constructor
    with the same dataset.
    """

    _last_read: "weakref.ref[Any] | None" = None

    def __get__(self, loader: Any, loader_class: type | None = None) -> Any:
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
        """Store `DefaultFactor` if the user chose no factor, or if it is a copy of another loader's default.

        Call it after torch's constructor, with the argument that the constructor was given.
        """
        if type(vars(loader).get("prefetch_factor")) is not int:
            return
        source = None if cls._last_read is None else cls._last_read()
        is_copied = source is not None and source.dataset is loader.dataset and given == TORCH_PREFETCH_FACTOR
        if is_copied:
            cls._last_read = None
        if given is None or is_copied:
            vars(loader)["prefetch_factor"] = DefaultFactor()


def given_prefetch_factor(loader: Any) -> Any:
    """The ``prefetch_factor`` that the user chose, or None."""
    if type(vars(loader).get("prefetch_factor")) is DefaultFactor:
        return None
    return loader.prefetch_factor


def given_workers(loader: Any) -> Any:
    """The ``num_workers`` that the user chose. It is an `AutoWorkers` if that was ``"auto"``."""
    stored = vars(loader).get("num_workers")
    if type(stored) is AutoWorkers:
        return stored
    return read_workers(loader.num_workers)


def read_workers(value: Any) -> Any:
    """What to store for a value of ``num_workers``. Anything but ``"auto"`` is returned as it is, unchecked."""
    if isinstance(value, str) and value == "auto":
        return AutoWorkers(_AUTO_FIRST_WORKERS)
    return value


def read_watched_attributes(loader: Any) -> tuple[Any, ...]:
    """The values that the settings are made from. While they are the same objects, the settings still hold."""
    stored = vars(loader)
    # The last two are taken as they are stored, because their attributes hide `AutoWorkers` and `DefaultFactor`.
    return *_get_watched(loader), stored.get("num_workers"), stored.get("prefetch_factor")


def read_settings(loader: Any, index_sampler: Any) -> Settings:
    """The loader's arguments as they stand. It does not check them."""
    given = given_workers(loader)
    factor = given_prefetch_factor(loader)
    is_auto = type(given) is AutoWorkers
    workers = int(given)
    if is_auto:  # it holds the latest number of workers, which must not change the settings
        workers = _AUTO_FIRST_WORKERS
    if not workers:
        factor = None
    persistent = loader.persistent_workers
    options = read_option_settings(loader)
    if not getattr(loader, "_has_state", True):
        options["resume"] = "never"
    return Settings(
        dataset=loader.dataset,
        iterable=isinstance(loader.dataset, data.IterableDataset),
        index_sampler=index_sampler,
        batched=loader.batch_sampler is not None,
        batch_size=loader.batch_size,
        drop_last=loader.drop_last,
        collate_fn=loader.collate_fn,
        workers=workers,
        auto_workers=is_auto,
        prefetch_factor=factor,
        read_ahead=_sampler_read_ahead(workers, factor, is_auto),
        persistent=None if persistent is None else bool(persistent),
        in_order=loader.in_order,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        context=loader.multiprocessing_context,
        generator=loader.generator,
        ray_options=_actor_options(loader),
        **options,
    )


def _sampler_read_ahead(workers: int, factor: int | None, is_auto: bool) -> int:
    """By how many batches torch's reading of the sampler would be ahead of the training loop."""
    if factor:
        return factor * workers
    if is_auto:
        return TORCH_PREFETCH_FACTOR * _AUTO_READ_AHEAD_WORKERS
    return TORCH_PREFETCH_FACTOR * workers


def _actor_options(loader: Any) -> dict[str, Any] | None:
    if loader.backend != "ray":
        return None
    return dict(loader.ray_options or {})
