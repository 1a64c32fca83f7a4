"""The plain records that are kept of a loader. They hold none of the user's objects, and need no torch."""

import operator
from dataclasses import astuple, dataclass
from typing import Literal, NamedTuple

from unstall._inspect.python_objects import PythonObjects

# A sample or a batch that took less is no straggler, since a busy machine can hold up any of them for this long.
LONG_SECONDS = 0.05

# These names are part of the doctor's JSON.
DecisionKind = Literal[
    "assignment",
    "workers-started",
    "worker-replaced",
    "workers-added",
    "forecast-missed",
    "torch-mode",
    "whole-batches",
    "reloaded",
    "fused",
    "not-fused",
    "image-cache",
]
FaultKind = Literal[
    "duplicate-stream",
    "duplicate-ranks",
    "sharded-twice",
    "short-epoch",
    "uneven-ranks",
    "repeated-draws",
    "same-shuffle",
    "dropped-samples",
    "wrong-length",
]  # in the order of the report


class DataFault(NamedTuple):
    """One way in which training sees other data than was meant."""

    kind: FaultKind
    evidence: str
    advice: str
    is_certain: bool = True  # otherwise it is only a finding of the report, and no warning


class Decision(NamedTuple):
    """Something that unstall's loader chose to do, and why. The names of the fields are keys of the doctor's JSON."""

    kind: DecisionKind
    reason: str


class CodeLocation(NamedTuple):
    """Where in the user's code the stack sampler saw a thread."""

    collating: bool  # whether it was in ``collate_fn``, and not in the dataset
    line: str  # as "file:line in function"
    transform: str | None  # the class of the innermost object that was being called, if any


class WorkerStart(NamedTuple):
    """When a worker became ready, and how much of its start went to imports. Each worker sends this once."""

    ready: float  # by ``time.time``, until `Events` converts it to the main process's ``perf_counter``
    imports: float  # the seconds that it took to import what a fork would have inherited
    cores: frozenset[int] = frozenset()  # that its affinity allows. Empty where that is not known


class UsedGenerator(NamedTuple):
    """A random generator that a worker has drawn from in several batches."""

    name: str
    states: tuple[int, ...]  # digests. Two generators that share one give the same numbers
    is_global: bool
    is_for_samples: bool  # False if it may only be shuffling a stream


class DrawNotes(NamedTuple):
    """What a worker that is seeded as in torch has drawn from, in its first batches."""

    generators: list[UsedGenerator]
    fields: list[int]  # for a stream, a digest of each field that has differed between its first batches


@dataclass
class Decoding:
    """Sums over the image files that the image cache holds, or could hold."""

    files: int = 0  # each time that one was loaded
    cached_files: int = 0  # of those, the ones that came from the cache
    decoded_bytes: int = 0  # that all those would take there
    seconds: float = 0.0  # spent decoding the others

    def __add__(self, other: "Decoding") -> "Decoding":
        return Decoding(*map(operator.add, astuple(self), astuple(other)))


class ImageNotes(NamedTuple):
    """What a worker has done with images since its last notes."""

    decisions: list[Decision]
    decoding: Decoding


class Notes(NamedTuple):
    """What a worker has gathered since its last notes. Most tasks come with none."""

    locations: list[tuple[CodeLocation, int]]  # each location, with how often the worker was seen there
    long_samples: list[tuple[int | str, float]]  # the index and the seconds of each slow sample
    private_bytes: int | None
    busy_threads: int | None
    worker_start: WorkerStart | None
    images: ImageNotes | None = None
    draws: DrawNotes | None = None
    has_changed_dataset: bool = False  # loading has. Only torch's own workers say so here


class StreamBatch(NamedTuple):
    """What a worker measured of one batch of an iterable dataset."""

    samples: int
    collating: float  # seconds in ``collate_fn``
    digests: list[int | None]  # of its samples, if they are among the worker's first
    dropped: int | None = None  # set if the stream has ended instead: the samples that ``drop_last`` left out


class Trace(NamedTuple):
    """One task, as its worker saw it. It travels as a plain tuple, which is quicker to pickle."""

    worker: int
    ended: float  # by ``time.time``, which other machines share
    seconds: float
    queued: float  # the seconds that the worker has waited for a core since it last reported that
    warm: bool  # False for the first task of a worker or of a stream, which pays for whatever opens lazily
    notes: Notes | None
    stream: StreamBatch | None


@dataclass
class TaskTotals:
    """Sums over tasks. A loader's `TaskStats` keeps one for its warm tasks and one for its cold ones."""

    tasks: int = 0
    samples: int = 0
    seconds: float = 0.0
    cpu: float = 0.0  # seconds on a core
    collating: float = 0.0  # seconds in ``collate_fn``
    queued: float = 0.0  # seconds of waiting for a core

    def add(self, samples: int, seconds: float, cpu: float, collating: float, queued: float) -> None:
        """Counts one task."""
        self.tasks += 1
        self.samples += samples
        self.seconds += seconds
        self.cpu += cpu
        self.collating += collating
        self.queued += queued

    def __add__(self, other: "TaskTotals") -> "TaskTotals":
        return TaskTotals(*map(operator.add, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Setup:
    """How a loader is configured, and where it runs. It is read from the live loader, and can outlive it."""

    kind: Literal["torch", "unstall", "prefetch"] = "torch"
    dataset: str = ""  # the name of its class
    made_at: str | None = None  # as "file:line"
    rank: int = 0
    local_ranks: int = 1  # the ranks on this machine
    cores: float = 1.0  # that those ranks may use between them
    workers: int = 0
    allowed_cores: float = 0.0  # that they could use if no affinity narrowed it. 0 if that is not known
    remote: bool = False  # the workers are on other machines, whose cores are not known
    threads: int = 1  # that each worker loads samples on
    batch_size: int | None = None
    batches_per_epoch: int | None = None  # where that is known without running the user's code
    dataset_length: int | None = None  # likewise
    image_cache_bytes: int = 0
    iterable: bool = False
    by_sample: bool = True  # samples are loaded one by one, by index
    shards: int | None = None  # of a stream on this rank, where that is known
    shuffled: bool = True
    suits_threads: bool = True  # nothing in the dataset is known to stand in their way
    has_image_transforms: bool = False  # which unstall's workers may fuse
    installed: bool = False  # it is one of torch's loaders, which ``install()`` serves
    cached: bool = False  # the dataset is under ``unstall.cache``
    torch_mode: bool = False  # unstall's loader has ``mode="torch"``
    persistent: bool | None = False  # ``persistent_workers``; None leaves the choice to unstall's loader
    has_prefetch_factor: bool = False  # ``prefetch_factor`` was given to unstall's loader
    sampler: str = ""  # the name of its class
    collate_fn: str | None = None  # its name, or None for torch's default
    python_objects: PythonObjects | None = None  # the dataset's heaviest attribute, if there are workers to copy it
