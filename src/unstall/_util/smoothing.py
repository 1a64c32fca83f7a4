"""Averages of measured times."""

_SMOOTHING = 0.2


def smooth(average: float | None, value: float) -> float:
    """A running mean that one outlier cannot move far."""
    if average is None:
        return value
    return average + _SMOOTHING * (min(value, 4 * average + 1e-5) - average)
