"""Turns torch's DataLoader into unstall's with the same arguments, which trainers can still rebuild and shard."""

from typing import Any

from torch.utils import data

from unstall._config.settings import TORCH_PREFETCH_FACTOR
from unstall._loader import DataLoader

# The arguments that are passed on just as torch's loader stores them.
_COPIED_ARGUMENTS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "pin_memory_device",
    "in_order",
)


def as_unstall_loader(loader: data.DataLoader[Any], device: Any) -> DataLoader[Any]:
    """Return a new `unstall.DataLoader` like torch's `loader`, or `loader` itself if it is one already.

    The result has the given `device`, unless that is None.
    """
    if not isinstance(loader, DataLoader):
        return _from_torch_loader(loader, device)
    if device is not None:  # it is not set on a copy, which would lose a loaded state
        loader.device = device
    return loader


def _from_torch_loader(original: data.DataLoader[Any], device: Any) -> DataLoader[Any]:
    # Go through the constructor, since Lightning rebuilds a loader from the arguments that it saw there.
    arguments = _arguments_of(original)
    loader = DataLoader(original.dataset, device=device, **arguments)
    added_attributes = {
        name: value for name, value in vars(original).items() if not name.startswith("_") and name not in vars(loader)
    }
    vars(loader).update(added_attributes, batch_sampler=original.batch_sampler)
    return loader


def _arguments_of(loader: data.DataLoader[Any]) -> dict[str, Any]:
    """Work out from the attributes of torch's loader the keyword arguments that make it again."""
    arguments = {name: getattr(loader, name) for name in _COPIED_ARGUMENTS}
    if loader.batch_size is None and loader.batch_sampler is not None:
        arguments["batch_sampler"] = loader.batch_sampler
    else:
        is_iterable = isinstance(loader.dataset, data.IterableDataset)
        arguments["sampler"] = None if is_iterable else loader.sampler
        arguments["batch_size"] = loader.batch_size
        arguments["drop_last"] = loader.drop_last
    # torch's defaults cannot be told from a choice, and are read as no choice.
    if loader.num_workers and loader.prefetch_factor != TORCH_PREFETCH_FACTOR:
        arguments["prefetch_factor"] = loader.prefetch_factor
    if loader.num_workers and loader.persistent_workers:
        arguments["persistent_workers"] = True
    return arguments
