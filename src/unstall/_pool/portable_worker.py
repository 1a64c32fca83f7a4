"""What runs in a worker process of the portable pool."""

import os
import shutil
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil

from unstall._pool import pickled_dataset
from unstall._pool.base import POLL_SECONDS
from unstall._pool.monitoring import dump_stacks
from unstall._transport.messages import UserObjects, WorkerConfig
from unstall._transport.status import WorkerStatus
from unstall._worker import process
from unstall._worker.heap import limit_thread_heaps
from unstall._worker.loop import reporting_limits, serve


class WorkerPipes(NamedTuple):
    """One side's ends of the pipes between the main process and one worker."""

    tasks: "Connection[Any, Any]"  # an empty message tells the worker to stop
    replies: "Connection[Any, Any]"  # an empty message asks for a task
    stacks: "Connection[Any, Any]"  # an empty message asks for the worker's stacks, which come back the same way


class _PipeLink:
    """The worker's `PoolLink`, which lasts as long as the worker. It asks for each task, so none waits in a pipe."""

    def __init__(self, pipes: WorkerPipes) -> None:
        self._tasks = pipes.tasks
        self._replies = pipes.replies
        self._send_lock = threading.Lock()

    def receive(self, cell: memoryview) -> bytes | None:
        self.send(b"")
        return self._tasks.recv_bytes() or None

    def receive_urgent(self, cell: memoryview) -> None:
        return None  # urgent tasks come through `receive` too, ahead of the common ones

    def send(self, payload: bytes) -> None:
        with self._send_lock:
            self._replies.send_bytes(payload)


def run_worker(
    pipes: WorkerPipes,
    main_pid: int,
    objects_or_path: UserObjects | str,
    inherited: list[Any],
    folder: str,
    config: WorkerConfig,
    worker_id: int,
) -> None:
    """The main function of a worker's process.

    Args:
        objects_or_path: The user's objects if the worker was forked, or else the file that they are pickled in.
        inherited: The objects that the pickle refers to but does not hold.
        folder: The loader's temporary files, which the worker removes if it outlives the main process.
    """
    process.reset_signals()
    link = _PipeLink(pipes)

    def load() -> UserObjects:
        if isinstance(objects_or_path, str):
            with open(objects_or_path, "rb") as file:
                user_objects = pickled_dataset.load(file.fileno(), inherited)
        else:
            user_objects = objects_or_path
        process.limit_threads()
        return user_objects

    with reporting_limits(worker_id, link.send):
        try:
            main_process = psutil.Process(main_pid)
        except psutil.NoSuchProcess:
            shutil.rmtree(folder, ignore_errors=True)
            return
        limit_thread_heaps()
        monitor = threading.Thread(target=_monitor, args=(main_process, folder, pipes.stacks), daemon=True)
        monitor.start()
        try:
            status = WorkerStatus.open(config, worker_id, memfd=None)
            forked = isinstance(objects_or_path, UserObjects)
            serve(load, config, worker_id, memfd=None, status=status, link=link, forked=forked)
        except (EOFError, ConnectionError):
            monitor.join()  # if the main process has died, the monitor has yet to remove the folder


def _monitor(main_process: psutil.Process, folder: str, stacks_pipe: "Connection[Any, Any]") -> None:
    """Send the worker's stacks whenever they are asked for. When the main process ends, clean up and end the worker."""
    while process.is_running(main_process):
        try:
            if stacks_pipe.poll(POLL_SECONDS):
                stacks_pipe.recv_bytes()
                stacks_pipe.send(dump_stacks())
        except (EOFError, OSError):
            time.sleep(POLL_SECONDS / 10)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
