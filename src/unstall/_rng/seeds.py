"""Makes the seed of each sample and each collation from the seed of its pass over the sampler.

Everything that goes into a seed is a stored format: a seeded run must give the same draws in every version, and a
saved state must resume with the draws that it would have had. That covers `mix` itself, the values that each caller
passes to it, their order and their types, and words such as "step", "sample" and "spare".
``tests/behaviour/test_released.py`` holds golden values.
"""

from typing import Any, NamedTuple

import numpy as np
import xxhash

_LOW_64_BITS = (1 << 64) - 1

# A stored generator is one that the dataset or ``collate_fn`` holds. Its position is its index in the list of them
# that a worker's fingerprint has.
Positions = tuple[int, ...]
# A group number for each stored generator, by position. Any that are missing at the end are 0.
# Generators that start in the same state are tied, and so get the same seeds, while their numbers are equal.
Groups = tuple[int, ...]
# What one call of the user's code did with one group of tied generators, as `(members, parts)`.
# - `members` are those whose tie the call's result depends on.
# - `parts` is empty if the whole group stayed in step. Otherwise it has the members that the call drew from, in one
#   part for each state that they ended in.
# It is a plain tuple because workers send these with their results, and named tuples are slow to pickle.
TieUse = tuple[Positions, tuple[Positions, ...]]


def mix(*values: Any) -> int:
    """Hash the values to 64 bits.

    It hashes their ``repr``, so a list or a named tuple in place of a plain tuple gives another result.
    """
    return xxhash.xxh3_64_intdigest(repr(values).encode(errors="backslashreplace"))


def as_base_seed(bits: int) -> int:
    """Shorten a result of `mix`, so that it still fits a signed 64-bit integer once a worker's id is added."""
    return bits >> 2


def group_at(groups: Groups, position: int) -> int:
    """Return the group number of the stored generator at a position."""
    return groups[position] if position < len(groups) else 0


class PassInfo(NamedTuple):
    """All that a worker must know of a pass to seed its part of it. It travels in the header of each task."""

    number: int
    seed: int
    by_index: bool  # a sample's seed follows its dataset index, not its position in the pass
    worker_seed: int  # get_worker_info().seed, less the worker's id


class SeedSeries:
    """The seeds of one generator, for one purpose, in one pass. A worker keeps it until the pass changes.

    torch and NumPy keep only 32 bits of a seed. An odd step makes those distinct for 2**32 positions,
    where hashing each position would give some samples of a large dataset the same draws.
    """

    def __init__(self, pass_seed: int, generator_name: object, purpose: str) -> None:
        self._step = mix(pass_seed, generator_name, purpose, "step") | 1
        self._start = mix(pass_seed, generator_name, purpose)

    def at(self, position: int) -> int:
        """Return the 64-bit seed for the call at this position."""
        return (self._start + self._step * position) & _LOW_64_BITS

    def at_each(self, positions: Any) -> Any:
        """Like `at`, for an array of positions."""
        return positions.astype(np.uint64) * np.uint64(self._step) + np.uint64(self._start)
