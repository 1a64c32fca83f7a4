"""What the schedule keeps of each batch and task."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from unstall._rng.seeds import PassInfo, TieUse
from unstall._sampling.reader import BatchRequest
from unstall._transport.encoding import EncodedBatch
from unstall._transport.failure import Failure
from unstall._transport.messages import Collate, LoadBatches, LoadSamples


class Part:
    """Samples that one task loads."""

    __slots__ = ("outcomes", "slot", "task", "tie_uses")

    def __init__(self, task: int, slot: Any) -> None:
        self.task, self.slot = task, slot
        self.outcomes: list[EncodedBatch | Failure] | None = None
        self.tie_uses: dict[int, set[TieUse]] = {}  # by the sample's place


class Uncollated(NamedTuple):
    """Samples for the trainer to collate, each with the slot that it lies in."""

    keys: Any
    samples: list[EncodedBatch]
    slots: list[Any]


Outcome = EncodedBatch | Uncollated | Failure | Exception | None
_NO_USES: frozenset[TieUse] = frozenset()


class Batch:
    __slots__ = (
        "bad",
        "dropped",
        "missing",
        "outcome",
        "pass_info",
        "pieces",
        "request",
        "sent",
        "slot",
        "start",
        "tie_uses",
        "uncollated",
    )

    def __init__(self, request: BatchRequest, pass_info: PassInfo) -> None:
        self.request, self.pass_info = request, pass_info
        self.outcome: Outcome = request.error
        self.uncollated: Uncollated | None = None  # while a worker is asked to collate
        self.bad: Sequence[tuple[Any, Failure]] = ()
        self.slot: Any = None
        self.start = 0  # where in the slot collation may write
        self.pieces: list[tuple[Part, int]] = []  # for each sample, its part and its place there
        self.missing = 0
        self.tie_uses: frozenset[TieUse] = _NO_USES
        self.sent = self.dropped = False


class PendingTask(NamedTuple):
    """A task that has no reply yet."""

    task: LoadBatches | LoadSamples | Collate
    batches: list[Batch]
    part: Part | None
    slots: list[Any]  # what the task reads and writes may not be reused before it ends

    @property
    def pass_info(self) -> PassInfo:
        assert self.task.header is not None
        return self.task.header.pass_info


class Area(NamedTuple):
    """Where in a slot the parts write their samples."""

    slot: Any
    columns: tuple[tuple[int, int], ...]
    start: int
    room: int  # for each sample, beside its rows


class SamplePrefetch(NamedTuple):
    """Samples of a lap whose order is not known yet."""

    pass_info: PassInfo
    batches: int
    pieces: dict[int, tuple[Part, int]]
