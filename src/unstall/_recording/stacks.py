"""Looks at the loading threads now and then, to see which sample they are on and which line.

A thread does the looking, so samples pay for no timer and the user's signals are left alone. It ends when loading does.
"""

import _thread
import contextlib
import operator
import os
import reprlib
import signal
import sys
import time
from collections import deque
from types import FrameType
from typing import Any, NamedTuple

from unstall._recording import vitals
from unstall._recording.places import is_users, place_of
from unstall._recording.records import LONG_SECONDS, Spot

# These call the dataset, with the index in a local named `key`, and ``collate_fn``, from a function named for it.
_CALLING_MODULES = frozenset({"unstall._fetch", "unstall._doctor.fetching", "unstall._prefetch.source"})
_TRANSFORM_METHODS = frozenset({"__call__", "forward"})
_PERIOD_SECONDS = 0.02  # a look costs about 0.1 ms
_GOLDEN = 0.6180339887  # varies the period, so that it never keeps in step with the samples
_THREADS_AT_A_LOOK, _MOST_SLOWING = 8, 4  # more threads cost more, and are looked at less often
_IDLE_SECONDS = 0.25
_MOST_SIGHTINGS = 1 << 14
# With Python's 5 ms, the look would nearly always fall on the next call that releases the GIL, however brief.
_SWITCH_SECONDS = 1e-4
_FEW_THREADS = 3  # more would lose time by switching so often
_VITALS_SECONDS = 0.005  # what a reading is taken to cost, until one has been made
_LEAST_VITALS_PAUSE = 0.25
_GROWTH_BYTES = 32 << 20  # while a worker grows by this much, its memory is read sooner
_NO_KEY = object()


class Sighting(NamedTuple):
    when: float
    spot: Spot


class Stay(NamedTuple):
    """The looks in a row that found a thread on one sample."""

    when: float  # of the latest
    key: int | str
    seconds: float
    looks: int


class Lookout:
    # Reading a large process's memory takes milliseconds, so the next reading waits this many times as long.
    vitals_patience = 500

    def __init__(self, in_worker: bool, between_tasks: bool) -> None:
        """In a worker it follows every thread, and otherwise the one that calls `begin`."""
        self.sightings: deque[Sighting] = deque(maxlen=_MOST_SIGHTINGS)
        self.long_stays: deque[Stay] = deque(maxlen=_MOST_SIGHTINGS)
        self.vitals: tuple[int | None, int | None] | None = None
        self._in_worker, self._between_tasks = in_worker, between_tasks
        self._stays: dict[int, Stay] = {}  # by thread
        self._since: float | None = None  # the start of the current task
        self._thread = 0
        self._looking_in: int | None = None  # the process that has the thread, since a fork leaves it behind
        self._tasks = 0
        self._threads = 1
        self._usual_switch: float | None = None
        self._read_at, self._reading_cost = time.perf_counter(), _VITALS_SECONDS
        self._private, self._faulted, self._grows = 0, 0, True

    def begin(self, now: float) -> None:
        self._since, self._thread = now, _thread.get_ident()
        self._tasks += 1
        if self._threads <= _FEW_THREADS and (usual := sys.getswitchinterval()) > 2 * _SWITCH_SECONDS:
            self._usual_switch = usual
            sys.setswitchinterval(_SWITCH_SECONDS)
        if self._looking_in != (process := os.getpid()):
            self._looking_in = process
            with contextlib.suppress(RuntimeError):  # no more threads are allowed, and loading matters more
                _thread.start_new_thread(self._keep_looking, ())  # threading would wait for it to start

    def end(self) -> None:
        self._since = None
        if self._stays:
            self._close_stay(self._thread)
        if self._usual_switch is not None:
            sys.setswitchinterval(self._usual_switch + 5e-7)  # Python rounds down to whole microseconds
            self._usual_switch = None

    def _keep_looking(self) -> None:
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        phase, tasks = 0.0, 0
        last = active = time.perf_counter()
        while last - active < _IDLE_SECONDS:
            phase = (phase + _GOLDEN) % 1
            time.sleep(_PERIOD_SECONDS * (0.5 + phase) * min(_MOST_SLOWING, 1 + self._threads // _THREADS_AT_A_LOOK))
            now, since = time.perf_counter(), self._since
            is_loading = (since is not None or self._between_tasks) and self._look(now, last, since)
            if self._in_worker and self._are_vitals_due(now - self._read_at):
                self._read_vitals()
            if is_loading or since is not None or tasks != self._tasks:
                active = now
            tasks, last = self._tasks, now
        self._looking_in = None

    def _look(self, now: float, last: float, since: float | None) -> bool:
        """Returns whether any thread was loading."""
        frames, found = sys._current_frames(), False
        del frames[_thread.get_ident()]  # it would be a cycle, and keep every stack alive
        self._threads = len(frames)
        for thread, frame in frames.items():
            spot, key = _read_stack(frame) if self._in_worker or thread == self._thread else (None, None)
            if spot is not None:
                self.sightings.append(Sighting(now, spot))
                found = True
            stay = self._stays.get(thread)
            if stay is not None and stay.key != key:
                self._close_stay(thread)
                stay = None
            if key is not None:
                seconds = now - max(last, since or last) if thread == self._thread else now - last
                _, _, so_far, looks = stay or (now, key, 0.0, 0)
                self._stays[thread] = Stay(now, key, so_far + seconds, looks + 1)
        return found

    def _close_stay(self, thread: int) -> None:
        """One late look is enough if a call held the GIL all that time, but not if many threads took turns at it."""
        stay = self._stays.pop(thread, None)
        if stay is not None and stay.seconds > LONG_SECONDS and (stay.looks > 1 or self._threads <= _FEW_THREADS):
            self.long_stays.append(stay)

    def _are_vitals_due(self, pause: float) -> bool:
        if pause < _LEAST_VITALS_PAUSE:
            return False
        if pause > self.vitals_patience * self._reading_cost:
            return True
        return self._grows and vitals.faulted_bytes() > self._faulted + _GROWTH_BYTES

    def _read_vitals(self) -> None:
        start, before = time.thread_time(), self._private
        private, _ = self.vitals = vitals.private_bytes(), vitals.busy_threads()
        self._private, self._faulted = private or 0, vitals.faulted_bytes()
        self._grows = self._private > before + _GROWTH_BYTES / 2
        self._read_at, self._reading_cost = time.perf_counter(), time.thread_time() - start


def _read_stack(innermost: FrameType) -> tuple[Spot | None, int | str | None]:
    """The spot and the index. Neither, unless the thread is in the dataset or in ``collate_fn``."""
    frames = []
    caller: FrameType | None = innermost
    while caller is not None and caller.f_globals.get("__name__") not in _CALLING_MODULES:
        frames.append(caller)
        caller = caller.f_back
    if caller is None:
        return None, None
    collating = any("collat" in frame.f_code.co_name for frame in (caller, *frames[-1:]))
    key = _name_of(caller.f_locals.get("key", _NO_KEY))
    frame = next(filter(is_users, frames), innermost)
    return Spot(collating, f"{place_of(frame)} in {frame.f_code.co_name}", _transform_in(frames)), key


def _transform_in(frames: list[FrameType]) -> str | None:
    for frame in frames:
        if frame.f_code.co_name in _TRANSFORM_METHODS and (owner := frame.f_locals.get("self")) is not None:
            return type(owner).__name__
    return None


def _name_of(key: Any) -> int | str | None:
    if key is _NO_KEY or key is None:
        return None
    try:
        return operator.index(key)
    except Exception:
        return reprlib.repr(key)
