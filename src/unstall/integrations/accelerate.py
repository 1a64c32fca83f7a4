"""Prepares a loader for Hugging Face Accelerate, so that unstall's loader serves it."""

from typing import Any

from accelerate import Accelerator
from torch.utils import data

from unstall._loader import DataLoader
from unstall._prefetch.conversion import as_unstall_loader
from unstall.integrations._hooks import accelerate_wrappers

__all__ = ["prepare"]


def prepare(accelerator: Accelerator, loader: data.DataLoader[Any]) -> Any:
    """Shard and place a loader as ``accelerator.prepare`` does, but as unstall's loader and with all of its options.

    They also survive ``skip_first_batches``. The result stands in for `loader` from then on: iterate, save, load and
    close that. One of torch's loaders is turned into unstall's.
    """
    if not isinstance(loader, data.DataLoader):
        raise TypeError(
            f"prepare takes an accelerator and one DataLoader, but the loader is a {type(loader).__name__}. "
            "Give models, optimizers and schedulers to accelerator.prepare."
        )
    accelerate_wrappers.enable(DataLoader)
    # Accelerate's wrappers pass for loaders with isinstance(), but their real type is none.
    is_prepared = not issubclass(type(loader), data.DataLoader)
    if is_prepared:
        return accelerator.prepare(loader)
    return accelerator.prepare(as_unstall_loader(loader, None))
