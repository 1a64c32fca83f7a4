"""Measures the RNG offset: how far the global generator moves from one shuffle to the next.

A validation loader, or a step that draws a few numbers, mostly moves it equally far in every epoch. Then the next
order can be predicted after all.
"""

from typing import NamedTuple

import numpy as np
import torch

_MAX_STEPS = 1 << 16  # drawing so many takes a few tenths of a millisecond
_FEW_STEPS = 1 << 10  # tried first
_IDENTIFYING_DRAWS = 3  # so many draws in a row identify a state
# After so many passes that each moved the generator differently, it is measured only now and then: in two passes in a
# row, since a distance must repeat, out of each interval.
_MAX_FAILURES = 4
_RETRY_INTERVAL = 16
_PASSES_IN_A_RETRY = 2


def draw_steps(generator: torch.Generator, count: int) -> torch.Tensor:
    """Move a generator by `count` of its smallest steps, and return the number that each gave."""
    return torch.empty(count, dtype=torch.int32, device="cpu").random_(generator=generator)


def _distance(start: torch.Tensor, end: torch.Tensor) -> int | None:
    """Return how many steps lead from one state to another, or None if it is too far to find."""
    generator = torch.Generator()
    generator.set_state(end)
    draws_at_end = draw_steps(generator, _IDENTIFYING_DRAWS).numpy()
    for count in (_FEW_STEPS, _MAX_STEPS):
        generator.set_state(start)
        draws = draw_steps(generator, count).numpy()
        for steps in np.flatnonzero(draws == draws_at_end[0]).tolist():
            if np.array_equal(draws[steps : steps + _IDENTIFYING_DRAWS], draws_at_end):
                return int(steps)
    return None


class _ObservedPass(NamedTuple):
    number: int
    state: torch.Tensor


class RngOffset:
    """Learns the RNG offset from the generator's state at the start of each pass. A dispatcher has one for its life."""

    def __init__(self) -> None:
        self.steps: int | None = None  # the latest distance that was the same twice in a row
        self._latest_pass: _ObservedPass | None = None
        self._latest_distance: int | None = None  # that led to that pass, if it was measured
        self._failures = 0  # measurements since a pass was last predicted

    def observe(self, number: int, state: torch.Tensor, was_predicted: bool) -> bool:
        """Note that a pass has begun with the generator in this state, and whether its order had been predicted.

        Returns True if the order was not predicted, but `steps`, as it is after this call, would have led to it.
        """
        previous_pass = self._latest_pass
        self._latest_pass = _ObservedPass(number, state)
        if previous_pass is None or previous_pass.number == number:
            return False
        previous_distance = self._latest_distance
        self._latest_distance = None
        if was_predicted:
            self._failures = 0
            return False
        if previous_pass.number != number - 1 or not self._is_worth_measuring(number):
            return False
        distance = _distance(previous_pass.state, state)
        self._latest_distance = distance
        self._failures += 1
        if distance is None or distance not in (previous_distance, self.steps):
            return False
        self.steps = distance
        return True

    def _is_worth_measuring(self, number: int) -> bool:
        return self._failures < _MAX_FAILURES or number % _RETRY_INTERVAL < _PASSES_IN_A_RETRY
