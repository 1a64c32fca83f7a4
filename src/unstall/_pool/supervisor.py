"""Supervises a pool: replaces a dead worker where that changes no batch, and turns other faults into exceptions."""

import logging
import math
import signal
import time
from collections import Counter, deque
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from unstall._doctor.recording.events import Events
from unstall._errors import name_exit, warn_user
from unstall._pool import fork_locks, waits
from unstall._pool.base import Pool, startup_hint
from unstall._pool.crashes import CrashTracker, describe_position
from unstall._pool.replay_watch import REPLAY_POLL_SECONDS, ReplayWatch
from unstall._pool.stream_tracker import StreamTracker
from unstall._pool.waits import TimedOutError, Wait
from unstall._system.causes import suspected_limits
from unstall._transport.messages import Done, Exited, ReadStream, Retire, Retry, Started, Task, WorkerConfig
from unstall._transport.status import Activity, TaskPosition

_LOG = logging.getLogger("unstall")
_MAX_FAILED_STARTS = 3  # of one worker, in a row
_MAX_LISTED = 3  # a message shows the stacks of this many workers, and the positions of this many threads in each
_KILLED = -getattr(signal, "SIGKILL", 0)  # as an exit code


class _Renewal(NamedTuple):
    """A worker that is to end, and the tasks that wait for the one after it."""

    base_seed: int  # of the new worker
    tasks: list[Task]
    may_share: bool  # the old one may yet take a shared task, so it is known to be idle only once it has ended


