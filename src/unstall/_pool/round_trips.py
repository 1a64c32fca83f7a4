"""Estimates the round trip to workers on other machines, and how many tasks each must hold so as not to wait for it."""

import math

from unstall._util.smoothing import smooth

# A worker may idle for this share of its time. A second task that it holds could be stuck behind a straggler.
_MAX_IDLE_SHARE = 0.001
_SAFETY_FACTOR = 2.0  # round trips vary, and so do tasks
MAX_EXTRA_TASKS = 16  # that a worker holds beyond those that it is working on
# Large results queue for the link, which lengthens the trip. More of them on the way would only fill the object store.
_MAX_EXTRA_BYTES = 16 << 20


class RoundTripEstimator:
    """Running means of the round trip and of the time that a task takes.

    A loader's cost model owns it, and keeps it from one set of Ray workers to the next. The Ray pool reports to it.
    """

    def __init__(self) -> None:
        self._trip_seconds: float | None = None
        self._task_seconds: float | None = None
        self._result_bytes = 0

    @property
    def seconds(self) -> float:
        """The time from sending a task to having its result, less the time in the worker. 0 if workers are local."""
        return self._trip_seconds or 0.0

    def observe(self, seconds: float, service: float | None, size: int = 0) -> None:
        """Record a round trip that took `seconds`, and brought a result of `size` bytes.

        `service` is how long a busy worker takes for each task such as this one, or None if the task is not typical.
        """
        self._trip_seconds = smooth(self._trip_seconds, max(seconds, 1e-6))
        if service is not None:
            self._task_seconds = smooth(self._task_seconds, service)
            self._result_bytes = size

    def tasks_to_hold(self, at_once: int) -> int:
        """Return how many tasks a worker should hold, if it works on `at_once` of them at a time."""
        if self._task_seconds is None:
            return at_once
        tasks_per_trip = self.seconds / (self._task_seconds + 1e-9)
        if tasks_per_trip < _MAX_IDLE_SHARE:
            return at_once
        extra_by_time = math.ceil(_SAFETY_FACTOR * tasks_per_trip)
        extra_by_bytes = 1 + _MAX_EXTRA_BYTES // (self._result_bytes + 1)
        return at_once + min(extra_by_time, extra_by_bytes, MAX_EXTRA_TASKS)
