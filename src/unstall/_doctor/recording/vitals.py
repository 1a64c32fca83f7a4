"""What the system knows of this process: its memory, its busy threads, its waits for a core and its age.

Where the system does not say, the answer is zero or None.
"""

import os
import sys
import time
from typing import NamedTuple

import psutil

from unstall import _system
from unstall._system import kernel

# The pause after a reading, as a multiple of what that reading cost.
_PAUSE_FACTOR = 1000
_THOROUGH_PAUSE_FACTOR = 50
_MIN_PAUSE_SECONDS = 0.25
_ASSUMED_COST_SECONDS = 0.005  # until the first reading has been timed
_GROWTH_BYTES = 32 << 20  # of newly touched pages, which cut a pause short

_BUSY_SHARE = 0.2  # of the busiest thread's CPU time
_MIN_BUSY_SECONDS = 0.1  # the system counts in ticks, and any thread may be charged a few
_MAX_FORK_CPU_SECONDS = 0.3  # a fork starts with no CPU time, and importing torch takes well over this


class Vitals(NamedTuple):
    """One reading of this process."""

    private_bytes: int | None
    busy_threads: int | None


class VitalsReader:
    """Reads this process's `Vitals` now and then. A `StackSampler` owns one for its whole life.

    Reading a large process's memory takes milliseconds, so it is read seldom, unless it is growing.
    """

    def __init__(self, thorough: bool) -> None:
        self._pause_factor = _THOROUGH_PAUSE_FACTOR if thorough else _PAUSE_FACTOR

        # As of the latest reading.
        self._read_at = time.perf_counter()
        self._cost = _ASSUMED_COST_SECONDS
        self._private_bytes = 0
        self._faulted_bytes = 0
        self._was_growing = True

    def read(self, now: float) -> Vitals | None:
        """Takes a reading, or returns None if it is too soon for one."""
        if not self._is_due(now):
            return None
        start = time.thread_time()
        previous_bytes = self._private_bytes
        vitals = Vitals(_private_bytes(), _busy_threads())
        self._private_bytes = vitals.private_bytes or 0
        self._faulted_bytes = _faulted_bytes()
        self._was_growing = self._private_bytes > previous_bytes + _GROWTH_BYTES / 2
        self._read_at = now
        self._cost = time.thread_time() - start
        return vitals

    def _is_due(self, now: float) -> bool:
        pause = now - self._read_at
        if pause < _MIN_PAUSE_SECONDS:
            return False
        if pause >= self._pause_factor * self._cost:
            return True
        return self._was_growing and _faulted_bytes() > self._faulted_bytes + _GROWTH_BYTES


def queued_seconds() -> float:
    """How long this thread has been ready to run with no core to run on, in all. Only Linux says."""
    try:
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        return 0.0
    try:
        nanoseconds = int(os.read(descriptor, 96).split()[1])
        return nanoseconds / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0
    finally:
        os.close(descriptor)


def import_seconds() -> float:
    """How long a worker that has only just become ready spent on imports: its age, or zero if it was forked."""
    if time.process_time() < _MAX_FORK_CPU_SECONDS:
        return 0.0
    try:
        created = psutil.Process().create_time()
        if sys.platform == "linux":  # which gives its boot time in whole seconds, so the wall clock would be off
            uptime = time.clock_gettime(kernel.CLOCK_BOOTTIME)
            return max(0.0, uptime - (created - psutil.boot_time()))
        return max(0.0, time.time() - created)
    except (OSError, psutil.Error):
        return time.process_time()


def _private_bytes() -> int | None:
    """The memory that this process shares with no other, less the batches that it has written."""
    try:
        with open("/proc/self/smaps_rollup") as file:
            sizes = {words[0]: int(words[1]) * 1024 for words in map(str.split, file) if words[-1] == "kB"}
        return max(0, sizes["Private_Dirty:"] - sizes.get("Pss_Shmem:", 0))
    except (OSError, KeyError):
        return _system.private_bytes(os.getpid()) or None


def _faulted_bytes() -> int:
    """The pages that this process has touched for the first time, or copied. It costs next to nothing to ask."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * resource.getpagesize()


def _busy_threads() -> int | None:
    """How many threads do a fair share of this process's computing."""
    try:
        cpu_times = [thread.user_time + thread.system_time for thread in psutil.Process().threads()]
    except (OSError, psutil.Error):
        return None
    threshold = max(_MIN_BUSY_SECONDS, _BUSY_SHARE * max(cpu_times, default=0.0))
    busy = [seconds for seconds in cpu_times if seconds > threshold]
    return max(1, len(busy))
