"""Follows every loader of one process under ``unstall doctor``, and saves their stats in the spool."""

import _thread
import atexit
import contextlib
import dataclasses
import functools
import os
import pickle
import signal
import sys
import threading
import weakref
from multiprocessing import util
from time import perf_counter
from typing import Any

from torch.utils import data

from unstall._doctor.command import origins, torch_loaders
from unstall._doctor.command.spool import LoaderRecord, Spool
from unstall._doctor.loaders import setup_of
from unstall._doctor.recording import probes
from unstall._doctor.recording.events import Events
from unstall._doctor.recording.records import Setup
from unstall._doctor.recording.stack_sampler import StackSampler
from unstall._doctor.recording.stats import Stats
from unstall._doctor.recording.steps import DELIVERED
from unstall._loader import DataLoader
from unstall._startup.imports import when_imported
from unstall._system.topology import current_topology
from unstall._worker.profiler import Profiler

_TIMELINE_LENGTH = 1 << 14  # for the page and the trace: more than a loader keeps by itself
_MAX_SERIES_PER_ORIGIN = 16  # so many like loaders from one line are told apart, if they are alive at once

# A process may be killed at any time, so it saves as it goes. The pause after a save is a multiple of what it cost.
_SAVE_PAUSE_FACTOR = 200
_MIN_SAVE_PAUSE_SECONDS = 0.25


class _LoaderSeries:
    """What the report shows as one loader: a single one, or several that one line makes and drops in turn.

    The observer keeps it until the process ends. It refers weakly to its latest loader.
    """

    def __init__(self, setup: Setup, is_split: bool) -> None:
        self.record = LoaderRecord(setup, Stats(_TIMELINE_LENGTH))
        self.steps = 0  # counted as they happen, for ``--steps``
        self.is_split = is_split  # whether every rank reads a share of it

    def follow(self, events: Events, loader: Any) -> None:
        """Makes this the latest loader of the series."""
        self.loader = weakref.ref(loader)
        self._events = weakref.ref(events)
        events.write_to(self.record.stats)

    def sum_pending_events(self) -> None:
        events = self._events()
        if events is not None:
            events.stats()


class Observer:
    """Keeps the stats of every loader in this process, saves them now and then, and stops the script at ``--steps``.

    `start` makes one for each process, and it lasts as long as that does.
    """

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self.reset()

    def reset(self) -> None:
        """Forgets every loader. A forked process begins with this, so that it saves only its own stats."""
        self._all_series: list[_LoaderSeries] = []
        self._series_by_origin: dict[tuple[origins.Origin, Setup], list[_LoaderSeries]] = {}
        self._next_save = 0.0
        self._save_lock = threading.Lock()
        self._stopped = False

    def add_loader(self, events: Events, loader: Any) -> None:
        """Begins to follow a loader. Its `Events` calls this at its first ``iter()``."""
        if data.get_worker_info() is not None:  # a loader within a dataset is part of that dataset's cost
            return
        if not self._all_series:
            atexit.register(self.finish)
            util.Finalize(None, self.finish, exitpriority=0)  # multiprocessing's forks run no exit handlers
        origin = origins.origin_of(loader)
        events.made_at = origin[0] if origin else None
        setup = setup_of(loader, events.made_at, is_ours=isinstance(loader, DataLoader))
        series = self._series_for(loader, origin, setup)
        series.follow(events, loader)
        events.make_trace = Profiler(0, in_worker=False).look_back
        events.on_call = functools.partial(self._on_call, series)

    def finish(self) -> None:
        """Saves the stats, and tells the command that it need not wait for this process."""
        if self._all_series:
            self._save(finished=True)

    def _series_for(self, loader: Any, origin: origins.Origin, setup: Setup) -> _LoaderSeries:
        """The series that a new loader continues, which is one like it whose loader is gone; or else a new series."""
        alike = self._series_by_origin.setdefault((origin, dataclasses.replace(setup, python_objects=None)), [])
        series = next((candidate for candidate in alike if candidate.loader() is None), None)
        if series is None and len(alike) < _MAX_SERIES_PER_ORIGIN:
            series = _LoaderSeries(setup, probes.is_split(loader))
            alike.append(series)
            self._all_series.append(series)
            return series
        if series is None:
            series = alike[-1]
        series.sum_pending_events()
        series.record.stats.loaders += 1
        return series

    def _on_call(self, series: _LoaderSeries, kind: int) -> None:
        at_max_steps = series.steps == self._spool.max_steps
        if self._stopped or (at_max_steps and not self._may_be_on_one_rank(series)):
            self._stop_script()
        if kind == DELIVERED:
            series.steps += 1
        if perf_counter() > self._next_save:
            self._save(finished=False)

    def _may_be_on_one_rank(self, series: _LoaderSeries) -> bool:
        """Whether only this rank may be using it, as for validation. To stop there would leave the others waiting."""
        if series.is_split or current_topology().world_size <= 1:
            return False
        return any(other.is_split for other in self._all_series)

    def _stop_script(self) -> None:
        if not self._stopped:
            self._stopped = True
            self._spool.note_max_steps()
            if threading.current_thread() is not threading.main_thread():
                self.finish()
                _stop_main_thread()
        raise SystemExit

    def _save(self, finished: bool) -> None:
        with self._save_lock:
            start = perf_counter()
            for series in self._all_series:
                series.sum_pending_events()
            # The script must not fail for a full disk, or for another thread that adds to the stats meanwhile.
            with contextlib.suppress(OSError, RuntimeError, pickle.PickleError):
                self._spool.save([series.record for series in self._all_series], finished)
            now = perf_counter()
            self._next_save = now + max(_MIN_SAVE_PAUSE_SECONDS, _SAVE_PAUSE_FACTOR * (now - start))


def _stop_main_thread() -> None:
    """Stops it without a traceback. It may be waiting for this thread, and only a signal reaches it there."""
    sys.excepthook = lambda *exception: None
    if not callable(signal.getsignal(signal.SIGINT)):  # a shell's background job ignores it
        os.kill(os.getpid(), signal.SIGTERM)
    elif hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()


_observers: list[Observer] = []  # this process's, once it has started


def start() -> None:
    """Begins to observe this process.

    It is called once in the script's process and in each that the script launches, when that has imported torch.
    """
    spool = Spool.inherited()
    if spool is None:
        return
    observer = Observer(spool)
    _observers.append(observer)
    Events.observer = observer.add_loader
    StackSampler.thorough = True
    torch_loaders.observe()
    origins.track_instances(data.DataLoader)
    wrapper = "unstall._prefetch.wrapper"
    when_imported(wrapper, lambda: origins.track_instances(sys.modules[wrapper].Prefetcher))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=observer.reset)
        os.register_at_fork(after_in_child=torch_loaders.forget_loaders)


def finish() -> None:
    """Saves this process's stats. The command calls it before it reads the spool."""
    for observer in _observers:
        observer.finish()
