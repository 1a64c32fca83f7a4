"""The main process's side of a pool of actors."""

import contextlib
import queue
from multiprocessing.util import Finalize
from time import monotonic
from typing import Any

import ray
from ray.exceptions import RayError

from unstall._config.settings import Settings
from unstall._inspect import batching
from unstall._pool.base import POLL_SECONDS, STACK_SECONDS
from unstall._pool.ray import actor_class, errors
from unstall._pool.ray.actor_manager import ActorManager
from unstall._pool.ray.cluster import ActorRequirements, RaySession
from unstall._pool.ray.records import OutgoingTask, RemoteWorker
from unstall._pool.ray.remote_dataset import RemoteDataset
from unstall._pool.ray.remote_result import MappedBlocks
from unstall._pool.round_trips import MAX_EXTRA_TASKS, RoundTripEstimator
from unstall._pool.stop_timer import StopTimer
from unstall._transport.arena import Arena
from unstall._transport.messages import (
    Collate,
    Done,
    Exited,
    LoadBatches,
    LoadSamples,
    ReadStream,
    Reply,
    Retire,
    Retry,
    Started,
    Task,
    UserObjects,
    WorkerConfig,
)
from unstall._transport.status import Activity
from unstall._transport.wire import encode_task

# Ray places an actor within seconds if it has room. With no `timeout`, waiting this long for it is an error.
START_TIMEOUT_SECONDS = 30.0
# An epoch does not end before all its workers have started, unless one that is not needed has waited this long.
UNNEEDED_WORKER_WAIT_SECONDS = 10.0
# The calls that an actor may have open beside its ordinary tasks: an urgent task, `next_position`, and queries.
_MAX_OTHER_CALLS = 4


class RayLauncher:
    """A `Launcher` whose workers are Ray actors.

    It puts the dataset in Ray's object store, where it stays for as long as the launcher or one of its pools lives.
    """

    renews_workers = False  # an actor takes seconds to start, and may find no room

    def __init__(
        self, user_objects: UserObjects, settings: Settings, arena: Arena, round_trips: RoundTripEstimator
    ) -> None:
        assert settings.ray_options is not None
        self.requirements = ActorRequirements(settings.ray_options)
        self.arena = arena
        self.round_trips = round_trips
        self.waits_for_room = bool(settings.timeout)  # with a timeout, the user has said how long to wait
        self.has_auto_workers = settings.auto_workers
        self.dataset_takes_batches = batching.takes_batches(user_objects.dataset)
        max_calls = settings.threads + MAX_EXTRA_TASKS + _MAX_OTHER_CALLS
        try:
            self.actor_class = actor_class.actor_class().options(
                **self.requirements.options, max_restarts=-1, max_task_retries=0, max_concurrency=max_calls
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"Ray does not accept ray_options={settings.ray_options!r}: {error}") from error
        self._session = RaySession()
        self.remote_dataset = RemoteDataset(user_objects)

    def start(self, config: WorkerConfig) -> "RayPool":
        if not self._session.is_open():
            raise _shut_down_error()
        if not self.waits_for_room:
            self._check_capacity(config)
        return RayPool(self, config)

    def _check_capacity(self, config: WorkerConfig) -> None:
        """Raise at once if even an empty cluster would be too small."""
        capacity = self.requirements.capacity()
        min_workers = 1 if self.has_auto_workers else config.workers
        if capacity < min_workers:
            raise RuntimeError(
                f"The Ray cluster can hold {capacity:g} of the DataLoader's {config.workers} workers. "
                f"{self.requirements.describe()}{errors.SHORTAGE_ADVICE}"
            )

    def is_alive(self) -> bool:
        return self._session.is_open() and not self.remote_dataset.is_stale()

    def reusable_part(self) -> object:
        return None

    def room(self) -> float:
        """How many more workers the cluster has room for at present."""
        if not self._session.is_open():
            return 0
        return self.requirements.room()


