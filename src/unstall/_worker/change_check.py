"""Finds out what loading does to a worker's copy of the dataset. The main process chooses the assignment from that."""

import weakref
from collections.abc import Iterator
from typing import Any

from unstall._inspect.file_positions import FilePositions
from unstall._inspect.kinds import Kind, kind_of
from unstall._inspect.paths import Paths
from unstall._inspect.records import RecordCheck
from unstall._inspect.shallow import ShallowFingerprint, WalkLimits, fingerprint_shallow
from unstall._inspect.snapshot import Change, Place, Snapshot
from unstall._transport.messages import Collate, CopyFacts, LoadTask, TaskHeader, WorkerConfig

_UNNAMED_CHANGE = "something within the dataset"
_MAX_UNREAD = 64  # so many are named to the main process


class ChangeCheck:
    """Compares a worker's dataset and ``collate_fn`` with what they were when the worker started.

    There are three comparisons:

    - after every task, a quick one that sees assignments, and files that are read in sequence;
    - after the first task, one of the records that it has read;
    - then too, and before a sample may be loaded a second time, one of all the contents that are cheap to read. A new
      `attempt` in a task's header says when that is.

    The worker's context owns it, and it lasts as long as the worker.
    """

    def __init__(
        self, roots: dict[str, Any], config: WorkerConfig, baseline: ShallowFingerprint, init_may_differ: bool
    ) -> None:
        """`roots` has the user's objects by name, the dataset first. `baseline` is their first fingerprint."""
        self.attempt: int | None = None  # the one that the worker is in; None before its first task
        self._roots = roots
        self._config = config
        self._baseline = baseline
        self._paths = Paths(baseline, list(roots.items()))
        self._file_positions = FilePositions(baseline)
        self._snapshot = Snapshot(baseline, on_handle=self._file_positions.add_opened)
        self._record_check: RecordCheck | None = None
        self._known_places: set[Place] = set()  # those that `new_changes` has given
        self._has_traced = False
        self._has_reported = False
        self.facts = CopyFacts(
            why_in_turn=self._why_in_turn(init_may_differ),
            init_may_differ=init_may_differ,
            why_unchecked=baseline.unverifiable_reason,
            unread=tuple((id(container), self._paths.of(container)) for container in baseline.unread[:_MAX_UNREAD]),
        )
        if len(baseline.unread) > _MAX_UNREAD:
            self.facts = self.facts._replace(why_unchecked="the dataset has many large containers")

    def _why_in_turn(self, init_may_differ: bool) -> str | None:
        if init_may_differ:
            return "worker_init_fn stores something of its own in each worker"
        for value in self._baseline.objects.values():
            cls = type(value)
            if kind_of(cls) is Kind.OPAQUE and issubclass(cls, Iterator) and cls not in weakref.ProxyTypes:
                return f"loading may advance {self._paths.of(value)}"
        return None

    # Before a task

    def admit(self, task: LoadTask) -> bool:
        """Return whether the task may run. It may not if the dataset is no longer as a new worker's would be."""
        assert task.header is not None
        if self.attempt is None:
            self.attempt = task.header.attempt
            dataset = next(iter(self._roots.values()))
            self._record_check = RecordCheck(self._baseline, dataset, task.first_keys(self._config.batched))
        elif self._begins_attempt(task, task.header):
            if self.must_verify(task) and self._have_contents_changed():
                return False
            self.attempt = task.header.attempt
        return True

    def must_verify(self, task: LoadTask) -> bool:
        """Whether `admit` will check the dataset for this task. No other thread may use the dataset meanwhile."""
        assert task.header is not None
        if not self._begins_attempt(task, task.header) or not self._config.checks_for_changes:
            return False
        # A worker that is meant to keep its state refuses only a pass that has not begun, whose loading may be in vain.
        return task.header.early or not self._config.keeps_state

    def _begins_attempt(self, task: LoadTask, header: TaskHeader) -> bool:
        """Whether a task takes the worker from one attempt to another. Collating for an earlier attempt does not."""
        if self.attempt is None or header.attempt == self.attempt:
            return False
        return header.attempt > self.attempt or not isinstance(task, Collate)

    def _have_contents_changed(self) -> bool:
        if self.has_changed():
            return True
        limits = WalkLimits(*self._config.walk_limits)
        current = fingerprint_shallow(list(self._roots.values()), limits, hashing=True, baseline=self._baseline)
        if current.digest != self._baseline.digest:
            self.note_change(_UNNAMED_CHANGE)
        return self.facts.changed is not None

    # After a task

    def has_changed(self) -> bool:
        """Make the quick comparison. Once the answer is yes, it stays so."""
        if self.facts.changed is None:
            changes = self._snapshot.changes()
            if changes:
                self.note_change(self._paths.of_change(changes[0]))
            elif self._file_positions.has_any_moved():
                self.note_change("the position in a file that stays open")
        return self.facts.changed is not None

    def new_changes(self) -> list[Change]:
        """Return what has changed, other than what an earlier call has returned. A container counts only once."""
        by_place = {
            change.place if change.is_attribute else Change(change.owner).place: change
            for change in self._snapshot.changes()
        }
        changes = [change for place, change in by_place.items() if place not in self._known_places]
        self._known_places |= by_place.keys()
        return changes

    def trace_files(self) -> None:
        """See whether the worker's second sample seeks. Call it before that one, and before those that follow."""
        if self._has_traced:
            self._file_positions.end_trace()
        elif not self._snapshot.changes():  # which finds the files that have been opened
            self._file_positions.begin_trace()
        self._has_traced = True

    def note_change(self, name: str) -> None:
        """Record that loading has changed the attribute of this name."""
        self.facts = self.facts._replace(changed=self.facts.changed or name)

    def note_warning(self, warning: str) -> None:
        """Have the main process give this warning."""
        if warning != self.facts.warning:
            self.facts = self.facts._replace(warning=warning)
            self._has_reported = False

    def note_use_of_identity(self) -> None:
        """Record that the user's code has asked which worker runs it."""
        if self.facts.why_in_turn is None:
            self.facts = self.facts._replace(why_in_turn="loading reads the worker's id or seed")

    def end_task(self) -> CopyFacts | None:
        """Look for a change, and return the facts for the task's reply. There are none while nothing is to be said."""
        self._file_positions.end_trace()
        if not self.has_changed() and self._record_check is not None:
            table = self._record_check.edited_table()
            if table is not None:
                self.note_change(self._paths.of(table))
            elif self._config.threads == 1:  # or they may be using the dataset
                self._have_contents_changed()
        self._record_check = None
        if self._has_reported and not self.facts.depends_on_worker:
            return None
        self._has_reported = True
        return self.facts
