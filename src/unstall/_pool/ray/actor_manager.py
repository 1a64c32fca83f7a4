"""The thread that drives a pool's actors, so that tasks go out and results arrive while the main thread is busy.

Ray's callbacks and the main thread only queue actions. This thread alone runs them, and so its records need no lock.
"""

import atexit
import contextlib
import functools
import logging
import math
import os
import pickle
import queue
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from unstall._pool.ray import actor_class, errors
from unstall._pool.ray.cluster import RaySession
from unstall._pool.ray.records import OutgoingTask, RemoteWorker
from unstall._pool.ray.remote_dataset import RemoteDataset
from unstall._pool.ray.remote_result import MappedBlocks, RemoteResult
from unstall._pool.ray.version import VERSION
from unstall._pool.round_trips import RoundTripEstimator
from unstall._transport.messages import Done, Exited, Reply, Started, WorkerConfig
from unstall._transport.status import IDLE
from unstall._transport.wire import decode_reply

_LOG = logging.getLogger("unstall")
# How long `stop` waits for the actors to be killed. It must give up in the end, since the garbage collector may call it
# on the very thread of Ray's that killing needs.
_STOP_SECONDS = 5.0
_running: "weakref.WeakSet[ActorManager]" = weakref.WeakSet()


@atexit.register  # after Ray's own, and so it runs first
def _stop_all() -> None:
    for actor_manager in list(_running):
        actor_manager.stop()


