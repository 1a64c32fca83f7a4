"""Makes torch's own loader tell its `Events` what unstall's engine would, and changes nothing else about it."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import Any

from torch.utils import data

from unstall import _torch
from unstall._doctor.command import torch_fetching
from unstall._doctor.recording import probes
from unstall._doctor.recording.events import Events
from unstall._inspect.kinds import NotInspected
from unstall._transport.messages import Cost
from unstall._worker.profiler import Profiler

_WATCH = "_unstall_watch"
_TELLING_INDICES = 8  # fewer could be the same in two epochs by chance
_MOST_INDICES = 64


class _OrderDigest:
    """Stands for the order in which the latest epoch began."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._known: Hashable | None = None
        self.indices: list[Any] = []

    def note(self, keys: Any) -> None:
        if not self.indices:  # a later set_epoch is too late for torch
            self._known = probes.order_of(self._sampler)
        if len(self.indices) < _MOST_INDICES:
            self.indices += keys[:_MOST_INDICES] if type(keys) is list else [keys]

    def __call__(self) -> Hashable | None:
        indices = self.indices
        if self._known is not None or len(indices) < _TELLING_INDICES or set(map(type, indices)) != {int}:
            return self._known
        return None if indices in (sorted(indices), sorted(indices, reverse=True)) else tuple(indices)


class _LoaderRecord:
    """What is kept for one loader, for as long as it or one of its iterators lives."""

    def __init__(self, loader: Any) -> None:
        self.events = Events()
        self.profiler: Profiler | None = None
        sampler = probes.reshuffler_of(loader)
        self.events.order = self.order = None if sampler is None else _OrderDigest(sampler)
        if hasattr(loader, "load_state_dict"):  # there is no telling whether it was called
            self.events.resumed()


class _IteratorRecord(NotInspected):
    """What is kept on one iterator."""

    def __init__(self, notes: _LoaderRecord) -> None:
        self.notes = notes
        self.is_opening = False
        self.mail: list[deque[torch_fetching.Account]] = []

    def follow(self, iterator: Any) -> None:
        if workers := _torch.torch_worker_pids(iterator):
            self.mail = list(map(torch_fetching.mail_of, workers))
            weakref.finalize(self, torch_fetching.forget, workers)
        else:
            profiler = self.notes.profiler or Profiler(0, in_worker=False, between_tasks=False)
            self.notes.profiler = profiler
            self.mail = [deque()]
            _torch.wrap_main_fetcher(
                iterator, lambda fetcher: torch_fetching.ProfiledFetcher(fetcher, profiler, self.mail[0])
            )

    def read_mail(self) -> None:
        for accounts in itertools.compress(self.mail, self.mail):
            while accounts:
                samples, cpu, collating, trace = accounts.popleft()
                self.notes.events.worked(Cost(samples, collating=collating, cpu=cpu), trace)


_notes: dict[int, _LoaderRecord] = {}  # by id, since an attribute would be pickled and copied with the loader


def observe() -> None:
    _torch.wrap_torch_iterators(_opening, _stepping, _indexing)
    _torch.wrap_worker_fetchers(torch_fetching.WorkerFetcher)


def forget_loaders() -> None:
    """A forked process records its own use of the loaders that it inherits."""
    _notes.clear()


def _notes_on(loader: Any) -> _LoaderRecord:
    if id(loader) not in _notes:
        _notes[id(loader)] = _LoaderRecord(loader)
        weakref.finalize(loader, _notes.pop, id(loader), None)
    return _notes[id(loader)]


def _opening(iterator: Any, loader: Any, call: Callable[[], None]) -> None:
    watch: _IteratorRecord | None = vars(iterator).get(_WATCH)
    is_nested = watch is not None and watch.is_opening
    if is_nested or not isinstance(loader, data.DataLoader) or data.get_worker_info() is not None:
        return call()
    if watch is None:
        watch = vars(iterator)[_WATCH] = _IteratorRecord(_notes_on(loader))
    if watch.notes.order is not None:
        watch.notes.order.indices = []
    watch.is_opening, asked = True, perf_counter()
    try:
        call()
    finally:
        watch.is_opening = False
    returned = perf_counter()
    if not watch.mail:
        watch.follow(iterator)
    return watch.notes.events.started(loader, asked, returned)


def _stepping(iterator: Any, call: Callable[[Any], Any]) -> Any:
    watch: _IteratorRecord | None = vars(iterator).get(_WATCH)
    if watch is None or watch.is_opening:
        return call(iterator)
    asked = perf_counter()
    try:
        batch = call(iterator)
    except StopIteration:
        watch.notes.events.ended(asked, perf_counter())
        raise
    returned = perf_counter()
    watch.read_mail()
    watch.notes.events.delivered(asked, returned)
    return batch


def _indexing(iterator: Any, call: Callable[[Any], Any]) -> Any:
    watch: _IteratorRecord | None = vars(iterator).get(_WATCH)
    if watch is None:
        return call(iterator)
    start = perf_counter()
    try:
        keys = call(iterator)
    finally:
        watch.notes.events.sampler_seconds += perf_counter() - start
    if watch.notes.order is not None:
        watch.notes.order.note(keys)
    return keys
