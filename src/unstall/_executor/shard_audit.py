"""Checks that all who deal out one stream with `shard` see it in the same order, as each item must go to one."""

import itertools
import weakref

from unstall._config.settings import Settings
from unstall._errors import DataWarning, warn_user
from unstall._ranks.store import first_posted, is_posted
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.stored_seeds import StoredSeeds
from unstall._transport.messages import SourceDigest

# By this batch every rank has begun the pass, if they train in step. Trainers read one batch ahead.
_BATCHES_UNTIL_IN_STEP = 3
_POSITION_TO_REMEMBER = 4

_numbers = itertools.count()
# Each loader has one `StoredSeeds`, which stands for it here.
_loader_numbers: "weakref.WeakKeyDictionary[StoredSeeds, int]" = weakref.WeakKeyDictionary()
_first_base_seeds: dict[tuple[str, int], int] = {}  # by the name of a shard and the digest of an early item


class ShardAudit:
    """Compares the digests of one pass. Its executor owns it. It never waits for another rank."""

    def __init__(self, settings: Settings, cursor: SamplerCursor) -> None:
        self.shuffled_shard: str | None = None  # the name of one whose order follows from the number of the pass
        self._settings = settings
        self._pass_number = cursor.common_number
        self._is_first_pass = cursor.number == 0 and cursor.resumed is None
        self._base_seed = cursor.base_seed
        self._loader = cursor.stored_seeds
        self._expected: dict[tuple[str, int], int] = {}  # by the name of the shard and the position
        self._warnings: set[str] = set()

    def add(self, source: SourceDigest) -> None:
        """Compare one reader's digest with that of the first reader that reached its position, on any rank."""
        place = source.name, source.position
        if place not in self._expected:
            self._expected[place] = source.digest
            if source.spans_ranks:
                key = self._key(self._pass_number, *place)
                self._expected[place] = int(first_posted(self._settings.process_group, key, str(source.digest)))
        if source.digest != self._expected[place]:
            self._warn(
                "The stream that unstall.shard deals out is not alike in all workers and ranks. Unless it differs only "
                "in random augmentations, some items now repeat and others are missed. Give its shuffles a seed, do "
                "not split it by rank yourself, and move its augmentations to transform=."
            )
        if source.spans_ranks and source.has_drawn:
            self.shuffled_shard = source.name
            if source.position == _POSITION_TO_REMEMBER and self._is_first_pass:
                self._check_against_earlier_loaders(source)

    def _check_against_earlier_loaders(self, source: SourceDigest) -> None:
        """Ranks share no seed, so a new loader's first shuffle is that of every other, which users do not expect."""
        if _first_base_seeds.setdefault((source.name, source.digest), self._base_seed) != self._base_seed:
            self._warn(
                "This loader's unstall.shard has the same shuffle as an earlier loader's. On several ranks it follows "
                "from the epoch, not from the seeds. Keep one loader for all epochs, or call set_epoch on the shard."
            )

    def on_delivery(self, delivered: int) -> None:
        """See whether another rank is a whole pass ahead. Call it after each batch, if there is a `shuffled_shard`."""
        assert self.shuffled_shard is not None
        if delivered != _BATCHES_UNTIL_IN_STEP:
            return
        if is_posted(self._settings.process_group, self._key(self._pass_number + 1, self.shuffled_shard, 0)):
            self._warn(
                "Another rank has begun more passes over this loader than this one, and unstall.shard shuffles each "
                "pass anew. If the ranks train in step, some items now repeat and others are missed. Iterate on all "
                "ranks alike, also to look at a first batch."
            )

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            warn_user(text, DataWarning)

    def _key(self, pass_number: int, name: str, position: int) -> str:
        """Ranks that run the same program give a loader the same number."""
        if self._loader not in _loader_numbers:
            _loader_numbers[self._loader] = next(_numbers)
        return f"shard/{_loader_numbers[self._loader]}/{name}/{pass_number}/{position}"
