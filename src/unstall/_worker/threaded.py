"""A worker with ``threads_per_worker``: its threads load the samples of several tasks at once.

receiver thread --tasks--> main thread --samples to load--> loading threads
                           (collates, replies) <--loaded tasks--
"""

import queue
import threading
from collections.abc import Callable
from typing import Any

from unstall._transport.messages import Done, ReadStream, Retry, Task
from unstall._transport.status import WorkerStatus
from unstall._transport.wire import decode_task, encode_reply
from unstall._worker.fetching.threads import Preload, Threads
from unstall._worker.runner import Runner


class ThreadedWorker:
    def __init__(self, runner: Runner, dataset: Any, status: WorkerStatus) -> None:
        self._runner = runner
        self._inbox: queue.SimpleQueue[Preload | tuple[bytes | None, memoryview]] = queue.SimpleQueue()
        self._cells: queue.SimpleQueue[memoryview] = queue.SimpleQueue()
        for cell in status.cells:
            self._cells.put(cell)
        self._open: dict[int, tuple[Task, memoryview]] = {}
        self._hungry, self._accepted = threading.Event(), threading.Semaphore(0)
        self._threads = Threads(dataset, status.thread_statuses[1:], self._hungry.set)

    def serve(self, receive: Callable[[memoryview], bytes | None], send: Callable[[bytes], None]) -> None:
        self._send = send
        threading.Thread(target=self._receive, args=(receive,), name="unstall-receiver", daemon=True).start()
        while True:
            message = self._inbox.get()
            if isinstance(message, Preload):
                self._finish(message)
            elif message[0] is None:
                return
            else:
                self._accept(decode_task(message[0]), message[1])
                self._accepted.release()

    def _receive(self, receive: Callable[[memoryview], bytes | None]) -> None:
        """Takes a task whenever no sample waits for a thread, and so leaves the others to workers that have room."""
        cell = self._cells.get()
        try:
            while (payload := receive(cell)) is not None:
                self._inbox.put((payload, cell))
                self._accepted.acquire()
                self._hungry.clear()
                if self._threads.has_backlog():
                    self._hungry.wait()
                cell = self._cells.get()
        finally:
            self._inbox.put((None, cell))

    def _accept(self, task: Task, cell: memoryview) -> None:
        assert not isinstance(task, ReadStream)
        assert task.header is not None
        runner = self._runner
        # After a death a task runs alone, so that a second one can be blamed on a sample.
        alone = task.header.poisoned is not None
        while self._open and (alone or runner.change_check.must_verify(task)):
            preload = self._inbox.get()
            assert isinstance(preload, Preload)
            self._finish(preload)
        if not runner.change_check.admit(task):
            self._reply(Retry(task.id, "changed"), cell)
        elif alone or (batches := runner.begin_preload(task)) is None:
            self._reply(runner.perform(task), cell)
        else:
            self._open[task.id] = task, cell
            self._threads.submit(Preload(batches, runner.takes_batches, self._inbox.put, task.id))

    def _finish(self, preload: Preload) -> None:
        task, cell = self._open.pop(preload.task)
        self._reply(self._runner.perform(task, preload), cell)

    def _reply(self, reply: Done | Retry, cell: memoryview) -> None:
        self._send(encode_reply(reply))
        self._cells.put(cell)
