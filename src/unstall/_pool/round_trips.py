"""The round trip to workers on other machines, and how many tasks each must hold so as not to wait for it."""

import math

from unstall._util.smoothing import smooth

# A worker may idle for this share of its time. A second task in its hands could be stuck behind a straggler.
_IDLE_SHARE = 0.001
_TRIP_COVER = 2.0  # trips vary, and tasks too
MOST_SPARE_TASKS = 16
# Large results queue for the link, which lengthens the trip. More of them on the way would only fill the object store.
_MOST_SPARE_BYTES = 16 << 20


class RoundTripEstimator:
    def __init__(self) -> None:
        self._seconds: float | None = None
        self._service: float | None = None
        self._bytes = 0

    @property
    def seconds(self) -> float:
        """From handing out a task to having its result, less the time in the worker. 0 if workers are local."""
        return self._seconds or 0.0

    def observe(self, seconds: float, service: float | None, size: int = 0) -> None:
        """`service` is how long a busy worker takes for each task such as this one, if it is a typical one."""
        self._seconds = smooth(self._seconds, max(seconds, 1e-6))
        if service is not None:
            self._service, self._bytes = smooth(self._service, service), size

    def window(self, at_once: int) -> int:
        """How many tasks a worker should hold, if it works on so many `at_once`."""
        share = 0.0 if self._service is None else self.seconds / (self._service + 1e-9)
        spare = 0 if share < _IDLE_SHARE else math.ceil(_TRIP_COVER * share)
        return at_once + min(spare, MOST_SPARE_TASKS, 1 + _MOST_SPARE_BYTES // (self._bytes + 1))
