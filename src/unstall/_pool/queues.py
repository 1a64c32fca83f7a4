"""The portable pool's queues, which lie in the main process. Threads move tasks from them to the workers."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable

from unstall._pool.base import POLL_SECONDS
from unstall._transport.messages import Done, Reply, Retry

_TaskQueue = deque[tuple[int, bytes]]  # the id of each task, and the encoded task


class TaskQueues:
    """The tasks that wait for a worker, and the replies that wait for the pool. Any thread may use it.

    There is a private queue for each worker, and an urgent and a common one for all. A `PortablePool` owns it, and
    closes it as it stops.
    """

    def __init__(self) -> None:
        self.closed = False
        self.replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._private: dict[int, _TaskQueue] = {}
        self._urgent = _TaskQueue()
        self._common = _TaskQueue()
        self._holders: dict[int, int] = {}  # the worker that has taken each unanswered task

    def add_worker(self, worker: int) -> None:
        """Give a worker an empty private queue, and forget the tasks that an earlier one of that number held."""
        with self._changed:
            self._private[worker] = _TaskQueue()
            self._holders = {task_id: holder for task_id, holder in self._holders.items() if holder != worker}

    def remove_worker(self, worker: int) -> None:
        """Drop a worker's private queue, and end any wait in `next_for` on its behalf."""
        with self._changed:
            self._private.pop(worker, None)
            self._changed.notify_all()

    def put(self, task_id: int, payload: bytes, worker: int | None, urgent: bool) -> None:
        """Queue a task for one worker, or for any. A task for a worker that has been removed is dropped."""
        with self._changed:
            if worker is None:
                tasks = self._urgent if urgent else self._common
                tasks.append((task_id, payload))
                self._changed.notify()
            elif worker in self._private:
                self._private[worker].append((task_id, payload))
                self._changed.notify_all()

    def next_for(self, worker: int) -> bytes | None:
        """Wait for the most pressing task that a worker may take. None means that the worker is to stop."""
        with self._changed:
            while not self.closed and worker in self._private:
                for tasks in (self._private[worker], self._urgent, self._common):
                    if tasks:
                        task_id, payload = tasks.popleft()
                        self._holders[task_id] = worker
                        return payload
                self._changed.wait()
        return None

    def held_by(self, worker: int) -> list[int]:
        """The ids of the tasks that a worker has taken, and whose replies have not been collected."""
        with self._changed:
            return [task_id for task_id, holder in self._holders.items() if holder == worker]

    def withdraw(self) -> list[bytes]:
        """Empty the common queue, and return its tasks."""
        with self._changed:
            payloads = [payload for _, payload in self._common]
            self._common.clear()
        return payloads

    def collect(self, timeout: float, decode: Callable[[bytes], Reply]) -> list[Reply]:
        """The replies so far, after waiting up to `timeout` seconds for the first. May return early with none."""
        replies = []
        with contextlib.suppress(queue.Empty):
            payload = self.replies.get(block=timeout > 0, timeout=min(timeout, POLL_SECONDS))
            while True:
                replies.append(decode(payload))
                payload = self.replies.get_nowait()
        with self._changed:
            for reply in replies:
                if isinstance(reply, Done | Retry):
                    self._holders.pop(reply.id, None)
        return replies

    def close(self) -> None:
        """Make `next_for` return None from here on, also to the threads that wait in it."""
        with self._changed:
            self.closed = True
            self._changed.notify_all()
