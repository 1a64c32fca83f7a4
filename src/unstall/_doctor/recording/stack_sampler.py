"""Looks at the stacks of the loading threads now and then, to find the slow lines and the slow samples.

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
from unstall._util.live_frames import LocalsReader, current_stacks

# The seconds between two looks. A look costs up to 0.4 ms in a virtual machine, mostly to wake up. So the period grows
# from the minimum to the maximum, and falls back when a task is late.
_MIN_PERIOD = 0.02
_MAX_PERIOD = 0.25
_PERIOD_GROWTH = 1.3
_GOLDEN_RATIO = 0.6180339887  # varies the pauses, so that they never keep in step with the samples
_THREADS_PER_PERIOD = 8  # a look at more threads costs more, so each so many lengthen the minimum period

# How long looks stay frequent: after a late task, and while one may be late or may only be waiting for a core.
_ALERT_SECONDS = 5.0
_BURST_SECONDS = 0.1

_LATE_FACTOR = 3  # times the usual task
_LATEST_TASK_WEIGHT = 0.1  # in the moving average that gives the usual task
_IDLE_SECONDS = 0.25  # with no loading, after which the thread ends
_MAX_UNREAD = 1 << 14  # sightings, or slow samples

# The GIL's switch interval while sampling. With Python's 5 ms, the look would nearly always fall on the next call that
# releases the GIL, however brief.
_SWITCH_SECONDS = 1e-4
_FEW_THREADS = 3  # more would lose time by switching so often


class Sighting(NamedTuple):
    """One look that found a thread in the dataset or in ``collate_fn``."""

    when: float
    location: CodeLocation


class SampleTiming(NamedTuple):
    """How long a thread took over one sample, estimated from the looks in a row that found it there."""

    when: float  # of the latest look
    key: int | str
    seconds: float
    looks: int


class StackSampler:
    """Samples stacks while tasks run. A `Profiler` owns one for its whole life, and takes away what it has found.

    `begin` and `end` run on the loading thread, for every task. `begin` starts the sampling thread if there is none.
    """

    # Set by ``unstall doctor``, which can afford a percent or two, and may have only seconds to learn in.
    thorough = False

    def __init__(self, in_worker: bool, between_tasks: bool) -> None:
        """Starts no thread yet.

        Args:
            in_worker: Whether to follow every thread and read the process's vitals. Otherwise it follows only the
                thread that calls `begin`.
            between_tasks: Whether to look outside `begin` and `end` too.
        """
        self.sightings: deque[Sighting] = deque(maxlen=_MAX_UNREAD)
        self.long_samples: deque[SampleTiming] = deque(maxlen=_MAX_UNREAD)  # the slow samples
        self.vitals: vitals.Vitals | None = None  # the latest reading, until the profiler takes it

        self._in_worker = in_worker
        self._between_tasks = between_tasks
        self._vitals_reader = vitals.VitalsReader(self.thorough)
        self._variables = LocalsReader()
        self._current_samples: dict[int, SampleTiming] = {}  # by thread

        self._task_began: float | None = None  # None between tasks
        self._task_ended = 0.0
        self._usual_task_seconds = 0.0

        self._period = _MIN_PERIOD
        self._alert_until = 0.0  # until then, the period stays at its minimum
        self._burst_until = 0.0  # until then, looks are as frequent as that, but the period goes on growing

        self._task_thread = _thread.get_ident()
        self._thread_count = 1  # at the latest look, without the sampling thread
        self._sampling_pid: int | None = None  # the process that has the sampling thread, since a fork leaves it behind
        self._saved_switch_interval: float | None = None

    def begin(self, now: float) -> None:
        """Notes that a task begins."""
        self._task_began = now
        if not self._in_worker:  # the main process's other threads keep their own switch interval between batches
            self._task_thread = _thread.get_ident()
            self._set_fast_switching(self._thread_count <= _FEW_THREADS)
        if self._sampling_pid is None or (not self._in_worker and self._sampling_pid != os.getpid()):
            self._start_thread()

    def end(self, now: float, seconds: float) -> None:
        """Notes that the task has ended. `seconds` is its time, less any that it waited for a core."""
        self._task_began = None
        self._task_ended = now
        if self._is_late(seconds):
            self._alert_until = now + _ALERT_SECONDS
        if self._usual_task_seconds:
            self._usual_task_seconds += (seconds - self._usual_task_seconds) * _LATEST_TASK_WEIGHT
        else:
            self._usual_task_seconds = seconds
        if self._current_samples:
            self._finish_sample(self._task_thread)
        if not self._in_worker or self._thread_count == 1:  # no other thread's frames have been read
            self._variables.clear()
        if not self._in_worker:
            self._set_fast_switching(False)

    def _is_late(self, seconds: float) -> bool:
        usual = self._usual_task_seconds
        return seconds > LONG_SECONDS and usual > 0 and seconds > _LATE_FACTOR * usual

    def _set_fast_switching(self, wanted: bool) -> None:
        """Shortens the GIL's switch interval, or puts it back."""
        if wanted and self._saved_switch_interval is None:
            interval = sys.getswitchinterval()
            if interval > 2 * _SWITCH_SECONDS:
                self._saved_switch_interval = interval
                sys.setswitchinterval(_SWITCH_SECONDS)
        elif not wanted and self._saved_switch_interval is not None:
            sys.setswitchinterval(self._saved_switch_interval + 5e-7)  # Python rounds down to whole microseconds
            self._saved_switch_interval = None

    def _start_thread(self) -> None:
        self._sampling_pid = os.getpid()
        # If no more threads are allowed, loading matters more than the report.
        with contextlib.suppress(RuntimeError, MemoryError):
            _thread.start_new_thread(self._sample_until_idle, ())  # threading would wait for it to start

    def _sample_until_idle(self) -> None:
        """The body of the sampling thread."""
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, range(1, signal.SIGSYS + 1))
        phase = 0.0
        last_look = time.perf_counter()
        last_active = last_look
        while last_look - last_active < _IDLE_SECONDS:
            if self._in_worker:
                self._set_fast_switching(self._thread_count <= _FEW_THREADS)
            phase = (phase + _GOLDEN_RATIO) % 1
            pause = self._next_period(last_look) * (0.5 + phase)
            time.sleep(pause)

            now = time.perf_counter()
            task_began = self._task_began  # read once, since the loading thread changes it
            in_task = task_began is not None
            saw_loading = False
            if in_task or self._between_tasks:
                saw_loading = self._look(now, last_look, pause, task_began)
            if self._in_worker:
                self.vitals = self._vitals_reader.read(now) or self.vitals

            last_look = now
            last_active = max(last_active, self._task_ended)
            if saw_loading or in_task:
                last_active = now
        if self._in_worker:
            self._set_fast_switching(False)
        self._variables.clear()
        self._sampling_pid = None

    def _next_period(self, now: float) -> float:
        """Lets the period grow or fall back, and returns the one for the coming pause."""
        shortest = _MIN_PERIOD * (1 + self._thread_count // _THREADS_PER_PERIOD)
        period = shortest
        if not self.thorough and now >= self._alert_until:
            period = max(shortest, self._period * _PERIOD_GROWTH)
        self._period = min(_MAX_PERIOD, period)
        return shortest if now < self._burst_until else self._period

    def _look(self, now: float, last_look: float, pause: float, task_began: float | None) -> bool:
        """Reads the stacks once. Returns whether any thread was loading."""
        stacks = current_stacks()
        self._variables.keep_only(stacks.values())
        self._thread_count = len(stacks)

        # How long a sample that is seen for the first time has run. A look comes late if a call held the GIL.
        overslept = now - last_look - pause
        initial_seconds = min(pause, _MIN_PERIOD) + overslept
        if task_began is not None:
            if self._is_late(now - task_began):
                initial_seconds = max(initial_seconds, now - task_began - self._usual_task_seconds)
                self._burst_until = now + _BURST_SECONDS
            initial_seconds = min(initial_seconds, now - max(last_look, task_began))

        saw_loading = False
        for thread, stack in stacks.items():
            key = None
            if self._in_worker or thread == self._task_thread:
                location, key = read_stack(stack, self._variables)
                if location is not None:
                    self.sightings.append(Sighting(now, location))
                    saw_loading = True
            sample = self._current_samples.get(thread)
            if sample is not None and sample.key == key:
                seconds = sample.seconds + now - last_look
                self._current_samples[thread] = SampleTiming(now, sample.key, seconds, looks=sample.looks + 1)
                self._burst_until = now + _BURST_SECONDS
                continue
            self._finish_sample(thread)
            if key is not None:
                self._current_samples[thread] = SampleTiming(now, key, initial_seconds, looks=1)
        return saw_loading

    def _finish_sample(self, thread: int) -> None:
        """Stops timing the thread's sample, and keeps it if it was slow."""
        sample = self._current_samples.pop(thread, None)
        if sample is None or sample.seconds <= LONG_SECONDS:
            return
        # One late look is enough, unless many threads took turns at the GIL.
        if sample.looks > 1 or self._thread_count <= _FEW_THREADS:
            self.long_samples.append(sample)
