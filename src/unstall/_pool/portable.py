"""The pool for every other system. Two threads attend each worker, over pipes of its own.

The threads compete with training for the GIL, but share no lock with a process that could be killed.
"""

import contextlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.util import Finalize
from typing import Any

import psutil

from unstall._pool import pickled_dataset
from unstall._pool.base import GRACE_SECONDS, PATROL_SECONDS, STACK_SECONDS
from unstall._pool.children import Child, start_process
from unstall._pool.dataset_file import write_dataset
from unstall._pool.monitoring import WorkerStatuses, own_stacks, users_frames
from unstall._pool.queues import Queues
from unstall._transport.arena import Arena
from unstall._transport.file_store import FileStore
from unstall._transport.messages import Exited, Reply, Task, UserObjects, WorkerConfig
from unstall._transport.status import Activity, WorkerStatus
from unstall._transport.wire import decode_reply, decode_task, encode_reply, encode_task
from unstall._worker import process
from unstall._worker.handles import remember_offsets
from unstall._worker.heap import limit_thread_heaps
from unstall._worker.loop import encode_failure, reporting_limits, serve


class PortableLauncher:
    def __init__(self, user_objects: UserObjects, context: Any, arena: Arena) -> None:
        assert isinstance(arena.store, FileStore)
        self._arena = arena
        self._folder = arena.store.folder  # the workers remove it if the trainer is killed
        self.context = context
        self._user_objects: UserObjects | str = user_objects
        self._inherited: list[Any] = []
        if context.get_start_method() != "fork":
            descriptor, self._user_objects = tempfile.mkstemp(prefix="dataset-", dir=self._folder)
            Finalize(self, _remove, (self._user_objects,), exitpriority=0)
            try:
                self._inherited = write_dataset(user_objects, descriptor).inherited
            finally:
                os.close(descriptor)

    def start(self, config: WorkerConfig) -> "PortablePool":
        return PortablePool(self, WorkerStatuses(self._arena, config))

    def start_worker(self, config: WorkerConfig, worker: int, pipes: list[Any]) -> Child:
        """The arguments are small, so no start waits for a worker's imports."""
        remember_offsets()
        arguments = pipes, os.getpid(), self._user_objects, self._inherited, self._folder, config, worker
        return start_process(self.context, f"unstall-worker-{worker}", _run_worker, *arguments)

    def is_alive(self) -> bool:
        return True

    def lasting_part(self) -> object:
        return None


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


class _Attendant:
    """One thread hears a worker. The other gives it a task whenever it has asked for one, with an empty message."""

    def __init__(self, launcher: PortableLauncher, config: WorkerConfig, worker: int, queues: Queues) -> None:
        self._worker, self._queues = worker, queues
        ours, theirs = zip(*(launcher.context.Pipe() for _ in range(3)), strict=True)
        self._tasks, self._replies, self.questions = ours
        try:
            self.process = launcher.start_worker(config, worker, list(theirs))
        finally:
            for pipe in theirs:
                pipe.close()
        self._asked = threading.Semaphore(0)
        self.threads = [threading.Thread(target=work, daemon=True) for work in (self._hear, self._executor)]

    def _hear(self) -> None:
        try:
            while self._replies in wait([self._replies, self.process.sentinel]):
                if payload := self._replies.recv_bytes():
                    self._queues.replies.put(payload)
                else:
                    self._asked.release()
        except (EOFError, OSError):
            pass
        except MemoryError as error:
            self._queues.replies.put(encode_failure(error, "sending a batch to the trainer", self._worker))
        self._queues.dismiss(self._worker)
        self._asked.release()
        if not self._queues.closed:
            self.process.join(GRACE_SECONDS)
            self.process.kill()
            self.process.join(GRACE_SECONDS)
            self.threads[1].join(GRACE_SECONDS)
            self._queues.replies.put(encode_reply(Exited(self._worker, self.process.pid, self.process.exitcode)))
        self._replies.close()

    def _executor(self) -> None:
        with contextlib.suppress(OSError), self._tasks:
            while self._asked.acquire() and (task := self._queues.next_for(self._worker)) is not None:
                self._tasks.send_bytes(task)
            self._tasks.send_bytes(b"")


