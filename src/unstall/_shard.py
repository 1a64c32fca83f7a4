"""The public `shard`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from unstall._datasets.sharding import Shard
from unstall._util.own_state import has_state
from unstall._util.package import public
from unstall.integrations._hooks.accelerate import leave_ranks_to_accelerate

leave_ranks_to_accelerate()


@public
def shard(stream: Iterable[Any], transform: Callable[[Any], Any] | None = None) -> IterableDataset[Any]:
    """Deal a stream's items to the ranks and the workers, each item once, and then apply `transform`.

    Every worker reads the whole stream and keeps its share. So leave the stream's items undecoded, and do the expensive
    work in `transform`. A loader with ``on_error="skip"`` leaves out the items for which that raises.

    >>> from unstall import DataLoader
    >>> list(DataLoader(shard(range(6), transform=str), batch_size=3, num_workers=2))
    [['0', '2', '4'], ['1', '3', '5']]

    Args:
        stream: Anything that gives the same items in the same order in every process. Its ``state_dict``,
            ``load_state_dict`` and ``set_epoch`` are used, where it has them.
        transform: Is called with each item of a worker's share, and returns the sample.
    """
    if not isinstance(stream, Iterable):
        raise TypeError(f"shard needs something to iterate over, but got a {type(stream).__name__}.")
    can_begin_again = isinstance(stream, IterableDataset) or has_state(stream)
    if isinstance(stream, Iterator) and not can_begin_again:
        raise TypeError(
            f"shard needs a stream that every worker can read from its beginning, but a {type(stream).__name__} can "
            "be read only once. Make it in the __iter__ of an IterableDataset, and pass that."
        )
    if transform is not None and not callable(transform):
        raise TypeError(f"transform should be a function, but got a {type(transform).__name__}.")
    return Shard(stream, transform)
