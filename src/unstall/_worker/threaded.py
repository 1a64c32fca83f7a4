"""A worker with ``threads_per_worker``: its threads load the samples of several tasks at once.

receiver thread --tasks--> main thread --samples to load--> loading threads
                           (collates, replies) <--loaded tasks--
"""

import queue
import threading
from collections.abc import Callable

from unstall._transport.messages import Done, ReadStream, Retry, Task
from unstall._transport.status import WorkerStatus
from unstall._transport.wire import decode_task, encode_reply, is_retire
from unstall._worker.fetching.threads import LoadingThreads, Preload
from unstall._worker.runner import Runner
from unstall._worker.worker_context import WorkerContext

# An encoded task, or None when the worker is to stop; and the cell of the worker's status that shows the task's id.
_Received = tuple[bytes | None, memoryview]


class ThreadedWorker:
    """Takes the place of the plain loop over tasks, in a worker that has loading threads.

    The worker's loop owns it, and it lasts as long as the worker. It owns the loading threads.
    """

    def __init__(self, worker: WorkerContext, runner: Runner, status: WorkerStatus) -> None:
        self._worker = worker
        self._runner = runner
        # What the main thread waits on: new tasks from the receiver, and finished preloads from the loading threads.
        self._inbox: queue.SimpleQueue[_Received | Preload] = queue.SimpleQueue()
        self._free_cells: queue.SimpleQueue[memoryview] = queue.SimpleQueue()
        for cell in status.cells:
            self._free_cells.put(cell)
        self._loading_tasks: dict[int, tuple[Task, memoryview]] = {}  # by id, each with its cell
        self._backlog_emptied = threading.Event()
        self._task_accepted = threading.Semaphore(0)
        assert worker.thread_guard is not None
        self._guard = worker.thread_guard
        self._threads = LoadingThreads(
            worker.dataset, self._guard, status.thread_statuses[1:], self._backlog_emptied.set
        )

    def serve(self, receive: Callable[[memoryview], bytes | None], send: Callable[[bytes], None]) -> None:
        """Answer tasks until `receive` gives None. The caller is the main thread; a new thread calls `receive`."""
        self._send = send
        threading.Thread(target=self._receive, args=(receive,), name="unstall-receiver", daemon=True).start()
        while True:
            message = self._inbox.get()
            if isinstance(message, Preload):
                self._finish(message)
                continue
            payload, cell = message
            if payload is None:
                return
            if is_retire(payload):
                self._finish_all()
                return
            self._accept(decode_task(payload), cell)
            self._task_accepted.release()

    def _receive(self, receive: Callable[[memoryview], bytes | None]) -> None:
        """Take a task whenever no sample waits for a thread, and so leave the others to workers that have room."""
        cell = self._free_cells.get()
        try:
            while (payload := receive(cell)) is not None:
                self._inbox.put((payload, cell))
                self._task_accepted.acquire()
                self._backlog_emptied.clear()
                if self._threads.has_backlog():
                    self._backlog_emptied.wait()
                cell = self._free_cells.get()
        finally:
            self._inbox.put((None, cell))

    def _accept(self, task: Task, cell: memoryview) -> None:
        """Give a task's samples to the threads, or run it on this thread if they cannot help."""
        assert not isinstance(task, ReadStream)
        assert task.header is not None
        change_check = self._worker.change_check
        assert change_check is not None
        # A task that a worker has died with runs alone, so that a second death can be blamed on a sample.
        runs_alone = task.header.poisoned is not None
        if runs_alone or change_check.must_verify(task):
            self._finish_all()
        if not change_check.admit(task):
            self._reply(Retry(task.id, "changed", change_check.facts), cell)
            return
        batches = None
        if not runs_alone:
            with self._guard.between_calls():
                batches = self._runner.begin_preload(task)
        if batches is None:
            with self._guard.between_calls():
                reply = self._runner.run_admitted(task)
            self._reply(reply, cell)
            return
        self._loading_tasks[task.id] = task, cell
        self._threads.submit(
            Preload(batches, at_once=self._worker.takes_batches, finished=self._inbox.put, task_id=task.id)
        )

    def _finish_all(self) -> None:
        """Wait for the threads to load all that they have been given, and answer those tasks."""
        while self._loading_tasks:
            preload = self._inbox.get()
            assert isinstance(preload, Preload)  # the receiver waits until its latest task has been accepted
            self._finish(preload)

    def _finish(self, preload: Preload) -> None:
        """Run the rest of a task whose samples the threads have loaded."""
        task, cell = self._loading_tasks.pop(preload.task_id)
        change_check = self._worker.change_check
        assert change_check is not None
        self._guard.review()
        if self._guard.warning is not None:
            change_check.note_warning(self._guard.warning)
        with self._guard.between_calls():
            reply = self._runner.run_admitted(task, preload)
        self._reply(reply, cell)

    def _reply(self, reply: Done | Retry, cell: memoryview) -> None:
        self._send(encode_reply(reply))
        self._free_cells.put(cell)
