"""Tells the rare long ones among many durations from the rest, without keeping them."""

import math


class Durations:
    """Holds the long ones only, by octave. The caller keeps the count and the sum of them all."""

    def __init__(self) -> None:
        self._octaves: dict[int, tuple[int, float]] = {}

    def add(self, seconds: float) -> None:
        octave = math.frexp(seconds)[1]
        count, total = self._octaves.get(octave, (0, 0.0))
        self._octaves[octave] = count + 1, total + seconds

    def outliers(self, count: float, seconds: float, factor: float) -> tuple[int, float]:
        """The number and the sum of those that are `factor` times the typical one, or longer."""
        groups = [self._octaves[octave] for octave in sorted(self._octaves)]
        short = count - sum(number for number, _ in groups), max(0.0, seconds - sum(total for _, total in groups))
        passed, typical = 0.0, math.inf
        for number, total in (short, *groups):
            passed += number
            if number > 0 and passed >= count / 2:
                typical = total / number
                break
        found = [(number, total) for number, total in groups if total / number >= factor * typical]
        return sum(number for number, _ in found), sum(total for _, total in found)
