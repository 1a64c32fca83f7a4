"""How far the global generator moves from one shuffle to the next.

A validation loader, or a step that draws a few numbers, mostly moves it equally far in every epoch. Then the next
order can be forecast after all.
"""

import numpy as np
import torch

_LONGEST = 1 << 16  # drawing so many takes a few tenths of a millisecond
_SHORT = 1 << 10  # tried first
_MARK = 3  # so many draws in a row identify a place
# After so many laps that each moved it differently, it is measured only now and then.
_PATIENCE = 4
_RETRY_LAPS = 16


def draw(generator: torch.Generator, count: int) -> torch.Tensor:
    """Move a generator by so many of its smallest steps."""
    return torch.empty(count, dtype=torch.int32, device="cpu").random_(generator=generator)


def _distance(start: torch.Tensor, end: torch.Tensor) -> int | None:
    generator = torch.Generator()
    mark = draw(generator.set_state(end), _MARK).numpy()
    for count in (_SHORT, _LONGEST):
        stream = draw(generator.set_state(start), count).numpy()
        for place in np.flatnonzero(stream == mark[0]).tolist():
            if np.array_equal(stream[place : place + _MARK], mark):
                return int(place)
    return None


class RngOffset:
    def __init__(self) -> None:
        self.steps: int | None = None  # the latest distance that was the same twice in a row
        self._pass_info: tuple[int, torch.Tensor] | None = None
        self._latest: int | None = None
        self._failures = 0

    def observe(self, number: int, state: torch.Tensor, was_forecast: bool) -> bool:
        """A lap has begun with the generator in this state. Returns whether `steps` led to it."""
        earlier, self._pass_info = self._pass_info, (number, state)
        if earlier is None or earlier[0] == number:
            return False
        before, self._latest = self._latest, None
        if was_forecast:
            self._failures = 0
        elif earlier[0] == number - 1 and (self._failures < _PATIENCE or number % _RETRY_LAPS < 2):
            self._latest = _distance(earlier[1], state)
            self._failures += 1
        if self._latest is None or self._latest not in (before, self.steps):
            return False
        self.steps = self._latest
        return True
