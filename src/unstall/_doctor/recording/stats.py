"""All that is recorded of one loader, in bounded memory."""

from collections import Counter, deque
from collections.abc import Hashable
from typing import NamedTuple

from unstall._doctor.recording.records import Decision, Decoding, ImageNotes
from unstall._doctor.recording.steps import StepStats
from unstall._doctor.recording.tasks import TaskStats

_TIMELINE_LENGTH = 4096  # the latest calls, and the latest tasks, that are kept one by one
_MAX_DISTINCT_DECISIONS = 256
_MAX_SHORT_EPOCHS = 8


class WrongLengthEpoch(NamedTuple):
    """An epoch that ended by itself, and was empty or not as long as ``len(loader)``."""

    number: int  # counted from 1, by calls of ``iter()``
    batches: int
    length: int | None  # what ``len(loader)`` said, if it was asked and could say


class EpochOrder(NamedTuple):
    """The order of an epoch's samples. It is kept in order to see whether the next epoch repeats it."""

    digest: Hashable
    left_after: int | None  # the batches that the epoch had given, if it was left early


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

        # What `EpochAudit` has found.
        self.iter_calls = 0
        self.short_epoch_count = 0
        self.short_epochs: deque[WrongLengthEpoch] = deque(maxlen=_MAX_SHORT_EPOCHS)  # the latest
        self.overlong_epoch: WrongLengthEpoch | None = None  # the latest
        self.repeated_orders = 0
        self.last_order: EpochOrder | None = None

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
