"""Where one copy of the dataset stands. These records are part of the loader's saved state, and so a stored format.

Every state of a dataset, an iterator or some random generators is held as the text of `typed_json`.
"""

from typing import Literal, NamedTuple


class StreamSnapshot(NamedTuple):
    """What a stream's own ``state_dict`` methods gave, in the middle of a pass."""

    batches: int  # that had been read
    dataset: str | None
    iterator: str | None
    generators: str | None = None  # those that had been drawn from in this pass
    # A digest of the stream's state one batch later. Only a stream that draws in its first batch has one.
    next_digest: int | None = None


class ReplayCheck(NamedTuple):
    """What one batch was like, so that a replay can give it the same draws, and tell whether it has the same items."""

    batch: int  # how many came before it
    digest: int | None  # of its first item and its last
    before: str | None  # the generators that reading it drew from, as they were beforehand
    after: str | None  # those that had been drawn from in this pass, once it was collated
    attributes: str | None = None  # see `WorkerState`; likewise


class WorkerState(NamedTuple):
    """Where one copy of the dataset stands, so that a new copy can go on from there."""

    # The random generators. For a stream in mid-pass they are those from the start of the pass, so that a shuffle made
    # there is made again.
    generators: str | None = None
    # An iterable dataset's own ``state_dict()``: from before the pass, or from its end once the stage is "spent".
    # Before version 3 it was from after the last batch.
    stream: str | None = None
    # Why a stream's state was not taken, in words for the user.
    problem: str | None = None
    # "going": the pass is under way. "spent": this copy has given its last item of the pass.
    # "earlier": the state is from a pass that is over. "unread", before version 3: it is from before the first pass.
    stage: Literal["going", "spent", "earlier", "unread"] = "going"

    # Since version 3, and only for a stream:
    batches: int | None = None  # that this copy has read in the pass
    errors: int = 0  # how many of those raised as they were read
    attributes: str | None = None  # plain ones that earlier passes have changed, from the same moment as `stream`
    snapshot: StreamSnapshot | None = None  # the latest
    checks: tuple[ReplayCheck, ...] = ()  # of the first batch, of the one after the snapshot, and recent ones
    # What a replay must collate. "never": ``collate_fn`` draws nothing. "late": it draws, so the batches after the
    # last check. "always": it draws from a generator that the stream draws from too.
    collates: Literal["never", "late", "always"] = "never"
    has_own_state: bool = False  # whether snapshots are being taken
    loss: str | None = None  # what the stream's state is known to leave out, in words for the user

    @property
    def batches_to_replay(self) -> int:
        return (self.batches or 0) - (0 if self.snapshot is None else self.snapshot.batches)

    def without_snapshot(self) -> "WorkerState":
        """This state, to be reached by a replay from the start of the pass."""
        return self._replace(snapshot=None, loss=None, problem=None)

    def carried_over(self) -> "WorkerState":
        """This state as the next pass is to see it, for a copy of the dataset that lives on into that pass.

        Only a stream knows whether it goes on from where an unfinished pass left it. So that position is kept if it is
        quick to reach, and the next pass begins by calling ``iter()`` there.
        """
        if self.stage in ("unread", "earlier"):
            return self
        if self.stage == "spent":
            return WorkerState(self.generators, self.stream, stage="earlier", attributes=self.attributes)
        if self.batches is None:
            return WorkerState(self.generators, stage="earlier")
        if self.snapshot is not None or self.batches <= 1:
            return self._replace(stage="earlier", problem=None)
        if not self.checks:
            return WorkerState(self.generators, stage="earlier", attributes=self.attributes)
        latest = self.checks[-1]
        return WorkerState(latest.after or self.generators, stage="earlier", attributes=latest.attributes)


class CopyState(NamedTuple):
    """The ``state_dict()`` of one worker's copy of a map-style dataset."""

    worker: int
    state: str | None
    is_stale: bool  # the worker has loaded more batches since
