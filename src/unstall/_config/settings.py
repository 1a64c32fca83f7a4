"""The loader's arguments, as they stood at one ``iter()``."""

from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any, Literal, NamedTuple

import torch

from unstall._system.topology import Topology, current_topology

TORCH_PREFETCH_FACTOR = 2
OnError = Literal["raise", "skip", "replace"]


class Settings(NamedTuple):
    dataset: Any
    iterable: bool
    index_sampler: Iterable[Any]  # yields lists of indices if `batched`, and single indices if not
    batched: bool
    batch_size: int | None
    drop_last: bool
    collate_fn: Callable[[Any], Any]
    workers: int  # with `auto`, how many to begin with
    auto: bool
    threads: int
    prefetch_factor: int | None  # None unless the user chose one
    lead: int  # how many batches ahead of the trainer torch would read the sampler
    persistent: bool | None
    torch_mode: bool
    in_order: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    context: BaseContext | None
    generator: torch.Generator | None
    max_buffer_bytes: int | None
    on_error: OnError
    max_errors: int | None
    ray: dict[str, Any] | None  # the actors' options; None for local workers

    @property
    def epoch_holder(self) -> Any:
        """What ``set_epoch`` is called on."""
        return self.dataset if self.iterable else self.index_sampler

    @property
    def topology(self) -> Topology:
        """The ranks that divide this loader's data. All seeding, sharding and resuming asks here."""
        return current_topology()
