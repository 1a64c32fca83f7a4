"""All that is recorded of one loader, in bounded memory."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from unstall._doctor.recording.records import DataFault, Decision, Decoding, DrawNotes, FaultKind, ImageNotes
from unstall._doctor.recording.steps import StepStats
from unstall._doctor.recording.tasks import TaskStats

_TIMELINE_LENGTH = 4096  # the latest calls, and the latest tasks, that are kept one by one
_MAX_DISTINCT_DECISIONS = 256


class EarlierEpoch(NamedTuple):
    """What is kept of an epoch, in order to see whether the next repeats it."""

    order: Hashable | None
    draws: dict[int, DrawNotes]  # by worker
    left_after: int | None  # the batches that it had given, if it was left early
    builds_graph: bool  # see `AuditedEpoch`


class Stats:
    """Sums over a loader's whole life, and a timeline of its latest calls and tasks.

    The loader's `Events` owns it and fills it. Under ``unstall doctor`` the observer owns it instead, so that it
    outlives the loader. It is pickled to be copied or saved.
    """

    def __init__(self, timeline_length: int = _TIMELINE_LENGTH) -> None:
        self.steps = StepStats(timeline_length)
        self.tasks = TaskStats(timeline_length)
        self.decisions: Counter[Decision] = Counter()
        self.decoding = Decoding()
        self.main_cpu = 0.0  # the seconds that this process has computed for, between the first call and the last
        self.loaders = 1  # more, if the script makes its loader anew for each epoch
        self.changes_dataset = False  # loading does

        # What `DataAudit` has found. It is here so that it goes on through a loader that is made anew for each epoch.
        self.faults: dict[FaultKind, DataFault] = {}
        self.iter_calls = 0
        self.short_epochs = 0
        self.earlier_epoch: EarlierEpoch | None = None
        self.compared_orders = 0
        self.repeated_orders = 0
        self.epochs_with_repeated_draws: set[int] = set()

    def warned_of(self, kind: FaultKind) -> bool:
        return kind in self.faults and self.faults[kind].is_certain

    def add_decision(self, decision: Decision) -> None:
        """Counts a decision. Once there are too many different ones, new ones are dropped."""
        if decision in self.decisions or len(self.decisions) < _MAX_DISTINCT_DECISIONS:
            self.decisions[decision] += 1

    def add_images(self, notes: ImageNotes) -> None:
        """Adds what a worker has done with images. Every worker decides the same things, so each counts once."""
        self.decoding += notes.decoding
        for decision in notes.decisions:
            if decision not in self.decisions:
                self.add_decision(decision)
