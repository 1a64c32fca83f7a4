"""Follows where each worker's copy of a stream stands, so that a new worker can take its place. No I/O."""

from collections import Counter
from collections.abc import Sequence

from unstall._transport.messages import ReadStream, StreamNews
from unstall._transport.worker_state import WorkerState

_MAX_DEATHS_AT_A_BATCH = 2


class StreamTracker:
    """Holds each worker's state as of its last answer. A supervisor of a stream's workers owns one."""

    def __init__(self, first_states: Sequence[WorkerState | None], is_replayable: bool, uses_states: bool) -> None:
        """`is_replayable` says that the stream is known to give the same items again: it may be a queue."""
        self._states = list(first_states)
        self._pass_numbers: dict[int, int] = {}  # by worker, of its state. A first state has none
        self._informed: set[int] = set()  # the workers whose processes have been told where to begin
        self._deaths: Counter[int] = Counter()  # by worker, since its last answer
        self._is_replayable = is_replayable
        self._uses_states = uses_states

    def address(self, task: ReadStream, worker: int) -> ReadStream:
        """Return the task as it is to be sent. The first that a process gets tells it where to begin."""
        if worker in self._informed:
            return task
        self._informed.add(worker)
        state = self._states[worker]
        if state is not None and self._pass_numbers.get(worker, task.pass_number) != task.pass_number:
            state = state.carried_over()
        return task._replace(resume_from=state)

    def on_answer(self, task: ReadStream, worker: int, news: StreamNews) -> WorkerState:
        """Return the worker's whole state after this task."""
        last = None if news.is_first else self._states[worker]
        state = (last or WorkerState())._replace(**news.changes)
        self._states[worker] = state
        self._pass_numbers[worker] = task.pass_number
        self._deaths[worker] = 0
        if state.snapshot is not None or state.has_own_state:
            self._is_replayable = self._is_replayable or self._uses_states
        return state

    def on_death(self, worker: int) -> str | None:
        """Prepare for a new process. Returns None, or else a sentence that says why there can be none."""
        if not self._is_replayable:
            if not self._uses_states:
                return ""
            return " If the IterableDataset gives the same items each time, resume='replay' lets a new worker go on."
        self._deaths[worker] += 1
        if self._deaths[worker] >= _MAX_DEATHS_AT_A_BATCH:
            return f" That has happened {_MAX_DEATHS_AT_A_BATCH} times at the same batch."
        self._informed.discard(worker)
        state = self._states[worker]
        if state is not None and state.loss is not None:
            self._states[worker] = state.without_snapshot()
        return None

    def forget(self) -> None:
        """Begin anew, since every worker is a clean one."""
        self._states = [None] * len(self._states)
        self._pass_numbers.clear()
        self._informed.clear()
