"""Starts child processes, and sees them end whoever reaps them."""

import contextlib
import multiprocessing.process
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from unstall._system.causes import suspected_limits
from unstall._worker.process import GROUP_SIGNALS


class Child:
    """A started process. Its pool or nursery owns it, and dropping it closes its descriptors.

    multiprocessing takes a child for alive until it has reaped the child itself. That never happens if SIGCHLD is
    ignored, or if the program waits for any child. Then the exit code is lost, but this class still sees the end.
    """

    def __init__(self, process: BaseProcess, start_method: str) -> None:
        assert process.pid is not None
        self.pid = process.pid
        self.sentinel = process.sentinel
        self.exitcode: int | None = None
        self._process = process
        self._uses_waitpid = sys.platform != "win32" and start_method != "forkserver"
        self._has_ended = False

    def is_alive(self) -> bool:
        self._reap(blocking=False)
        return not self._has_ended

    def join(self, timeout: float | None = None) -> None:
        if timeout is None or wait([self.sentinel], timeout):
            self._reap(blocking=True)

    def kill(self) -> None:
        if self.is_alive():  # otherwise its pid may be another process's by now
            self._process.kill()

    def _reap(self, blocking: bool) -> None:
        if self._has_ended:
            return
        if not self._uses_waitpid:
            self._process.join(None if blocking else 0)
            self.exitcode = self._process.exitcode
            self._has_ended = self.exitcode is not None
            return
        with contextlib.suppress(ChildProcessError):
            pid, status = os.waitpid(self.pid, 0 if blocking else os.WNOHANG)
            if pid == 0:
                return
            self.exitcode = os.waitstatus_to_exitcode(status)
        self._has_ended = True


def start_process(context: Any, name: str, target: Callable[..., None], *args: Any) -> Child:
    """Start a daemon, even from a daemon, and even if the main script cannot be read again."""
    process: BaseProcess = context.Process(target=target, args=args, name=name, daemon=True)
    method = context.get_start_method()
    current = multiprocessing.current_process()
    main = sys.modules.get("__main__")
    with contextlib.ExitStack() as undo:
        if current.daemon:
            current.daemon = False
            undo.callback(setattr, current, "daemon", True)
        if (file := getattr(main, "__file__", None)) is not None and not os.path.exists(file):
            delattr(main, "__file__")
            undo.callback(setattr, main, "__file__", file)
        # Until it has its own handlers, a Ctrl-C would make it print a traceback. A fork server would keep the mask.
        if hasattr(signal, "pthread_sigmask") and method != "forkserver":
            if method == "spawn":
                resource_tracker.ensure_running()  # starting it would undo the mask
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [getattr(signal, name) for name in GROUP_SIGNALS])
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        try:
            process.start()
        except (EOFError, ConnectionError) as error:  # as when multiprocessing's fork server cannot fork
            raise RuntimeError(f"A process for the DataLoader ended as it was started.{suspected_limits()}") from error
    # It has an owner. multiprocessing, or the user's own clean-up, would send it a SIGTERM that it ignores, and wait.
    getattr(multiprocessing.process, "_children", set()).discard(process)
    return Child(process, method)
