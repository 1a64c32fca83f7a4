"""The one interface between the loader and wherever its work runs."""

from typing import Protocol

from unstall._system.causes import suspected_limits
from unstall._transport.messages import Reply, Retire, Task, WorkerConfig
from unstall._transport.status import Activity

# How long a worker may go on with its sample, once told to stop, before it is killed.
GRACE_SECONDS = 1.0
# How often to check on a process whose end would not wake us.
POLL_SECONDS = 1.0
# How long to wait for a worker to show its stack.
STACK_SECONDS = 1.0
_GUARD_HINT = (
    " Workers that are not forked import the main script again,"
    ' so the script must start its work under `if __name__ == "__main__":`.'
)


def startup_hint() -> str:
    """The likely cause, for a process that was not forked and that failed before it could send a reply."""
    return " Its own error is printed above." + (suspected_limits() or _GUARD_HINT)


class ForkServerLostError(Exception):
    """The process that owned the workers has died, and they with it. A new launcher could go on."""


class Pool(Protocol):
    """A set of workers. Each says `Started`, and then answers each task once, or is reported as `Exited`.

    A `Supervisor` owns it. The workers stop when it is closed or dropped.
    """

    def start_worker(self, worker: int, base_seed: int) -> None:
        """Start one more worker, or one in place of one that has ended, whose private queue is dropped."""

    def activity(self, worker: int) -> Activity:
        """What a worker is doing, or was doing when it died."""

    def stack(self, worker: int) -> str:
        """Where its threads are, if it says so promptly."""

    def submit(self, task: Task | Retire, worker: int | None = None, urgent: bool = False) -> None:
        """Queue a task for one worker, or for the first that is free. Never blocks."""

    def withdraw(self) -> list[Task]:
        """Take back the ordinary tasks that no worker has begun."""

    def collect(self, timeout: float) -> list[Reply]:
        """The replies so far, after waiting up to `timeout` seconds for the first. May return early with none."""

    def stop_after(self, seconds: float | None) -> None:
        """Have the workers stop by themselves after so long, unless this is called again. None means never."""

    def close(self) -> None:
        """Stop the workers. When it returns, none will write to shared memory again."""


class Launcher(Protocol):
    """Starts pools on the dataset as it was when the launcher was made. A `WorkerFactory` owns it."""

    # Whether a worker may be retired and replaced at any time: that is quick, and gives the dataset as it was.
    renews_workers: bool

    def start(self, config: WorkerConfig) -> Pool:
        """Start `config.workers` workers, without waiting for them to be ready."""

    def is_alive(self) -> bool:
        """Whether it can still start pools. If not, a new launcher is needed."""

    def reusable_part(self) -> object:
        """Whatever makes the next launcher quicker to start, for as long as something refers to it."""
