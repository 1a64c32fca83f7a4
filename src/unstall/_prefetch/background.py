"""A thread that runs jobs in order, and that can never keep the program from ending."""

import atexit
import contextlib
import contextvars
import ctypes
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import torch

from unstall._transport.device import cuda

_T = TypeVar("_T")

# How long to wait for a call into the source to return. It may be blocked for good.
GRACE_SECONDS = 2.0

_all_threads: "weakref.WeakSet[BackgroundThread]" = weakref.WeakSet()
_fork_lock = threading.Lock()  # held for the length of a fork, so that no job begins meanwhile


class ThreadSettings(NamedTuple):
    """What torch keeps for each thread apart. The source gets the consumer's, so that it runs as it would there."""

    inference_mode: bool
    grad_enabled: bool
    gpu_index: int

    @classmethod
    def current(cls) -> "ThreadSettings":
        """Read the settings of the calling thread."""
        return cls(
            inference_mode=torch.is_inference_mode_enabled(),
            grad_enabled=torch.is_grad_enabled(),
            gpu_index=cuda.current_index(),
        )


class BackgroundThread:
    """A daemon thread with a queue of jobs. A `PrefetchState` owns it, and it runs until `stop` or the program's exit.

    A thread pool would do, but for this: Python waits at exit for a pool's threads, however long they block.
    """

    def __init__(self, settings: ThreadSettings, after: "BackgroundThread | None") -> None:
        """Start the thread. It runs no job until `after` has ended, so a source is never in use on two threads."""
        self.settings = settings
        self.stopping = False
        self._busy = threading.Lock()  # held while a job runs
        self._busy_since = 0.0
        # Each entry is a job with its future, which is None for a clean-up. An entry of None ends the thread.
        self._jobs: queue.SimpleQueue[tuple[Future[Any] | None, Callable[[], Any]] | None] = queue.SimpleQueue()
        previous_thread = None if after is None else after._thread
        self._thread: threading.Thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._serve, previous_thread),
            name="unstall-prefetch",
            daemon=True,
        )
        self._thread.start()
        _all_threads.add(self)

    def submit(self, job: Callable[[], _T], future: Future[_T] | None = None) -> Future[_T]:
        """Queue a job, and return the future that gets its result. It is cancelled if the thread is stopped first.

        A job that is submitted twice with the same future runs once.
        """
        if future is None:
            future = Future()
        self._jobs.put((future, job))
        if self.stopping:
            future.cancel()
        return future

    def submit_cleanup(self, job: Callable[[], None]) -> None:
        """Queue a job that a later `stop` does not cancel. Like `stop`, this is safe in a finalizer."""
        self._jobs.put((None, job))

    def stop(self, timeout: float) -> None:
        """Cancel the jobs that have not begun, and wait up to `timeout` seconds for the thread to end."""
        self.stopping = True
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)

    def interrupt(self) -> None:
        """Raise SystemExit in the running job, as soon as it next runs Python code."""
        if self._thread.is_alive() and self._thread.ident is not None:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread.ident), ctypes.py_object(SystemExit))

    def wait_for_running_job(self) -> None:
        """Wait until the running job ends, or until it has run for `GRACE_SECONDS`."""
        timeout = max(0.0, self._busy_since + GRACE_SECONDS - time.monotonic())
        if threading.current_thread() is not self._thread and self._busy.acquire(timeout=timeout):
            self._busy.release()

    def _serve(self, previous_thread: threading.Thread | None) -> None:
        if previous_thread is not None:
            previous_thread.join()
        # If CUDA has failed, it will raise again in the source. A thread that died here would report nothing.
        with contextlib.suppress(RuntimeError):
            cuda.select(self.settings.gpu_index)
        with torch.inference_mode(self.settings.inference_mode), torch.set_grad_enabled(self.settings.grad_enabled):
            while self._run_next():
                pass

    def _run_next(self) -> bool:
        """Wait for a job and run it. Returns False when the thread is to end.

        This is a method of its own so that the idle thread refers to no job, and keeps no source alive.
        """
        entry = self._jobs.get()
        if entry is None:
            return False
        with _fork_lock:
            self._busy_since = time.monotonic()
            self._busy.acquire()
        try:
            self._run(*entry)
        finally:
            del entry  # for the same reason as in `_run`
            self._busy.release()
        return True

    def _run(self, future: Future[Any] | None, job: Callable[[], Any]) -> None:
        if future is None:
            job()
        elif self.stopping:
            future.cancel()
        elif not future.done() and future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
                del future  # it holds the error, whose traceback holds this frame: that would be a cycle


def _before_fork() -> None:
    """Let the running jobs end, since a child inherits the locks that they hold.

    A worker that was forked during a ``torch.rand`` would hang at its own first draw.
    """
    _fork_lock.acquire()
    for thread in list(_all_threads):
        thread.wait_for_running_job()


def _in_child() -> None:
    _all_threads.clear()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_fork_lock.release, after_in_child=_in_child)


@atexit.register
def _stop_all() -> None:
    """Ask each thread to stop, and interrupt those that do not.

    A daemon thread that is inside torch when the interpreter ends aborts the process.
    """
    threads = list(_all_threads)
    for thread in threads:
        thread.stop(timeout=0)
    with contextlib.suppress(KeyboardInterrupt):
        _join_all(threads, timeout=GRACE_SECONDS / 2)
    for thread in threads:
        thread.interrupt()
    with contextlib.suppress(KeyboardInterrupt):
        _join_all(threads, timeout=GRACE_SECONDS / 2)


def _join_all(threads: list[BackgroundThread], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for thread in threads:
        thread.stop(timeout=max(0.0, deadline - time.monotonic()))
