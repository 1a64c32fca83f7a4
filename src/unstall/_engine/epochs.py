"""What ``iter(loader)`` returns: one whole pass, or the next steps of an endless stream of passes."""

import os
import warnings
import weakref
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NoReturn

import torch

from unstall import _torch
from unstall._device.movers import Mover
from unstall._engine.direct import Direct, DirectPass, GatheredPass
from unstall._engine.passes import Engine, Pass
from unstall._engine.progress import Progress, ResumedPass
from unstall._engine.stream import Cut, Stream
from unstall._engine.tally import Tally
from unstall._settings import Settings
from unstall._watch.kinds import Unwatched

Source = Pass | ResumedPass | DirectPass | GatheredPass | Cut


class Epoch(Iterator[Any], Unwatched):
    """Not a generator, since iteration can go on after an exception."""

    def __init__(self, engine: Engine, progress: Progress) -> None:
        self._engine, self._progress = engine, progress

    def start(self, source: Source, settings: Settings, steps: int | None, reported: int | None) -> None:
        self._source, self._settings, self._steps, self._reported = source, settings, steps, reported
        self.tally = None if settings.on_error == "raise" else Tally(settings, steps)
        self._taken = 0
        self._begun = False
        self._progress.cursor = source.cursor

    def __len__(self) -> int:
        return len(self._settings.index_sampler) if self._steps is None else self._steps  # type: ignore[arg-type]

    def __next__(self, labelled: bool = False) -> Any:
        if _torch.is_profiling() and not labelled:
            with torch.profiler.record_function("enumerate(DataLoader)#unstall.__next__"):
                return self.__next__(True)
        engine, asked = self._engine, perf_counter()
        if self._settings.workers and engine.owner != os.getpid():
            raise RuntimeError("This iterator's workers belong to the process that made it. Call iter(loader) again.")
        with engine.lock:
            try:
                engine.is_busy = True
                if not self._begun:
                    self._begun, self._progress.loaded = True, None
                    self._source.follow_set_epoch()
                batch = self._source.take()
            except StopIteration:
                engine.events.ended(asked, perf_counter())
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
                stacklevel=2,
            )
        return batch

    def _count_bad(self) -> None:
        found = list(self._engine.bad)
        self._engine.bad.clear()
        assert self.tally is not None
        self.tally.count(found)

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("A DataLoader's iterator cannot be pickled. Pickle the loader instead.")


class Epochs(Unwatched):
    """The one private object that a loader keeps."""

    def __init__(self) -> None:
        self.engine = Engine()
        self.progress = Progress(self.engine)
        self._direct = Direct(self.engine)
        self.settings: Settings | None = None
        self.tally: Tally | None = None  # of the latest epoch
        self.attributes: tuple[Any, ...] = ()  # those of the loader that `settings` was made from
        self._stream: Stream | None = None
        self._stateful: weakref.ref[Epoch] | None = None

    def begin(self, settings: Settings, mover: Mover | None, steps: int | None, reported: int | None) -> Epoch:
        engine, epoch = self.engine, None
        with engine.lock:
            try:
                engine.is_busy = True
                source = self._open(settings, mover, steps)
            finally:
                engine.is_busy = False
                engine.catch_up()
            # As in torch, workers with a state of their own serve one iterator, which iter() rewinds.
            if getattr(source, "holds_stateful_workers", False):
                epoch = None if self._stateful is None else self._stateful()
                epoch = Epoch(engine, self.progress) if epoch is None else epoch
                self._stateful = weakref.ref(epoch)
        epoch = Epoch(engine, self.progress) if epoch is None else epoch
        epoch.start(source, settings, steps, reported)
        self.tally = epoch.tally
        return epoch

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
