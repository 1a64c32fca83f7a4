"""The thread that attends a pool's actors, so that they get tasks and results arrive while the trainer is busy.

Ray's callbacks and the trainer only queue errands. This thread alone runs them, and so its records need no lock.
"""

import atexit
import contextlib
import functools
import logging
import os
import pickle
import queue
import sys
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from unstall._pool.ray import actor_class, errors
from unstall._pool.ray.cluster import Connection
from unstall._pool.ray.remote_dataset import RemoteDataset
from unstall._pool.ray.remote_result import Dock, RemoteResult
from unstall._pool.ray.version import VERSION
from unstall._pool.round_trips import RoundTripEstimator
from unstall._transport.memory import Block
from unstall._transport.messages import Done, Exited, Reply, Started, WorkerConfig
from unstall._transport.status import IDLE, TaskPosition
from unstall._transport.wire import decode_reply

_LOG = logging.getLogger("unstall")
# For the actors to be killed. The collector may stop a courier on the very thread of Ray's that killing needs.
_STOPPING_SECONDS = 5.0
_running: "weakref.WeakSet[ActorManager]" = weakref.WeakSet()


@atexit.register  # after Ray's own, and so it runs first
def _stop_all() -> None:
    for actor_manager in list(_running):
        actor_manager.stop()


class Letter(NamedTuple):
    """A task, ready to be sent."""

    id: int
    block: Block
    payload: bytes
    urgent: bool
    calls: int  # of the dataset, which threads can share


class Post:
    """One worker, from its hiring to its death. Ray may restart its actor for the next."""

    def __init__(self, worker: int) -> None:
        self.worker, self.term, self.since = worker, uuid.uuid4().hex, monotonic()
        self.actor: Any = None
        self.greeting: dict[str, Any] | None = None  # None until Ray has placed it
        self.ready = self.ended = False
        self.line: deque[Letter] = deque()
        self.held: dict[int, Letter] = {}
        self.turn = 0
        self.spot: TaskPosition | None = None

    @property
    def where(self) -> str:
        assert self.greeting is not None
        return f"Ray node {self.greeting['node'][:8]} ({self.greeting['host']})"


