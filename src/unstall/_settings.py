"""The loader's arguments, as they stood at one ``iter()``."""

from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple

import torch

TORCH_PREFETCH_FACTOR = 2


class Settings(NamedTuple):
    dataset: Any
    iterable: bool
    index_sampler: Iterable[Any]  # yields lists of indices if `batched`, and single indices if not
    batched: bool
    batch_size: int | None
    drop_last: bool
    collate_fn: Callable[[Any], Any]
    workers: int
    prefetch_factor: int | None  # None unless the user chose one
    persistent: bool | None
    torch_mode: bool
    in_order: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    context: BaseContext | None
    generator: torch.Generator | None
    max_buffer_bytes: int | None

    @property
    def epoch_holder(self) -> Any:
        """What ``set_epoch`` is called on."""
        return self.dataset if self.iterable else self.index_sampler

    @property
    def lead(self) -> int:
        """How many batches ahead of the trainer torch would read the sampler."""
        return (self.prefetch_factor or TORCH_PREFETCH_FACTOR) * self.workers