def _shut_down_error() -> RuntimeError:
    return RuntimeError("Ray was shut down while the DataLoader's workers were running on it.")


class RayPool:
    """A `Pool` that queues tasks for an `ActorManager`, and collects its replies.

    The manager's thread does not refer to the pool, so the actors stop when the pool is closed or dropped.
    """

    def __init__(self, launcher: RayLauncher, config: WorkerConfig) -> None:
        self._config = config
        self._requirements = launcher.requirements
        self._waits_for_room = launcher.waits_for_room
        self._dataset_takes_batches = launcher.dataset_takes_batches
        self._blocks = MappedBlocks(launcher.arena.store.memfd)
        self._manager = ActorManager(
            make_actor=launcher.actor_class.remote,
            remote_dataset=launcher.remote_dataset,
            config=config,
            blocks=self._blocks,
            round_trips=launcher.round_trips,
        )
        self._stop = Finalize(self, self._manager.stop, exitpriority=20)
        self._stop_timer = StopTimer(self._stop)
        self._workers: dict[int, RemoteWorker] = {}
        self._unanswered: dict[int, Task] = {}  # by id, the tasks that are queued or with a worker
        for worker in range(config.workers):
            self.start_worker(worker, config.base_seed)
        # The workers that the user asked for by number must be placed. The pool can do without any others.
        self._required = set() if launcher.has_auto_workers else set(self._workers.values())
        self._reported_absent: set[RemoteWorker] = set()
        self._next_placement_check = 0.0

    def start_worker(self, worker: int, base_seed: int) -> None:
        assert base_seed == self._config.base_seed  # only a renewed worker gets another
        predecessor = self._workers.get(worker)
        if predecessor is not None:
            for task_id in [*predecessor.held, *(outgoing.id for outgoing in predecessor.private_queue)]:
                self._unanswered.pop(task_id, None)
        remote_worker = RemoteWorker(worker)
        self._workers[worker] = remote_worker
        self._manager.start_worker(remote_worker)

    def activity(self, worker: int) -> Activity:
        remote_worker = self._workers[worker]
        positions = None if remote_worker.is_lost else self._query(remote_worker, "positions")
        held = list(remote_worker.held)
        if not positions:
            last_position = remote_worker.last_position
            positions = [] if last_position is None else [last_position]
        return Activity(held, positions)

    def stack(self, worker: int) -> str:
        remote_worker = self._workers[worker]
        if remote_worker.identity is None:
            return f"  Ray has not placed it yet. {self._requirements.describe()}"
        return self._query(remote_worker, "stacks") or ""

    def _query(self, worker: RemoteWorker, method: str) -> Any:
        """Call a method of the worker's `ActorWorker`, and wait briefly. Returns None if no answer comes."""
        if worker.identity is None:
            return None
        actor = worker.actor  # read once, since the manager's thread may clear it
        if actor is None or not self._manager.session.is_open():
            return None
        try:
            return ray.get(actor.call.remote(worker.token, method), timeout=STACK_SECONDS)
        except RayError:
            return None

    def submit(self, task: Task | Retire, worker: int | None = None, urgent: bool = False) -> None:
        """Queue a task. One that is meant for a certain worker goes to any, as urgent, unless workers take turns.

        Such a task is meant for a replacement, which takes seconds to start, and may find no room.
        """
        assert not isinstance(task, Retire)
        if task.id in self._unanswered:  # it was lost once, and is with another worker by now
            return
        self_contained = self._blocks.embed_samples(task) if isinstance(task, Collate) else task
        outgoing = OutgoingTask(
            task.id, task.block, encode_task(self_contained), urgent, self._count_parallel_calls(task)
        )
        self._unanswered[task.id] = task
        takes_turns = isinstance(task, ReadStream) or task.header is None or task.header.in_turn
        if worker is not None and takes_turns:
            self._workers[worker].private_queue.append(outgoing)
        elif worker is not None or urgent:
            self._manager.urgent_queue.append(outgoing)
        else:
            self._manager.common_queue.append(outgoing)
        self._manager.wake()

    def _count_parallel_calls(self, task: Task) -> int:
        """How many calls of the dataset a task has for an actor's threads to share. It is at least 1."""
        if isinstance(task, LoadSamples) and not self._dataset_takes_batches:
            return max(1, len(task.keys))
        if isinstance(task, LoadBatches) and self._config.threads > 1:
            has_call_per_sample = self._config.batched and not self._dataset_takes_batches
            if has_call_per_sample:
                return max(1, sum(len(batch.keys) for batch in task.batches))
            return max(1, len(task.batches))
        return 1

    def withdraw(self) -> list[Task]:
        tasks = []
        with contextlib.suppress(IndexError):  # the manager's thread takes tasks too, so only trying is safe
            while True:
                outgoing = self._manager.common_queue.popleft()
                tasks.append(self._unanswered.pop(outgoing.id))
        return tasks

    def collect(self, timeout: float) -> list[Reply]:
        """The replies so far, up to the first `Exited`.

        A death comes last, so that no task is sent again whose answer has been taken but not yet read.
        """
        replies: list[Reply] = []
        with contextlib.suppress(queue.Empty):
            while True:
                should_wait = timeout > 0 and not replies
                reply = self._manager.replies.get(block=should_wait, timeout=min(timeout, POLL_SECONDS))
                if isinstance(reply, Exception):
                    raise reply if self._manager.session.is_open() else _shut_down_error()
                if isinstance(reply, Done | Retry):
                    del self._unanswered[reply.id]
                replies.append(reply)
                if isinstance(reply, Exited):
                    break
        now = monotonic()
        if not replies and now > self._next_placement_check:
            self._next_placement_check = now + POLL_SECONDS
            replies += self._check_placement(now)
        return replies

    def _check_placement(self, now: float) -> list[Started]:
        """Deal with workers that Ray has not placed, since it would wait for room for ever, and in silence.

        A long wait for a worker that is needed is an error. Any other is reported as `Started`, with a warning, so that
        the epoch can end without it.
        """
        if not self._manager.session.is_open():
            raise _shut_down_error()
        unplaced = [worker for worker in self._workers.values() if worker.identity is None and not worker.is_lost]
        if not unplaced:
            return []
        is_blocked = len(unplaced) == len(self._workers) or not self._required.isdisjoint(unplaced)
        is_blocked |= any(worker.private_queue for worker in unplaced)
        if is_blocked:
            self._raise_if_overdue(unplaced, now)
            return []
        return self._report_absent(unplaced, now)

    def _raise_if_overdue(self, unplaced: list[RemoteWorker], now: float) -> None:
        first_request = min(worker.requested_at for worker in unplaced)
        waiting_since = max(self._manager.last_progress, first_request)
        if now - waiting_since > START_TIMEOUT_SECONDS and not self._waits_for_room:
            raise RuntimeError(
                f"Ray has found no room for {len(unplaced)} of the DataLoader's {len(self._workers)} workers in "
                f"{START_TIMEOUT_SECONDS:g} seconds. {self._requirements.describe()}{errors.SHORTAGE_ADVICE}"
            )

    def _report_absent(self, unplaced: list[RemoteWorker], now: float) -> list[Started]:
        replies = []
        for worker in unplaced:
            if now - worker.requested_at > UNNEEDED_WORKER_WAIT_SECONDS and worker not in self._reported_absent:
                self._reported_absent.add(worker)
                warning = f"Ray has no room for DataLoader worker {worker.id} yet. The others go on without it."
                replies.append(Started(worker.id, pid=0, failure=None, warning=warning))
        return replies

    def stop_after(self, seconds: float | None) -> None:
        self._stop_timer.set(seconds)

    def close(self) -> None:
        self._stop_timer.set(None)
        self._stop()
