"""What ``iter(loader)`` returns: one whole pass, or the next steps of an endless stream of passes."""

import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NoReturn

import torch

from unstall import _torch
from unstall._config.settings import Settings
from unstall._errors import name_limit, warn_user
from unstall._inspect.kinds import NotInspected
from unstall._iterator.bad_samples import BadSampleLog
from unstall._iterator.checkpointing import Checkpointer, ResumedPass
from unstall._iterator.fixed_steps import FixedStepsEpoch, RepeatedPasses
from unstall._iterator.in_memory import IndexedPass, InMemoryPasses, PreloadedPass
from unstall._iterator.passes import LoaderState, Pass
from unstall._transport.device.transfer import Transfer

BatchSource = Pass | ResumedPass | IndexedPass | PreloadedPass | FixedStepsEpoch


class LoaderIterator(Iterator[Any], NotInspected):
    """Not a generator, since iteration can go on after an exception."""

    def __init__(self, factory: "IteratorFactory") -> None:
        self._factory = factory
        self._state = factory.state
        self._checkpointer = factory.checkpointer

    def start(
        self,
        source: BatchSource,
        settings: Settings,
        transfer: Transfer | None,
        steps: int | None,
        reported: int | None,
    ) -> None:
        self._source, self._settings, self._steps, self._reported = source, settings, steps, reported
        self._transfer = transfer
        self._number = self._factory.count
        self.bad_sample_log = None if settings.on_error == "raise" else BadSampleLog(settings, steps)
        self._taken = 0
        self._begun = False
        self._is_shut_down = False
        self._checkpointer.cursor = source.cursor

    def __len__(self) -> int:
        return len(self._settings.index_sampler) if self._steps is None else self._steps  # type: ignore[arg-type]

    def __next__(self) -> Any:
        """A signal's handler can raise at any instant. So nothing stands between the `try` and the return."""
        before: list[Any] = []
        try:
            try:
                if not _torch.is_profiling():
                    return self._next(before)
                with torch.profiler.record_function("enumerate(DataLoader)#unstall.__next__"):
                    return self._next(before)
            except StopIteration:
                self._checkpointer.call = None
                raise
            except Exception:  # if Ctrl-C takes its place here, the next call must raise it again
                self._checkpointer.call = None
                self._state.worker_manager.note_error()
                if _is_left_behind():
                    before.clear()  # this exit is no interruption, so nothing is rewound
                    raise SystemExit from None
                raise
        except BaseException as error:
            if before and not isinstance(error, Exception):
                self._rewind(before[0])
            raise

    def _next(self, before: list[Any]) -> Any:
        """Adds the source's place to `before`, ahead of any change to it."""
        state, asked = self._state, perf_counter()
        if self._settings.workers and state.owner != os.getpid():
            raise RuntimeError("This iterator's workers belong to the process that made it. Call iter(loader) again.")
        if self._is_shut_down:
            raise StopIteration
        with state.lock:
            before.append(self._source.place())
            self._checkpointer.call = self._source, before[0]
            try:
                state.is_busy = True
                if not self._begun:
                    self._source.follow_set_epoch()
                    self._checkpointer.loaded = None
                    self._begun = True
                batch = self._source.take()
            except StopIteration:
                state.events.ended(asked, perf_counter())
                raise
            except Exception as error:
                name_limit(error)
                raise
            finally:
                state.is_busy = False
                self._checkpointer.cursor = self._source.cursor
                if state.postponed:
                    state.catch_up()
                if state.bad:
                    self._count_bad()
        self._taken += 1
        state.events.delivered(asked, perf_counter())
        if self._reported is not None and self._taken == self._reported + 1 and self._steps is None:
            warn_user(
                f"The IterableDataset reported a length of {self._reported}, but has given more batches than that. "
                "With several workers, each must read only its own share: see torch.utils.data.get_worker_info."
            )
        self._checkpointer.call = None
        return batch

    def _rewind(self, place: Any) -> None:
        """The call was interrupted. However far it got, the user has no batch from it."""
        with self._state.lock:
            self._state.is_busy = False
            self._state.bad.clear()
            try:
                self._source.rewind(place)
            finally:
                self._checkpointer.cursor = self._source.cursor
                self._checkpointer.call = None

    def _shutdown_workers(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """A private method of torch's iterator, which many programs call. It ends this iterator, and no other."""
        if is_finalizing() or self._state.owner != os.getpid():
            return
        self._is_shut_down = True
        is_latest = self._number == self._factory.count
        if is_latest and not any(epoch.needs_its_workers() for epoch in self._factory.live):
            self._state.close()
        elif isinstance(self._source, Pass | ResumedPass):
            self._state.when_idle(self._source.release_workers)

    def needs_its_workers(self) -> bool:
        """Whether new workers could not give the rest of this pass, as with a stream."""
        source = self._source
        if self._is_shut_down or not isinstance(source, Pass | ResumedPass):
            return False
        return source.cursor.worker_states is not None and not source.cursor.finished

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """A private method of torch's iterator, with which subclasses of its loader begin the next epoch."""
        asked = perf_counter()
        self._factory.begin(self._settings, self._transfer, self._steps, self._reported, self)
        self._state.events.started(loader, asked, perf_counter())

    def _count_bad(self) -> None:
        found = list(self._state.bad)
        self._state.bad.clear()
        assert self.bad_sample_log is not None
        self.bad_sample_log.count(found)

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("A DataLoader's iterator cannot be pickled. Pickle the loader instead.")


def _is_left_behind() -> bool:
    """Whether this is a daemon thread whose workers were stopped because the program is ending."""
    return threading.current_thread().daemon and multiprocessing.util.is_exiting()


class IteratorFactory(NotInspected):
    """The one private object that a loader keeps."""

    def __init__(self) -> None:
        self.state = LoaderState()
        self.checkpointer = Checkpointer(self.state)
        self._direct = InMemoryPasses(self.state)
        self.count = 0  # how many have begun
        self.settings: Settings | None = None
        self.bad_sample_log: BadSampleLog | None = None  # of the latest epoch
        self.attributes: tuple[Any, ...] = ()  # those of the loader that `settings` was made from
        self.live: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()  # those with workers
        self.keeps_workers = False  # set while ``iter()`` is to go on with persistent workers
        self._stream: RepeatedPasses | None = None
        self._stateful: weakref.ref[LoaderIterator] | None = None

    def begin(
        self,
        settings: Settings,
        transfer: Transfer | None,
        steps: int | None,
        reported: int | None,
        epoch: LoaderIterator | None = None,
    ) -> LoaderIterator:
        """Begin an epoch: in the iterator that is given, or else in one that is returned."""
        state = self.state
        with state.lock:
            try:
                state.is_busy = True
                if settings.persistent and epoch is None and not self.keeps_workers:
                    self._leave_persistent_workers()
                source = self._open(settings, transfer, steps)
            except Exception as error:
                name_limit(error)
                raise
            finally:
                state.is_busy = False
                state.catch_up()
            # As in torch, workers with a state of their own serve one iterator, which iter() rewinds.
            is_stateful = getattr(source, "holds_stateful_workers", False)
            if epoch is None and is_stateful and self._stateful is not None:
                epoch = self._stateful()
            if epoch is None:
                epoch = LoaderIterator(self)
            if is_stateful:
                self._stateful = weakref.ref(epoch)
            self.count += 1
        epoch.start(source, settings, transfer, steps, reported)
        self.bad_sample_log = epoch.bad_sample_log
        if isinstance(source, Pass | ResumedPass) and settings.workers:
            self.live.add(epoch)
        return epoch

    def _leave_persistent_workers(self) -> None:
        """torch's ``_get_iterator()`` draws a seed and starts workers. Earlier ones stay with their iterator."""
        if self.state.history.kept_seed is not None and self.checkpointer.loaded is None:
            self.state.history.kept_seed = None
            self._stateful = None
            self.state.worker_manager.let_go("a new iterator was asked for")

    def _open(self, settings: Settings, transfer: Transfer | None, steps: int | None) -> BatchSource:
        if self.checkpointer.loaded is not None:
            return self._resume(settings, transfer, steps)
        if steps is None:
            self._stream = None
            direct = self._direct.open(settings) if transfer is None else None
            return direct or Pass(self.state, settings, transfer)
        self._stream = self._stream or RepeatedPasses(self.state)
        return self._stream.cut(settings, transfer, steps)

    def _resume(self, settings: Settings, transfer: Transfer | None, steps: int | None) -> BatchSource:
        self._stream = None
        saved = self.checkpointer.begin(settings, follows_set_epoch=steps is None)
        if saved.position is not None or saved.steps:
            self.state.events.resumed()
        if steps is not None:
            self._stream = RepeatedPasses(self.state)
            return self._stream.resume(settings, transfer, steps, saved)
        if saved.position is None:
            return Pass(self.state, settings, transfer, worker_states=saved.worker_states)
        return ResumedPass(self.state, settings, transfer, saved)
