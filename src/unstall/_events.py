"""The one stream of what the engine did and decided. Times are from ``perf_counter``."""

import logging
from collections import deque
from typing import Any, Literal, NamedTuple

from unstall._messages import Cost

_LOG = logging.getLogger("unstall")
_KEPT = 4096
_record: Any = tuple.__new__  # a named tuple's own constructor is a Python function, and three times slower

DecisionKind = Literal[
    "workers-started", "worker-replaced", "workers-added", "forecast-missed", "torch-mode", "whole-batches", "reloaded"
]


class EpochStarted(NamedTuple):
    asked: float
    returned: float


class BatchDelivered(NamedTuple):
    asked: float
    returned: float


class Decision(NamedTuple):
    kind: DecisionKind
    reason: str


class Events:
    """The latest events, in bounded memory. Timings are kept apart, so that they never push out a decision."""

    def __init__(self) -> None:
        self.timings: deque[EpochStarted | BatchDelivered] = deque(maxlen=_KEPT)
        self.decisions: deque[Decision] = deque(maxlen=_KEPT)
        self.sampler_seconds = 0.0  # spent reading the real sampler

    def started(self, loader: Any, asked: float, returned: float) -> None:
        """One ``iter(loader)``."""
        self.timings.append(_record(EpochStarted, (asked, returned)))

    def delivered(self, asked: float, returned: float) -> None:
        """One ``next()`` that gave a batch."""
        self.timings.append(_record(BatchDelivered, (asked, returned)))

    def ended(self, asked: float, returned: float) -> None:
        """One ``next()`` that raised StopIteration."""

    def worker_ready(self, worker: int, pid: int) -> None:
        """The trainer has heard that a worker has started."""

    def worked(self, cost: Cost, trace: Any) -> None:
        """One task, with what the worker's `Profiler` made of it; or one batch loaded in the trainer, with None."""

    def decide(self, kind: DecisionKind, reason: str) -> None:
        self.decisions.append(Decision(kind, reason))
        _LOG.debug("%s: %s", kind, reason)
