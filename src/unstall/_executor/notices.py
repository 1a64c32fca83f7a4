"""Tells the user which worker loads what and why: in the report, and with a warning where that matters."""

from unstall._doctor.recording.records import DecisionKind
from unstall._errors import warn_user
from unstall._executor.worker_factory import WorkerFactory
from unstall._sampling.cursor import SamplerCursor
from unstall._transport.messages import CopyFacts


class Notices:
    """Says each thing once. A dispatcher owns one for its life."""

    def __init__(self, factory: WorkerFactory) -> None:
        self._events = factory.events
        self._facts = factory.facts
        self._reported: set[str] = set()  # the reasons of the decisions
        self._is_resumed = False  # in mid-pass, and nothing has been said of that yet

    def begin_pass(self, cursor: SamplerCursor) -> None:
        self._is_resumed = cursor.resumed is not None and cursor.has_begun and not cursor.copy_states.to_load

    def on_facts(self, reported: CopyFacts) -> None:
        """Pass on what a worker has seen, once that has been added to the facts."""
        facts = self._facts
        self._decide("assignment", facts.describe())
        if facts.depends_on_worker:
            self._events.note_changed_dataset()
        if reported.warning is not None and facts.is_new_warning(reported.warning):
            warn_user(reported.warning)
        if self._is_resumed and facts.changed is not None:
            self._is_resumed = False
            warn_user(
                f"Loading changes {facts.changed}, and a saved state does not hold that. The rest of this epoch has "
                "the right samples and seeds, from workers whose copies of the dataset start clean. "
                "To save it, give the dataset state_dict and load_state_dict."
            )

    def on_repeated_work(self) -> None:
        self._decide("whole-batches", "each part of a batch would repeat the work of its first sample")

    def _decide(self, kind: DecisionKind, reason: str) -> None:
        if reason not in self._reported:
            self._reported.add(reason)
            self._events.decide(kind, reason)
