"""Task queues in the trainer, for pools whose workers are attended by threads."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from unstall._pool.base import PATROL_SECONDS
from unstall._transport.messages import Done, Reply, Retry

_Waiting = deque[tuple[int, Any]]  # the id of each task, and the task in the form in which it travels


class Queues:
    def __init__(self) -> None:
        self.closed = False
        self.replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._lines: dict[int, _Waiting] = {}
        self._urgent, self._common = _Waiting(), _Waiting()
        self._holders: dict[int, int] = {}  # the worker that has taken each unanswered task

    def enrol(self, worker: int) -> None:
        with self._changed:
            self._lines[worker] = _Waiting()
            self._holders = {task: holder for task, holder in self._holders.items() if holder != worker}

    def dismiss(self, worker: int) -> None:
        with self._changed:
            self._lines.pop(worker, None)
            self._changed.notify_all()

    def put(self, number: int, task: Any, worker: int | None, urgent: bool) -> None:
        with self._changed:
            if worker is None:
                (self._urgent if urgent else self._common).append((number, task))
                self._changed.notify()
            elif worker in self._lines:
                self._lines[worker].append((number, task))
                self._changed.notify_all()

    def next_for(self, worker: int) -> Any:
        """Waits for the most pressing task. None means that the worker is to stop."""
        with self._changed:
            while not self.closed and worker in self._lines:
                for tasks in (self._lines[worker], self._urgent, self._common):
                    if tasks:
                        number, task = tasks.popleft()
                        self._holders[number] = worker
                        return task
                self._changed.wait()
        return None

    def held_by(self, worker: int) -> list[int]:
        with self._changed:
            return [task for task, holder in self._holders.items() if holder == worker]

    def withdraw(self) -> list[Any]:
        with self._changed:
            tasks = [task for _, task in self._common]
            self._common.clear()
        return tasks

    def collect(self, timeout: float, decode: Callable[[Any], Reply]) -> list[Reply]:
        replies = []
        with contextlib.suppress(queue.Empty):
            replies.append(decode(self.replies.get(timeout > 0, min(timeout, PATROL_SECONDS))))
            while True:
                replies.append(decode(self.replies.get_nowait()))
        with self._changed:
            for reply in replies:
                if isinstance(reply, Done | Retry):
                    self._holders.pop(reply.id, None)
        return replies

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()
