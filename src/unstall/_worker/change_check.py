"""Lets a worker begin a pass, or load a sample a second time, only while its copy of the dataset is unchanged."""

from typing import Any

from unstall._inspect.fingerprint import fingerprint_worker
from unstall._inspect.walk import Fingerprint
from unstall._transport.messages import Collate, ReadStream, Task, TaskHeader, WorkerConfig


class ChangeCheck:
    """Compares a worker's dataset and ``collate_fn`` with what they were when the worker started.

    It looks only when the `attempt` in a task's header changes, which it does whenever a sample may be about to be
    loaded again. The worker's context owns it, and it lasts as long as the worker.
    """

    def __init__(self, roots: list[Any], config: WorkerConfig, baseline: Fingerprint, changed: bool) -> None:
        """`baseline` is the first fingerprint of `roots`. With `changed`, they count as changed whatever they hold."""
        self.attempt: int | None = None  # the one that the worker is in; None before its first task
        self._roots = roots
        self._config = config
        self._baseline = baseline
        self._changed = changed

    def admit(self, task: Task) -> bool:
        """Return whether the task may run. It may not if the dataset is no longer as a new worker's would be."""
        if isinstance(task, ReadStream) or task.header is None:
            return True
        if self.attempt is None:
            self.attempt = task.header.attempt
        elif self._begins_attempt(task, task.header):
            if self.must_verify(task) and self._has_changed():
                return False
            self.attempt = task.header.attempt
        return True

    def must_verify(self, task: Task) -> bool:
        """Whether `admit` will check the dataset for this task. No other thread may use the dataset meanwhile."""
        if isinstance(task, ReadStream) or task.header is None:
            return False
        if not self._begins_attempt(task, task.header) or not self._config.checks_for_changes:
            return False
        # A worker that is meant to keep its state refuses only a pass that has not begun, whose loading may be in vain.
        return task.header.early or not self._config.keeps_state

    def _begins_attempt(self, task: Task, header: TaskHeader) -> bool:
        """Whether a task takes the worker from one attempt to another. Collating for an earlier attempt does not."""
        if self.attempt is None or header.attempt == self.attempt:
            return False
        return header.attempt > self.attempt or not isinstance(task, Collate)

    def _has_changed(self) -> bool:
        """Once the answer is yes, it stays so."""
        if self._changed:
            return True
        current = fingerprint_worker(self._roots, self._config.inspection_budget, hashing=True, baseline=self._baseline)
        may_hide_change = current.unverifiable_reason is not None and not self._config.keeps_state
        self._changed = may_hide_change or current.digest != self._baseline.digest
        return self._changed
