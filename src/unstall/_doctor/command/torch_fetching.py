"""Profiles the loading of torch's own batches, in its workers or in the main process.

It wraps torch's fetcher, the object that loads and collates each batch. A worker's profile of a batch travels to the
main process with that batch, and is put aside in a queue while the batch is unpickled.
"""

import os
from collections import deque
from time import perf_counter, process_time, thread_time
from typing import Any

from torch.utils import data

from unstall._inspect import batching
from unstall._inspect.shallow import WalkLimits, fingerprint_shallow
from unstall._inspect.walk import Fingerprint
from unstall._util.user_calls import calls_user_code
from unstall._worker.draw_watch import DrawWatch
from unstall._worker.fused.switch import ImageSwitch
from unstall._worker.profiler import Profiler

# Of one batch: its samples, its CPU time, its time in ``collate_fn``, and its trace.
# It is a plain tuple, since one is pickled with every batch.
BatchProfile = tuple[int, float, float, Any]

_WALK_LIMITS = WalkLimits(seconds=0.01, record_bytes=1 << 16)  # small, so that the doctor adds little to a start
_MAX_UNREAD_PROFILES = 1024  # nobody reads those of a loader that runs within a worker

# Both are by the worker's process id.
_received_profiles: dict[int, deque[BatchProfile]] = {}
_profilers: dict[int, Profiler] = {}  # a persistent worker makes a new fetcher for each epoch


class _KeyRevealingDataset:
    """Stands for the dataset in the fetcher alone, so that the index of a slow sample is on the stack."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    @calls_user_code("loading", key_variable="key")
    def __getitem__(self, key: Any) -> Any:
        return self._dataset[key]


class _TimedCollateFn:
    """Calls ``collate_fn`` for one fetcher, and keeps the seconds of the latest call."""

    def __init__(self, collate_fn: Any) -> None:
        self._collate_fn = collate_fn
        self.seconds = 0.0

    @calls_user_code("collating")
    def collate(self, samples: Any) -> Any:
        start = perf_counter()
        batch = self._collate_fn(samples)
        self.seconds = perf_counter() - start
        return batch


class ProfiledFetcher:
    """Takes the place of torch's fetcher, and appends a profile of each batch to `profiles`.

    torch's iterator owns it, as it would its own fetcher.
    """

    _cpu_time = staticmethod(thread_time)  # the main process has other threads, with other work

    def __init__(self, fetcher: Any, profiler: Profiler, profiles: deque[BatchProfile]) -> None:
        self._fetcher = fetcher
        self._profiler = profiler
        self._profiles = profiles
        self._timed_collate_fn = _TimedCollateFn(fetcher.collate_fn)
        fetcher.collate_fn = self._timed_collate_fn.collate
        if isinstance(fetcher.dataset, data.IterableDataset):
            fetcher.collate_fn = profiler.begin_stream(fetcher.collate_fn, fetcher.auto_collation)
            return
        loads_whole_batches = fetcher.auto_collation and batching.takes_batches(fetcher.dataset)
        if not loads_whole_batches:
            fetcher.dataset = _KeyRevealingDataset(fetcher.dataset)

    @calls_user_code("loading")
    def fetch(self, keys: Any) -> Any:
        self._profiler.begin()
        cpu_before = self._cpu_time()
        try:
            batch = self._fetcher.fetch(keys)
        finally:
            cpu = self._cpu_time() - cpu_before
            trace = self._profiler.end()
        samples = 1
        if self._fetcher.auto_collation and hasattr(keys, "__len__"):
            samples = len(keys)
        self._profiles.append((samples, cpu, self._timed_collate_fn.seconds, trace))
        return batch


class WorkerFetcher(ProfiledFetcher):
    """The fetcher in one of torch's workers, which owns it for an epoch. It sends each profile with its batch."""

    _cpu_time = staticmethod(process_time)

    def __init__(self, fetcher: Any) -> None:
        info = data.get_worker_info()
        pid = os.getpid()
        self._roots = [fetcher.dataset, fetcher.collate_fn]
        self._baseline: Fingerprint | None = None  # until it has been compared
        self._batches = 0
        if pid not in _profilers:
            _profilers[pid] = Profiler(0 if info is None else info.id)
            generators = self._fingerprint(skips_generators=False).generators
            _profilers[pid].draw_watch = DrawWatch(fetcher.dataset, fetcher.collate_fn, generators)
            self._baseline = self._fingerprint(skips_generators=True)
        super().__init__(fetcher, _profilers[pid], deque())
        self._images = ImageSwitch(fuse=False, cache=None, measures=True)

    def fetch(self, keys: Any) -> Any:
        self._images.update()
        if self._baseline is not None and self._batches:
            self._profiler.has_changed_dataset = (
                self._fingerprint(skips_generators=True).digest != self._baseline.digest
            )
            self._baseline = None
        self._batches += 1
        batch = super().fetch(keys)
        return _ProfiledBatch(batch, self._profiles.pop())

    def _fingerprint(self, skips_generators: bool) -> Fingerprint:
        return fingerprint_shallow(
            self._roots,
            _WALK_LIMITS,
            hashing=False,
            baseline=self._baseline,
            skips_generators=skips_generators,
            reads_installed_code=False,
        )


class _ProfiledBatch:
    """A batch with its profile, on the way from a worker. It unpickles as the bare batch, which torch expects."""

    def __init__(self, batch: Any, profile: BatchProfile) -> None:
        self._arguments = (os.getpid(), profile, batch)

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self._arguments


def _receive(worker_pid: int, profile: BatchProfile, batch: Any) -> Any:
    profiles_from(worker_pid).append(profile)
    return batch


def profiles_from(worker_pid: int) -> deque[BatchProfile]:
    """The queue in which this worker's profiles arrive."""
    return _received_profiles.setdefault(worker_pid, deque(maxlen=_MAX_UNREAD_PROFILES))


def forget_workers(worker_pids: list[int]) -> None:
    """Drops the queues of workers whose iterator is gone."""
    for pid in worker_pids:
        _received_profiles.pop(pid, None)
