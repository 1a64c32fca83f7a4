"""The loader's arguments, as they stood at one ``iter()``."""

from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any, Literal, NamedTuple

import torch

from unstall._system.topology import Topology, current_topology

TORCH_PREFETCH_FACTOR = 2  # torch's default
DEFAULT_MAX_ERRORS = 100  # with max_errors=None, no epoch may have more bad samples
OnError = Literal["raise", "skip", "replace"]
Resume = Literal["state", "replay", "never"]  # the last is for a loader under install(), which has no state_dict
Uneven = Literal["stop", "repeat", "allow"]


class StreamOptions(NamedTuple):
    """The arguments that whoever reads an iterable dataset needs."""

    batch_size: int | None = None
    drop_last: bool = False
    resume: Resume = "state"
    snapshot_every: int | None = None
    max_skipped: int | None = None  # how many bad items in a row `shard` may leave out. None if it may not


class Settings(NamedTuple):
    """What the code below `DataLoader` knows of the loader's arguments.

    The loader's `IteratorFactory` keeps one from epoch to epoch, until an attribute of the loader is replaced.
    """

    dataset: Any
    iterable: bool  # whether the dataset is an IterableDataset
    index_sampler: Iterable[Any]  # yields lists of indices if `batched`, and single indices if not
    batched: bool
    batch_size: int | None
    drop_last: bool
    collate_fn: Callable[[Any], Any]
    workers: int  # with `auto_workers`, how many to begin with
    auto_workers: bool  # num_workers="auto"
    threads: int  # threads_per_worker
    prefetch_factor: int | None  # None unless the user chose one
    read_ahead: int  # how many batches ahead of the training loop torch would read the sampler
    persistent: bool | None  # persistent_workers
    torch_mode: bool  # mode="torch"
    in_order: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    context: BaseContext | None  # multiprocessing_context
    generator: torch.Generator | None
    max_buffer_bytes: int | None
    on_error: OnError
    max_errors: int | None
    ray_options: dict[str, Any] | None  # the actors' options; None for local workers
    fuse: bool
    image_cache_bytes: int
    resume: Resume = "state"
    snapshot_every: int | None = None  # snapshot_every_n_steps
    uneven: Uneven | None = None
    process_group: Any = None

    @property
    def set_epoch_target(self) -> Any:
        """The object that ``set_epoch`` is called on: an iterable dataset, or else the sampler."""
        return self.dataset if self.iterable else self.index_sampler

    @property
    def topology(self) -> Topology:
        """The ranks that divide this loader's data. All seeding, sharding and resuming asks here."""
        return current_topology(self.process_group)

    @property
    def ends_with_other_ranks(self) -> bool:
        """Whether the ranks must agree on the end of each pass."""
        return self.uneven in ("stop", "repeat") and self.topology.world_size > 1

    @property
    def stream_options(self) -> StreamOptions:
        max_skipped = None
        if self.on_error == "skip":
            max_skipped = DEFAULT_MAX_ERRORS if self.max_errors is None else self.max_errors
        return StreamOptions(self.batch_size, self.drop_last, self.resume, self.snapshot_every, max_skipped)
