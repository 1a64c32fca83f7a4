"""Keeps what each worker has read of a stream, and finds that they all read the same."""

from dataclasses import dataclass, field

from unstall._doctor.recording.audit.subject import AuditedLoader
from unstall._doctor.recording.records import DataFault, StreamBatch

# What the first samples of two workers need, if they are to show that the workers read the same stream.
_MIN_DISTINCT_SAMPLES = 3  # constants and toggles are the same in any shard
_MIN_DISTINCT_SHARE = 0.25  # a stream that cycles through a few values is the same in any shard
_MIN_SAMPLES_IN_ANY_ORDER = 8
_ENOUGH_SAMPLES = 32  # to go by before the rest have come. Shards may begin with the same header


@dataclass
class _WorkerPass:
    """One worker's pass over the stream."""

    epoch: int  # in which it began
    digests: list[int | None] = field(default_factory=list)  # of its first samples
    has_all_digests: bool = False
    batches: int = 0
    last_batch_size: int = 0
    dropped: int | None = None  # the samples that ``drop_last`` has left out. None until the pass has ended


class WorkerStreams:
    """The latest pass of each worker. A `DataAudit` owns it."""

    def __init__(self) -> None:
        self.workers = 0
        self.has_new_digests = False  # since `find_duplicates` last looked
        self._passes: dict[int, _WorkerPass] = {}

    def add(self, worker: int, batch: StreamBatch | None, is_first: bool, epoch: int) -> None:
        """Takes in one task. `batch` is None if it failed."""
        if is_first:
            self._passes[worker] = _WorkerPass(epoch)
        current = self._passes.get(worker)
        if current is None or current.dropped is not None:
            return
        if batch is None:
            current.batches += 1
            return
        if not current.has_all_digests:
            current.digests += batch.digests
            current.has_all_digests = not batch.digests
            self.has_new_digests = True
        current.dropped = batch.dropped
        if batch.dropped is None:
            current.batches += 1
            current.last_batch_size = batch.samples

    def loaded_batches(self, epoch: int) -> int:
        return sum(one.batches for one in self._passes.values() if one.epoch == epoch)

    def has_short_batch(self, batch_size: int | None) -> bool:
        return any(0 < one.last_batch_size < (batch_size or 0) for one in self._passes.values())

    def dropped_samples(self, epoch: int) -> int | None:
        """Returns None until every worker is known to have ended its pass of this epoch."""
        counts = [one.dropped for one in self._passes.values() if one.epoch == epoch and one.dropped is not None]
        return sum(counts) if counts and len(counts) == self.workers else None

    def first_digests(self, count: int) -> tuple[int | None, ...] | None:
        """The digests of so many of worker 0's first samples, if they are known and not all alike."""
        digests = self._passes[0].digests[:count] if 0 in self._passes else []
        if len(digests) < count or None in digests or len(set(digests)) < _MIN_DISTINCT_SAMPLES:
            return None
        return tuple(digests)

    def find_duplicates(self, loader: AuditedLoader, is_epoch_over: bool) -> DataFault | None:
        """Finds that every worker reads the whole stream. Until the epoch is over, it waits for enough samples."""
        self.has_new_digests = False
        passes = list(self._passes.values())
        if len(passes) < 2 or (len(passes) < self.workers and not is_epoch_over):
            return None
        is_whole = is_epoch_over or all(one.has_all_digests for one in passes)
        count = min(len(one.digests) for one in passes)
        if count < _ENOUGH_SAMPLES and not is_whole:
            return None
        if not all(is_same_stream(passes[0].digests, one.digests) for one in passes[1:]):
            return None
        return duplicate_stream(loader, f"The first {count} samples were the same in each of {len(passes)} workers.")


def is_same_stream(first: list[int | None], second: list[int | None]) -> bool:
    """Whether the digests of two workers' first samples show that they read the same stream."""
    count = min(len(first), len(second))
    first = first[:count]
    second = second[:count]
    distinct = set(first)
    if None in distinct or len(distinct) < _MIN_DISTINCT_SAMPLES:
        return False
    if len(distinct) == count and count >= _MIN_SAMPLES_IN_ANY_ORDER:  # each worker may shuffle for itself
        return distinct == set(second)
    return first == second and len(distinct) >= _MIN_DISTINCT_SHARE * count


def duplicate_stream(loader: AuditedLoader, evidence: str) -> DataFault:
    return DataFault(
        "duplicate-stream",
        f"{evidence} Every worker reads {loader.dataset_name} whole, "
        f"so an epoch has each sample {loader.workers} times.",
        "Wrap it in unstall.shard(stream), or let each worker take its own share in __iter__: "
        "info = torch.utils.data.get_worker_info(), then files[info.id::info.num_workers]. Or set num_workers=1.",
    )
