"""A pool under supervision: whatever goes wrong with its workers becomes an exception."""

import math
from time import monotonic
from typing import Any

from unstall._errors import name_exit
from unstall._events import Events
from unstall._messages import Brief, Done, Exited, Retry, Started
from unstall._pool.base import GUARD_HINT, Pool


class TimedOutError(Exception):
    """Never reaches the user, who gets torch's RuntimeError."""


def deadline_after(timeout: float) -> float:
    return monotonic() + timeout if timeout else math.inf


def timed_out(timeout: float, waiting_for: str) -> RuntimeError:
    return RuntimeError(f"DataLoader timed out after {timeout} seconds, waiting for {waiting_for}.")


class Team:
    def __init__(self, pool: Pool, brief: Brief, forked: bool, events: Events) -> None:
        self._events = events
        self.pool, self.workers, self.base_seed = pool, brief.workers, brief.base_seed
        self.marks = list(brief.bookmarks or [None] * brief.workers)  # as of each worker's last delivered batch
        self.used = False
        self.closed = False
        self.slots: dict[int, Any] = {}  # for tasks that no schedule follows
        self.starting = set(range(brief.workers))
        self._forked = forked

    def collect(self, deadline: float | None = None) -> list[Done | Retry]:
        """The results so far. Given a deadline, it waits for news, which need not be a result."""
        timeout = 0.0 if deadline is None else deadline - monotonic()
        replies = self.pool.collect(max(0.0, timeout))
        if not replies and deadline is not None and timeout <= 0:
            raise TimedOutError
        results = []
        for reply in replies:
            if isinstance(reply, Started):
                if reply.failure is not None:
                    raise reply.failure.rebuild()
                self.starting.discard(reply.worker)
                self._events.worker_ready(reply.worker, reply.pid)
            elif isinstance(reply, Exited):
                hint = GUARD_HINT if reply.worker in self.starting and not self._forked and reply.code == 1 else ""
                raise RuntimeError(
                    f"DataLoader worker {reply.worker} (pid {reply.pid}) exited unexpectedly: "
                    f"it {name_exit(reply.code)}.{hint}"
                )
            else:
                if isinstance(reply, Done):
                    self._events.worked(reply.cost, reply.trace)
                results.append(reply)
        return results

    def close(self) -> None:
        self.closed = True
        self.pool.close()
        self.slots.clear()
