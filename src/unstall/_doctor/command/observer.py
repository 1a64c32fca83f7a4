"""Follows every loader of one process under ``unstall doctor``, and leaves the records where the command finds them."""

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
from unstall._doctor.command.spool import Record, Spool
from unstall._doctor.loaders import describe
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

_KEPT = 1 << 14  # steps and tasks for the page and the trace: more than a loader keeps by itself
_MOST_ALIKE = 16  # loaders from one line that are told apart
# A process may be killed at any time, so it saves as it goes, at a small share of its time.
_SAVE_EVERY_SECONDS, _SAVE_PATIENCE = 0.25, 200


class _Subject:
    """A loader, or a series of them that one line makes and drops."""

    def __init__(self, setup: Setup, is_split: bool) -> None:
        self.record = Record(setup, Stats(_KEPT))
        self.steps, self.is_split = 0, is_split

    def follow(self, events: Events, loader: Any) -> None:
        self.loader, self._events = weakref.ref(loader), weakref.ref(events)
        events.write_to(self.record.stats)

    def catch_up(self) -> None:
        if (events := self._events()) is not None:
            events.stats()


class Observer:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self.reset()

    def reset(self) -> None:
        self._subjects: list[_Subject] = []
        self._alike: dict[tuple[origins.Origin, Setup], list[_Subject]] = {}
        self._save_due, self._saving = 0.0, threading.Lock()
        self._stopped = False

    def meet(self, events: Events, loader: Any) -> None:
        if data.get_worker_info() is not None:  # a loader within a dataset is part of that dataset's cost
            return
        if not self._subjects:
            atexit.register(self.finish)
            util.Finalize(None, self.finish, exitpriority=0)  # multiprocessing's forks run no exit handlers
        origin = origins.origin_of(loader)
        events.made_at = origin[0] if origin else None
        setup = describe(loader, events.made_at, isinstance(loader, DataLoader))
        alike = self._alike.setdefault((origin, dataclasses.replace(setup, holding=None)), [])
        subject = next((one for one in alike if one.loader() is None), None)
        if subject is None and len(alike) < _MOST_ALIKE:
            alike.append(subject := _Subject(setup, probes.is_split(loader)))
            self._subjects.append(subject)
        else:
            subject = subject or alike[-1]
            subject.catch_up()
            subject.record.stats.loaders += 1
        subject.follow(events, loader)
        events.look_back = Profiler(0, in_worker=False).look_back
        events.listener = functools.partial(self._hear, subject)

    def finish(self) -> None:
        if self._subjects:
            self._save(finished=True)

    def _hear(self, subject: _Subject, kind: int) -> None:
        if self._stopped or (subject.steps == self._spool.most_steps and not self._is_private(subject)):
            self._stop()
        subject.steps += kind == DELIVERED
        if perf_counter() > self._save_due:
            self._save(finished=False)

    def _is_private(self, subject: _Subject) -> bool:
        """Whether it may be one rank's own, as for validation. To stop there would leave the others waiting."""
        return (
            not subject.is_split and current_topology().world_size > 1 and any(one.is_split for one in self._subjects)
        )

    def _stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            self._spool.note_stop()
            if threading.current_thread() is not threading.main_thread():
                self.finish()
                _stop_main_thread()
        raise SystemExit

    def _save(self, finished: bool) -> None:
        with self._saving:
            start = perf_counter()
            for subject in self._subjects:
                subject.catch_up()
            # The script must not fail for a full disk, or for another thread that adds to a record meanwhile.
            with contextlib.suppress(OSError, RuntimeError, pickle.PickleError):
                self._spool.save([subject.record for subject in self._subjects], finished)
            now = perf_counter()
            self._save_due = now + max(_SAVE_EVERY_SECONDS, _SAVE_PATIENCE * (now - start))


def _stop_main_thread() -> None:
    """It may be waiting for this thread, and only a signal reaches it there."""
    sys.excepthook = lambda *exception: None
    if not callable(signal.getsignal(signal.SIGINT)):  # a shell's background job ignores it
        os.kill(os.getpid(), signal.SIGTERM)
    elif hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()


_observers: list[Observer] = []


def start() -> None:
    """Called once in the script's process and in each that it launches, when that has imported torch."""
    if (spool := Spool.inherited()) is None:
        return
    _observers.append(observer := Observer(spool))
    Events.observer = observer.meet
    StackSampler.thorough = True
    torch_loaders.observe()
    origins.note_making(data.DataLoader)
    wrapper = "unstall._prefetch.wrapper"
    when_imported(wrapper, lambda: origins.note_making(sys.modules[wrapper].Prefetcher))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=observer.reset)
        os.register_at_fork(after_in_child=torch_loaders.forget_loaders)


def finish() -> None:
    for observer in _observers:
        observer.finish()
