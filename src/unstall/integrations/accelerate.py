"""Hugging Face Accelerate."""

from typing import Any

from accelerate import Accelerator
from torch.utils import data

from unstall._prefetch.conversion import as_unstall_loader
from unstall.integrations._hooks import accelerate_wrappers

__all__ = ["prepare"]


def prepare(accelerator: Accelerator, loader: data.DataLoader[Any]) -> Any:
    """Shard and place a loader as ``accelerator.prepare`` does, on the engine and with all of its options.

    They also survive ``skip_first_batches``. The result stands in for `loader` from then on: iterate, save, load and
    close that. A stock loader is put on the engine too.
    """
    if not isinstance(loader, data.DataLoader):
        raise TypeError(
            f"prepare takes an accelerator and one DataLoader, but the loader is a {type(loader).__name__}. "
            "Give models, optimizers and schedulers to accelerator.prepare."
        )
    accelerate_wrappers.enable()
    is_prepared = not issubclass(type(loader), data.DataLoader)  # Accelerate's wrappers only pass for loaders
    return accelerator.prepare(loader if is_prepared else as_unstall_loader(loader, None))
