"""A process that reports in the script's place, if that is killed or crashes in native code."""

import contextlib
import os
import select
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from unstall._doctor.command.spool import is_alive

_POLL_SECONDS = 0.2


def start_standby(report: Callable[[], object]) -> Callable[[], None]:
    """Starts a process that calls `report` if this one dies. Returns the function that stops it.

    It is forked before torch is imported, and so is small. Where there is no fork, there is no standby.
    """
    if not hasattr(os, "fork"):
        return lambda: None
    script_pid = os.getpid()
    read_end, write_end = os.pipe()
    child_pid = os.fork()
    if child_pid == 0:
        _detach_and_stand_by(report, script_pid, read_end)
    with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored
        os.waitpid(child_pid, 0)
    os.close(read_end)

    def stop() -> None:
        if os.getpid() == script_pid:  # the script's forks inherit its exit handlers
            with contextlib.suppress(OSError):
                os.write(write_end, b".")

    return stop


def _detach_and_stand_by(report: Callable[[], object], script_pid: int, pipe: int) -> NoReturn:
    """Forks again and exits, so that the script finds no child that it did not start. The new fork is the standby."""
    try:
        if os.fork() == 0:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
            if not _wait_for_stop(script_pid, pipe):
                report()
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def _wait_for_stop(script_pid: int, pipe: int) -> bool:
    """Returns True when the script stops the standby, or False when it has died without doing so."""
    # The script's forks hold the pipe too, so its closing would say nothing.
    while is_alive(script_pid):
        if _is_readable(pipe, timeout=_POLL_SECONDS):
            return True
    return _is_readable(pipe, timeout=0)


def _is_readable(pipe: int, timeout: float) -> bool:
    readable, _, _ = select.select([pipe], [], [], timeout)
    return bool(readable)
