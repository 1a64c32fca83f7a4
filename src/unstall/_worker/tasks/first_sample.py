"""Measures how much more a task's first sample costs than its others.

Some caches are invisible, such as HDF5's chunks or a video decoder's position. The first sample of a task fills them,
and the others find them filled. Every part of a split batch would pay that again.
"""

from time import perf_counter

from unstall._system.thread_counters import ThreadCounter

# Reading less than this for each sample counts as reading nothing. The counter's own file is read too.
_MIN_BYTES = 4096
_MIN_SECONDS = 1e-6


class FirstSample:
    """The cost of the first sample of one task. The task's context makes it as that sample begins."""

    __slots__ = ("_bytes", "_bytes_at_end", "_counter", "_start", "seconds")

    def __init__(self, counter: ThreadCounter) -> None:
        self.seconds: float | None = None  # until it has ended
        self._counter = counter
        self._bytes_at_end = 0
        self._bytes = -counter.read()
        self._start = perf_counter()

    def end(self) -> None:
        """Note that the first sample has been loaded. Later calls do nothing."""
        if self.seconds is None:
            self.seconds = perf_counter() - self._start
            self._bytes_at_end = self._counter.read()
            self._bytes += self._bytes_at_end

    def excess(self, samples: int, loading_seconds: float) -> tuple[float, float] | None:
        """Return its excess in time and in bytes read, each as a multiple of what another sample of the task took."""
        if self.seconds is None or samples < 2:
            return None
        others = samples - 1
        usual_seconds = max(_MIN_SECONDS, (loading_seconds - self.seconds) / others)
        usual_bytes = max(_MIN_BYTES, (self._counter.read() - self._bytes_at_end) / others)
        return self.seconds / usual_seconds - 1, self._bytes / usual_bytes - 1
