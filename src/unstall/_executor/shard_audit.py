"""Checks that all who deal out one stream with `shard` see it in the same order, as each item must go to one."""

from unstall._config.settings import Settings
from unstall._errors import warn_user
from unstall._ranks.store import first_posted
from unstall._transport.messages import SourceDigest


class ShardAudit:
    """Compares the digests of one pass. Its executor owns it."""

    def __init__(self, settings: Settings, pass_number: int) -> None:
        self._settings = settings
        self._pass_number = pass_number
        self._expected: dict[str, int] = {}  # by the name of the shard
        self._has_warned = False

    def add(self, source: SourceDigest) -> None:
        """Compare one reader's digest with that of the first, on any rank. It never waits for another rank."""
        if source.name not in self._expected:
            self._expected[source.name] = source.digest
            if source.spans_ranks:
                key = f"shard/{source.name}/{self._pass_number}"
                self._expected[source.name] = int(first_posted(self._settings.process_group, key, str(source.digest)))
        if source.digest != self._expected[source.name] and not self._has_warned:
            self._has_warned = True
            warn_user(
                "The stream that unstall.shard deals out does not begin alike in all workers and ranks. Unless it "
                "differs only in random augmentations, some items now repeat and others are missed. Give its shuffles "
                "a seed, do not split it by rank yourself, and move its augmentations to transform=."
            )
