"""The state of one task while a worker runs it."""

import operator
from collections.abc import Callable
from time import perf_counter
from typing import Any

from unstall._system.thread_counters import ThreadCounter
from unstall._transport.failure import Failure
from unstall._transport.messages import TaskHeader
from unstall._transport.worker_state import CopyState
from unstall._worker.fetching.fetcher import PoisonedPositions, Purpose
from unstall._worker.seeding.seeder import Seeder
from unstall._worker.tasks.first_sample import FirstSample

# How often a task looks for urgent ones. A collation that had to wait for the end of a long task would hold up a
# batch that is all but ready.
PAUSE_EVERY_SECONDS = 1e-3

# Runs the urgent tasks that are waiting. It is given the context of the task that pauses for them.
RunUrgentTasks = Callable[["TaskContext"], None]


class TaskContext:
    """All that belongs to one task: its header, its timings, its bad samples, and the outcome being worked on.

    The runner makes one for each task, and drops it once the reply is made. An urgent task that runs between two
    samples of another has its own.
    """

    __slots__ = (
        "_last_pause",
        "_read_counter",
        "_run_urgent_tasks",
        "_seeder",
        "bad",
        "before_later_sample",
        "collating_seconds",
        "copy_states",
        "first_sample",
        "header",
        "loading_seconds",
        "outcome",
        "paused_seconds",
        "poisoned",
        "started",
        "task_id",
    )

    def __init__(
        self,
        task_id: int,
        header: TaskHeader | None,
        seeder: Seeder | None,
        run_urgent_tasks: RunUrgentTasks,
        read_counter: ThreadCounter,
    ) -> None:
        """There is no header and no seeder in a worker that seeds as torch's do."""
        self.task_id = task_id
        self.header = header
        self.poisoned: PoisonedPositions | None = None if header is None else header.poisoned
        # The task, and the position in its reply of the batch or sample that is being made.
        self.outcome = task_id, 0
        # For the position of a batch in the task, the keys that were left out of it, each with its error.
        self.bad: dict[int, list[tuple[Any, Failure]]] = {}
        self.copy_states: dict[int, CopyState] | None = None  # by the position of a batch in the task
        self.started = perf_counter()
        self.loading_seconds = 0.0
        self.collating_seconds = 0.0
        self.paused_seconds = 0.0
        self._last_pause = self.started
        self.first_sample: FirstSample | None = None  # only if the samples are loaded one by one, on this thread
        self.before_later_sample: Callable[[], None] | None = None  # called before each but the first
        self._read_counter = read_counter
        self._seeder = seeder
        self._run_urgent_tasks = run_urgent_tasks

    def prepare_call(self, purpose: Purpose, position: int, key: Any) -> None:
        """Get ready for one call of the dataset: pause for urgent tasks if it is time to, then seed the generators."""
        first_sample = self.first_sample
        if first_sample is not None and first_sample.seconds is None:
            first_sample.end()
        now = perf_counter()
        if now - self._last_pause > PAUSE_EVERY_SECONDS:
            self._run_urgent_tasks(self)
            self._last_pause = now
        assert self.header is not None
        assert self._seeder is not None
        if purpose == "sample" and self.header.pass_info.by_index:
            position = operator.index(key)
        self._seeder.seed(purpose, position, self.outcome)
        if first_sample is None and purpose == "sample":
            self.first_sample = FirstSample(self._read_counter)
        elif self.before_later_sample is not None and purpose == "sample":
            self.before_later_sample()

    def record_pause(self, seconds: float) -> None:
        """Leave the time of an urgent task out of this task's cost."""
        self.paused_seconds += seconds
        self.loading_seconds -= seconds  # a pause falls within the timing of a load
