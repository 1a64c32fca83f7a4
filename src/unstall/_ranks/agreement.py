"""Decides with the other ranks whether an epoch has one more step.

Each rank posts how many batches it is sure to have, counting those in its buffer, and whether that is all. A rank reads
the others' counts only when those that it last read do not settle the question. With full buffers it never waits.
"""

import contextlib
from typing import Literal, NamedTuple

from unstall._ranks.channel import Channel, SilentRankError

_PURPOSE = "say whether it has another batch"
_CLOSING_SECONDS = 50.0


class BatchCount(NamedTuple):
    """What one rank has posted. It counts from where the epoch began, or was resumed."""

    batches: int
    is_all: bool
    is_resumed: bool


def undecided_by(counts: dict[int, BatchCount | None], step: int, rule: Literal["stop", "repeat"]) -> list[int]:
    """Return the ranks that must say more before it is known whether the epoch has this step, counted from 0."""
    posted = {rank: count for rank, count in counts.items() if count is not None}
    if len(posted) < len(counts):
        return [rank for rank in counts if rank not in posted]
    has_step = [count.batches > step for count in posted.values()]
    lacks_step = [count.is_all and count.batches <= step for count in posted.values()]
    if any(lacks_step if rule == "stop" else has_step):
        return []
    return [rank for rank, count in posted.items() if count.batches <= step and not count.is_all]


class Agreement:
    """One epoch's counts, as this rank knows them. That epoch owns it, from its first ``next()``."""

    def __init__(self, channel: Channel, rule: Literal["stop", "repeat"], timeout: float, is_resumed: bool) -> None:
        """A `timeout` of 0 stands for the process group's."""
        self._channel = channel
        self._rule = rule
        self._timeout = timeout or channel.default_timeout
        self._is_resumed = is_resumed
        self._topic = channel.new_topic("epoch")
        self._counts: dict[int, BatchCount | None] = dict.fromkeys(range(channel.size))
        self._posted: BatchCount | None = None
        self._sure_steps = 0  # that the epoch is known to have

    def has_step(self, step: int, batches: int, is_all: bool) -> bool:
        """Return whether every rank takes this step. This rank has `batches`, which is over `step` unless it is all.

        Raises:
            RuntimeError: A rank has ended or does not answer, or has no data to repeat.
        """
        posted = self._posted
        # A rank's posts stay half a buffer ahead of its steps.
        if posted is None or posted.is_all != is_all or posted.batches <= (step + batches) // 2:
            self._post(BatchCount(batches, is_all, self._is_resumed))
        if step < self._sure_steps:
            return True
        self._counts[self._channel.rank] = BatchCount(batches, is_all, self._is_resumed)
        if undecided_by(self._counts, step, self._rule):
            self._channel.wait(lambda: self._read_counts(step), self._timeout, _PURPOSE)
        counts = {rank: count for rank, count in self._counts.items() if count is not None}
        choose = min if self._rule == "stop" else max
        sure_steps = choose(count.batches for count in counts.values())
        empty = [rank for rank, count in counts.items() if count == BatchCount(0, is_all=True, is_resumed=False)]
        if sure_steps and empty:
            raise RuntimeError(
                f"{self._channel.name_of(empty)} had no batch at all, so uneven='repeat' has nothing to repeat there. "
                "Give every rank some data, as unstall.shard does."
            )
        self._sure_steps = sure_steps
        return step < sure_steps

    @property
    def is_any_resumed(self) -> bool:
        return any(count is not None and count.is_resumed for count in self._counts.values())

    def ranks_without_data(self) -> str | None:
        """Name the ranks that had no batch at all, if others had some."""
        counts = {rank: count for rank, count in self._counts.items() if count is not None}
        empty = [rank for rank, count in counts.items() if not count.batches]
        return self._channel.name_of(empty) if 0 < len(empty) < len(counts) else None

    def close(self) -> None:
        """Note that this rank has seen the end. Rank 0 may hold the store and be about to exit, so it waits for all."""
        channel = self._channel
        topic = f"{self._topic}/closed"
        others = set(range(channel.size)) - {channel.rank}

        def find_silent() -> list[int]:
            others.difference_update(channel.have_posted(topic, sorted(others)))
            return sorted(others)

        with contextlib.suppress(SilentRankError):  # this rank's epoch is complete all the same
            if channel.may_hold_store:
                channel.wait(find_silent, min(self._timeout, _CLOSING_SECONDS), "end its epoch")
            else:
                channel.post(topic, "")

    def _post(self, count: BatchCount) -> None:
        if count != self._posted:
            self._channel.connect(self._timeout, _PURPOSE)
            self._channel.post(self._topic, " ".join(str(int(field)) for field in count))
            self._posted = count

    def _read_counts(self, step: int) -> list[int]:
        """Read what the others have posted, and return the ranks that must say more."""
        channel = self._channel
        counts = self._counts
        unheard = [rank for rank, count in counts.items() if count is None]
        ranks = channel.have_posted(self._topic, unheard) if unheard else []
        ranks += [rank for rank, count in counts.items() if count and not count.is_all and rank != channel.rank]
        for rank, value in zip(ranks, channel.read(self._topic, ranks), strict=True):
            batches, is_all, is_resumed = map(int, value.split())
            counts[rank] = BatchCount(batches, bool(is_all), bool(is_resumed))
        return undecided_by(counts, step, self._rule)
