"""Stops an idle pool after a while. It is for the pools that have threads in the main process anyway."""

import threading
from collections.abc import Callable


class StopTimer:
    """Calls `stop` on a thread of its own, at the time that was last set. A pool owns one for its life."""

    def __init__(self, stop: Callable[[], object]) -> None:
        self._stop = stop
        self._timer: threading.Timer | None = None

    def set(self, seconds: float | None) -> None:
        """Stop after so long, or with None never."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if seconds is not None:
            self._timer = threading.Timer(seconds, self._stop)
            self._timer.daemon = True
            self._timer.start()

    def __del__(self) -> None:
        self.set(None)
