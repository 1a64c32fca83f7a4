"""Turns a DataLoader into the same loader on the engine, which trainers can still rebuild and shard."""

from typing import Any

from torch.utils import data

from unstall._config.settings import TORCH_PREFETCH_FACTOR
from unstall._loader import DataLoader

_AS_THEY_ARE = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "pin_memory_device", "in_order"),
)


def as_unstall_loader(loader: data.DataLoader[Any], device: Any) -> DataLoader[Any]:
    if not isinstance(loader, DataLoader):
        return _from_stock(loader, device)
    if device is not None:  # not on a copy, which would lose a loaded state
        loader.device = device
    return loader


def _from_stock(stock: data.DataLoader[Any], device: Any) -> DataLoader[Any]:
    """It goes through the constructor, since Lightning rebuilds a loader from the arguments that it saw there."""
    options = {name: getattr(stock, name) for name in _AS_THEY_ARE}
    if stock.batch_size is None and stock.batch_sampler is not None:
        options["batch_sampler"] = stock.batch_sampler
    else:
        sampler = None if isinstance(stock.dataset, data.IterableDataset) else stock.sampler
        options.update(sampler=sampler, batch_size=stock.batch_size, drop_last=stock.drop_last)
    # torch's defaults cannot be told from a choice, and are read as no choice.
    if stock.num_workers and stock.prefetch_factor != TORCH_PREFETCH_FACTOR:
        options["prefetch_factor"] = stock.prefetch_factor
    if stock.num_workers and stock.persistent_workers:
        options["persistent_workers"] = True
    loader = DataLoader(stock.dataset, device=device, **options)
    added = {name: value for name, value in vars(stock).items() if name[0] != "_" and name not in vars(loader)}
    vars(loader).update(added, batch_sampler=stock.batch_sampler)
    return loader
