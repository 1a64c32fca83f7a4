"""Follows the workers that are replaying a stream, so that the user sees progress and a ``timeout`` does not strike."""

from unstall._pool.base import Pool
from unstall._util.replay_progress import ReplayProgress

REPLAY_POLL_SECONDS = 0.25


class ReplayWatch:
    """A supervisor owns one for its life. It is idle unless a task has been sent that begins with a replay."""

    def __init__(self, pool: Pool, is_shown: bool) -> None:
        self._pool = pool
        self._is_shown = is_shown
        self._replays: dict[int, tuple[int, int]] = {}  # by the id of the task: its worker, and how many batches
        self._replayed: dict[int, int] = {}  # by the same id, how many of them have been read
        self._progress: ReplayProgress | None = None

    @property
    def is_active(self) -> bool:
        return bool(self._replays)

    def add(self, task_id: int, worker: int, batches: int) -> None:
        if batches:
            self._replays[task_id] = worker, batches

    def has_advanced(self) -> bool:
        """Look at the workers, show their progress, and return whether there has been any since the last call."""
        if self._progress is None:
            self._progress = ReplayProgress(sum(batches for _, batches in self._replays.values()), self._is_shown)
        before = dict(self._replayed)
        for task_id, (worker, _) in self._replays.items():
            for position in self._pool.activity(worker).positions:
                if position.task == task_id and position.batch:
                    self._replayed[task_id] = position.batch
        self._progress.update(max(1, sum(self._replayed.values())))
        return self._replayed != before

    def on_answer(self, task_id: int) -> None:
        if task_id in self._replays:
            _, self._replayed[task_id] = self._replays.pop(task_id)
            if not self._replays:
                self.close()

    def close(self) -> None:
        self._replayed.clear()
        if self._progress is not None:
            self._progress.close()
            self._progress = None
