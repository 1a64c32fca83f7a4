"""The pool for every other system. A thread for each worker hands it tasks over a pipe of its own.

The threads compete with training for the GIL, but share no lock with a process that could be killed.
"""

import contextlib
import os
import queue
import shutil
import tempfile
import threading
import time
from collections import deque
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

import psutil

from unstall._messages import Brief, Exited, Job, Reply, Task
from unstall._pool import cargo
from unstall._pool.base import GRACE_SECONDS, PATROL_SECONDS, start_process
from unstall._wire import decode_reply, decode_task, encode_reply, encode_task
from unstall._worker import process
from unstall._worker.serve import serve


class PortableLauncher:
    def __init__(self, job: Job, context: Any, folder: str) -> None:
        self._folder = folder  # holds the batches, and is removed by the workers if the trainer is killed
        self._context = context
        self._job: Job | str = job
        self._inherited: list[Any] = []
        if context.get_start_method() != "fork":
            descriptor, self._job = tempfile.mkstemp(prefix="dataset-", dir=folder)
            Finalize(self, _remove, (self._job,), exitpriority=0)
            with open(descriptor, "wb") as file:
                self._inherited = cargo.Cargo(job, file).inherited

    def start(self, brief: Brief) -> "PortablePool":
        return PortablePool(self._context, self._job, self._inherited, self._folder, brief)

    def is_alive(self) -> bool:
        return True

    def lasting_part(self) -> object:
        return None


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


class _Queues:
    def __init__(self, workers: int) -> None:
        self.changed = threading.Condition()
        self.lines: list[deque[bytes]] = [deque() for _ in range(workers)]
        self.urgent: deque[bytes] = deque()
        self.common: deque[bytes] = deque()
        self.closed = False
        self.replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def next_for(self, worker: int) -> bytes | None:
        with self.changed:
            while not self.closed:
                for tasks in (self.lines[worker], self.urgent, self.common):
                    if tasks:
                        return tasks.popleft()
                self.changed.wait()
        return None


class PortablePool:
    def __init__(self, context: Any, job: Job | str, inherited: list[Any], folder: str, brief: Brief) -> None:
        self._queues = _Queues(brief.workers)
        processes: list[BaseProcess] = []
        threads: list[threading.Thread] = []
        self._stop = Finalize(self, _stop_pool, (self._queues, processes, threads), exitpriority=20)
        for worker in range(brief.workers):  # the arguments are small, so no start waits for a worker's imports
            ours, theirs = context.Pipe()
            with theirs:
                arguments = theirs, os.getpid(), job, inherited, folder, brief, worker
                processes.append(start_process(context, f"unstall-worker-{worker}", _run_worker, *arguments))
            threads.append(
                threading.Thread(target=_attend, args=(self._queues, worker, processes[-1], ours), daemon=True)
            )
        for thread in threads:  # only now: a fork must not copy a thread in mid-step
            thread.start()

    def submit(self, task: Task, worker: int | None = None, urgent: bool = False) -> None:
        queues, payload = self._queues, encode_task(task)
        with queues.changed:
            (queues.lines[worker] if worker is not None else queues.urgent if urgent else queues.common).append(payload)
            if worker is None:
                queues.changed.notify()
            else:
                queues.changed.notify_all()

    def withdraw(self) -> list[Task]:
        with self._queues.changed:
            payloads = list(self._queues.common)
            self._queues.common.clear()
        return [decode_task(payload) for payload in payloads]

    def collect(self, timeout: float) -> list[Reply]:
        payloads = []
        with contextlib.suppress(queue.Empty):
            payloads.append(self._queues.replies.get(timeout > 0, min(timeout, PATROL_SECONDS)))
            while True:
                payloads.append(self._queues.replies.get_nowait())
        return [decode_reply(payload) for payload in payloads]

    def close(self) -> None:
        self._stop()


def _attend(queues: _Queues, worker: int, child: BaseProcess, pipe: "Connection[Any, Any]") -> None:
    with pipe:
        try:
            while pipe in wait([pipe, child.sentinel]):
                queues.replies.put(pipe.recv_bytes())
                task = queues.next_for(worker)
                pipe.send_bytes(task or b"")
                if task is None:
                    return
        except (EOFError, OSError):
            pass
    if not queues.closed:
        child.join(GRACE_SECONDS)
        queues.replies.put(encode_reply(Exited(worker, child.pid, child.exitcode)))


def _stop_pool(queues: _Queues, processes: list[BaseProcess], threads: list[threading.Thread]) -> None:
    with queues.changed:
        queues.closed = True
        queues.changed.notify_all()
    deadline = time.monotonic() + GRACE_SECONDS
    for child in processes:
        child.join(max(0.0, deadline - time.monotonic()))
        child.kill()
        child.join()
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(GRACE_SECONDS)


def _run_worker(
    pipe: "Connection[Any, Any]",
    trainer: int,
    job: Job | str,
    inherited: list[Any],
    folder: str,
    brief: Brief,
    worker_id: int,
) -> None:
    process.reset_signals()
    threading.Thread(target=_end_with, args=(trainer, folder), daemon=True).start()
    if isinstance(job, Job) and not brief.iterable:
        process.unshare_file_offsets()

    def load() -> Job:
        loaded = job
        if isinstance(loaded, str):
            with open(loaded, "rb") as file:
                loaded = cargo.unload(file.fileno(), inherited)
        process.limit_threads()
        return loaded

    try:
        serve(load, brief, worker_id, None, lambda: pipe.recv_bytes() or None, pipe.send_bytes)
    except (EOFError, ConnectionError):
        _end_with(trainer, folder)


def _end_with(trainer: int, folder: str) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        watched = psutil.Process(trainer)
        while process.is_running(watched):
            time.sleep(PATROL_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
