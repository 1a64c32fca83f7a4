"""What ``iter(loader)`` returns: one whole pass, or the next steps of an endless stream of passes."""

import os
import warnings
import weakref
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NoReturn

import torch

from unstall import _torch
from unstall._direct import DirectPass
from unstall._engine import Engine, Pass, Pin
from unstall._events import BatchDelivered, EpochStarted
from unstall._plan import samplers
from unstall._settings import Settings
from unstall._watch.kinds import Unwatched

_record: Any = tuple.__new__  # a named tuple's own constructor is a Python function, and three times slower


class Stream(Unwatched):
    """The passes that ``steps_per_epoch`` cuts into epochs. Each wrap draws when its first batch is needed."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pass: Pass | None = None
        self._wrap = -1
        self._length: int | None = None
        self._delivered = False
        self._steps = 0

    def begin_epoch(self, settings: Settings, pin: Pin, steps: int) -> None:
        self._settings, self._pin, self._steps = settings, pin, steps
        if self._pass is None or self._pass.is_over() or self._length != _length_of(settings):
            self._begin_wrap()
        else:
            self.follow_set_epoch()
            self._pass.begin_epoch(settings, pin, steps)

    def follow_set_epoch(self) -> None:
        """Undo it: the wrap keeps its own epoch, whatever the trainer set."""
        sampler = self._settings.index_sampler
        if self._pass is not None and samplers.epochs_of(sampler) != self._epochs:
            samplers.set_epoch(sampler, self._wrap)

    def take(self) -> Any:
        while True:
            assert self._pass is not None
            delivered, self._delivered = self._delivered, True
            try:
                batch = self._pass.take()
            except StopIteration:
                self._delivered = delivered
            else:
                self._steps -= 1
                return batch
            if not delivered:
                raise RuntimeError(
                    "steps_per_epoch needs an endless stream of batches, but a whole pass over the data gave none. "
                    "Is the dataset empty, smaller than one batch with drop_last=True, or readable only once?"
                )
            self._begin_wrap()

    def _begin_wrap(self) -> None:
        settings = self._settings
        samplers.set_epoch(settings.dataset if settings.iterable else settings.index_sampler, self._wrap + 1)
        self._pass = None  # first, so that two sets of workers never run at once
        self._pass = Pass(self._engine, settings, self._pin, self._steps)
        self._wrap += 1
        self._length, self._delivered = _length_of(settings), False
        self._epochs = samplers.epochs_of(settings.index_sampler)


def _length_of(settings: Settings) -> int | None:
    """A wrap's remaining indices mean nothing once the dataset has another length."""
    try:
        return None if settings.iterable else len(settings.dataset)
    except TypeError:
        return None


class Epoch(Iterator[Any], Unwatched):
    """Not a generator, since iteration can go on after an exception."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def start(
        self, source: Pass | DirectPass | Stream, settings: Settings, steps: int | None, reported: int | None
    ) -> None:
        self._source, self._settings, self._steps, self._reported = source, settings, steps, reported
        self._taken = 0
        self._begun = False

    def __len__(self) -> int:
        return len(self._settings.index_sampler) if self._steps is None else self._steps  # type: ignore[arg-type]

    def __next__(self, labelled: bool = False) -> Any:
        if _torch.is_profiling() and not labelled:
            with torch.profiler.record_function("enumerate(DataLoader)#unstall.__next__"):
                return self.__next__(True)
        if self._taken == self._steps:
            raise StopIteration
        engine, asked = self._engine, perf_counter()
        if self._settings.workers and engine.owner != os.getpid():
            raise RuntimeError("This iterator's workers belong to the process that made it. Call iter(loader) again.")
        with engine.lock:
            if not self._begun:
                self._begun = True
                self._source.follow_set_epoch()
            batch = self._source.take()
        self._taken += 1
        engine.events.timings.append(_record(BatchDelivered, (asked, perf_counter())))
        if self._reported is not None and self._taken == self._reported + 1 and self._steps is None:
            warnings.warn(
                f"The IterableDataset reported a length of {self._reported}, but has given more batches than that. "
                "With several workers, each must read only its own share: see torch.utils.data.get_worker_info.",
                stacklevel=2,
            )
        return batch

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("A DataLoader's iterator cannot be pickled. Pickle the loader instead.")


class Epochs(Unwatched):
    """The one private object that a loader keeps."""

    def __init__(self) -> None:
        self.engine = Engine()
        self.settings: Settings | None = None
        self.attributes: tuple[Any, ...] = ()  # those of the loader that `settings` was made from
        self._stream: Stream | None = None
        self._stateful: weakref.ref[Epoch] | None = None

    def begin(self, settings: Settings, pin: Pin, steps: int | None, reported: int | None) -> Epoch:
        engine, asked = self.engine, perf_counter()
        epoch = None
        with engine.lock:
            source: Pass | DirectPass | Stream
            if steps is None:
                self._stream = None
                direct = DirectPass.open(engine, settings) if pin is None else None
                source = direct or Pass(engine, settings, pin)
                # As in torch, workers with a state of their own serve one iterator, which iter() rewinds.
                if type(source) is Pass and source.holds_stateful_workers:
                    epoch = None if self._stateful is None else self._stateful()
                    epoch = Epoch(engine) if epoch is None else epoch
                    self._stateful = weakref.ref(epoch)
            else:
                source = self._stream = self._stream or Stream(engine)
                source.begin_epoch(settings, pin, steps)
        epoch = Epoch(engine) if epoch is None else epoch
        epoch.start(source, settings, steps, reported)
        engine.events.timings.append(_record(EpochStarted, (asked, perf_counter())))
        return epoch