class ActorManager:
    """Starts a pool's actors, hands them tasks, and takes in their results, all on a thread of its own.

    A `RayPool` owns it, and stops it when the pool is closed or dropped. The thread kills the actors as it ends.

    Each worker goes through these steps. A method named ``_on_...`` gets the outcome of a call to the actor.

    1. `_place` asks for an actor, and `_on_identified` learns that Ray has found room for it.
    2. The actor loads the dataset, and `_on_started` passes on its `Started`.
    3. `_send` gives it tasks, and `_on_result` passes on the replies. Beside those, `_follow` keeps one call open.
    4. If a call shows that the worker is gone, `_on_lost` has it reported as `Exited`.

    Attributes:
        urgent_queue, common_queue: The tasks that any worker may take. The pool adds to them, and then calls `wake`.
        replies: What the pool is to collect. An exception here is the one that ended the thread.
        last_progress: When an actor was last placed, or became ready.
    """

    def __init__(
        self,
        make_actor: Callable[[], Any],
        remote_dataset: RemoteDataset,
        config: WorkerConfig,
        blocks: MappedBlocks,
        round_trips: RoundTripEstimator,
    ) -> None:
        self.session = RaySession()
        self.urgent_queue: deque[OutgoingTask] = deque()
        self.common_queue: deque[OutgoingTask] = deque()
        self.replies: queue.SimpleQueue[Reply | Exception] = queue.SimpleQueue()
        self.last_progress = monotonic()
        self._make_actor = make_actor
        self._remote_dataset = remote_dataset
        self._config = config
        self._blocks = blocks
        self._round_trips = round_trips
        self._sys_path = [folder for folder in sys.path if type(folder) is str]
        self._workers: dict[int, RemoteWorker] = {}
        self._actions: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._is_stopped = False
        self._write_lock = threading.RLock()  # held while a result is copied into shared memory
        self._owner_pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="unstall-actor-manager", daemon=True)
        self._thread.start()
        _running.add(self)

    # For the pool

    def start_worker(self, worker: RemoteWorker) -> None:
        """Have the thread find an actor for a new worker, and start the worker in it."""
        self._actions.put(functools.partial(self._place, worker))

    def wake(self) -> None:
        """Have the thread look at the queues, which it does after any action."""
        if self._actions.empty():
            self._actions.put(lambda: None)

    def stop(self) -> None:
        """End the thread and the actors. Once it returns, nothing more is written to shared memory.

        It does nothing in a forked child.
        """
        if self._owner_pid != os.getpid():
            return
        with self._write_lock:
            self._is_stopped = True
        self._actions.put(lambda: None)
        if self._thread is not threading.current_thread():
            self._thread.join(_STOP_SECONDS)

    # The thread, and its calls to Ray

    def _run(self) -> None:
        try:
            while True:
                action = self._actions.get()
                if self._is_stopped or not self.session.is_open():
                    return
                action()
                del action  # it may hold a result in the object store
                self._hand_out_tasks()
        except Exception as error:
            self.replies.put(error)
        finally:
            self._is_stopped = True
            for worker in self._workers.values():
                self._kill_actor(worker)

    def _kill_actor(self, worker: RemoteWorker) -> None:
        actor = worker.actor
        worker.actor = None
        if actor is not None and self.session.is_open():
            with contextlib.suppress(RayError):
                ray.kill(actor)

    def _when_done(self, call: Any, callback: Callable[..., None], *arguments: Any) -> None:
        """Run ``callback(*arguments, future)`` on the thread, once Ray has fetched a call's result to this node."""

        def queue_callback(future: Future[Any]) -> None:
            if not self._is_stopped:
                self._actions.put(functools.partial(callback, *arguments, future))

        call.future().add_done_callback(queue_callback)

    def _call(self, worker: RemoteWorker, method: str, *arguments: Any) -> Any:
        """Call a method of the worker's `ActorWorker`, and return Ray's reference to the result."""
        if not self.session.is_open():  # Ray was shut down since the action began
            raise ConnectionAbortedError
        return worker.actor.call.remote(worker.token, method, *arguments)

    def _result_of(self, worker: RemoteWorker, future: Future[Any]) -> Any:
        """A call's result, or None if the worker is lost. A result can also be lost with its node, after the call."""
        if worker.is_lost:
            return None
        error = future.exception()
        if isinstance(error, RayTaskError) and not isinstance(error, RayActorError):
            raise RuntimeError(f"DataLoader worker {worker.id} failed on {worker.node_name}: {error}") from error
        if error is not None or future.result() is None:
            self._on_lost(worker, error)
            return None
        return future.result()

    # Starting a worker

    def _place(self, worker: RemoteWorker) -> None:
        """Give a worker its predecessor's actor, which Ray restarts, or else a new one."""
        predecessor = self._workers.get(worker.id)
        self._workers[worker.id] = worker
        if predecessor is not None and predecessor.actor is not None:
            worker.actor = predecessor.actor
            self._identify(worker, is_restart=True)
        else:
            self._place_on_new_actor(worker)

    def _place_on_new_actor(self, worker: RemoteWorker) -> None:
        worker.actor = self._make_actor()
        self._identify(worker, is_restart=False)

    def _identify(self, worker: RemoteWorker, is_restart: bool) -> None:
        call = worker.actor.identify.options(max_task_retries=-1).remote()
        self._when_done(call, self._on_identified, worker, is_restart)

    def _on_identified(self, worker: RemoteWorker, is_restart: bool, future: Future[Any]) -> None:
        error = future.exception()
        if is_restart and (error is not None or future.result()["used"]):
            # There was no restart: the actor was killed for good, or its process was only out of reach.
            self._kill_actor(worker)
            self._place_on_new_actor(worker)
        elif error is None:
            worker.identity = future.result()
            self.last_progress = monotonic()
            self._start_in_actor(worker)
        elif isinstance(error, ActorDiedError):
            self._on_lost(worker, error)
        else:
            # A replacement that Ray cannot place is like one that waits for room: the others go on without it.
            others_can_go_on = self._config.seeds_each_sample and len(self._ready_workers()) > 0
            if not others_can_go_on:
                raise RuntimeError(f"Ray could not start DataLoader worker {worker.id}: {error}") from error

    def _start_in_actor(self, worker: RemoteWorker) -> None:
        dataset = self._remote_dataset
        # These are pickled here, since the actor cannot unpickle them before it has found unstall.
        setup = pickle.dumps((self._config, worker.id, dataset.metadata))
        call = worker.actor.start.remote(worker.token, self._sys_path, VERSION, setup, dataset.data, dataset.handles)
        self._when_done(call, self._on_started, worker)

    def _on_started(self, worker: RemoteWorker, future: Future[Any]) -> None:
        error = future.exception()
        if isinstance(error, RayTaskError) and isinstance(error.cause, ImportError):
            raise ImportError(
                f"DataLoader worker {worker.id} cannot start on {worker.node_name}: {error.cause}. "
                "Every node needs the main process's versions of unstall and torch."
            ) from error
        payload = self._result_of(worker, future)
        if payload is None:
            return
        started = decode_reply(payload)
        assert isinstance(started, Started)
        worker.is_ready = started.failure is None
        self.last_progress = monotonic()
        self.replies.put(errors.explain_started(started, worker.node_name))
        self._follow(worker, acknowledge=False)

    # Tasks and results

    def _ready_workers(self) -> list[RemoteWorker]:
        return [worker for worker in self._workers.values() if worker.is_ready and not worker.is_lost]

    def _hand_out_tasks(self) -> None:
        """Send the tasks that there is room for: private ones, then urgent and common ones to the least busy worker."""
        workers = self._ready_workers()
        if not workers:
            return
        for worker in workers:
            while worker.private_queue and self._has_room(worker, worker.private_queue[0]):
                self._send(worker, worker.private_queue.popleft())
        for tasks in (self.urgent_queue, self.common_queue):
            with contextlib.suppress(IndexError):  # none is left, or the pool has just withdrawn them
                while True:
                    least_busy = min(workers, key=lambda worker: len(worker.held))
                    if not self._has_room(least_busy, tasks[0]):
                        break
                    self._send(least_busy, tasks.popleft())

    def _has_room(self, worker: RemoteWorker, task: OutgoingTask) -> bool:
        tasks_to_fill_threads = math.ceil(self._config.threads / task.parallel_calls)
        max_held = self._round_trips.tasks_to_hold(tasks_to_fill_threads)
        if task.urgent:
            max_held += 1
        return len(worker.held) < max_held

    def _send(self, worker: RemoteWorker, task: OutgoingTask) -> None:
        worker.held[task.id] = task
        sent_at = monotonic()
        call = self._call(worker, "run", worker.tasks_sent, task.payload, task.urgent)
        worker.tasks_sent += 1
        self._when_done(call, self._on_result, worker, task, sent_at)

    def _on_result(self, worker: RemoteWorker, task: OutgoingTask, sent_at: float, future: Future[Any]) -> None:
        result: RemoteResult | None = self._result_of(worker, future)
        if result is None:
            return
        with self._write_lock:
            if self._is_stopped:
                return
            self._blocks.write_result(result, task.block)
        del worker.held[task.id]
        reply = decode_reply(result.reply)
        if isinstance(reply, Done):
            # An urgent task is not a typical one, and so does not tell how long tasks take.
            service_seconds = None if task.urgent else reply.cost.total / self._config.threads
            size = sum(data.nbytes for _, data in result.segments)
            round_trip_seconds = monotonic() - sent_at - result.seconds
            self._round_trips.observe(round_trip_seconds, service_seconds, size)
            reply = errors.explain_done(reply, worker.node_name)
        self.replies.put(reply)

    # Noticing a death

    def _follow(self, worker: RemoteWorker, acknowledge: bool) -> None:
        """Ask for the next position that the worker reports. The call also fails if the worker dies while idle."""
        self._when_done(self._call(worker, "next_position", acknowledge), self._on_position, worker)

    def _on_position(self, worker: RemoteWorker, future: Future[Any]) -> None:
        position = self._result_of(worker, future)
        if position is None:
            return
        worker.last_position = None if position.sample == IDLE else position
        self._follow(worker, acknowledge=True)

    def _on_lost(self, worker: RemoteWorker, error: BaseException | None) -> None:
        _LOG.info("Ray says of DataLoader worker %d: %s", worker.id, error or "it was restarted")
        worker.is_lost = True
        has_died = isinstance(error, RayActorError | OutOfMemoryError)
        if worker.last_position is None or worker.identity is None or not has_died:
            self._report_exit(worker, may_blame_sample=False)
            return
        # A sample may be blamed only if its node outlived the worker, which Ray can take many seconds to find out.
        same_node = NodeAffinitySchedulingStrategy(worker.identity["node"], soft=False)
        call = actor_class.probe().options(num_cpus=0, max_retries=0, scheduling_strategy=same_node).remote()
        self._when_done(call, self._on_probed, worker)

    def _on_probed(self, worker: RemoteWorker, future: Future[Any]) -> None:
        self._report_exit(worker, may_blame_sample=future.exception() is None)

    def _report_exit(self, worker: RemoteWorker, may_blame_sample: bool) -> None:
        if not may_blame_sample:
            worker.last_position = None
        pid = None if worker.identity is None else worker.identity["pid"]
        self.replies.put(Exited(worker.id, pid, None))
