"""The trainer's side of a pool of actors."""

import contextlib
import queue
from multiprocessing.util import Finalize
from time import monotonic
from typing import Any

import ray
from ray.exceptions import RayError

from unstall._config.settings import Settings
from unstall._pool.base import PATROL_SECONDS, STACK_SECONDS
from unstall._pool.ray import actor_class, errors
from unstall._pool.ray.actor_manager import ActorManager, Letter, Post
from unstall._pool.ray.cluster import Connection, Needs
from unstall._pool.ray.remote_dataset import RemoteDataset
from unstall._pool.ray.remote_result import Dock
from unstall._pool.round_trips import MOST_SPARE_TASKS, RoundTripEstimator
from unstall._transport.arena import Arena
from unstall._transport.messages import (
    Collate,
    Done,
    Exited,
    LoadBatches,
    LoadSamples,
    Reply,
    Retry,
    Started,
    Task,
    UserObjects,
    WorkerConfig,
)
from unstall._transport.status import Activity
from unstall._transport.wire import encode_task
from unstall._worker.fetching import fetch

# Ray places an actor within seconds if it has room. With no `timeout`, waiting this long for it is an error.
PLACING_SECONDS = 30.0
# An epoch does not end before all its workers have started, unless one that is not needed has waited this long.
ABSENCE_SECONDS = 10.0
_OTHER_CALLS = 4  # that an actor may have open beside its tasks: an urgent one, `follow`, and questions


class RayLauncher:
    def __init__(
        self, user_objects: UserObjects, settings: Settings, arena: Arena, round_trips: RoundTripEstimator
    ) -> None:
        assert settings.ray is not None
        self.needs, self.arena, self.round_trips = Needs(settings.ray), arena, round_trips
        self.waits, self.auto = bool(settings.timeout), settings.auto
        self.takes_batches = fetch.takes_batches(user_objects.dataset)
        calls = settings.threads + MOST_SPARE_TASKS + _OTHER_CALLS
        ours = {"max_restarts": -1, "max_task_retries": 0, "max_concurrency": calls}
        try:
            self.actors = actor_class.actor_class().options(**self.needs.options, **ours)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Ray does not accept ray_options={settings.ray!r}: {error}") from error
        self._connection, self.remote_dataset = Connection(), RemoteDataset(user_objects)

    def start(self, config: WorkerConfig) -> "RayPool":
        if not self._connection.is_open():
            raise _shut_down()
        if not self.waits and (capacity := self.needs.capacity()) < (1 if self.auto else config.workers):
            raise RuntimeError(
                f"The Ray cluster can hold {capacity:g} of the DataLoader's {config.workers} workers. "
                f"{self.needs.describe()}{errors.SHORTAGE}"
            )
        return RayPool(self, config)

    def is_alive(self) -> bool:
        return self._connection.is_open() and not self.remote_dataset.is_stale()

    def lasting_part(self) -> object:
        return None

    def room(self) -> float:
        """For how many more workers."""
        return self.needs.room() if self._connection.is_open() else 0


def _shut_down() -> RuntimeError:
    return RuntimeError("Ray was shut down while the DataLoader's workers were running on it.")


