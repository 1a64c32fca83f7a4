"""The iterator that ``iter(loader)`` returns, and its recovery from Ctrl-C."""

import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from unstall import _torch
from unstall._config.settings import Settings
from unstall._errors import name_limit, warn_user
from unstall._inspect.kinds import NotInspected
from unstall._iterator.bad_samples import BadSampleLog
from unstall._iterator.batch_source import BatchSource
from unstall._iterator.even_epoch import EvenEpoch
from unstall._iterator.lengths import batches_in_epoch
from unstall._iterator.pass_ import Pass
from unstall._iterator.resumed_pass import ResumedPass
from unstall._transport.device.transfer import Transfer

if TYPE_CHECKING:
    from unstall._iterator.iterator_factory import IteratorFactory

# The sources whose executor, and so perhaps whose workers, belong to one iterator and end with it.
SOURCES_WITH_EXECUTOR = (Pass, ResumedPass, EvenEpoch)


class LoaderIterator(Iterator[Any], NotInspected):
    """The batches of one epoch. It is not a generator, since iteration can go on after an exception.

    The user owns it, and with ``persistent_workers=True`` the loader keeps it too. As in torch, it may then be started
    again for the next epoch. It keeps the loader's running state alive.

    ``install()`` serves a subclass of torch's loader only if this class has the private names of torch's iterator
    that the subclass uses. So give no method such a name unless it does what torch's does.
    """

    def __init__(self, factory: "IteratorFactory") -> None:
        self._factory = factory
        self._state = factory.state
        self._checkpointer = factory.checkpointer

    def start(
        self,
        source: BatchSource[Any],
        settings: Settings,
        transfer: Transfer | None,
        steps: int | None,
        reported_length: int | None,
    ) -> None:
        """Serve an epoch from this source. The other arguments are those of `IteratorFactory.begin_epoch`."""
        self._source = source
        self._settings = settings
        self._steps = steps
        self._reported_length = reported_length
        self._transfer = transfer
        self._epoch_number = self._factory.epochs_begun
        self.bad_sample_log: BadSampleLog | None = None
        if settings.on_error != "raise":
            self.bad_sample_log = BadSampleLog(settings, steps)
        self._delivered = 0
        self._has_begun = False
        self._is_shut_down = False
        self._checkpointer.progress = source.progress

    def __len__(self) -> int:
        if self._steps is not None:
            return self._steps
        return batches_in_epoch(self._settings)

    def __next__(self) -> Any:
        # A signal handler can raise at any instant. So nothing stands between the outer `try` and the return, and the
        # undo point comes back in a list, which is filled even if `_deliver` never returns.
        undo_points: list[Any] = []
        try:
            try:
                if not _torch.is_profiling():
                    return self._deliver(undo_points)
                with torch.profiler.record_function("enumerate(DataLoader)#unstall.__next__"):
                    return self._deliver(undo_points)
            except StopIteration:
                self._checkpointer.active_call = None
                raise
            except Exception:  # if Ctrl-C takes its place here, the next call must raise it again
                self._checkpointer.active_call = None
                self._state.worker_manager.note_error()
                if _is_daemon_at_exit():
                    undo_points.clear()  # this exit is no interruption, so nothing is rewound
                    raise SystemExit from None
                raise
        except BaseException as error:
            is_interruption = not isinstance(error, Exception)
            if undo_points and is_interruption:
                self._rewind(undo_points[0])
            raise

    def _deliver(self, undo_points: list[Any]) -> Any:
        """Return the next batch. The source's undo point is added to `undo_points` before anything changes.

        It is one function for speed: a batch from memory takes only a few microseconds.
        """
        state = self._state
        asked_at = perf_counter()
        if self._settings.workers and state.owner_pid != os.getpid():
            raise RuntimeError("This iterator's workers belong to the process that made it. Call iter(loader) again.")
        if self._is_shut_down:
            raise StopIteration
        with state.lock:
            undo_points.append(self._source.undo_point())
            self._checkpointer.active_call = self._source, undo_points[0]
            try:
                state.is_busy = True
                if not self._has_begun:
                    self._source.follow_set_epoch()
                    self._checkpointer.loaded = None
                    self._has_begun = True
                batch = self._source.take()
            except StopIteration:
                state.events.ended(asked_at, perf_counter())
                raise
            except Exception as error:
                name_limit(error)
                raise
            finally:
                state.is_busy = False
                self._checkpointer.progress = self._source.progress
                if state.postponed:
                    state.run_postponed()
                if state.new_bad_samples:
                    self._log_bad_samples()
        self._delivered += 1
        state.events.delivered(asked_at, perf_counter(), batch)
        if self._reported_length is not None and self._delivered == self._reported_length + 1:
            self._warn_of_excess_batches()
        self._checkpointer.active_call = None
        return batch

    def _rewind(self, undo_point: Any) -> None:
        """Undo an interrupted call. However far it got, the user has no batch from it."""
        with self._state.lock:
            self._state.is_busy = False
            self._state.new_bad_samples.clear()
            try:
                self._source.rewind(undo_point)
            finally:
                self._checkpointer.progress = self._source.progress
                self._checkpointer.active_call = None

    def _log_bad_samples(self) -> None:
        """Move the latest batch's bad samples to the epoch's log, which raises if there are too many."""
        bad_samples = list(self._state.new_bad_samples)
        self._state.new_bad_samples.clear()
        assert self.bad_sample_log is not None
        self.bad_sample_log.add(bad_samples)

    def _warn_of_excess_batches(self) -> None:
        if self._steps is not None or self._settings.uneven == "repeat":  # it may rightly be longer than the dataset
            return
        warn_user(
            f"The IterableDataset reported a length of {self._reported_length}, but has given more batches than that. "
            "With several workers, each must read only its own share: see torch.utils.data.get_worker_info."
        )

    def needs_its_workers(self) -> bool:
        """Whether new workers could not give the rest of this pass, as with an iterable dataset."""
        source = self._source
        if self._is_shut_down or not isinstance(source, SOURCES_WITH_EXECUTOR):
            return False
        return source.progress.worker_states is not None and not source.progress.finished

    def _shutdown_workers(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """End this iterator, and no other. This is a private method of torch's iterator, which many programs call.

        `is_finalizing` is bound in advance, since this module's globals may be gone when the interpreter exits.
        """
        if is_finalizing() or self._state.owner_pid != os.getpid():
            return
        self._is_shut_down = True
        is_latest = self._epoch_number == self._factory.epochs_begun
        if is_latest and not any(iterator.needs_its_workers() for iterator in self._factory.iterators_with_workers):
            self._state.close()
        elif isinstance(self._source, SOURCES_WITH_EXECUTOR):
            self._state.when_idle(self._source.release_workers)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Begin the next epoch. This is a private method of torch's iterator, which subclasses of its loader call."""
        asked_at = perf_counter()
        self._factory.begin_epoch(self._settings, self._transfer, self._steps, self._reported_length, iterator=self)
        self._state.events.started(loader, asked_at, perf_counter())

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("A DataLoader's iterator cannot be pickled. Pickle the loader instead.")


def _is_daemon_at_exit() -> bool:
    """Whether this is a daemon thread whose workers were stopped because the program is ending."""
    return threading.current_thread().daemon and multiprocessing.util.is_exiting()
