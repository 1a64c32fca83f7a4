"""Profiles the loading of torch's own batches, in its workers or in the trainer."""

import os
from collections import deque
from time import perf_counter, process_time, thread_time
from typing import Any

from torch.utils import data

from unstall._util.user_calls import calls_user_code
from unstall._worker.fetching import fetch
from unstall._worker.profiler import Profiler

Account = tuple[int, float, float, Any]  # of one batch: its samples, CPU time, time in ``collate_fn``, and trace

_mail: dict[int, deque[Account]] = {}  # by the worker's process id
_profilers: dict[int, Profiler] = {}  # a persistent worker makes a new fetcher for each epoch


class _ByIndex:
    """Stands for the dataset in the fetcher alone, so that the index of a slow sample is on the stack."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    @calls_user_code("loading", key_variable="key")
    def __getitem__(self, key: Any) -> Any:
        return self._dataset[key]


class _Collator:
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
    """Takes the place of torch's fetcher, and adds an account of each batch to `accounts`."""

    _cpu_time = staticmethod(thread_time)  # the trainer has other threads, with other work

    def __init__(self, fetcher: Any, profiler: Profiler, accounts: deque[Account]) -> None:
        self._fetcher, self._profiler, self._accounts = fetcher, profiler, accounts
        self._collator = _Collator(fetcher.collate_fn)
        fetcher.collate_fn = self._collator.collate
        if isinstance(fetcher.dataset, data.IterableDataset):
            fetcher.collate_fn = profiler.begin_stream(fetcher.collate_fn, fetcher.auto_collation)
        elif not (fetcher.auto_collation and fetch.takes_batches(fetcher.dataset)):
            fetcher.dataset = _ByIndex(fetcher.dataset)

    @calls_user_code("loading")
    def fetch(self, keys: Any) -> Any:
        self._profiler.begin()
        cpu = self._cpu_time()
        try:
            batch = self._fetcher.fetch(keys)
        finally:
            cpu, trace = self._cpu_time() - cpu, self._profiler.end()
        samples = len(keys) if self._fetcher.auto_collation and hasattr(keys, "__len__") else 1
        self._accounts.append((samples, cpu, self._collator.seconds, trace))
        return batch


class WorkerFetcher(ProfiledFetcher):
    _cpu_time = staticmethod(process_time)

    def __init__(self, fetcher: Any) -> None:
        info, process = data.get_worker_info(), os.getpid()
        if process not in _profilers:
            _profilers[process] = Profiler(0 if info is None else info.id)
        super().__init__(fetcher, _profilers[process], deque())

    def fetch(self, keys: Any) -> Any:
        return _Envelope(super().fetch(keys), self._accounts.pop())


class _Envelope:
    """Unpickles as the bare batch, and leaves its account in the mail. So torch's trainer side never meets it."""

    def __init__(self, batch: Any, account: Account) -> None:
        self._contents = os.getpid(), account, batch

    def __reduce__(self) -> tuple[Any, ...]:
        return _open, self._contents


def _open(worker: int, account: Account, batch: Any) -> Any:
    mail_of(worker).append(account)
    return batch


def mail_of(worker: int) -> deque[Account]:
    """Bounded, since nobody reads that of a loader which runs within a worker."""
    return _mail.setdefault(worker, deque(maxlen=1024))


def forget(workers: list[int]) -> None:
    for worker in workers:
        _mail.pop(worker, None)
