"""The seed of each sample and each collation, made from that of its lap. A lap is one pass over the sampler."""

from typing import Any, NamedTuple

import xxhash

_MASK = (1 << 64) - 1

# A number for each stored generator, by its position in a worker's survey. Any that are missing at the end are 0.
# Generators that start alike are tied while their numbers are equal.
Groups = tuple[int, ...]
Positions = tuple[int, ...]
# What a call did with one group: the members whose tie its result depends on; and, unless the whole group stayed in
# step, those that it drew from, in one part for each state that they ended in.
TieUse = tuple[Positions, tuple[Positions, ...]]


def mix(*values: Any) -> int:
    """64 bits that depend on every value."""
    return xxhash.xxh3_64_intdigest(repr(values).encode(errors="backslashreplace"))


def group_at(groups: Groups, position: int) -> int:
    return groups[position] if position < len(groups) else 0


class PassInfo(NamedTuple):
    """All that a worker must know of a lap to seed its part of it."""

    number: int
    seed: int
    by_index: bool  # seeds follow the dataset index, not the place in the lap
    worker_seed: int  # get_worker_info().seed, less the worker's id


class SeedSeries:
    """The seeds of one generator in one lap.

    torch and NumPy keep only 32 bits of a seed. An odd step makes those distinct for 2**32 places,
    where hashing each place would give some samples of a large dataset the same draws.
    """

    def __init__(self, pass_seed: int, generator: object, purpose: str) -> None:
        self._step = mix(pass_seed, generator, purpose, "step") | 1
        self._start = mix(pass_seed, generator, purpose)

    def at(self, place: int) -> int:
        return (self._start + self._step * place) & _MASK
