"""The records that pass between the main process and its workers.

A worker is started with `UserObjects` and a `WorkerConfig`, and says `Started`. It then answers each `Task` with `Done`
or `Retry`, but for `Retire`. If it ends, the pool reports `Exited` in its place.

A *key* is what the sampler gives for one sample, which is usually an index. An *outcome* is an `EncodedBatch` or a
`Failure`. `wire` sends most of these records as plain tuples, and relies on the order of their fields.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from unstall._config.settings import OnError, StreamOptions
from unstall._rng.seeds import Groups, PassInfo, TieUse
from unstall._transport.encoding import EncodedBatch
from unstall._transport.failure import Failure
from unstall._transport.image_cache import ImageCache
from unstall._transport.memory import Block
from unstall._transport.worker_state import CopyState, WorkerState

# What a worker starts with

# A base seed for a stream's worker that is started before its pass. It sets itself up once its first task has come.
SEED_FROM_TASK = -1


class UserObjects(NamedTuple):
    """The user's objects, which a worker inherits or unpickles. The image cache reaches it in the same way."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    image_cache: ImageCache | None = None


class FirstDraws(NamedTuple):
    """How a worker keeps torch's values for what the dataset draws once, from a stored generator, and then keeps."""

    examined: frozenset[int] = frozenset()  # the positions of the stored generators that this is known for
    never_seeded: frozenset[int] = frozenset()  # of those that serve only to fill such things
    seeded_late: frozenset[int] = frozenset()  # of those that are left as they are until they have first been used
    warms_up: bool = False  # it loads one sample before it seeds anything, and throws it away


class WorkerConfig(NamedTuple):
    """How one set of workers is to behave. All of them get the same one when they start."""

    # How many workers start.
    workers: int
    # How many there may come to be. It is more than `workers` only with ``num_workers="auto"``.
    max_workers: int
    # How many threads load samples in each worker.
    threads: int
    # What to do about a sample that raises an exception.
    on_error: OnError
    # Whether the dataset is an iterable one.
    iterable: bool
    # Whether samples are gathered into batches. If not, ``collate_fn`` gets them one at a time.
    batched: bool
    # How an iterable dataset is read, and how often any dataset's own state is taken.
    stream_options: StreamOptions
    # Whether each sample gets its own seed. If not, this is torch's mode.
    seeds_each_sample: bool
    # Whether a worker checks its copy of the dataset at each new `TaskHeader.attempt`, and refuses it after a change.
    checks_for_changes: bool
    # Whether the user asked for ``persistent_workers=True``, so that changes to a worker's copy are meant to last. It
    # then refuses only passes that have not begun, whose loading may be in vain.
    keeps_state: bool
    # How much of its copy a worker may read to check it for changes: the fields of a `WalkLimits`.
    walk_limits: tuple[float, float, float]
    # How many generators the main process has found in the user's objects.
    stored_generators: int
    # How long a worker may search for those, in estimated seconds, if they are not all within its limits.
    inspection_budget: float
    # How many bytes of freed memory each worker may keep for its next batches.
    max_kept_heap_bytes: int
    # The main process's rank in a distributed run, and the world size.
    rank: int
    world_size: int
    # Whether Pillow and torchvision are to take the fused path.
    fuse: bool = True
    # The block that holds every worker's `WorkerStatus`. Without one, a worker keeps its status in private memory.
    status: Block | None = None
    # As in torch: a worker starts with this seed plus its id. It may also be `SEED_FROM_TASK`.
    base_seed: int = 0
    # The seed that all workers share if the dataset is a DataPipe.
    pipe_seed: int | None = None
    # In torch's mode, the state that each worker is to go on from, by its id. Empty if all start afresh. A stream's
    # workers get theirs with their first task.
    worker_states: tuple[WorkerState | None, ...] = ()
    # Saved states for the workers' copies of a map-style dataset, and the number of the pass that they are for.
    copy_states: tuple[CopyState, ...] = ()
    copy_states_pass: int = 0
    # For each generator that the dataset stores, the number that its seeds are made from, by the digest of its state.
    own_seeds: dict[int, int] | None = None
    # What is known so far of the stored generators that fill something once.
    first_draws: FirstDraws = FirstDraws()


# Tasks, from the main process to a worker. Each has an `id`, which its reply repeats, and a `block` to write to.


