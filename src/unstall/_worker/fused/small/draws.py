"""The numbers that each sample of a batch would draw from torch's global generator.

``torch.rand(1)`` and a small ``torch.randint`` each use one 32-bit word of it. A *limit* says which is meant: the
number of integers to choose from, or `FRACTION`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from unstall._worker.fused.extensions import kernels

FRACTION = 0
MAX_DRAWS = 64  # for each sample

_FRACTION_BITS = 24


class Draws(Protocol):
    """The draws of one batch. Whoever has the batch made owns it, for that batch."""

    def take(self, samples: int, limits: Sequence[int]) -> list[Any]:
        """Return an array for each limit, with what each sample draws at that point."""

    def rewind(self) -> None:
        """Undo all draws since this object was made, by it or by the dataset."""


class SeededDraws:
    """For samples that each have their own seed."""

    def __init__(self, seeds: Callable[[], Any]) -> None:
        """`seeds` returns an array with that of each sample."""
        self._seeds = seeds

    def take(self, samples: int, limits: Sequence[int]) -> list[Any]:
        seeds = self._seeds().astype(np.uint32)  # torch uses only these bits
        words = np.frombuffer(kernels.first_words(seeds.tobytes(), len(limits)), np.uint32).reshape(samples, -1)
        return [_from_words(column, limit) for column, limit in zip(words.T, limits, strict=True)]

    def rewind(self) -> None:
        pass


def _from_words(words: Any, limit: int) -> Any:
    if limit == FRACTION:
        return (words % (1 << _FRACTION_BITS)).astype(np.float32) / np.float32(1 << _FRACTION_BITS)
    return (words % limit).astype(np.int32)


class StreamDraws:
    """For torch's mode, in which each sample goes on from where the one before has left the generator."""

    def __init__(self) -> None:
        self._start = torch.get_rng_state()

    def take(self, samples: int, limits: Sequence[int]) -> list[Any]:
        # torch does not give out the words themselves. So all of them are drawn once for each limit.
        shape = (samples, len(limits))
        by_limit = {}
        for limit in set(limits):
            self.rewind()
            drawn = torch.rand(shape) if limit == FRACTION else torch.randint(0, limit, shape)
            by_limit[limit] = drawn.numpy()
        return [by_limit[limit][:, position] for position, limit in enumerate(limits)]

    def rewind(self) -> None:
        torch.set_rng_state(self._start)
