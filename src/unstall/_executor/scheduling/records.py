"""The records that the scheduler keeps of each batch and task."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from unstall._rng.seeds import PassInfo, TieUse
from unstall._sampling.reader import BatchRequest
from unstall._transport.encoding import EncodedBatch
from unstall._transport.failure import Failure
from unstall._transport.messages import FirstDraws, LoadTask
from unstall._transport.worker_state import CopyState


class Part:
    """The samples that one `LoadSamples` task loads. The batches or the prefetch that need them keep it alive."""

    __slots__ = ("outcomes", "slot", "task_id", "tie_uses")

    def __init__(self, task_id: int, slot: Any) -> None:
        self.task_id = task_id
        self.slot = slot
        self.outcomes: list[EncodedBatch | Failure] | None = None  # one for each sample, once the task is answered
        self.tie_uses: dict[int, set[TieUse]] = {}  # by the sample's position in the part


# The part that loads a sample, and the sample's position in it. A plain tuple, since one is made for each sample.
SampleSource = tuple[Part, int]


class Uncollated(NamedTuple):
    """Loaded samples for the main process to collate, each with the slot that it lies in."""

    keys: Any
    samples: list[EncodedBatch]
    slots: list[Any]


# What has become of a batch. An Exception is the sampler's own, and None means that the batch is not finished.
Outcome = EncodedBatch | Uncollated | Failure | Exception | None
_NO_TIE_USES: frozenset[TieUse] = frozenset()


class Batch:
    """The progress of one batch. The scheduler owns it from when it is planned until it is delivered or dropped.

    A batch that must be loaded again gets a new record, so that late answers to the old tasks cannot reach it.
    """

    __slots__ = (
        "bad",
        "collation_start",
        "copy_state",
        "dropped",
        "first_draws",
        "missing_parts",
        "outcome",
        "pass_info",
        "request",
        "sent",
        "slot",
        "sources",
        "tie_uses",
        "uncollated",
    )

    def __init__(self, request: BatchRequest, pass_info: PassInfo) -> None:
        self.request = request
        self.pass_info = pass_info
        self.outcome: Outcome = request.error
        self.bad: Sequence[tuple[Any, Failure]] = ()  # the key and the error of each sample that was left out
        self.tie_uses = _NO_TIE_USES  # what its samples drew from generators that start alike
        self.first_draws: FirstDraws | None = None  # if set, it must be loaded again by workers that know these
        self.copy_state: CopyState | None = None  # of the worker that loaded it, just afterwards
        self.slot: Any = None
        self.sent = False  # it has had its turn to be sent to the workers, even if it needed no task
        self.dropped = False

        # For a batch whose samples are loaded apart:
        self.sources: list[SampleSource] = []  # one for each sample, until the collation begins
        self.missing_parts = 0
        self.collation_start = 0  # the offset in the slot from which the collation may write
        self.uncollated: Uncollated | None = None  # while a worker has a collation that the main process could do


class PendingTask(NamedTuple):
    """A task that has not been answered yet."""

    task: LoadTask
    batches: list[Batch]  # that wait for it
    part: Part | None  # only for `LoadSamples`
    slots: list[Any]  # held here, because what the task reads and writes may not be reused before it ends

    @property
    def pass_info(self) -> PassInfo:
        assert self.task.header is not None
        return self.task.header.pass_info


class SamplePrefetch(NamedTuple):
    """The samples of a later pass, which are loaded before its order is known."""

    pass_info: PassInfo
    batches: int  # how many they will make
    sources: dict[int, SampleSource]  # by dataset index, of the samples that no batch has taken yet