class TaskHeader(NamedTuple):
    """What a worker must know to seed a task's samples and to load them safely. Tasks in torch's mode have none."""

    # The pass that the task belongs to, and its seeds.
    pass_info: PassInfo
    # A number that differs whenever a sample may be about to be loaded a second time, as in a new pass.
    attempt: int
    # Whether to seed every generator for every sample, even one that the dataset has not been seen to use.
    seed_all: bool
    # Whether the task is loaded ahead for a pass that has not begun.
    early: bool
    # Which of the dataset's stored generators are tied, and so get the same seeds.
    groups: Groups = ()
    # Whether the task goes to the worker whose turn it is, as in torch, and not to the first that is free.
    in_turn: bool = False
    # None, unless the task is sent again because a worker died with it. It then holds the (batch, position) pairs that
    # are blamed, if any, each with the text of the error to raise instead of going there.
    poisoned: dict[tuple[int, int], str] | None = None


class BatchSpec(NamedTuple):
    """One batch that the sampler asked for."""

    number: int  # how many batches come before it in the pass
    offset: int  # how many samples come before it in the pass
    keys: Any  # the keys of its samples, or a single key if the loader does not batch
    replacements: Sequence[Any] = ()  # keys that may take the place of bad samples
    seed: int = 0  # decides the order in which replacements are tried


class LoadBatches(NamedTuple):
    """A task: load and collate whole batches. The reply has an outcome for each."""

    id: int
    block: Block
    header: TaskHeader | None  # None in torch's mode, where a worker is seeded only when it starts
    batches: list[BatchSpec]

    def first_keys(self, batched: bool) -> list[Any]:
        """The keys of the samples that it loads first."""
        keys = self.batches[0].keys
        return list(keys) if batched else [keys]


class Rows(NamedTuple):
    """Where samples' large tensors go so that their batch needs no stacking.

    Each large field has a column in the block, with one row for each sample.
    """

    columns: tuple[tuple[int, int], ...]  # for each column, its offset in the block and the size of a row
    first: int  # the row of the task's first sample


class LoadSamples(NamedTuple):
    """A task: load a part of a batch, without collating it. The reply has an outcome for each sample.

    The parts of one batch share a block, so each may write only to its own rows and its own range.
    """

    id: int
    block: Block
    header: TaskHeader
    rows: Rows
    keys: list[Any]
    offset: int  # how many samples come before the first of `keys` in the pass
    start: int  # where the range begins in the block. It is for whatever does not go in `rows`
    stop: int  # and where it ends

    def first_keys(self, batched: bool) -> list[Any]:
        """The keys of the samples that it loads first."""
        return self.keys


class Collate(NamedTuple):
    """A task: collate the samples that `LoadSamples` tasks have loaded. The reply has one outcome."""

    id: int
    block: Block
    header: TaskHeader
    batch: BatchSpec
    blocks: list[Block]  # the block that each sample lies in
    samples: list[EncodedBatch | Failure]  # the outcome of each sample, in the batch's order
    start: int  # the task may write to `block` from this offset on

    def first_keys(self, batched: bool) -> list[Any]:
        """It loads no samples."""
        return []


class ReadStream(NamedTuple):
    """A task: take the next batch from this worker's copy of an iterable dataset.

    The reply has one outcome, or none once the dataset has ended.
    """

    id: int
    block: Block
    pass_number: int  # a new number makes the worker iterate over its copy anew
    pipe_seed: int | None  # the seed of that pass, if the dataset is a DataPipe
    base_seed: int = 0  # of that pass
    common_number: int = 0  # the pass's number as all ranks count it
    is_saved: bool = False  # the user has saved or loaded the loader's state
    resume_from: WorkerState | None = None  # only in the first task of a worker that is to go on from there


LoadTask = LoadBatches | LoadSamples | Collate
Task = LoadTask | ReadStream


class Retire(NamedTuple):
    """An order for one worker: end, once the tasks before this are answered. The pool then reports it as `Exited`."""

    id: int = 0


# Replies, from a worker or its pool to the main process


