"""Makes torch's own loader report to an `Events`, as unstall's does, and changes nothing else about it."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch.utils import data

from unstall import _torch
from unstall._doctor.command import torch_fetching
from unstall._doctor.recording.events import Events
from unstall._inspect.kinds import NotInspected
from unstall._transport.messages import Cost
from unstall._worker.profiler import Profiler

_OBSERVED = "_unstall_observed"  # the attribute of torch's iterator that holds its `_ObservedIterator`


class _ObservedLoader:
    """What is kept for one of torch's loaders, for as long as it or one of its iterators lives."""

    def __init__(self, loader: Any) -> None:
        self.events = Events(is_ours=False)
        self.profiler: Profiler | None = None  # for its iterators without workers
        if hasattr(loader, "load_state_dict"):  # there is no telling whether it was called
            self.events.resumed()


class _ObservedIterator(NotInspected):
    """What is kept for one of torch's iterators, which owns it."""

    def __init__(self, loader: _ObservedLoader) -> None:
        self.loader = loader
        self.keys: deque[Any] = deque()  # of the batches that are read, and not yet delivered
        self.in_iter = False  # whether the iterator is being made or rewound
        self.profile_queues: list[deque[torch_fetching.BatchProfile]] = []  # one for each worker, or a single one

    def start_profiling(self, iterator: Any) -> None:
        """Finds the queues of the iterator's workers. If it has none, its own fetcher is wrapped."""
        worker_pids = _torch.torch_worker_pids(iterator)
        if worker_pids:
            self.profile_queues = [torch_fetching.profiles_from(pid) for pid in worker_pids]
            weakref.finalize(self, torch_fetching.forget_workers, worker_pids)
            return
        if self.loader.profiler is None:
            self.loader.profiler = Profiler(0, in_worker=False, between_tasks=False)
        profiler = self.loader.profiler
        queue: deque[torch_fetching.BatchProfile] = deque()
        self.profile_queues = [queue]
        _torch.wrap_main_fetcher(iterator, lambda fetcher: torch_fetching.ProfiledFetcher(fetcher, profiler, queue))

    def record_profiles(self) -> None:
        """Passes the profiles that have arrived on to the loader's events."""
        # This runs at every step, and `compress` skips the empty queues at little cost.
        for queue in itertools.compress(self.profile_queues, self.profile_queues):
            while queue:
                samples, cpu, collating, trace = queue.popleft()
                self.loader.events.worked(Cost(samples, collating=collating, cpu=cpu), trace)


# By id, since an attribute would be pickled and copied with the loader.
_observed_loaders: dict[int, _ObservedLoader] = {}


def observe() -> None:
    """Patches torch's iterators, and the fetchers of its workers, for the rest of this process's life."""
    _torch.wrap_torch_iterators(_around_iter, _around_next, _around_sampler)
    _torch.wrap_worker_fetchers(torch_fetching.WorkerFetcher)


def forget_loaders() -> None:
    """Called in a forked process, which records its own use of the loaders that it inherits."""
    _observed_loaders.clear()


def _observed_loader(loader: Any) -> _ObservedLoader:
    if id(loader) not in _observed_loaders:
        _observed_loaders[id(loader)] = _ObservedLoader(loader)
        weakref.finalize(loader, _observed_loaders.pop, id(loader), None)
    return _observed_loaders[id(loader)]


def _around_iter(iterator: Any, loader: Any, call: Callable[[], None]) -> None:
    """Times the `call` that makes or rewinds an iterator. Such calls nest, and only the outermost counts."""
    observed: _ObservedIterator | None = vars(iterator).get(_OBSERVED)
    is_nested = observed is not None and observed.in_iter
    if is_nested or not isinstance(loader, data.DataLoader) or data.get_worker_info() is not None:
        call()
        return
    if observed is None:
        observed = _ObservedIterator(_observed_loader(loader))
        vars(iterator)[_OBSERVED] = observed
    observed.keys.clear()
    observed.in_iter = True
    asked = perf_counter()
    try:
        call()
    finally:
        observed.in_iter = False
    returned = perf_counter()
    if not observed.profile_queues:
        observed.start_profiling(iterator)
    observed.loader.events.started(loader, asked, returned)


def _around_next(iterator: Any, call: Callable[[Any], Any]) -> Any:
    """Times the `call` that gives a batch."""
    observed: _ObservedIterator | None = vars(iterator).get(_OBSERVED)
    if observed is None or observed.in_iter:
        return call(iterator)
    asked = perf_counter()
    try:
        batch = call(iterator)
    except StopIteration:
        observed.loader.events.ended(asked, perf_counter())
        raise
    returned = perf_counter()
    observed.record_profiles()
    events = observed.loader.events
    if observed.keys:
        keys = observed.keys.popleft()
        if events.wants_indices:
            events.note_indices(keys)
    events.delivered(asked, returned, batch)
    return batch


def _around_sampler(iterator: Any, call: Callable[[Any], Any]) -> Any:
    """Times the `call` that reads one batch's indices from the sampler."""
    observed: _ObservedIterator | None = vars(iterator).get(_OBSERVED)
    if observed is None:
        return call(iterator)
    start = perf_counter()
    try:
        keys = call(iterator)
    finally:
        observed.loader.events.sampler_seconds += perf_counter() - start
    observed.keys.append(list(keys) if type(keys) is list else keys)  # some samplers refill one list
    return keys
