"""How long workers are worth keeping.

No inspection sees everything, such as a file that is rewritten. So workers are kept only while that pays: once a
restart would cost under 1% of their age, the next epoch starts anew from the main process, as torch's does.
"""

import math

_MAX_AGE_PER_RESTART = 100
_MIN_RESTART_SECONDS = 0.1  # the first batch may have been waited for elsewhere
# Idle workers stop this long after they have become too old to be kept, so that an epoch never meets their end.
IDLE_MARGIN_SECONDS = 2.0


class Lifetime:
    """The age of one worker factory's view of the dataset. The factory owns it, and the manager keeps the latest."""

    def __init__(self, start: float, is_limited: bool) -> None:
        self.start = start
        self.restart_seconds: float | None = None  # what the user waited for the first batch; None until it has come
        self.reading_seconds = 0.0  # the part of that which went to checking the dataset's large data
        self._is_limited = is_limited

    def is_reading_slower_than_restart(self) -> bool:
        """Return whether the check that each epoch needs, to keep the workers, costs clearly more than new ones."""
        if not self._is_limited or self.restart_seconds is None:
            return False
        return self.reading_seconds > 2 * max(_MIN_RESTART_SECONDS, self.restart_seconds - self.reading_seconds)

    def seconds_left(self, now: float) -> float:
        """Return how soon an epoch will start anew, even if nothing is seen to have changed."""
        if not self._is_limited or self.restart_seconds is None:
            return math.inf
        return self.start + _MAX_AGE_PER_RESTART * max(_MIN_RESTART_SECONDS, self.restart_seconds) - now
