"""Stored generators that start in the same state, and whether they stay in step.

Users pair such generators to augment an image and its mask alike, so at first they are tied: they get the same seeds.
Two transforms may also merely have been built with one seed. In torch those drift apart once a sample draws more from
one than from the other. A worker reports what each call did with them, and the trainer unties them.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from unstall._rng.seeds import Groups, Positions, TieUse, group_at
from unstall._worker.seeding.sources import SeededGenerator


class Stored(NamedTuple):
    source: SeededGenerator
    own_seed: int
    digest: int  # of its state when the worker started


class Ties:
    """Belongs to a worker's seeder. It names each source by its own seed and a number for its group.

    Groups that are seeded on first use are numbered in each call, in the order of use. Untying then changes nothing
    for a call that used one member alone, as when each part of a ``ConcatDataset`` has a generator with one seed.
    """

    def __init__(self, stored: list[Stored], lazy: Container[SeededGenerator]) -> None:
        self._stored = stored
        self._positions = {one.source: position for position, one in enumerate(stored)}
        self._eager_seeds = {one.own_seed for one in stored if one.source not in lazy}
        self._group_of: dict[SeededGenerator, Positions] = {}
        self._used: dict[int, dict[int, int]] = {}  # in this call, for each own seed: the number of each group's first
        self.regroup(())

    def regroup(self, groups: Groups) -> None:
        members = defaultdict(list)
        for position, one in enumerate(self._stored):
            members[one.own_seed, one.digest, group_at(groups, position)].append(position)
        firsts: dict[int, int] = {}
        for (own_seed, _, _), positions in members.items():
            number = positions[0] - firsts.setdefault(own_seed, positions[0])
            group = tuple(positions)
            for position in group:
                source = self._stored[position].source
                source.name = own_seed, number
                self._group_of[source] = group

    def is_tied(self, source: SeededGenerator) -> bool:
        return len(self._group_of.get(source, ())) > 1

    def begin_call(self) -> None:
        self._used.clear()

    def note_use(self, source: SeededGenerator) -> None:
        """The call is about to use a source for the first time."""
        group = self._group_of[source]
        own_seed = self._stored[group[0]].own_seed
        if own_seed not in self._eager_seeds:
            numbers = self._used.setdefault(own_seed, {})
            source.name = own_seed, numbers.setdefault(group[0], len(numbers))

    def judge(self, seeded: Iterable[SeededGenerator], seed_again: Callable[[SeededGenerator], None]) -> list[TieUse]:
        """What the call that has just ended did with tied generators. It draws from them."""
        next_draws: dict[Positions, dict[int, object]] = defaultdict(dict)
        for source in filter(self.is_tied, seeded):
            next_draws[self._group_of[source]][self._positions[source]] = source.draw()
        uses = []
        for group, draws in next_draws.items():
            is_in_step = len(draws) == len(group) and len(set(draws.values())) == 1
            members = group if self._stored[group[0]].own_seed in self._eager_seeds else tuple(sorted(draws))
            uses.append((members, () if is_in_step else self._parts(draws, seed_again)))
        return uses

    def _parts(
        self, next_draws: dict[int, object], seed_again: Callable[[SeededGenerator], None]
    ) -> tuple[Positions, ...]:
        any_one = self._stored[next(iter(next_draws))].source
        seed_again(any_one)
        first_draw = any_one.draw()
        parts = defaultdict(list)
        for position in sorted(next_draws):
            if next_draws[position] != first_draw:
                parts[next_draws[position]].append(position)
        return tuple(map(tuple, parts.values()))