class RayPool:
    def __init__(self, launcher: RayLauncher, config: WorkerConfig) -> None:
        self._config, self._needs, self._waits = config, launcher.needs, launcher.waits
        self._takes_batches, self._dock = launcher.takes_batches, Dock(launcher.arena.store.memfd)

        self._actor_manager = ActorManager(
            launcher.actors.remote, launcher.remote_dataset, config, self._dock, launcher.round_trips
        )
        self._stop = Finalize(self, self._actor_manager.stop, exitpriority=20)
        self._posts: dict[int, Post] = {}
        self._unanswered: dict[int, Task] = {}
        for worker in range(config.workers):
            self.start_worker(worker)
        self._required = set() if launcher.auto else set(self._posts.values())
        self._excused: set[Post] = set()
        self._next_patrol = 0.0

    def start_worker(self, worker: int) -> None:
        if (dead := self._posts.get(worker)) is not None:
            for task in dead.held:
                self._unanswered.pop(task, None)
        self._posts[worker] = post = Post(worker)
        self._actor_manager.start_worker(post)

    def activity(self, worker: int) -> Activity:
        post = self._posts[worker]
        spots = None if post.ended else self._ask(post, "spots")
        return Activity(list(post.held), spots or ([] if post.spot is None else [post.spot]))

    def stack(self, worker: int) -> str:
        post = self._posts[worker]
        if post.greeting is None:
            return f"  Ray has not placed it yet. {self._needs.describe()}"
        return self._ask(post, "stacks") or ""

    def _ask(self, post: Post, method: str) -> Any:
        if post.greeting is not None and (actor := post.actor) is not None and self._actor_manager.connection.is_open():
            with contextlib.suppress(RayError):
                return ray.get(actor.call.remote(post.term, method), timeout=STACK_SECONDS)
        return None

    def submit(self, task: Task, worker: int | None = None, urgent: bool = False) -> None:
        """A replacement takes seconds to start, and may find no room, so the tasks that it is given go to anyone."""
        if task.id in self._unanswered:  # it was lost once, and is with another worker by now
            return
        payload = encode_task(self._dock.with_samples(task) if isinstance(task, Collate) else task)
        letter, actor_manager = Letter(task.id, task.block, payload, urgent, self._calls(task)), self._actor_manager
        self._unanswered[task.id] = task
        if worker is not None and not self._config.shared:
            self._posts[worker].line.append(letter)
        else:
            (actor_manager.pressing if urgent or worker is not None else actor_manager.common).append(letter)
        actor_manager.wake()

    def _calls(self, task: Task) -> int:
        if isinstance(task, LoadSamples) and not self._takes_batches:
            return max(1, len(task.keys))
        if isinstance(task, LoadBatches) and self._config.threads > 1:
            singly = self._config.batched and not self._takes_batches
            return max(1, sum(len(wanted.keys) if singly else 1 for wanted in task.batches))
        return 1

    def withdraw(self) -> list[Task]:
        tasks = []
        with contextlib.suppress(IndexError):
            while True:
                tasks.append(self._unanswered.pop(self._actor_manager.common.popleft().id))
        return tasks

    def collect(self, timeout: float) -> list[Reply]:
        """A death comes last, so that no task is sent again whose answer has been taken but not yet read."""
        replies: list[Reply] = []
        with contextlib.suppress(queue.Empty):
            while not (replies and isinstance(replies[-1], Exited)):
                news = self._actor_manager.news.get(timeout > 0 and not replies, min(timeout, PATROL_SECONDS))
                if isinstance(news, Exception):
                    raise news if self._actor_manager.connection.is_open() else _shut_down()
                if isinstance(news, Done | Retry):
                    del self._unanswered[news.id]
                replies.append(news)
        if (now := monotonic()) > self._next_patrol and not replies:
            self._next_patrol = now + PATROL_SECONDS
            replies += self._patrol(now)
        return replies

    def _patrol(self, now: float) -> list[Started]:
        """Ray would wait for room for ever, and in silence."""
        if not self._actor_manager.connection.is_open():
            raise _shut_down()
        posts = list(self._posts.values())
        waiting = [post for post in posts if post.greeting is None and not post.ended]
        if not waiting:
            return []
        if len(waiting) == len(posts) or not self._required.isdisjoint(waiting):
            since = max(self._actor_manager.progress, min(post.since for post in waiting))
            if now - since > PLACING_SECONDS and not self._waits:
                raise RuntimeError(
                    f"Ray has found no room for {len(waiting)} of the DataLoader's {len(posts)} workers in "
                    f"{PLACING_SECONDS:g} seconds. {self._needs.describe()}{errors.SHORTAGE}"
                )
            return []
        absent = [post for post in waiting if now - post.since > ABSENCE_SECONDS and post not in self._excused]
        self._excused.update(absent)
        text = "Ray has no room for DataLoader worker {} yet. The others go on without it."
        return [Started(post.worker, 0, None, text.format(post.worker)) for post in absent]

    def close(self) -> None:
        self._stop()
