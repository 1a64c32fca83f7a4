"""Puts into words what a worker was doing when it died or hung, and decides whether a sample is to blame."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from unstall._errors import name_indices
from unstall._inspect.sample_origin import name_sample, name_samples
from unstall._transport.messages import Collate, LoadBatches, LoadSamples, ReadStream, Task, WorkerConfig
from unstall._transport.status import COLLATING, TaskPosition

_MAX_DEATHS_AT_A_POSITION = 2
# Running out of memory kills at another position each time, so after this many deaths the whole batch is blamed.
_MAX_DEATHS_IN_A_TASK = 4


def describe_position(task: Task, position: TaskPosition, config: WorkerConfig, dataset: Any) -> str:
    """Say what a thread at this position is doing, in words such as "loading dataset index 7"."""
    if isinstance(task, ReadStream):
        return "reading the iterable dataset"
    keys = _keys_at(task, position, config)
    if position.sample >= len(keys):
        return f"loading a replacement for one of {name_indices(keys)}"
    if position.sample >= 0:
        return f"loading {name_sample(dataset, keys[position.sample])}"
    if position.sample == COLLATING:
        return f"making the batch of {name_indices(keys)}"
    return f"loading {name_samples(dataset, keys)}"


def _keys_at(task: LoadBatches | LoadSamples | Collate, position: TaskPosition, config: WorkerConfig) -> Any:
    """Return the keys of the batch, or the part of a batch, that the position lies in."""
    if isinstance(task, LoadSamples):
        return task.keys
    if isinstance(task, Collate):
        batch = task.batch
    else:
        last = len(task.batches) - 1
        batch = task.batches[min(position.batch, last)]
    return batch.keys if config.batched else [batch.keys]


class CrashTracker:
    """Counts the deaths in each unanswered task, to find poisoned samples: those that kill whoever loads them.

    Each supervisor owns one, for as long as it lives.
    """

    def __init__(self, config: WorkerConfig, dataset: Any) -> None:
        self._config = config
        self._dataset = dataset
        # Both are by the id of the task.
        self._deaths_by_position: dict[int, Counter[TaskPosition]] = {}
        self._deaths: Counter[int] = Counter()

    def record_death(
        self, positions: list[TaskPosition], tasks: Mapping[int, Task], cause: str
    ) -> dict[TaskPosition, str]:
        """Count the death of a worker whose threads were at these positions.

        Returns the positions that this shows to be poisoned, each with the text of the error that a worker is to
        raise in place of going there again.
        """
        poisoned = {}
        self._deaths.update({position.task for position in positions})
        for position in positions:
            deaths_at = self._deaths_by_position.setdefault(position.task, Counter())
            deaths_at[position] += 1
            if deaths_at[position] >= _MAX_DEATHS_AT_A_POSITION:
                times = _MAX_DEATHS_AT_A_POSITION
                blamed = position
            elif self._deaths[position.task] >= _MAX_DEATHS_IN_A_TASK:
                times = self._deaths[position.task]
                blamed = position._replace(sample=COLLATING)
            else:
                continue
            doing = describe_position(tasks[position.task], blamed, self._config, self._dataset)
            poisoned[blamed] = f"A DataLoader worker died {times} times while {doing}. The last time, it {cause}."
            del self._deaths[position.task]
        return poisoned

    def forget(self, task_id: int) -> None:
        """Drop the counts of a task that has been answered."""
        if self._deaths_by_position:
            self._deaths_by_position.pop(task_id, None)
            self._deaths.pop(task_id, None)
