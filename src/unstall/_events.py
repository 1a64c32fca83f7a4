"""The one stream of what the engine did and decided."""

import logging
from collections import deque
from typing import Literal, NamedTuple

_LOG = logging.getLogger("unstall")
_KEPT = 4096

DecisionKind = Literal["workers-started", "forecast-missed", "torch-mode", "whole-batches", "reloaded"]


class EpochStarted(NamedTuple):
    """One ``iter()``, with times from ``perf_counter``."""

    asked: float
    returned: float


class BatchDelivered(NamedTuple):
    """One ``next()``, with times from ``perf_counter``."""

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

    def decide(self, kind: DecisionKind, reason: str) -> None:
        self.decisions.append(Decision(kind, reason))
        _LOG.debug("%s: %s", kind, reason)
