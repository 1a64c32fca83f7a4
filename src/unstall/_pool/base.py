"""The one interface between the engine and wherever its work runs."""

import contextlib
import multiprocessing.process
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any, Protocol

from unstall._protocol.board import Activity
from unstall._protocol.messages import Brief, Reply, Task
from unstall._worker.process import GROUP_SIGNALS

# How long a worker may go on with its sample, once told to stop, before it is killed.
GRACE_SECONDS = 1.0
# How often to check on a process whose end would not wake us.
PATROL_SECONDS = 1.0
# How long to wait for a worker to show its stack.
STACK_SECONDS = 1.0
GUARD_HINT = (
    " Its own error is printed above. Workers that are not forked import the main script again,"
    ' so the script must start its work under `if __name__ == "__main__":`.'
)


class NurseryLostError(Exception):
    """The process that owned the workers has died, and they with it. A new launcher could go on."""


class Pool(Protocol):
    """A set of workers. Each says `Started`, and then answers each task once, or is reported as `Exited`."""

    def hire(self, worker: int) -> None:
        """Start one more worker, or one in place of a dead one. Tasks that waited in its line are dropped."""

    def activity(self, worker: int) -> Activity:
        """What a worker is doing, or was doing when it died."""

    def stack(self, worker: int) -> str:
        """Where its threads are, if it says so promptly."""

    def submit(self, task: Task, worker: int | None = None, urgent: bool = False) -> None:
        """Queue a task for one worker, or for the first that is free. Never blocks."""

    def withdraw(self) -> list[Task]:
        """Take back the ordinary tasks that no worker has begun."""

    def collect(self, timeout: float) -> list[Reply]:
        """The replies so far, after waiting up to `timeout` seconds for the first. May return early with none."""

    def close(self) -> None:
        """Stop the workers. When it returns, none will write to shared memory again."""


class Launcher(Protocol):
    """Starts pools on the dataset as it was when the launcher was made."""

    def start(self, brief: Brief) -> Pool: ...

    def is_alive(self) -> bool: ...

    def lasting_part(self) -> object:
        """Whatever makes the next launcher quicker to start, for as long as something refers to it."""


def start_process(context: Any, name: str, target: Callable[..., None], *args: Any) -> BaseProcess:
    """Start a daemon, even from a daemon, and even if the main script cannot be read again."""
    process: BaseProcess = context.Process(target=target, args=args, name=name, daemon=True)
    current, main = multiprocessing.current_process(), sys.modules.get("__main__")
    with contextlib.ExitStack() as undo:
        if current.daemon:
            current.daemon = False
            undo.callback(setattr, current, "daemon", True)
        if (file := getattr(main, "__file__", None)) is not None and not os.path.exists(file):
            delattr(main, "__file__")
            undo.callback(setattr, main, "__file__", file)
        # Until it has its own handlers, a Ctrl-C would make it print a traceback. A fork server would keep the mask.
        if hasattr(signal, "pthread_sigmask") and context.get_start_method() != "forkserver":
            if context.get_start_method() == "spawn":
                resource_tracker.ensure_running()  # starting it would undo the mask
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [getattr(signal, name) for name in GROUP_SIGNALS])
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        process.start()
    # It has an owner. multiprocessing, or the user's own clean-up, would send it a SIGTERM that it ignores, and wait.
    getattr(multiprocessing.process, "_children", set()).discard(process)
    return process
