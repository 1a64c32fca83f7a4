"""Stored generators that start in the same state, and whether they stay in step.

Users pair such generators to augment an image and its mask alike, so at first they are tied: they get the same seeds.
Two transforms may also merely have been built with one seed. In torch those drift apart once a sample draws more from
one than from the other. So a worker reports what each call did with them, and the main process unties them.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from unstall._rng.seeds import Groups, Positions, TieUse, group_at
from unstall._worker.seeding.seeded_generator import SeededGenerator


class StoredGenerator(NamedTuple):
    """A generator that the dataset or ``collate_fn`` holds, as the worker found it when it started."""

    seeded: SeededGenerator
    own_seed: int  # see `StoredSeeds`
    digest: int  # of its state


class Ties:
    """Knows which stored generators are tied, and names them so that tied ones get equal seeds.

    It belongs to a worker's seeder, and lives as long as the worker. A name is the plain tuple ``(own seed, number)``,
    where the number tells apart the groups that have one own seed. Names go into seeds, so they are a stored format.

    Groups that are seeded on first use are numbered in each call, in the order of use. Untying then changes nothing
    for a call that used one member alone, as when each part of a ``ConcatDataset`` has a generator with one seed.
    """

    def __init__(self, stored: list[StoredGenerator], lazy: Container[SeededGenerator]) -> None:
        """`lazy` has the generators that are seeded on first use."""
        self._stored = stored
        self._position_of = {entry.seeded: position for position, entry in enumerate(stored)}
        # The own seeds of the generators that are seeded before each call. Their groups keep fixed numbers.
        self._eager_seeds = {entry.own_seed for entry in stored if entry.seeded not in lazy}
        self._group_of: dict[SeededGenerator, Positions] = {}
        # For each own seed, the number that each group has in this call, by the group's first position.
        self._numbers_in_call: dict[int, dict[int, int]] = {}
        self.regroup(())

    def regroup(self, groups: Groups) -> None:
        """Take over the group numbers that the main process has decided on, and rename every generator to match."""
        members = defaultdict(list)
        for position, entry in enumerate(self._stored):
            members[entry.own_seed, entry.digest, group_at(groups, position)].append(position)
        first_positions: dict[int, int] = {}  # by own seed
        for (own_seed, _, _), positions in members.items():
            first_position = first_positions.setdefault(own_seed, positions[0])
            number = positions[0] - first_position
            group = tuple(positions)
            for position in group:
                seeded = self._stored[position].seeded
                seeded.name = (own_seed, number)
                self._group_of[seeded] = group

    def is_tied(self, seeded: SeededGenerator) -> bool:
        return len(self._group_of.get(seeded, ())) > 1

    def begin_call(self) -> None:
        """Forget the order in which the previous call used the groups."""
        self._numbers_in_call.clear()

    def note_use(self, seeded: SeededGenerator) -> None:
        """Name a generator that this call is about to use for the first time. Call this before seeding it."""
        first_position = self._group_of[seeded][0]
        own_seed = self._stored[first_position].own_seed
        if own_seed not in self._eager_seeds:
            numbers = self._numbers_in_call.setdefault(own_seed, {})
            number = numbers.setdefault(first_position, len(numbers))
            seeded.name = (own_seed, number)

    def uses_in_call(
        self, seeded_in_call: Iterable[SeededGenerator], seed_again: Callable[[SeededGenerator], None]
    ) -> list[TieUse]:
        """Return what the call that has just ended did with each group of tied generators. This draws from them.

        `seed_again` must give a generator the seed that it had for that call.
        """
        # Members whose next draws are equal have ended in the same state.
        next_draws_by_group: dict[Positions, dict[int, object]] = defaultdict(dict)
        for seeded in filter(self.is_tied, seeded_in_call):
            group = self._group_of[seeded]
            next_draws_by_group[group][self._position_of[seeded]] = seeded.draw()

        uses: list[TieUse] = []
        for group, next_draws in next_draws_by_group.items():
            has_fixed_number = self._stored[group[0]].own_seed in self._eager_seeds
            members = group if has_fixed_number else tuple(sorted(next_draws))
            is_in_step = len(next_draws) == len(group) and len(set(next_draws.values())) == 1
            if is_in_step:
                uses.append((members, ()))
            else:
                uses.append((members, self._parts_by_final_state(next_draws, seed_again)))
        return uses

    def _parts_by_final_state(
        self, next_draws: dict[int, object], seed_again: Callable[[SeededGenerator], None]
    ) -> tuple[Positions, ...]:
        """Divide the members that the call drew from by the state that they ended in."""
        any_member = self._stored[next(iter(next_draws))].seeded
        seed_again(any_member)
        draw_if_unused = any_member.draw()
        parts = defaultdict(list)
        for position in sorted(next_draws):
            if next_draws[position] != draw_if_unused:
                parts[next_draws[position]].append(position)
        return tuple(map(tuple, parts.values()))
