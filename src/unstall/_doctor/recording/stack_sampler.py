"""Looks at the loading threads now and then, to see where their time goes.

A thread does the looking, so samples pay for no timer and the user's signals are left alone. It ends when loading does.
"""

import _thread
import contextlib
import os
import signal
import sys
import time
from collections import deque
from typing import NamedTuple

from unstall._doctor.recording import vitals
from unstall._doctor.recording.records import LONG_SECONDS, CodeLocation
from unstall._doctor.recording.stacks import read_stack

# A look costs up to 0.4 ms in a virtual machine, mostly to wake up. So looks grow rare until a task is late.
_ALERT_PERIOD, _CALM_PERIOD, _CALMING = 0.02, 0.25, 1.3
_ALERT_SECONDS = 5.0  # after a late task
_CURIOUS_SECONDS = 0.1  # while one may be late, or may only be waiting for a core
_LATE = 3  # times the usual task
_USUAL_WEIGHT = 0.1  # of the latest task
_GOLDEN = 0.6180339887  # varies the period, so that it never keeps in step with the samples
_IDLE_SECONDS = 0.25
_MOST_SIGHTINGS = 1 << 14
# With Python's 5 ms, the look would nearly always fall on the next call that releases the GIL, however brief.
_SWITCH_SECONDS = 1e-4
_FEW_THREADS = 3  # more would lose time by switching so often
_THREADS_AT_A_LOOK = 8  # more threads cost more, and are looked at less often


class Sighting(NamedTuple):
    when: float
    spot: CodeLocation


class Stay(NamedTuple):
    """The looks in a row that found a thread on one sample."""

    when: float  # of the latest
    key: int | str
    seconds: float
    looks: int


class StackSampler:
    thorough = False  # ``unstall doctor`` can afford a percent or two, and may have only seconds to learn in

    def __init__(self, in_worker: bool, between_tasks: bool) -> None:
        """In a worker it follows every thread, and otherwise the one that calls `begin`."""
        self.sightings: deque[Sighting] = deque(maxlen=_MOST_SIGHTINGS)
        self.long_stays: deque[Stay] = deque(maxlen=_MOST_SIGHTINGS)
        self.vitals: vitals.Vitals | None = None
        self._in_worker, self._between_tasks = in_worker, between_tasks
        self._gauge = vitals.Gauge(self.thorough)
        self._stays: dict[int, Stay] = {}  # by thread
        self._since: float | None = None  # the start of the current task
        self._ended = 0.0
        self._usual = 0.0  # seconds for a task
        self._period, self._alert_until, self._curious_until = _ALERT_PERIOD, 0.0, 0.0
        self._thread, self._threads = _thread.get_ident(), 1
        self._looking_in: int | None = None  # the process that has the thread, since a fork leaves it behind
        self._usual_switch: float | None = None

    def begin(self, now: float) -> None:
        self._since = now
        if not self._in_worker:  # the trainer's other threads keep their own pace between batches
            self._thread = _thread.get_ident()
            self._hurry(self._threads <= _FEW_THREADS)
        if self._looking_in is None or (not self._in_worker and self._looking_in != os.getpid()):
            self._looking_in = os.getpid()
            with contextlib.suppress(
                RuntimeError, MemoryError
            ):  # no more threads are allowed, and loading matters more
                _thread.start_new_thread(self._keep_looking, ())  # threading would wait for it to start

    def end(self, now: float, seconds: float) -> None:
        """`seconds` is the time of the task, less any that it waited for a core."""
        self._since, self._ended = None, now
        if self._is_late(seconds):
            self._alert_until = now + _ALERT_SECONDS
        self._usual += (seconds - self._usual) * _USUAL_WEIGHT if self._usual else seconds
        if self._stays:
            self._close_stay(self._thread)
        if not self._in_worker:
            self._hurry(False)

    def _is_late(self, seconds: float) -> bool:
        return seconds > LONG_SECONDS and seconds > _LATE * self._usual > 0

    def _hurry(self, wanted: bool) -> None:
        if wanted and self._usual_switch is None and (usual := sys.getswitchinterval()) > 2 * _SWITCH_SECONDS:
            self._usual_switch = usual
            sys.setswitchinterval(_SWITCH_SECONDS)
        elif not wanted and self._usual_switch is not None:
            sys.setswitchinterval(self._usual_switch + 5e-7)  # Python rounds down to whole microseconds
            self._usual_switch = None

    def _keep_looking(self) -> None:
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, range(1, signal.SIGSYS + 1))
        phase = 0.0
        last = active = time.perf_counter()
        while last - active < _IDLE_SECONDS:
            if self._in_worker:
                self._hurry(self._threads <= _FEW_THREADS)
            is_alert = self.thorough or last < self._alert_until
            least = _ALERT_PERIOD * (1 + self._threads // _THREADS_AT_A_LOOK)
            self._period = min(_CALM_PERIOD, least if is_alert else max(least, self._period * _CALMING))
            phase = (phase + _GOLDEN) % 1
            time.sleep(pause := (least if last < self._curious_until else self._period) * (0.5 + phase))
            now, since = time.perf_counter(), self._since
            is_loading = (since is not None or self._between_tasks) and self._look(now, last, pause, since)
            if self._in_worker:
                self.vitals = self._gauge.read(now) or self.vitals
            last, active = now, now if is_loading or since is not None else max(active, self._ended)
        if self._in_worker:
            self._hurry(False)
        self._looking_in = None

    def _look(self, now: float, last: float, pause: float, since: float | None) -> bool:
        """Returns whether any thread was loading."""
        frames, found = sys._current_frames(), False
        del frames[_thread.get_ident()]  # it would be a cycle, and keep every stack alive
        self._threads = len(frames)
        # How long a sample that is seen for the first time has run: a look is late if a call held the GIL.
        first = min(pause, _ALERT_PERIOD) + (now - last - pause)
        if since is not None:
            if self._is_late(now - since):
                first, self._curious_until = max(first, now - since - self._usual), now + _CURIOUS_SECONDS
            first = min(first, now - max(last, since))
        for thread, frame in frames.items():
            spot, key = read_stack(frame) if self._in_worker or thread == self._thread else (None, None)
            if spot is not None:
                self.sightings.append(Sighting(now, spot))
                found = True
            if (stay := self._stays.get(thread)) is not None and stay.key == key:
                self._stays[thread] = Stay(now, stay.key, stay.seconds + now - last, stay.looks + 1)
                self._curious_until = now + _CURIOUS_SECONDS
                continue
            self._close_stay(thread)
            if key is not None:
                self._stays[thread] = Stay(now, key, first, 1)
        return found

    def _close_stay(self, thread: int) -> None:
        """One late look is enough, unless many threads took turns at the GIL."""
        stay = self._stays.pop(thread, None)
        if stay is not None and stay.seconds > LONG_SECONDS and (stay.looks > 1 or self._threads <= _FEW_THREADS):
            self.long_stays.append(stay)
