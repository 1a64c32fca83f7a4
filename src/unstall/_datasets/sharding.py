"""The dataset that ``unstall.shard`` returns."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from unstall._config.checks import SkipsBadItems
from unstall._rng.seeds import mix
from unstall._sampling import samplers
from unstall._system.topology import Topology, current_topology
from unstall._worker.streams.context import current_context
from unstall._worker.streams.shard_iterator import ReaderShare, ShardIterator

# These are the stream's own, where it has them.
_PASSED_ON = ("state_dict", "load_state_dict")


class Shard(IterableDataset[Any], SkipsBadItems):
    """Gives each rank and worker its share of a stream. The user owns it."""

    def __init__(self, stream: Iterable[Any], transform: Callable[[Any], Any] | None) -> None:
        self.stream = stream
        self.transform = transform
        self.splits_ranks = True  # False where a trainer deals the batches to the ranks itself
        self._own_epoch = 0  # for a stream that keeps none
        self._pickled_topology: Topology | None = None

    def __getattr__(self, name: str) -> Any:
        if name in _PASSED_ON:
            return getattr(self.stream, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @property
    def epoch(self) -> int:
        epochs = samplers.epochs_of(self.stream)
        return epochs[0] if epochs else self._own_epoch

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the stream. It also decides the draws that a stream makes from the global generators."""
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)
        if not samplers.epochs_of(self.stream):
            self._own_epoch = epoch

    def __getstate__(self) -> dict[str, Any]:
        """One of torch's spawned workers has no process group, and so needs to be told its rank."""
        return vars(self) | {"_pickled_topology": self._topology_without_loader()}

    def __iter__(self) -> Iterator[Any]:
        context = current_context()
        rank, world_size = self._topology_without_loader() if context is None else context.topology
        spans_ranks = world_size > 1
        if not self.splits_ranks:
            rank, world_size = Topology()
        worker = get_worker_info()
        worker_id, workers = (0, 1) if worker is None else (worker.id, worker.num_workers)

        # Only what all readers share may go into the seed. Ranks may have been seeded differently.
        common = [self.epoch]
        name = ""
        if context is not None:
            common.append(context.pass_number)
            name = f"{next(context.shard_numbers)}-{type(self.stream).__name__}-{self.epoch}"
        if worker is not None and not spans_ranks:
            common.append(worker.seed - worker.id)
        share = ReaderShare(worker_id * world_size + rank, workers * world_size, mix(common), name, spans_ranks)
        return ShardIterator(self.stream, self.transform, share, context)

    def _topology_without_loader(self) -> Topology:
        if get_worker_info() is not None and self._pickled_topology is not None:
            return max(current_topology(), self._pickled_topology, key=lambda topology: topology.world_size)
        return current_topology()
