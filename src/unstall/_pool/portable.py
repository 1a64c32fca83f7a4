"""The pool for systems other than Linux. Each worker has pipes of its own, and two threads here that serve them.

The threads compete with training for the GIL, but share no lock with a process that could be killed.
`portable_worker` is the other end of the pipes.
"""

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from multiprocessing.util import Finalize
from typing import Any

from unstall._pool.base import GRACE_SECONDS, STACK_SECONDS
from unstall._pool.children import ChildProcess, start_process
from unstall._pool.dataset_file import write_dataset
from unstall._pool.monitoring import WorkerStatuses, user_stacks
from unstall._pool.portable_worker import WorkerPipes, run_worker
from unstall._pool.queues import TaskQueues
from unstall._pool.stop_timer import StopTimer
from unstall._transport.arena import Arena
from unstall._transport.file_store import FileStore
from unstall._transport.messages import Exited, Reply, Retire, Task, UserObjects, WorkerConfig
from unstall._transport.status import Activity
from unstall._transport.wire import decode_reply, decode_task, encode_reply, encode_task
from unstall._worker.handles import remember_offsets
from unstall._worker.heap import limit_thread_heaps
from unstall._worker.loop import encode_failure


class PortableLauncher:
    """A `Launcher` whose workers are children of the main process.

    Unless they are forked, it pickles the dataset into a temporary file. Its pools refer to it, so the file is removed
    only once they and the `WorkerFactory` have let go.
    """

    def __init__(self, user_objects: UserObjects, context: Any, arena: Arena) -> None:
        assert isinstance(arena.store, FileStore)
        self.context = context
        self._arena = arena
        self._folder = arena.store.folder  # the workers remove it if the main process is killed
        self._objects_or_path: UserObjects | str = user_objects
        self._inherited: list[Any] = []
        self.renews_workers = False  # a fork would get the dataset as it is by then, and a spawn takes seconds
        if context.get_start_method() != "fork":
            self._write_dataset(user_objects)

    def _write_dataset(self, user_objects: UserObjects) -> None:
        descriptor, self._objects_or_path = tempfile.mkstemp(prefix="dataset-", dir=self._folder)
        Finalize(self, _remove, (self._objects_or_path,), exitpriority=0)  # at exit, after the workers have stopped
        try:
            self._inherited = write_dataset(user_objects, descriptor).inherited
        finally:
            os.close(descriptor)

    def start(self, config: WorkerConfig) -> "PortablePool":
        return PortablePool(self, WorkerStatuses(self._arena, config))

    def start_worker(self, config: WorkerConfig, worker: int, pipes: WorkerPipes) -> ChildProcess:
        """Start one worker's process. Its arguments are small, so this does not wait for the worker's imports."""
        remember_offsets()
        arguments = (pipes, os.getpid(), self._objects_or_path, self._inherited, self._folder, config, worker)
        return start_process(self.context, f"unstall-worker-{worker}", run_worker, *arguments)

    def is_alive(self) -> bool:
        return True

    def reusable_part(self) -> object:
        return None


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


