"""What ``iter(loader)`` returns: one whole pass, or the next steps of an endless stream of passes."""

import multiprocessing.util
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NoReturn

import torch

from unstall import _torch
from unstall._config.settings import Settings
from unstall._errors import name_limit
from unstall._inspect.kinds import Unwatched
from unstall._iterator.bad_samples import Tally
from unstall._iterator.checkpointing import Progress, ResumedPass
from unstall._iterator.fixed_steps import Cut, Stream
from unstall._iterator.in_memory import Direct, DirectPass, GatheredPass
from unstall._iterator.passes import Engine, Pass
from unstall._transport.device.transfer import Mover

Source = Pass | ResumedPass | DirectPass | GatheredPass | Cut


class Epoch(Iterator[Any], Unwatched):
    """Not a generator, since iteration can go on after an exception."""

    def __init__(self, epochs: "Epochs") -> None:
        self._epochs = epochs
        self._engine = epochs.engine
        self._progress = epochs.progress

    def start(
        self, source: Source, settings: Settings, mover: Mover | None, steps: int | None, reported: int | None
    ) -> None:
        self._source, self._settings, self._steps, self._reported = source, settings, steps, reported
        self._mover = mover
        self._number = self._epochs.count
        self.tally = None if settings.on_error == "raise" else Tally(settings, steps)
        self._taken = 0
        self._begun = False
        self._is_shut_down = False
        self._progress.cursor = source.cursor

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
                self._progress.call = None
                raise
            except Exception:  # if Ctrl-C takes its place here, the next call must raise it again
                self._progress.call = None
                self._engine.staff.note_error()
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
        engine, asked = self._engine, perf_counter()
        if self._settings.workers and engine.owner != os.getpid():
            raise RuntimeError("This iterator's workers belong to the process that made it. Call iter(loader) again.")
        if self._is_shut_down:
            raise StopIteration
        with engine.lock:
            before.append(self._source.place())
            self._progress.call = self._source, before[0]
            try:
                engine.is_busy = True
                if not self._begun:
                    self._source.follow_set_epoch()
                    self._progress.loaded = None
                    self._begun = True
                batch = self._source.take()
            except StopIteration:
                engine.events.ended(asked, perf_counter())
                raise
            except Exception as error:
                name_limit(error)
                raise
            finally:
                engine.is_busy = False
                self._progress.cursor = self._source.cursor
                if engine.postponed:
                    engine.catch_up()
                if engine.bad:
                    self._count_bad()
        self._taken += 1
        engine.events.delivered(asked, perf_counter())
        if self._reported is not None and self._taken == self._reported + 1 and self._steps is None:
            warnings.warn(
                f"The IterableDataset reported a length of {self._reported}, but has given more batches than that. "
                "With several workers, each must read only its own share: see torch.utils.data.get_worker_info.",
                stacklevel=3,
            )
        self._progress.call = None
        return batch

    def _rewind(self, place: Any) -> None:
        """The call was interrupted. However far it got, the user has no batch from it."""
        with self._engine.lock:
            self._engine.is_busy = False
            self._engine.bad.clear()
            try:
                self._source.rewind(place)
            finally:
                self._progress.cursor = self._source.cursor
                self._progress.call = None

    def _shutdown_workers(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """A private method of torch's iterator, which many programs call. It ends this iterator, and no other."""
        if is_finalizing() or self._engine.owner != os.getpid():
            return
        self._is_shut_down = True
        is_latest = self._number == self._epochs.count
        if is_latest and not any(epoch.needs_its_workers() for epoch in self._epochs.live):
            self._engine.close()
        elif isinstance(self._source, Pass | ResumedPass):
            self._engine.when_idle(self._source.release_workers)

    def needs_its_workers(self) -> bool:
        """Whether new workers could not give the rest of this pass, as with a stream."""
        source = self._source
        if self._is_shut_down or not isinstance(source, Pass | ResumedPass):
            return False
        return source.cursor.bookmarks is not None and not source.cursor.finished

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """A private method of torch's iterator, with which subclasses of its loader begin the next epoch."""
        asked = perf_counter()
        self._epochs.begin(self._settings, self._mover, self._steps, self._reported, self)
        self._engine.events.started(loader, asked, perf_counter())

    def _count_bad(self) -> None:
        found = list(self._engine.bad)
        self._engine.bad.clear()
        assert self.tally is not None
        self.tally.count(found)

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("A DataLoader's iterator cannot be pickled. Pickle the loader instead.")


def _is_left_behind() -> bool:
    """Whether this is a daemon thread whose workers were stopped because the program is ending."""
    return threading.current_thread().daemon and multiprocessing.util.is_exiting()


class Epochs(Unwatched):
    """The one private object that a loader keeps."""

    def __init__(self) -> None:
        self.engine = Engine()
        self.progress = Progress(self.engine)
        self._direct = Direct(self.engine)
        self.count = 0  # how many have begun
        self.settings: Settings | None = None
        self.tally: Tally | None = None  # of the latest epoch
        self.attributes: tuple[Any, ...] = ()  # those of the loader that `settings` was made from
        self.live: weakref.WeakSet[Epoch] = weakref.WeakSet()  # those with workers
        self.keeps_workers = False  # set while ``iter()`` is to go on with persistent workers
        self._stream: Stream | None = None
        self._stateful: weakref.ref[Epoch] | None = None

    def begin(
        self,
        settings: Settings,
        mover: Mover | None,
        steps: int | None,
        reported: int | None,
        epoch: Epoch | None = None,
    ) -> Epoch:
        """Begin an epoch: in the iterator that is given, or else in one that is returned."""
        engine = self.engine
        with engine.lock:
            try:
                engine.is_busy = True
                if settings.persistent and epoch is None and not self.keeps_workers:
                    self._leave_persistent_workers()
                source = self._open(settings, mover, steps)
            except Exception as error:
                name_limit(error)
                raise
            finally:
                engine.is_busy = False
                engine.catch_up()
            # As in torch, workers with a state of their own serve one iterator, which iter() rewinds.
            is_stateful = getattr(source, "holds_stateful_workers", False)
            if epoch is None and is_stateful and self._stateful is not None:
                epoch = self._stateful()
            if epoch is None:
                epoch = Epoch(self)
            if is_stateful:
                self._stateful = weakref.ref(epoch)
            self.count += 1
        epoch.start(source, settings, mover, steps, reported)
        self.tally = epoch.tally
        if isinstance(source, Pass | ResumedPass) and settings.workers:
            self.live.add(epoch)
        return epoch

    def _leave_persistent_workers(self) -> None:
        """torch's ``_get_iterator()`` draws a seed and starts workers. Earlier ones stay with their iterator."""
        if self.engine.laps.kept_seed is not None and self.progress.loaded is None:
            self.engine.laps.kept_seed = None
            self._stateful = None
            self.engine.staff.let_go("a new iterator was asked for")

    def _open(self, settings: Settings, mover: Mover | None, steps: int | None) -> Source:
        if self.progress.loaded is not None:
            return self._resume(settings, mover, steps)
        if steps is None:
            self._stream = None
            direct = self._direct.open(settings) if mover is None else None
            return direct or Pass(self.engine, settings, mover)
        self._stream = self._stream or Stream(self.engine)
        return self._stream.cut(settings, mover, steps)

    def _resume(self, settings: Settings, mover: Mover | None, steps: int | None) -> Source:
        self._stream = None
        saved = self.progress.begin(settings, follows_set_epoch=steps is None)
        if saved.position is not None or saved.steps:
            self.engine.events.resumed()
        if steps is not None:
            self._stream = Stream(self.engine)
            return self._stream.resume(settings, mover, steps, saved)
        if saved.position is None:
            return Pass(self.engine, settings, mover, bookmarks=saved.bookmarks)
        return ResumedPass(self.engine, settings, mover, saved)
