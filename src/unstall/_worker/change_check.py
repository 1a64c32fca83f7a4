"""Lets a worker begin a lap, or load a sample a second time, only while its copy of the dataset is unchanged."""

from typing import Any

from unstall._inspect.fingerprint import fingerprint_worker
from unstall._inspect.walk import Fingerprint
from unstall._transport.messages import Collate, ReadStream, Task, TaskHeader, WorkerConfig


class ChangeCheck:
    def __init__(self, roots: list[Any], config: WorkerConfig, baseline: Fingerprint, changed: bool) -> None:
        self.attempt: int | None = None
        self._roots, self._config, self._baseline, self._changed = roots, config, baseline, changed

    def must_verify(self, task: Task) -> bool:
        """Whether `admit` will check the dataset, which no other thread may be using meanwhile."""
        header = self._new_attempt(task)
        return header is not None and self._config.verify and (header.early or not self._config.keeps_state)

    def admit(self, task: Task) -> bool:
        """Returns False if the dataset is no longer as a new worker's would be."""
        if isinstance(task, ReadStream) or task.header is None:
            return True
        if self.attempt is None or self._new_attempt(task):
            if self.must_verify(task) and self._has_changed():
                return False
            self.attempt = task.header.attempt
        return True

    def _new_attempt(self, task: Task) -> TaskHeader | None:
        header = None if isinstance(task, ReadStream) else task.header
        if header is None or self.attempt is None or header.attempt == self.attempt:
            return None
        return header if header.attempt > self.attempt or not isinstance(task, Collate) else None

    def _has_changed(self) -> bool:
        if not self._changed:
            now = fingerprint_worker(self._roots, self._config.inspection_budget, True, self._baseline)
            doubtful = now.doubt is not None and not self._config.keeps_state
            self._changed = doubtful or now.digest != self._baseline.digest
        return self._changed
