"""The plain records that are kept of a loader. They hold none of the user's objects, and need no torch."""

import operator
from dataclasses import astuple, dataclass
from typing import Literal, NamedTuple

from unstall._inspect.python_objects import PythonObjects

LONG_SECONDS = 0.05  # a sample or a batch that took less is no straggler: a busy machine holds any up as long

DecisionKind = Literal[
    "workers-started", "worker-replaced", "workers-added", "forecast-missed", "torch-mode", "whole-batches", "reloaded"
]


class Decision(NamedTuple):
    kind: DecisionKind
    reason: str


class CodeLocation(NamedTuple):
    """Where a worker was seen."""

    collating: bool
    line: str
    transform: str | None


class WorkerStart(NamedTuple):
    """How a worker started."""

    ready: float  # by ``time.time``
    imports: float  # the seconds that it took to import what a fork would have inherited


class Notes(NamedTuple):
    """What a worker has to tell only now and then."""

    spots: list[tuple[CodeLocation, int]]  # with how often it was seen there
    long_samples: list[tuple[int | str, float]]
    private_bytes: int | None
    busy_threads: int | None
    birth: WorkerStart | None


class StreamBatch(NamedTuple):
    """One batch of an iterable dataset."""

    samples: int
    collating: float
    digests: list[int | None]  # of its samples, if it is among the worker's first


class Trace(NamedTuple):
    """One task, as its worker saw it. It travels as a plain tuple."""

    worker: int
    ended: float  # by ``time.time``, which other machines share
    seconds: float
    queued: float  # seconds that the worker has waited for a core since it last said so
    warm: bool  # False for the first of a worker or of a stream, which pays for whatever opens lazily
    notes: Notes | None
    stream: StreamBatch | None


@dataclass
class Work:
    """Sums over tasks."""

    tasks: int = 0
    samples: int = 0
    seconds: float = 0.0
    cpu: float = 0.0
    collating: float = 0.0
    queued: float = 0.0

    def add(self, samples: int, seconds: float, cpu: float, collating: float, queued: float) -> None:
        self.tasks += 1
        self.samples += samples
        self.seconds += seconds
        self.cpu += cpu
        self.collating += collating
        self.queued += queued

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(operator.add, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Setup:
    """What a loader is, and where it runs."""

    kind: Literal["torch", "unstall", "prefetch"] = "torch"
    dataset: str = ""
    made_at: str | None = None
    rank: int = 0
    local_ranks: int = 1
    cores: float = 1.0
    workers: int = 0
    remote: bool = False  # the workers are on other machines, whose cores are not known
    threads: int = 1  # that each worker loads samples on
    batch_size: int | None = None
    batches: int | None = None  # in an epoch, where that is known without running the user's code
    iterable: bool = False
    by_sample: bool = True  # samples are loaded one by one, by index
    cached: bool = False  # the dataset is under ``unstall.cache``
    torch_mode: bool = False
    persistent: bool | None = False
    capped: bool = False  # ``prefetch_factor`` was given to unstall's loader
    sampler: str = ""
    collate_fn: str | None = None  # None for torch's default
    holding: PythonObjects | None = None
