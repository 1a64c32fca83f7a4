"""What the seeds of the dataset's stored generators depend on, beside the pass and the sample.

This is the main process's side. The workers' side, and the reason for ties, is in `_worker.seeding.ties`.
"""

import operator
import warnings
from collections.abc import Iterable, Sequence

from unstall._rng.seeds import Groups, Positions, TieUse, group_at

Digests = tuple[int, ...]  # of the generators' states in the main process, in the order in which a fingerprint has them

_RELOADS_BEFORE_WARNING = 16


class StoredSeeds:
    """The own seed of each stored generator, and which of them are tied. A loader's `PassHistory` has one for its life.

    A generator's *own seed* is the digest of its state when the loader first sees it. Later states do not count, as a
    rule: the main process may look at samples between epochs, and a resumed run would not have those states.

    `own_seeds` and `groups` are part of the saved state.
    """

    def __init__(self) -> None:
        self.own_seeds: Digests = ()
        self.groups: Groups = ()
        self._first_digests: Digests | None = None  # in this run, since `own_seeds` were set
        self._latest_digests: Digests = ()
        self._generators: Sequence[object] = ()  # that those were taken from
        self._reloads = 0

    def restore(self, own_seeds: Digests, groups: Groups) -> None:
        """Take over saved values. They apply to whichever generators the next workers start with."""
        self.own_seeds = own_seeds
        self.groups = groups
        self._first_digests = None
        self._generators = ()

    def for_workers(self, digests: Digests, generators: Sequence[object]) -> dict[int, int]:
        """Note the generators that new workers start with, and return the own seed for each digest."""
        are_same_objects = all(map(operator.is_, generators, self._generators))
        if not are_same_objects:  # new ones may be used in another way
            self.groups = ()
        self._latest_digests = digests
        self._generators = generators
        if self._first_digests is None:
            self._first_digests = digests
        if not self._own_seeds_fit(digests):
            self._reset_own_seeds()
        return dict(zip(digests, self.own_seeds, strict=True))

    def _own_seeds_fit(self, digests: Digests) -> bool:
        """Each generator needs an own seed, and those that are in the same state now must have the same one."""
        if len(digests) != len(self.own_seeds):
            return False
        distinct_pairs = set(zip(digests, self.own_seeds, strict=True))
        return len(distinct_pairs) == len(set(digests))

    def _reset_own_seeds(self) -> None:
        self.own_seeds = self._latest_digests
        self._first_digests = self._latest_digests
        self.groups = ()

    def begin(self, is_repeat: bool) -> bool:
        """Begin a pass, and return True if that has changed the own seeds, so that the workers are out of date.

        A pass that repeats an earlier one repeats the stored generators' draws only if they are in the same states.
        """
        have_moved = self._first_digests is not None and self._first_digests != self._latest_digests
        if not is_repeat or not have_moved:
            return False
        self._reset_own_seeds()
        return True

    def is_stale(self, uses: Iterable[TieUse]) -> bool:
        """Return whether a result with these uses depends on a tie that has since ended."""
        for members, _ in uses:
            group_numbers = {group_at(self.groups, position) for position in members}
            if len(group_numbers) > 1:
                return True
        return False

    def untie(self, uses: Iterable[TieUse]) -> None:
        """Separate the generators that these calls drew from unequally. The others stay tied."""
        all_parts: list[Positions] = []
        for _, parts in uses:
            all_parts += parts
        for part in sorted(all_parts):
            self.groups = _split_off(self.groups, part)

    def count_reload(self) -> None:
        """Note that untying has made batches load again. With many tied generators that goes on for long, and warns."""
        self._reloads += 1
        if self._reloads == _RELOADS_BEFORE_WARNING:
            warnings.warn(
                "Loading is slow for now, because many of the dataset's generators have one seed. A batch is loaded "
                "again whenever it shows that some of them are not a pair. To avoid this, give them different seeds, "
                "such as one for each part of a ConcatDataset.",
                stacklevel=2,
            )


def _split_off(groups: Groups, part: Positions) -> Groups:
    """Move the generators in `part` to new groups. Two of them share a new group if they shared an old one."""
    length = max(len(groups), max(part) + 1)
    numbers = [group_at(groups, position) for position in range(length)]
    first_unused = max(numbers) + 1
    new_numbers: dict[int, int] = {}  # by the old number
    for position in part:
        numbers[position] = new_numbers.setdefault(numbers[position], first_unused + len(new_numbers))
    return tuple(numbers)
