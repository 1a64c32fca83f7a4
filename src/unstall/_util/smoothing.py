"""Averages of measured times."""

_NEW_VALUE_WEIGHT = 0.2
# A new value counts as at most this many times the average, plus a margin that lets an average of zero grow.
_MAX_RATIO = 4
_MARGIN_SECONDS = 1e-5


def smooth(average: float | None, value: float) -> float:
    """Return a running mean, updated with one value. An outlier cannot move it far. Pass None to start one."""
    if average is None:
        return value
    capped = min(value, _MAX_RATIO * average + _MARGIN_SECONDS)
    return average + _NEW_VALUE_WEIGHT * (capped - average)
