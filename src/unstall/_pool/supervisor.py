"""A pool under supervision: a dead worker is replaced where that is exact, and all else becomes an exception."""

import logging
import math
import signal
import warnings
from collections import Counter
from collections.abc import Callable, Collection
from time import monotonic
from typing import Any

from unstall._doctor.recording.events import Events
from unstall._errors import name_exit
from unstall._pool.base import Pool, startup_hint
from unstall._pool.crashes import CrashTracker, describe
from unstall._system.causes import suspected_limits
from unstall._transport.messages import Done, Exited, ReadStream, Retry, Started, Task, WorkerConfig
from unstall._transport.status import TaskPosition

_LOG = logging.getLogger("unstall")
PATIENCE_SECONDS = 60.0  # with no timeout, a wait this long is logged
_MOST_FAILED_STARTS = 3  # of one worker, in a row
_MOST_STACKS = 3


class TimedOutError(Exception):
    """Never reaches the user, who gets torch's RuntimeError with the same text."""


class Wait:
    """The wait for one batch. `awaited` says what for, and which tasks that depends on."""

    def __init__(self, timeout: float, awaited: Callable[[], tuple[str, Collection[int]]]) -> None:
        self.timeout, self.awaited = timeout, awaited
        self.deadline = monotonic() + (timeout or PATIENCE_SECONDS)