class Supervisor:
    """Owns one pool, and remembers each task until it is answered, so that a dead worker's tasks can be sent again.

    A dispatcher or a round-robin executor owns it, and so does the worker manager if round-robin workers stay between
    epochs. The workers end when it is closed or dropped.
    """

    def __init__(
        self,
        pool: Pool,
        config: WorkerConfig,
        events: Events,
        *,
        forked: bool,
        replaces_dead_workers: bool,
        streams: StreamTracker | None = None,
        dataset: Any = None,
    ) -> None:
        """`streams` is given for the workers of an iterable dataset, and decides whether those can be replaced.

        `dataset` serves only to name samples in messages.
        """
        self.workers = config.workers
        self.closed = False
        self.starting = set(range(config.workers))  # the workers that have not yet said `Started`
        self.pids: dict[int, int] = {}  # by worker, of those that are running
        self.start_seconds: dict[int, float] = {}  # by worker, how long its latest start took
        self.least_start_seconds = math.inf  # of all starts, without their waits for a core

        # Round-robin executors keep these here, since persistent workers outlive them.
        self.base_seed = config.base_seed
        self.worker_states = list(config.worker_states or [None] * config.workers)  # at each one's last delivered batch
        self.has_served_pass = False
        self.slots: dict[int, Any] = {}  # by the id of the unanswered task that may write there

        self._pool = pool
        self._config = config
        self._events = events
        self._dataset = dataset
        self._forked = forked
        self._replaces_dead_workers = replaces_dead_workers
        self._streams = streams
        self._replay_watch = ReplayWatch(pool, is_shown=streams is not None and config.rank == 0)
        self._tasks: dict[int, Task] = {}  # the unanswered ones, by id
        self._owners: dict[int, int] = {}  # by the id of such a task, the worker in whose own queue it was put
        self._renewals: dict[int, deque[_Renewal]] = {}  # by worker. It has been told to retire for the first of them
        self._renewed: set[int] = set()  # those of `starting` that follow a retired worker
        self._retired_pids: set[int | None] = set()  # of the workers that were replaced before they had ended
        self._requested_at = dict.fromkeys(self.starting, time.time())  # by worker, when its start was asked for
        self._base_seeds: dict[int, int] = {}  # by worker, of those that were not started with the pool
        self._crash_tracker = CrashTracker(config, dataset)
        self._failed_starts: Counter[int] = Counter()  # by worker
        self._deaths_without_progress = 0
        self._has_start_warning = False  # every worker would give the same one
        self._pending_warnings: list[str] = []

    def submit(self, task: Task, worker: int | None = None, urgent: bool = False) -> None:
        """Queue a task for one worker, or for the first that is free."""
        self._tasks[task.id] = task
        if worker is None:
            self._pool.submit(task, None, urgent)
        elif worker in self._renewals:
            self._renewals[worker][-1].tasks.append(task)
        else:
            self._submit_to(worker, task)

    def _submit_to(self, worker: int, task: Task) -> None:
        self._owners[task.id] = worker
        if self._streams is not None and isinstance(task, ReadStream):
            task = self._streams.address(task, worker)
            if task.resume_from is not None:
                self._replay_watch.add(task.id, worker, task.resume_from.batches_to_replay)
        self._pool.submit(task, worker, False)

    def queued_workers(self) -> Iterable[int]:
        """For each unanswered task that is in a worker's own queue, that worker."""
        return self._owners.values()

    def renew(self, worker: int, base_seed: int, may_share: bool) -> None:
        """Have a worker end after the tasks in its own queue, and a new one take its later tasks. It does not wait.

        `may_share` says that there may be tasks in the shared queues.
        """
        if worker not in self._renewals:
            self._renewals[worker] = deque()
            self._pool.submit(Retire(), worker, False)
        self._renewals[worker].append(_Renewal(base_seed, [], may_share))
        self._renew_if_idle(worker)

    def begin_with_clean_workers(self, base_seed: int) -> bool:
        """Take up a stream's workers that were all renewed ahead of this pass. Returns False if one has ended since."""
        assert self._streams is not None
        if self.closed:
            return False
        self.stop_after(None)
        for reply in self._pool.collect(0.0):
            if not isinstance(reply, Exited) or reply.pid not in self._retired_pids:
                return False
            self._retired_pids.remove(reply.pid)
        self._streams.forget()
        self.base_seed = base_seed
        self.worker_states = [None] * self.workers
        self.has_served_pass = False
        self._requested_at = dict.fromkeys(range(self.workers), time.time())
        return True

    def is_renewing(self, worker: int) -> bool:
        """Whether a worker has been told to retire, and has not ended yet."""
        return worker in self._renewals

    @property
    def has_renewals(self) -> bool:
        return bool(self._renewals)

    @property
    def awaits_starts(self) -> bool:
        """Whether a worker has yet to run ``worker_init_fn``. One that follows a retired worker does not count."""
        return not self.starting <= self._renewed

    def age_of(self, worker: int) -> float:
        return time.time() - self._requested_at[worker]

    def stop_after(self, seconds: float | None) -> None:
        """Have the idle workers stop after so long, or with None never. After that it must only be closed."""
        if not self.closed:
            self._pool.stop_after(seconds)

    def withdraw(self) -> list[Task]:
        """Take back the ordinary tasks that no worker has begun."""
        return [self._tasks.pop(task.id) for task in self._pool.withdraw()]

    def grow(self, workers: int) -> None:
        """Start more workers, until there are this many."""
        for worker in range(self.workers, workers):
            self._start_worker(worker, self.base_seed)
        self.workers = workers

    def collect(self, wait: Wait | None = None) -> list[Done | Retry]:
        """Return the answers to tasks that have come so far, and deal with workers that have started or died.

        Given a wait, it blocks until any message comes, so the list may still be empty. It raises TimedOutError once
        the wait's timeout has passed, and RuntimeError if a dead worker cannot be replaced.
        """
        if wait is None:
            replies = self._pool.collect(0.0)
        else:
            if not self._tasks and not self.starting and not self._renewals:
                raise RuntimeError(_describe_deadlock(wait))
            max_seconds = math.inf
            if self._replay_watch.is_active:
                max_seconds = REPLAY_POLL_SECONDS
                if self._replay_watch.has_advanced():
                    wait.restart()
            seconds_left = wait.deadline - wait.clock()
            replies = self._pool.collect(min(max_seconds, max(0.0, seconds_left)))
            if not replies and seconds_left <= 0:
                self._on_deadline(wait)

        answers = []
        for reply in replies:
            if isinstance(reply, Started):
                self._on_start(reply)
            elif isinstance(reply, Exited):
                self._on_exit(reply)
            else:
                task = self._tasks.pop(reply.id)
                owner = self._owners.pop(reply.id, None)
                if isinstance(task, ReadStream):
                    reply = self._with_whole_state(task, owner, reply)
                if owner is not None:
                    self._crash_tracker.forget(reply.id)
                    self._renew_if_idle(owner)
                self._deaths_without_progress = 0
                if isinstance(reply, Done):
                    self._events.worked(reply.cost, reply.trace)
                answers.append(reply)

        while self._pending_warnings:
            warn_user(self._pending_warnings.pop(0))
        return answers

    def _with_whole_state(self, task: ReadStream, worker: int | None, reply: Done | Retry) -> Done:
        assert self._streams is not None
        assert worker is not None
        assert isinstance(reply, Done)
        assert reply.stream_news is not None
        self._replay_watch.on_answer(task.id)
        return reply._replace(worker_state=self._streams.on_answer(task, worker, reply.stream_news))

    def close(self) -> None:
        """Stop the workers, and then release the slots that they might have written to."""
        self.closed = True
        self._replay_watch.close()
        self._pool.close()
        self.slots.clear()

    # Starts and deaths

    def _start_worker(self, worker: int, base_seed: int) -> None:
        self._requested_at[worker] = time.time()
        self._base_seeds[worker] = base_seed
        self._pool.start_worker(worker, base_seed)
        self.starting.add(worker)

    def _on_start(self, started: Started) -> None:
        if started.failure is not None:
            raise started.failure.rebuild()
        self.starting.discard(started.worker)
        self._renewed.discard(started.worker)
        ready_at = min(time.time(), started.ready_at or math.inf)
        seconds = max(0.0, ready_at - self._requested_at[started.worker])
        self.start_seconds[started.worker] = seconds
        self.least_start_seconds = min(self.least_start_seconds, max(0.0, seconds - started.queued))
        self.pids[started.worker] = started.pid
        self._failed_starts[started.worker] = 0
        self._events.worker_ready(started.worker)
        if started.warning is not None and not self._has_start_warning:
            self._has_start_warning = True
            self._pending_warnings.append(started.warning)

    def _on_exit(self, exited: Exited) -> None:
        if exited.pid in self._retired_pids:
            self._retired_pids.remove(exited.pid)
            return
        worker = exited.worker
        self.pids.pop(worker, None)
        activity = self._pool.activity(worker)
        has_retired = worker in self._renewals and exited.code == 0 and not self._lost_tasks(worker, activity.tasks)
        if has_retired:
            self._on_retirement(worker)
        else:
            self._on_death(exited, activity)
            if worker in self._renewals:
                self._pool.submit(Retire(), worker, False)

    def _renew_if_idle(self, worker: int) -> None:
        """Start the next worker without waiting for the end of one that has no work left. An exit takes a while."""
        renewals = self._renewals.get(worker)
        if not renewals or renewals[0].may_share or worker not in self.pids or worker in self._owners.values():
            return
        self._retired_pids.add(self.pids.pop(worker))
        self._on_retirement(worker)

    def _on_retirement(self, worker: int) -> None:
        renewal = self._renewals[worker].popleft()
        if not self._renewals[worker]:
            del self._renewals[worker]
        self._start_worker(worker, renewal.base_seed)
        self._renewed.add(worker)
        for task in renewal.tasks:
            self._submit_to(worker, task)
        if worker in self._renewals:
            self._pool.submit(Retire(), worker, False)

    def _on_death(self, exited: Exited, activity: Activity) -> None:
        """Replace a dead worker and send its tasks again, or raise RuntimeError."""
        worker = exited.worker
        cause = name_exit(exited.code)
        positions = self._unanswered(activity.positions)
        message = self._describe_death(exited, positions, cause)

        self._deaths_without_progress += 1
        if worker in self.starting:
            self._failed_starts[worker] += 1
            if not self._forked and exited.code == 1:
                raise RuntimeError(message + startup_hint())

        # Native code aborts or crashes when it gets no memory or thread. No resource limit sends SIGKILL for those.
        limits = "" if exited.code == _KILLED else suspected_limits()
        if limits:
            message += limits
            cause = f"{cause}.{limits.removesuffix('.')}"
        self._raise_unless_replaceable(worker, message)

        poisoned = self._crash_tracker.record_death(positions, self._tasks, cause) if self._streams is None else {}
        if poisoned:
            self._deaths_without_progress = 0
        self._start_worker(worker, self._base_seeds.get(worker, self.base_seed))
        for task_id in self._lost_tasks(worker, activity.tasks):
            self._send_again(self._tasks[task_id], worker, poisoned)
        self._events.decide("worker-replaced", message)
        self._pending_warnings.append(f"{message} It has been replaced, and its work is done again.")

    def _raise_unless_replaceable(self, worker: int, message: str) -> None:
        if self._streams is not None:
            why_not = self._streams.on_death(worker)
            if why_not is not None:
                raise RuntimeError(message + why_not)
        elif not self._replaces_dead_workers:
            raise RuntimeError(message)
        if self._failed_starts[worker] >= _MAX_FAILED_STARTS:
            raise RuntimeError(f"{message} That has happened {_MAX_FAILED_STARTS} times in a row.")
        deaths = self._deaths_without_progress
        if deaths > _MAX_FAILED_STARTS * (self.workers + 2):
            raise RuntimeError(f"{message} Workers have died {deaths} times with no work done between.")

    def _lost_tasks(self, worker: int, taken: list[int]) -> list[int]:
        """Return the ids of the unanswered tasks that a dead worker had taken, or that were in its own queue."""
        queued = [task_id for task_id, owner in self._owners.items() if owner == worker]
        return sorted({*taken, *queued} & self._tasks.keys())

    def _send_again(self, task: Task, worker: int, poisoned: dict[TaskPosition, str]) -> None:
        """Give a lost task to the new worker, with every position in it that is known to be poisoned."""
        if isinstance(task, ReadStream):
            self._submit_to(worker, task)
            return
        assert task.header is not None
        errors = dict(task.header.poisoned or {})
        for position, error in poisoned.items():
            if position.task == task.id:
                errors[position.batch, position.sample] = error
        task = task._replace(header=task.header._replace(poisoned=errors))
        self._tasks[task.id] = task
        self._submit_to(worker, task)

    # Long waits

    def _on_deadline(self, wait: Wait) -> None:
        """Raise TimedOutError. If there is no timeout, log the wait once and let it go on."""
        awaited = wait.awaited()
        stacks = self._describe_workers(awaited.task_ids)
        if wait.timeout:
            raise TimedOutError(
                f"DataLoader timed out after {wait.timeout} seconds, waiting for {awaited.description}.{stacks}"
            )
        wait.deadline = math.inf
        _LOG.warning(
            "DataLoader has waited %g seconds for %s, and goes on waiting.%s",
            waits.LONG_WAIT_SECONDS,
            awaited.description,
            stacks,
        )

    def _describe_workers(self, task_ids: Collection[int]) -> str:
        """Return a paragraph, with a stack, for each of the first few workers that hold up these tasks."""
        text = ""
        for worker, doing in list(self._workers_to_blame(task_ids).items())[:_MAX_LISTED]:
            stack = self._pool.stack(worker).rstrip() or "  (it did not show its stack)"
            text += f"\n\nWorker {worker} is {doing}:\n{stack}"
            # With threads, the worker's main thread always waits for a lock.
            pid = self.pids.get(worker) if self._config.threads == 1 else None
            if self._forked and fork_locks.waits_for_lock(pid, stack):
                text += f"\n{fork_locks.HINT}"
        return text

    def _workers_to_blame(self, task_ids: Collection[int]) -> dict[int, str]:
        """Say what each worker on these tasks is doing; failing those, each busy worker; or else each starting one."""
        busy = {}
        on_tasks = {}
        for worker in range(self.workers):
            positions = self._unanswered(self._pool.activity(worker).positions)
            if positions:
                busy[worker] = positions
            awaited_positions = [position for position in positions if position.task in task_ids]
            if awaited_positions:
                on_tasks[worker] = awaited_positions
        if not busy:
            return dict.fromkeys(sorted(self.starting), "starting")
        blamed = on_tasks or busy
        return {worker: self._describe_positions(positions) for worker, positions in blamed.items()}

    # What a worker is doing

    def _unanswered(self, positions: list[TaskPosition]) -> list[TaskPosition]:
        return [position for position in positions if position.task in self._tasks]

    def _describe_death(self, exited: Exited, positions: list[TaskPosition], cause: str) -> str:
        if exited.worker in self.starting:
            when = " while starting"
        elif positions:
            when = f" while {self._describe_positions(positions)}"
        else:
            when = ""
        return f"DataLoader worker {exited.worker} (pid {exited.pid}) exited unexpectedly{when}: it {cause}."

    def _describe_positions(self, positions: list[TaskPosition]) -> str:
        listed = sorted(positions)[:_MAX_LISTED]
        text = ", ".join(describe_position(self._tasks[at.task], at, self._config, self._dataset) for at in listed)
        if len(positions) > _MAX_LISTED:
            text += f" and {len(positions) - _MAX_LISTED} more"
        return text


def _describe_deadlock(wait: Wait) -> str:
    return (
        f"The DataLoader cannot go on: every worker is idle while it waits for {wait.awaited().description}. "
        'This is a bug in unstall. mode="torch" hands out the work in another way, and should avoid it.'
    )