class PortablePool:
    def __init__(self, launcher: PortableLauncher, boards: WorkerStatuses) -> None:
        self._launcher, self._boards, self._queues = launcher, boards, Queues()
        self._attendants: dict[int, _Attendant] = {}
        self._stop = Finalize(self, _stop_pool, (self._queues, self._attendants), exitpriority=20)
        limit_thread_heaps()
        try:
            self._start_worker(range(boards.config.workers))
        except BaseException:  # the traceback would keep the descriptors and the workers
            self.close()
            raise

    def start_worker(self, worker: int) -> None:
        self._boards.of(worker).clear()
        self._start_worker([worker])

    def _start_worker(self, workers: Sequence[int]) -> None:
        for worker in workers:
            self._queues.enrol(worker)
            self._attendants[worker] = _Attendant(self._launcher, self._boards.config, worker, self._queues)
        for worker in workers:  # only now: a fork must not copy a thread in mid-step
            for thread in reversed(self._attendants[worker].threads):
                thread.start()

    def activity(self, worker: int) -> Activity:
        return self._boards.of(worker).activity()._replace(tasks=self._queues.held_by(worker))

    def stack(self, worker: int) -> str:
        questions = self._attendants[worker].questions
        with contextlib.suppress(EOFError, OSError):
            while questions.poll():  # a late answer to an earlier question
                questions.recv()
            questions.send_bytes(b"")
            if questions.poll(STACK_SECONDS):
                return users_frames(questions.recv())
        return ""

    def submit(self, task: Task, worker: int | None = None, urgent: bool = False) -> None:
        self._queues.put(task.id, encode_task(task), worker, urgent)

    def withdraw(self) -> list[Task]:
        return [decode_task(payload) for payload in self._queues.withdraw()]

    def collect(self, timeout: float) -> list[Reply]:
        return self._queues.collect(timeout, decode_reply)

    def close(self) -> None:
        self._stop()


def _stop_pool(queues: Queues, attendants: dict[int, _Attendant]) -> None:
    queues.close()
    deadline = time.monotonic() + GRACE_SECONDS
    for attendant in attendants.values():
        attendant.process.join(max(0.0, deadline - time.monotonic()))
        attendant.process.kill()
        attendant.process.join()
    for attendant in attendants.values():
        attendant.questions.close()
        for thread in attendant.threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(GRACE_SECONDS)
    attendants.clear()  # each process holds descriptors


class _PipeLink:
    def __init__(self, tasks: "Connection[Any, Any]", replies: "Connection[Any, Any]") -> None:
        self._tasks, self._replies, self._sending = tasks, replies, threading.Lock()

    def receive(self, cell: memoryview) -> bytes | None:
        self.send(b"")
        return self._tasks.recv_bytes() or None

    def receive_urgent(self, cell: memoryview) -> None:
        return None

    def send(self, payload: bytes) -> None:
        with self._sending:
            self._replies.send_bytes(payload)


def _run_worker(
    pipes: list[Any],
    trainer: int,
    user_objects: UserObjects | str,
    inherited: list[Any],
    folder: str,
    config: WorkerConfig,
    worker_id: int,
) -> None:
    process.reset_signals()
    tasks, replies, questions = pipes
    link = _PipeLink(tasks, replies)

    def load() -> UserObjects:
        loaded = user_objects
        if isinstance(loaded, str):
            with open(loaded, "rb") as file:
                loaded = pickled_dataset.unload(file.fileno(), inherited)
        process.limit_threads()
        return loaded

    with reporting_limits(worker_id, link.send):
        try:
            watched = psutil.Process(trainer)
        except psutil.NoSuchProcess:
            shutil.rmtree(folder, ignore_errors=True)
            return
        limit_thread_heaps()
        watcher = threading.Thread(target=_watch, args=(watched, folder, questions), daemon=True)
        watcher.start()
        try:
            serve(
                load,
                config,
                worker_id,
                None,
                WorkerStatus.open(config, worker_id, None),
                link,
                isinstance(user_objects, UserObjects),
            )
        except (EOFError, ConnectionError):
            watcher.join()


def _watch(trainer: psutil.Process, folder: str, questions: "Connection[Any, Any]") -> None:
    """Shows the worker's stack when asked, and ends the worker with the trainer."""
    while process.is_running(trainer):
        try:
            if questions.poll(PATROL_SECONDS):
                questions.recv_bytes()
                questions.send(own_stacks())
        except (EOFError, OSError):
            time.sleep(PATROL_SECONDS / 10)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
