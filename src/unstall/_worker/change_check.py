"""Lets a worker begin a lap, or load a sample a second time, only while its copy of the dataset is unchanged."""

from typing import Any

from unstall._inspect.fingerprint import survey_worker
from unstall._inspect.walk import Survey
from unstall._transport.messages import Brief, Collate, Pull, Stamp, Task


class Gate:
    def __init__(self, roots: list[Any], brief: Brief, baseline: Survey, changed: bool) -> None:
        self.attempt: int | None = None
        self._roots, self._brief, self._baseline, self._changed = roots, brief, baseline, changed

    def must_verify(self, task: Task) -> bool:
        """Whether `admit` will check the dataset, which no other thread may be using meanwhile."""
        stamp = self._new_attempt(task)
        return stamp is not None and self._brief.verify and (stamp.early or not self._brief.keeps_state)

    def admit(self, task: Task) -> bool:
        """Returns False if the dataset is no longer as a new worker's would be."""
        if isinstance(task, Pull) or task.stamp is None:
            return True
        if self.attempt is None or self._new_attempt(task):
            if self.must_verify(task) and self._has_changed():
                return False
            self.attempt = task.stamp.attempt
        return True

    def _new_attempt(self, task: Task) -> Stamp | None:
        stamp = None if isinstance(task, Pull) else task.stamp
        if stamp is None or self.attempt is None or stamp.attempt == self.attempt:
            return None
        return stamp if stamp.attempt > self.attempt or not isinstance(task, Collate) else None

    def _has_changed(self) -> bool:
        if not self._changed:
            now = survey_worker(self._roots, self._brief.survey_budget, True, self._baseline)
            doubtful = now.doubt is not None and not self._brief.keeps_state
            self._changed = doubtful or now.digest != self._baseline.digest
        return self._changed
