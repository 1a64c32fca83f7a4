"""What the trainer and its workers tell each other."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from unstall._config.settings import OnError
from unstall._rng.seeds import Groups, PassInfo, TieUse
from unstall._transport.encoding import EncodedBatch
from unstall._transport.failure import Failure
from unstall._transport.memory import Block


class UserObjects(NamedTuple):
    """The user's objects, which a worker inherits or unpickles."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None


class WorkerState(NamedTuple):
    # A stream's generators are those of its start, so that a shuffle made there is made again.
    generators: str | None = None  # None if they are as in the last bookmark
    stream: str | None = None
    problem: str | None = None  # why a stream has no state
    # "earlier": it is from a pass that has ended. "unread": from before the first pass.
    stage: Literal["going", "spent", "earlier", "unread"] = "going"

    def after(self, last: "WorkerState | None") -> "WorkerState":
        return self._replace(generators=last.generators) if self.generators is None and last is not None else self

    def carried_over(self) -> "WorkerState":
        """For a copy of the dataset that lives on into the next pass."""
        if self.stage == "unread":
            return self
        return self._replace(stage="earlier", stream=None if self.stage == "going" else self.stream, problem=None)


class WorkerConfig(NamedTuple):
    """How one set of workers is to behave."""

    workers: int
    most_workers: int  # that there may come to be
    threads: int
    on_error: OnError
    iterable: bool
    batched: bool
    batch_size: int | None
    drop_last: bool
    shared: bool  # each sample gets its own seed
    verify: bool  # refuse a new lap once the worker's copy of the dataset has changed
    keeps_state: bool  # ... but then refuse only laps that have not begun, whose loading may be in vain
    inspection_budget: float
    spare_bytes: int  # how much freed memory each may keep
    rank: int
    ranks: int
    status: Block | None = None
    base_seed: int = 0
    pipe_seed: int | None = None
    worker_states: tuple[WorkerState | None, ...] = ()  # where each worker is to go on
    own_seeds: dict[int, int] | None = None  # of the stored generators, by the digests of their states


class TaskHeader(NamedTuple):
    pass_info: PassInfo
    attempt: int  # differs whenever a sample may be about to be loaded a second time
    seed_all: bool  # leave no generator unseeded, however idle it seems
    early: bool  # the lap has not begun
    groups: Groups = ()
    poisoned: dict[tuple[int, int], str] | None = None  # once a worker has died with the task: where not to go, and why


class BatchSpec(NamedTuple):
    number: int
    offset: int
    keys: Any
    replacements: Sequence[Any] = ()  # keys that may take the place of bad samples
    seed: int = 0  # which decides between them


class LoadBatches(NamedTuple):
    """Load and collate whole batches. No stamp means torch's seeding."""

    id: int
    block: Block
    header: TaskHeader | None
    batches: list[BatchSpec]


class Rows(NamedTuple):
    """Where a sample's large tensors go so that the batch needs no stacking: a column of rows for each."""

    columns: tuple[tuple[int, int], ...]  # the offset in the block and the size of a row
    first: int  # the row of the task's first sample


class LoadSamples(NamedTuple):
    """Load a part of a batch, writing between `start` and `stop` whatever does not go in `rows`."""

    id: int
    block: Block
    header: TaskHeader
    rows: Rows
    keys: list[Any]
    offset: int
    start: int
    stop: int


class Collate(NamedTuple):
    """Collate samples that are loaded already, writing from `start` on."""

    id: int
    block: Block
    header: TaskHeader
    batch: BatchSpec
    blocks: list[Block]
    samples: list[EncodedBatch | Failure]
    start: int


class ReadStream(NamedTuple):
    """Take the next batch from this worker's copy of an iterable dataset."""

    id: int
    block: Block
    pass_number: int
    pipe_seed: int | None


Task = LoadBatches | LoadSamples | Collate | ReadStream


class Cost(NamedTuple):
    samples: int = 0
    loading: float = 0.0  # seconds in the user's code
    shipping: float = 0.0  # seconds that sharing the batch added
    total: float = 0.0
    largest: int = 0  # bytes of the largest outcome
    outside_rows: int = 0  # bytes of the largest sample, less what went in its rows
    row_sizes: tuple[int, ...] = ()
    warm: bool = True  # False for a worker's first task, which pays for lazy imports
    collating: float = 0.0  # seconds in ``collate_fn``
    cpu: float = 0.0  # of `total`, the seconds on a core


class Done(NamedTuple):
    id: int
    outcomes: list[EncodedBatch | Failure]  # one for each batch or sample; none once an iterable dataset has ended
    cost: Cost
    trace: Any = None  # from the worker's `Profiler`
    worker_state: WorkerState | None = None  # in torch's mode
    bad: dict[int, list[tuple[Any, Failure]]] | None = None  # for the position of a batch, the keys left out of it
    tie_uses: dict[int, set[TieUse]] | None = None  # for the position of each outcome that used tied generators


class Retry(NamedTuple):
    """The worker could not be sure of an exact result."""

    id: int
    reason: Literal["changed", "unseeded", "unshippable"]


class Started(NamedTuple):
    worker: int
    pid: int
    failure: Failure | None
    warning: str | None = None


class Exited(NamedTuple):
    worker: int
    pid: int | None
    code: int | None


Reply = Done | Retry | Started | Exited
