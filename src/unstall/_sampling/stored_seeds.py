"""What the seeds of the dataset's stored generators depend on, beside the lap and the sample."""

import operator
import warnings
from collections.abc import Iterable, Sequence

from unstall._rng.seeds import Groups, TieUse, group_at

Digests = tuple[int, ...]  # of the generators' states in the trainer, in the order in which a survey finds them

_RELOADS_BEFORE_WARNING = 16


class StoredSeeds:
    """One for each loader. `own_seeds` and `groups` are part of its saved state.

    A generator's own seed is the digest of its state when the loader first sees it. Later states do not count, as a
    rule: the trainer may look at samples between epochs, and a resumed run would not have those states.
    """

    def __init__(self) -> None:
        self.own_seeds: Digests = ()
        self.groups: Groups = ()
        self._first: Digests | None = None  # in this run, since `own_seeds` were set
        self._latest: Digests = ()
        self._generators: Sequence[object] = ()
        self._reloads = 0

    def restore(self, own_seeds: Digests, groups: Groups) -> None:
        self.own_seeds = own_seeds
        self.groups = groups
        self._first = None
        self._generators = ()

    def for_workers(self, digests: Digests, generators: Sequence[object]) -> dict[int, int]:
        """The own seed for each digest."""
        if not all(map(operator.is_, generators, self._generators)):  # new ones may be used in another way
            self.groups = ()
        self._latest = digests
        self._generators = generators
        if self._first is None:
            self._first = digests
        if not self._fits(digests):
            self._take_anew()
        return dict(zip(digests, self.own_seeds, strict=True))

    def _fits(self, digests: Digests) -> bool:
        """Generators that are alike now must have one own seed."""
        if len(digests) != len(self.own_seeds):
            return False
        return len(set(zip(digests, self.own_seeds, strict=True))) == len(set(digests))

    def _take_anew(self) -> None:
        self.own_seeds = self._first = self._latest
        self.groups = ()

    def begin(self, is_repeat: bool) -> bool:
        """Returns True if the own seeds have changed. A lap repeats an earlier one's draws only from equal states."""
        if not is_repeat or self._first in (None, self._latest):
            return False
        self._take_anew()
        return True

    def is_stale(self, uses: Iterable[TieUse]) -> bool:
        """Whether a result depends on a tie that has ended."""
        return any(len({group_at(self.groups, position) for position in members}) > 1 for members, _ in uses)

    def untie(self, uses: Iterable[TieUse]) -> None:
        """Generators stay tied only if every call has drawn equally from them."""
        for part in sorted(part for _, parts in uses for part in parts):
            groups = [group_at(self.groups, position) for position in range(max(len(self.groups), max(part) + 1))]
            unused = max(groups) + 1
            numbers: dict[int, int] = {}
            for position in part:
                groups[position] = numbers.setdefault(groups[position], unused + len(numbers))
            self.groups = tuple(groups)

    def count_reload(self) -> None:
        """Call it when untying has made batches load again. With many tied generators, that goes on for long."""
        self._reloads += 1
        if self._reloads == _RELOADS_BEFORE_WARNING:
            warnings.warn(
                "Loading is slow for now, because many of the dataset's generators have one seed. A batch is loaded "
                "again whenever it shows that some of them are not a pair. To avoid this, give them different seeds, "
                "such as one for each part of a ConcatDataset.",
                stacklevel=2,
            )
