"""All that is recorded of one loader, in bounded memory."""

from collections import Counter, deque
from typing import NamedTuple

from unstall._doctor.recording.records import Decision
from unstall._doctor.recording.steps import Steps
from unstall._doctor.recording.tasks import Tasks

_KEPT = 4096  # of the latest steps and tasks, for the timeline
_MOST_DECISIONS = 256  # that differ
_MOST_ODD_EPOCHS = 8


class WrongLengthEpoch(NamedTuple):
    """An epoch that ended by itself, at another length than the loader gave."""

    number: int
    batches: int
    length: int | None


class Stats:
    def __init__(self, kept: int = _KEPT) -> None:
        self.steps, self.tasks = Steps(kept), Tasks(kept)
        self.decisions: Counter[Decision] = Counter()
        self.main_cpu = 0.0  # the seconds that this process has computed for, between the first call and the last
        self.loaders = 1  # more, if the script makes its loader anew for each epoch
        self.passes = 0  # calls of ``iter()``
        self.short_epochs = 0
        self.short: deque[WrongLengthEpoch] = deque(maxlen=_MOST_ODD_EPOCHS)
        self.overlong: WrongLengthEpoch | None = None
        self.repeated_orders = 0
        self.last_order: tuple[object, int | None] | None = None  # with its batches, if it was left early

    def add_decision(self, decision: Decision) -> None:
        if decision in self.decisions or len(self.decisions) < _MOST_DECISIONS:
            self.decisions[decision] += 1
