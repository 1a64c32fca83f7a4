"""What a worker was doing when it died or hung, in words; and whether a sample is to blame. Pure logic."""

from collections import Counter
from collections.abc import Mapping

from unstall._errors import name_index, name_indices
from unstall._transport.messages import Collate, LoadBatches, LoadSamples, Task, WorkerConfig
from unstall._transport.status import COLLATING, TaskPosition

# Running out of memory kills at another place each time, so a task that is there at so many deaths is blamed whole.
_MOST_DEATHS_IN_A_TASK = 4


def describe(task: Task, spot: TaskPosition, config: WorkerConfig) -> str:
    if isinstance(task, LoadSamples):
        keys = task.keys
    elif isinstance(task, LoadBatches | Collate):
        keys = (
            task.batch.keys if isinstance(task, Collate) else task.batches[min(spot.batch, len(task.batches) - 1)].keys
        )
        keys = keys if config.batched else [keys]
    else:
        return "reading the iterable dataset"
    if 0 <= spot.place < len(keys):
        return f"loading {name_index(keys[spot.place])}"
    if spot.place >= 0:
        return f"loading a replacement for one of {name_indices(keys)}"
    return f"{'making the batch of' if spot.place == COLLATING else 'loading'} {name_indices(keys)}"


class CrashTracker:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._suspects: dict[int, Counter[TaskPosition]] = {}
        self._deaths: Counter[int] = Counter()

    def judge(self, spots: list[TaskPosition], tasks: Mapping[int, Task], death: str) -> dict[TaskPosition, str]:
        """The spots that no worker should go to again, with the error that each is to raise instead."""
        verdicts = {}
        self._deaths.update({spot.task for spot in spots})
        for spot in spots:
            seen = self._suspects.setdefault(spot.task, Counter())
            seen[spot] += 1
            if seen[spot] < 2 and self._deaths[spot.task] < _MOST_DEATHS_IN_A_TASK:
                continue
            times, blamed = (2, spot) if seen[spot] > 1 else (self._deaths[spot.task], spot._replace(place=COLLATING))
            doing = describe(tasks[spot.task], blamed, self._config)
            verdicts[blamed] = f"A DataLoader worker died {times} times while {doing}. The last time, it {death}."
            del self._deaths[spot.task]
        return verdicts

    def close_case(self, task: int) -> None:
        if self._suspects:
            self._suspects.pop(task, None)
            self._deaths.pop(task, None)
