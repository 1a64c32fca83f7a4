"""A process that reports in the script's place, if that is killed or crashes in native code."""

import contextlib
import os
import select
import signal
import sys
from collections.abc import Callable

from unstall._doctor.command.spool import is_alive

_POLL_SECONDS = 0.2


def stand_by(report: Callable[[], object]) -> Callable[[], None]:
    """Returns the function that dismisses it. It is forked before torch is imported, and so is small."""
    if not hasattr(os, "fork"):
        return lambda: None
    script, (reading, writing) = os.getpid(), os.pipe()
    if child := os.fork():
        with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored
            os.waitpid(child, 0)
        os.close(reading)

        def dismiss() -> None:
            if os.getpid() == script:  # its forks inherit its exit handlers
                with contextlib.suppress(OSError):
                    os.write(writing, b".")

        return dismiss
    try:
        if not os.fork():  # twice, so that the script finds no child that it did not start
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
            if not _is_dismissed(script, reading):
                report()
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def _is_dismissed(script: int, pipe: int) -> bool:
    """The script's forks hold the pipe too, so its closing would say nothing."""
    while is_alive(script):
        if select.select([pipe], [], [], _POLL_SECONDS)[0]:
            return True
    return bool(select.select([pipe], [], [], 0)[0])