class _PipedWorker:
    """One worker's process, the main process's ends of its pipes, and the two threads that serve them.

    The receiver passes the worker's replies on. The sender gives the worker a task whenever it has asked for one, which
    it does with an empty message. The pool owns this until it stops, or replaces the worker.
    """

    def __init__(self, launcher: PortableLauncher, config: WorkerConfig, worker: int, queues: TaskQueues) -> None:
        self._worker = worker
        self._queues = queues
        pairs = [launcher.context.Pipe() for _ in WorkerPipes._fields]
        our_ends, their_ends = zip(*pairs, strict=True)
        self.pipes = WorkerPipes(*our_ends)
        try:
            self.process = launcher.start_worker(config, worker, WorkerPipes(*their_ends))
        finally:
            for end in their_ends:
                end.close()
        self._task_requests = threading.Semaphore(0)
        self._receiver = threading.Thread(target=self._run_receiver, daemon=True)
        self._sender = threading.Thread(target=self._run_sender, daemon=True)

    def start_threads(self) -> None:
        self._sender.start()  # first, since the receiver joins it
        self._receiver.start()

    def join_threads(self) -> None:
        for thread in (self._receiver, self._sender):
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(GRACE_SECONDS)

    def _run_receiver(self) -> None:
        try:
            self._receive_replies()
        except (EOFError, OSError):
            pass
        except MemoryError as error:
            self._queues.replies.put(encode_failure(error, "sending a batch to the main process", self._worker))
        # Wake the sender, whether it waits for a task or for a request.
        self._queues.remove_worker(self._worker)
        self._task_requests.release()
        if not self._queues.closed:
            self._report_exit()
        self.pipes.replies.close()

    def _receive_replies(self) -> None:
        """Returns or raises once the worker has ended, and all that it sent has been read."""
        replies = self.pipes.replies
        while replies in wait([replies, self.process.sentinel]):
            payload = replies.recv_bytes()
            if payload:
                self._queues.replies.put(payload)
            else:
                self._task_requests.release()

    def _report_exit(self) -> None:
        """Make sure that the worker and the sender have ended, and then tell the pool."""
        self.process.join(GRACE_SECONDS)
        self.process.kill()
        self.process.join(GRACE_SECONDS)
        self._sender.join(GRACE_SECONDS)
        exited = Exited(self._worker, self.process.pid, self.process.exitcode)
        self._queues.replies.put(encode_reply(exited))

    def _run_sender(self) -> None:
        with contextlib.suppress(OSError), self.pipes.tasks as tasks:
            while True:
                self._task_requests.acquire()
                payload = self._queues.next_for(self._worker)
                if payload is None:
                    break
                tasks.send_bytes(payload)
            tasks.send_bytes(b"")  # this stops the worker


class PortablePool:
    """A `Pool` that needs only multiprocessing's pipes. Its workers stop when it is closed or dropped."""

    def __init__(self, launcher: PortableLauncher, statuses: WorkerStatuses) -> None:
        self._launcher = launcher
        self._statuses = statuses
        self._queues = TaskQueues()
        self._workers: dict[int, _PipedWorker] = {}
        self._stop = Finalize(self, _stop_pool, (self._queues, self._workers), exitpriority=20)
        self._stop_timer = StopTimer(self._stop)
        limit_thread_heaps()
        try:
            self._start_workers(range(statuses.config.workers), statuses.config)
        except BaseException:  # the traceback would keep the descriptors and the workers
            self.close()
            raise

    def start_worker(self, worker: int, base_seed: int) -> None:
        self._statuses.of(worker).clear()
        self._start_workers([worker], self._statuses.config._replace(base_seed=base_seed))

    def _start_workers(self, workers: Sequence[int], config: WorkerConfig) -> None:
        for worker in workers:
            self._queues.add_worker(worker)
            self._workers[worker] = _PipedWorker(self._launcher, config, worker, self._queues)
        # The threads start after all the processes, since a fork must not copy a thread in mid-step.
        for worker in workers:
            self._workers[worker].start_threads()

    def activity(self, worker: int) -> Activity:
        activity = self._statuses.of(worker).activity()
        return activity._replace(tasks=self._queues.held_by(worker))

    def stack(self, worker: int) -> str:
        pipe = self._workers[worker].pipes.stacks
        with contextlib.suppress(EOFError, OSError):
            while pipe.poll():  # a late answer to an earlier request
                pipe.recv()
            pipe.send_bytes(b"")
            if pipe.poll(STACK_SECONDS):
                return user_stacks(pipe.recv())
        return ""

    def submit(self, task: Task | Retire, worker: int | None = None, urgent: bool = False) -> None:
        self._queues.put(task.id, encode_task(task), worker, urgent)

    def withdraw(self) -> list[Task]:
        return [decode_task(payload) for payload in self._queues.withdraw()]

    def collect(self, timeout: float) -> list[Reply]:
        return self._queues.collect(timeout, decode_reply)

    def stop_after(self, seconds: float | None) -> None:
        self._stop_timer.set(seconds)

    def close(self) -> None:
        self._stop_timer.set(None)
        self._stop()


def _stop_pool(queues: TaskQueues, workers: dict[int, _PipedWorker]) -> None:
    """The pool's finalizer. It tells the workers to stop, and kills those that have not after the grace period."""
    queues.close()
    deadline = time.monotonic() + GRACE_SECONDS
    for worker in workers.values():
        worker.process.join(max(0.0, deadline - time.monotonic()))
        worker.process.kill()
        worker.process.join()
    for worker in workers.values():
        worker.pipes.stacks.close()
        worker.join_threads()
    workers.clear()  # each process holds descriptors
