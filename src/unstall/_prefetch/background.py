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

_running: "weakref.WeakSet[Background]" = weakref.WeakSet()
_not_forking = threading.Lock()


class Setting(NamedTuple):
    """What torch keeps for each thread apart, so that the source runs as it would on the consumer's."""

    inference: bool
    grad: bool
    gpu: int

    @classmethod
    def here(cls) -> "Setting":
        return cls(torch.is_inference_mode_enabled(), torch.is_grad_enabled(), cuda.current_index())


class Background:
    """A thread pool would do, but for this: Python waits at exit for a pool's threads, however long they block."""

    def __init__(self, setting: Setting, after: "Background | None") -> None:
        """It begins once the thread of `after` has ended, so that a source is never in use on two threads."""
        self.setting = setting
        self.stopping = False
        self._busy = threading.Lock()
        self._busy_since = 0.0
        self._jobs: queue.SimpleQueue[tuple[Future[Any] | None, Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._serve, None if after is None else after._thread),
            name="unstall-prefetch",
            daemon=True,
        )
        self._thread.start()
        _running.add(self)

    def submit(self, job: Callable[[], _T], future: Future[_T] | None = None) -> Future[_T]:
        """Once the thread is stopping, jobs that have not begun are cancelled.

        A job that is submitted twice with the same future runs once.
        """
        if future is None:
            future = Future()
        self._jobs.put((future, job))
        if self.stopping:
            future.cancel()
        return future

    def clean_up(self, job: Callable[[], None]) -> None:
        """Queue a job that is not cancelled. Like `stop`, this is safe in a finalizer."""
        self._jobs.put((None, job))

    def stop(self, seconds: float) -> None:
        self.stopping = True
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(seconds)

    def interrupt(self) -> None:
        """Raise SystemExit in the job, as soon as it next runs Python code."""
        if self._thread.is_alive() and (ident := self._thread.ident) is not None:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(SystemExit))

    def finish_job(self) -> None:
        """Wait for the job in hand, unless it has had its time already."""
        seconds = max(0.0, self._busy_since + GRACE_SECONDS - time.monotonic())
        if threading.current_thread() is not self._thread and self._busy.acquire(timeout=seconds):
            self._busy.release()

    def _serve(self, before: threading.Thread | None) -> None:
        if before is not None:
            before.join()
        with contextlib.suppress(RuntimeError):  # CUDA has failed, and will say so again. A dead thread would not
            cuda.select(self.setting.gpu)
        with torch.inference_mode(self.setting.inference), torch.set_grad_enabled(self.setting.grad):
            while self._run_next():
                pass

    def _run_next(self) -> bool:
        """A call of its own, so that the idle thread refers to no job and keeps no source alive."""
        if (entry := self._jobs.get()) is None:
            return False
        with _not_forking:
            self._busy_since = time.monotonic()
            self._busy.acquire()
        try:
            self._run(*entry)
        finally:
            del entry  # as in `_run`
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
                del future  # the traceback refers to this frame


def _before_fork() -> None:
    """A child inherits held locks. Forked during a ``torch.rand``, a worker would hang at its own first draw."""
    _not_forking.acquire()
    for background in list(_running):
        background.finish_job()


def _in_child() -> None:
    _running.clear()
    _not_forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_not_forking.release, after_in_child=_in_child)


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is inside torch when the interpreter ends aborts the process, so each is brought out."""
    running = list(_running)
    for background in running:
        background.stop(0)
    with contextlib.suppress(KeyboardInterrupt):
        _join(running, GRACE_SECONDS / 2)
    for background in running:
        background.interrupt()
    with contextlib.suppress(KeyboardInterrupt):
        _join(running, GRACE_SECONDS / 2)


def _join(running: list[Background], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for background in running:
        background.stop(max(0.0, deadline - time.monotonic()))