class Supervisor:
    def __init__(self, pool: Pool, config: WorkerConfig, forked: bool, events: Events) -> None:
        self.workers, self.base_seed = config.workers, config.base_seed
        self.states = list(config.worker_states or [None] * config.workers)  # as of each worker's last delivered batch
        self.used = self.closed = False
        self.slots: dict[int, Any] = {}  # for tasks that no schedule follows
        self.starting = set(range(config.workers))
        self.pids: dict[int, int] = {}
        self._pool, self._config, self._forked, self._events = pool, config, forked, events
        self._tasks: dict[int, Task] = {}
        self._sent_again: dict[int, int] = {}  # by task, the worker in whose own line it waits
        self._crash_tracker = CrashTracker(config)
        self._failed_starts: Counter[int] = Counter()
        self._fruitless_deaths = 0
        self._cautioned = False
        self._warnings: list[str] = []

    def submit(self, task: Task, worker: int | None = None, urgent: bool = False) -> None:
        self._tasks[task.id] = task
        self._pool.submit(task, worker, urgent)

    def withdraw(self) -> list[Task]:
        return [self._tasks.pop(task.id) for task in self._pool.withdraw()]

    def grow(self, workers: int) -> None:
        for worker in range(self.workers, workers):
            self._start_worker(worker)
        self.workers = workers

    def collect(self, wait: Wait | None = None) -> list[Done | Retry]:
        """The results so far. Given a wait, it waits for news, which need not be a result."""
        if wait is not None and not self._tasks and not self.starting:
            raise RuntimeError(
                f"The DataLoader cannot go on: every worker is idle while it waits for {wait.awaited()[0]}. "
                'This is a bug in unstall. mode="torch" hands out the work in another way, and should avoid it.'
            )
        timeout = 0.0 if wait is None else wait.deadline - monotonic()
        replies = self._pool.collect(max(0.0, timeout))
        if not replies and wait is not None and timeout <= 0:
            self._run_out(wait)
        results = []
        for reply in replies:
            if isinstance(reply, Started):
                self._welcome(reply)
            elif isinstance(reply, Exited):
                self._on_exit(reply)
            else:
                del self._tasks[reply.id]
                if self._sent_again:
                    self._sent_again.pop(reply.id, None)
                    self._crash_tracker.close_case(reply.id)
                self._fruitless_deaths = 0
                if isinstance(reply, Done):
                    self._events.worked(reply.cost, reply.trace)
                results.append(reply)
        while self._warnings:
            warnings.warn(self._warnings.pop(0), stacklevel=2)
        return results

    def close(self) -> None:
        self.closed = True
        self._pool.close()
        self.slots.clear()

    def _start_worker(self, worker: int) -> None:
        self._pool.start_worker(worker)
        self.starting.add(worker)

    def _welcome(self, started: Started) -> None:
        if started.failure is not None:
            raise started.failure.rebuild()
        self.starting.discard(started.worker)
        self.pids[started.worker], self._failed_starts[started.worker] = started.pid, 0
        self._events.worker_ready(started.worker)
        if started.warning is not None and not self._cautioned:
            self._cautioned = True
            self._warnings.append(started.warning)

    def _on_exit(self, exit: Exited) -> None:
        worker, death, tasks = exit.worker, name_exit(exit.code), self._tasks
        self.pids.pop(worker, None)
        activity = self._pool.activity(worker)
        spots = [spot for spot in activity.spots if spot.task in tasks]
        doing = " while starting" if worker in self.starting else f" while {self._describe(spots)}" if spots else ""
        text = f"DataLoader worker {worker} (pid {exit.pid}) exited unexpectedly{doing}: it {death}."
        self._fruitless_deaths += 1
        self._failed_starts[worker] += worker in self.starting
        if worker in self.starting and not self._forked and exit.code == 1:
            raise RuntimeError(text + startup_hint())
        # Native code aborts or crashes when it gets no memory or thread. No resource limit sends SIGKILL for those.
        if exit.code != -getattr(signal, "SIGKILL", 0) and (limits := suspected_limits()):
            text += limits
            death = f"{death}.{limits.removesuffix('.')}"
        if not self._config.shared:
            raise RuntimeError(text)
        if self._failed_starts[worker] >= _MOST_FAILED_STARTS:
            raise RuntimeError(f"{text} That has happened {_MOST_FAILED_STARTS} times in a row.")
        if self._fruitless_deaths > _MOST_FAILED_STARTS * (self.workers + 2):
            raise RuntimeError(f"{text} Workers have died {self._fruitless_deaths} times with no work done between.")
        verdicts = self._crash_tracker.judge(spots, tasks, death)
        if verdicts:
            self._fruitless_deaths = 0
        self._start_worker(worker)
        lost = {*activity.tasks, *(task for task, owner in self._sent_again.items() if owner == worker)}
        for number in sorted(lost & tasks.keys()):
            self._send_again(tasks[number], worker, verdicts)
        self._events.decide("worker-replaced", text)
        self._warnings.append(f"{text} It has been replaced, and its work is done again.")

    def _send_again(self, task: Task, worker: int, verdicts: dict[TaskPosition, str]) -> None:
        assert not isinstance(task, ReadStream)
        assert task.header is not None
        poisoned = {(spot.batch, spot.place): text for spot, text in verdicts.items() if spot.task == task.id}
        self._sent_again[task.id] = worker
        self.submit(
            task._replace(header=task.header._replace(poisoned={**(task.header.poisoned or {}), **poisoned})), worker
        )

    def _describe(self, spots: list[TaskPosition]) -> str:
        first = ", ".join(describe(self._tasks[spot.task], spot, self._config) for spot in sorted(spots)[:_MOST_STACKS])
        return first + (f" and {len(spots) - _MOST_STACKS} more" if len(spots) > _MOST_STACKS else "")

    def _run_out(self, wait: Wait) -> None:
        what, tasks = wait.awaited()
        busy = {}
        for worker in range(self.workers):
            if spots := [spot for spot in self._pool.activity(worker).spots if spot.task in self._tasks]:
                busy[worker] = spots
        to_blame = {worker: own for worker, spots in busy.items() if (own := [s for s in spots if s.task in tasks])}
        doings = {worker: self._describe(spots) for worker, spots in (to_blame or busy).items()}
        doings = doings or dict.fromkeys(sorted(self.starting), "starting")
        text = "".join(
            f"\n\nWorker {worker} is {doing}:\n{self._pool.stack(worker).rstrip() or '  (it did not show its stack)'}"
            for worker, doing in list(doings.items())[:_MOST_STACKS]
        )
        if wait.timeout:
            raise TimedOutError(f"DataLoader timed out after {wait.timeout} seconds, waiting for {what}.{text}")
        wait.deadline = math.inf
        _LOG.warning("DataLoader has waited %g seconds for %s, and goes on waiting.%s", PATIENCE_SECONDS, what, text)