class Cost(NamedTuple):
    """What one task took. The scheduler plans with it, and the report sums it up. All times are in seconds."""

    samples: int = 0  # how many were loaded; 0 for `Collate` and `ReadStream`
    loading: float = 0.0  # the time in the dataset's code
    encoding: float = 0.0  # the time that sharing the batch added: that of encoding samples for another worker
    total: float = 0.0  # the time for the whole task
    largest: int = 0  # the bytes of the largest outcome
    outside_rows: int = 0  # the bytes of the largest sample, less what went in its rows
    row_sizes: tuple[int, ...] = ()  # the bytes of each large tensor of the last sample, for the next `Rows`
    warm: bool = True  # False for a worker's first task, which pays for lazy imports
    collating: float = 0.0  # the time in ``collate_fn``
    cpu: float = 0.0  # the part of `total` that was spent on a core
    queued: float = 0.0  # the time spent waiting for one, since the worker's last reply
    first_seconds: float = 0.0  # the part of `loading` that went to the first sample, if that was measured
    first_excess: tuple[float, float] | None = None  # see `FirstSample.excess`


class CopyFacts(NamedTuple):
    """What a worker has found out about its copy of the user's objects."""

    changed: str | None = None  # the name of the first thing that loading has changed
    why_in_turn: str | None = None  # any other way in which its results may differ from another worker's
    init_may_differ: bool = False  # ``worker_init_fn`` stored something that could be different in the next epoch
    why_unchecked: str | None = None  # why it could miss a change
    unread: tuple[tuple[int, str], ...] = ()  # the id and the name of each container whose items it does not check
    warning: str | None = None  # for the main process to give to the user, once

    @property
    def depends_on_worker(self) -> bool:
        return self.changed is not None or self.why_in_turn is not None


class SourceDigest(NamedTuple):
    """A digest of one item of a stream that `shard` deals out. Every reader sees that item, and digests it."""

    name: str  # of the shard
    position: int  # of the item
    digest: int
    spans_ranks: bool
    has_drawn: bool  # the stream has, from the global generators


class StreamNews(NamedTuple):
    """What a stream's worker has to say, beside the batch."""

    is_first: bool  # of its pass in this process, so that `changes` are from a `WorkerState` with all its defaults
    changes: dict[str, Any]  # the fields of its state that differ from the last that it sent
    warning: str | None = None
    source_digests: Sequence[SourceDigest] = ()


class Done(NamedTuple):
    """A reply: the task has been carried out, though its outcomes may be failures."""

    id: int
    # One for each batch or sample of the task. There are none once an iterable dataset has ended.
    outcomes: list[EncodedBatch | Failure]
    cost: Cost
    # What the worker's `Profiler` saw, for the report.
    trace: Any = None
    # In torch's mode, where the worker stands after this task. A stream's is made from `stream_news`.
    worker_state: WorkerState | None = None
    # The samples that were skipped or replaced, each as its key and its error, by the position of their batch.
    bad: dict[int, list[tuple[Any, Failure]]] | None = None
    # What was drawn from tied generators, by the position of each outcome that used them.
    tie_uses: dict[int, set[TieUse]] | None = None
    # With a worker's first reply, and with every one from the moment when its results depend on it.
    facts: CopyFacts | None = None
    # Set if the worker has looked into them. The outcomes, and all that it loads from here on, must then not be used.
    first_draws: FirstDraws | None = None
    stream_news: StreamNews | None = None
    # The state of a map-style dataset after each batch, by its position, if loading changes that.
    copy_states: dict[int, CopyState] | None = None


class Retry(NamedTuple):
    """A reply: the worker could not be sure of an exact result, so the work must be done in another way."""

    id: int
    # "changed": the worker's copy of the dataset is no longer as a new worker's would be.
    # "unseeded": the dataset drew from a generator that had not been seeded for that sample.
    # "uncopyable": a sample cannot be copied faithfully to the worker that is to collate it.
    reason: Literal["changed", "unseeded", "uncopyable"]
    facts: CopyFacts | None = None  # as in `Done`


class Started(NamedTuple):
    """A worker's first message. A worker that a resource limit stops later sends another, with the failure."""

    worker: int  # its id
    pid: int
    failure: Failure | None  # why it cannot work. The main process raises it
    warning: str | None = None  # for the main process to give to the user
    ready_at: float | None = None  # by the wall clock
    queued: float = 0.0  # the seconds that it has waited for a core so far


class Exited(NamedTuple):
    """A pool's report that one of its workers has ended."""

    worker: int  # its id
    pid: int | None  # None if it never became known
    code: int | None  # the exit status, or minus the signal's number, or None if it is unknown


Reply = Done | Retry | Started | Exited
