"""Starts child processes, and notices their end even if something else reaps them."""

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


class ChildProcess:
    """A started process. Whatever started it owns it, and dropping it closes its descriptors.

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
        """Whether it still runs. If it has ended, this also reaps it and sets `exitcode`."""
        self._reap(blocking=False)
        return not self._has_ended

    def join(self, timeout: float | None = None) -> None:
        """Wait for it to end, for at most `timeout` seconds."""
        if timeout is None or wait([self.sentinel], timeout):
            self._reap(blocking=True)

    def kill(self) -> None:
        """Kill it, without waiting for its end."""
        if self.is_alive():  # otherwise its pid may be another process's by now
            self._process.kill()

    def _reap(self, blocking: bool) -> None:
        if self._has_ended:
            return
        if self._uses_waitpid:
            self._reap_with_waitpid(blocking)
        else:
            self._reap_with_multiprocessing(blocking)

    def _reap_with_waitpid(self, blocking: bool) -> None:
        with contextlib.suppress(ChildProcessError):  # something else has reaped it
            pid, status = os.waitpid(self.pid, 0 if blocking else os.WNOHANG)
            if pid == 0:
                return
            self.exitcode = os.waitstatus_to_exitcode(status)
        self._has_ended = True

    def _reap_with_multiprocessing(self, blocking: bool) -> None:
        self._process.join(None if blocking else 0)
        self.exitcode = self._process.exitcode
        self._has_ended = self.exitcode is not None


def start_process(context: Any, name: str, target: Callable[..., None], *args: Any) -> ChildProcess:
    """Run ``target(*args)`` in a daemon process, even from a daemon, and even if the main script cannot be read again.

    The signals that are sent to a whole process group may be blocked in the child, so `target` must call
    `reset_signals`. The caller must end the process: multiprocessing does not do so at exit.
    """
    process: BaseProcess = context.Process(target=target, args=args, name=name, daemon=True)
    start_method = context.get_start_method()
    with contextlib.ExitStack() as undo:
        _allow_children(undo)
        _hide_missing_main_script(undo)
        _block_group_signals(undo, start_method)
        try:
            process.start()
        except (EOFError, ConnectionError) as error:  # as when multiprocessing's fork server cannot fork
            raise RuntimeError(f"A process for the DataLoader ended as it was started.{suspected_limits()}") from error
    # It has an owner. multiprocessing, or the user's own clean-up, would send it a SIGTERM that it ignores, and wait.
    getattr(multiprocessing.process, "_children", set()).discard(process)
    return ChildProcess(process, start_method)


def _allow_children(undo: contextlib.ExitStack) -> None:
    """Pretend that this process is no daemon, since multiprocessing lets no daemon have children."""
    current = multiprocessing.current_process()
    if current.daemon:
        current.daemon = False
        undo.callback(setattr, current, "daemon", True)


def _hide_missing_main_script(undo: contextlib.ExitStack) -> None:
    """Keep a spawned child from trying to import a main script whose file does not exist."""
    main = sys.modules.get("__main__")
    file = getattr(main, "__file__", None)
    if file is not None and not os.path.exists(file):
        delattr(main, "__file__")
        undo.callback(setattr, main, "__file__", file)


def _block_group_signals(undo: contextlib.ExitStack, start_method: str) -> None:
    """Have the child start with signals blocked. Until it has its own handlers, Ctrl-C would print a traceback."""
    if not hasattr(signal, "pthread_sigmask"):
        return
    if start_method == "forkserver":  # multiprocessing's fork server would keep the mask
        return
    if start_method == "spawn":
        resource_tracker.ensure_running()  # starting it later would undo the mask
    signals = [getattr(signal, name) for name in GROUP_SIGNALS]
    old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, old_mask)
