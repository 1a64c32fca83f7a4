"""Finds the rare long ones among many durations, without keeping them all."""

import math
from typing import NamedTuple


class DurationGroup(NamedTuple):
    """Some durations, of which only the number and the sum are known."""

    number: int = 0
    seconds: float = 0.0

    @property
    def mean(self) -> float:
        return self.seconds / self.number


class DurationHistogram:
    """Long durations, in one bucket for each power of two. It is part of a `Stats`.

    The caller adds only the long ones, and keeps the number and the sum of them all.
    """

    def __init__(self) -> None:
        # The number and the sum, by exponent. They are plain tuples, since every task or sample may be long.
        self._buckets: dict[int, tuple[int, float]] = {}

    def add(self, seconds: float) -> None:
        _, exponent = math.frexp(seconds)
        number, total = self._buckets.get(exponent, (0, 0.0))
        self._buckets[exponent] = (number + 1, total + seconds)

    def outliers(self, count: int, seconds: float, factor: float) -> DurationGroup:
        """The durations that are at least `factor` times the median.

        `count` and `seconds` are the number and the sum of all the durations, with the short ones that were not added.
        """
        buckets = [DurationGroup(*self._buckets[exponent]) for exponent in sorted(self._buckets)]
        long = _merge(buckets)
        short = DurationGroup(count - long.number, max(0.0, seconds - long.seconds))
        median = _median([short, *buckets], count)
        return _merge([bucket for bucket in buckets if bucket.mean >= factor * median])


def _merge(groups: list[DurationGroup]) -> DurationGroup:
    return DurationGroup(sum(group.number for group in groups), sum(group.seconds for group in groups))


def _median(ascending: list[DurationGroup], count: int) -> float:
    """An estimate: the mean of the group that holds the middle one of `count` durations."""
    passed = 0
    for group in ascending:
        passed += group.number
        if group.number > 0 and passed >= count / 2:
            return group.mean
    return math.inf