class ActorManager:
    def __init__(
        self,
        make_actor: Callable[[], Any],
        remote_dataset: RemoteDataset,
        config: WorkerConfig,
        dock: Dock,
        round_trips: RoundTripEstimator,
    ) -> None:
        self.connection = Connection()
        self.posts: dict[int, Post] = {}
        self.pressing, self.common = deque[Letter](), deque[Letter]()
        self.news: queue.SimpleQueue[Reply | Exception] = queue.SimpleQueue()
        self.progress = monotonic()  # when an actor was last placed, or became ready
        self._make_actor, self._remote_dataset, self._config = make_actor, remote_dataset, config
        self._dock, self._round_trips, self._path = (
            dock,
            round_trips,
            [folder for folder in sys.path if type(folder) is str],
        )
        self._errands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._stopped, self._writing, self._owner = False, threading.RLock(), os.getpid()
        self._thread = threading.Thread(target=self._work, name="unstall-courier", daemon=True)
        self._thread.start()
        _running.add(self)

    # For the trainer

    def start_worker(self, post: Post) -> None:
        self._errands.put(functools.partial(self._start_worker, post))

    def wake(self) -> None:
        if self._errands.empty():
            self._errands.put(lambda: None)

    def stop(self) -> None:
        if self._owner != os.getpid():
            return
        with self._writing:
            self._stopped = True
        self._errands.put(lambda: None)
        if self._thread is not threading.current_thread():
            self._thread.join(_STOPPING_SECONDS)

    # On the thread

    def _work(self) -> None:
        try:
            while True:
                errand = self._errands.get()
                if self._stopped or not self.connection.is_open():
                    return
                errand()
                del errand  # it may hold a result in the object store
                self._hand_out()
        except Exception as error:
            self.news.put(error)
        finally:
            self._stopped = True
            for post in self.posts.values():
                self._kill(post)

    def _kill(self, post: Post) -> None:
        actor, post.actor = post.actor, None
        if actor is not None and self.connection.is_open():
            with contextlib.suppress(RayError):
                ray.kill(actor)

    def _when(self, ref: Any, then: Callable[..., None], *arguments: Any) -> None:
        """Ray fetches the result to this node first."""

        def arrived(future: Future[Any]) -> None:
            if not self._stopped:
                self._errands.put(functools.partial(then, *arguments, future))

        ref.future().add_done_callback(arrived)

    def _start_worker(self, post: Post) -> None:
        before, self.posts[post.worker] = self.posts.get(post.worker), post
        restarts = before is not None and before.actor is not None
        post.actor = before.actor if before is not None and restarts else self._make_actor()
        self._greet(post, restarts)

    def _greet(self, post: Post, restarts: bool) -> None:
        self._when(post.actor.greet.options(max_task_retries=-1).remote(), self._greeted, post, restarts)

    def _greeted(self, post: Post, restarts: bool, future: Future[Any]) -> None:
        error = future.exception()
        if restarts and (error is not None or future.result()["used"]):  # killed for good, or only out of reach
            self._kill(post)
            post.actor = self._make_actor()
            self._greet(post, False)
        elif isinstance(error, ActorDiedError):
            self._lose(post, error)
        elif error is not None:
            # A replacement that Ray cannot place is like one that waits for room: the others go on without it.
            if not any(other.ready and not other.ended for other in self.posts.values()) or not self._config.shared:
                raise RuntimeError(f"Ray could not start DataLoader worker {post.worker}: {error}") from error
        else:
            post.greeting, self.progress, remote_dataset = future.result(), monotonic(), self._remote_dataset
            orders = pickle.dumps((self._config, post.worker, remote_dataset.label))
            begun = post.actor.begin.remote(
                post.term, self._path, VERSION, orders, remote_dataset.data, remote_dataset.handles
            )
            self._when(begun, self._begun, post)

    def _begun(self, post: Post, future: Future[Any]) -> None:
        if isinstance(error := future.exception(), RayTaskError) and isinstance(error.cause, ImportError):
            raise ImportError(
                f"DataLoader worker {post.worker} cannot start on {post.where}: {error.cause}. "
                "Every node needs the trainer's versions of unstall and torch."
            ) from error
        if (payload := self._result(post, future)) is not None:
            started = decode_reply(payload)
            assert isinstance(started, Started)
            post.ready, self.progress = started.failure is None, monotonic()
            self.news.put(errors.explain_start(started, post.where))
            self._follow(post, False)

    def _follow(self, post: Post, heard: bool) -> None:
        self._when(self._call(post, "follow", heard), self._followed, post)

    def _call(self, post: Post, *arguments: Any) -> Any:
        if not self.connection.is_open():  # since the errand began
            raise ConnectionAbortedError
        return post.actor.call.remote(post.term, *arguments)

    def _followed(self, post: Post, future: Future[Any]) -> None:
        if (spot := self._result(post, future)) is not None:
            post.spot = None if spot.place == IDLE else spot
            self._follow(post, True)

    def _hand_out(self) -> None:
        if not (posts := [post for post in self.posts.values() if post.ready and not post.ended]):
            return
        for post in posts:
            while post.line and self._has_room(post, post.line[0]):
                self._send(post, post.line.popleft())
        for letters in (self.pressing, self.common):
            with contextlib.suppress(IndexError):  # none is left, or the trainer has just withdrawn them
                while self._has_room(post := min(posts, key=lambda post: len(post.held)), letters[0]):
                    self._send(post, letters.popleft())

    def _has_room(self, post: Post, letter: Letter) -> bool:
        at_once = -(-self._config.threads // letter.calls)
        return len(post.held) < self._round_trips.window(at_once) + letter.urgent

    def _send(self, post: Post, letter: Letter) -> None:
        post.held[letter.id] = letter
        sent, result = monotonic(), self._call(post, "run", post.turn, letter.payload, letter.urgent)
        post.turn += 1
        self._when(result, self._answered, post, letter, sent)

    def _answered(self, post: Post, letter: Letter, sent: float, future: Future[Any]) -> None:
        remote_result: RemoteResult | None = self._result(post, future)
        if remote_result is None:
            return
        with self._writing:
            if self._stopped:
                return
            self._dock.unload(remote_result, letter.block)
        del post.held[letter.id]
        reply = decode_reply(remote_result.reply)
        if isinstance(reply, Done):
            service = None if letter.urgent else reply.cost.total / self._config.threads
            size = sum(data.nbytes for _, data in remote_result.stretches)
            self._round_trips.observe(monotonic() - sent - remote_result.seconds, service, size)
            reply = errors.explain(reply, post.where)
        self.news.put(reply)

    def _result(self, post: Post, future: Future[Any]) -> Any:
        """None if the worker is lost. A result can also be lost with its node, after the call has ended."""
        if post.ended:
            return None
        error = future.exception()
        if isinstance(error, RayTaskError) and not isinstance(error, RayActorError):
            raise RuntimeError(f"DataLoader worker {post.worker} failed on {post.where}: {error}") from error
        if error is not None or future.result() is None:
            self._lose(post, error)
            return None
        return future.result()

    def _lose(self, post: Post, error: BaseException | None) -> None:
        _LOG.info("Ray says of DataLoader worker %d: %s", post.worker, error or "it was restarted")
        post.ended, died = True, isinstance(error, RayActorError | OutOfMemoryError)
        if post.spot is None or post.greeting is None or not died:
            self._report_loss(post, False)
            return
        # A sample may be blamed only if its node outlived the worker, which Ray can take many seconds to find out.
        there = NodeAffinitySchedulingStrategy(post.greeting["node"], soft=False)
        order_digest = actor_class.probe().options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote()
        self._when(order_digest, lambda future: self._report_loss(post, future.exception() is None))

    def _report_loss(self, post: Post, node_lives: bool) -> None:
        post.spot = post.spot if node_lives else None
        self.news.put(Exited(post.worker, post.greeting["pid"] if post.greeting else None, None))
