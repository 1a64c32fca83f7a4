"""An idle process that starts workers, reports their ends, and kills them when the trainer is done or gone.

Forked from the trainer, it keeps the dataset as it was, so later workers start clean and free of the trainer's
threads. Spawned, it pays for the imports once, and forks workers that each unpickle the dataset.
"""

import contextlib
import faulthandler
import functools
import gc
import importlib
import logging
import multiprocessing
import os
import pickle
import resource
import select
import signal
import socket
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil

from unstall._errors import name_limit
from unstall._pool import pickled_dataset
from unstall._pool.base import GRACE_SECONDS, PATROL_SECONDS
from unstall._pool.children import Child, start_process
from unstall._pool.linux import packets
from unstall._pool.linux.fork_safety import is_safe_to_fork
from unstall._system import kernel
from unstall._system.causes import limit_behind
from unstall._transport.messages import Exited, UserObjects, WorkerConfig
from unstall._transport.status import WorkerStatus
from unstall._transport.wire import encode_reply
from unstall._worker import process
from unstall._worker.loop import encode_failure, reporting_limits, serve

_LOG = logging.getLogger("unstall")
STACK_SIGNAL = signal.SIGRTMIN + 9  # one that nothing else is known to use
_LONGEST_SLEEP_SECONDS = 3600.0
_ENOUGH_DESCRIPTORS = 4096


class ProcessEnvironment(NamedTuple):
    """What a newly spawned process would get from the trainer."""

    environment: dict[str, str]
    folder: str
    path: list[str]
    modules: list[str]


class StartWorkers(NamedTuple):
    """Sent with descriptors: those of `WorkerSockets` but the line, then one line for each worker."""

    pool: int
    config: WorkerConfig
    worker_ids: range
    surroundings: ProcessEnvironment | None


class StopWorkers(NamedTuple):
    """A pool's workers have been told to stop, and are to be killed if they do not."""

    pool: int


class WorkerSockets(NamedTuple):
    """A worker's descriptors, in objects that multiprocessing can pass on."""

    urgent: "Connection[Any, Any]"
    common: "Connection[Any, Any]"
    replies: "Connection[Any, Any]"
    arena: "Connection[Any, Any]"
    pickled_dataset: "Connection[Any, Any] | None"
    line: "Connection[Any, Any]"  # this worker's own tasks; the trainer shuts it down to stop the worker


@dataclass
class _ForkedWorker:
    pool: int
    id: int
    process: Child
    replies: "Connection[Any, Any]"
    line: "Connection[Any, Any]"
    deadline: float | None = None

    def begin_grace(self) -> None:
        if self.deadline is None:
            self.deadline = time.monotonic() + GRACE_SECONDS


def run_fork_server(
    control: socket.socket,
    trainers_end: socket.socket | None,
    trainer: int,
    user_objects: UserObjects | None,
    inherited: list[Any],
) -> None:
    if trainers_end is not None:
        trainers_end.close()
    process.reset_signals()
    with contextlib.suppress(ValueError, OSError):  # it holds three descriptors for each worker
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _ENOUGH_DESCRIPTORS)), hard))
    try:
        fork_server = _ForkServer(
            control, psutil.Process(trainer), user_objects, inherited
        )  # freeing it would warn of its sockets
        fork_server.run()
    except psutil.NoSuchProcess:
        pass
    except Exception as error:
        if not limit_behind(error):
            raise
        name_limit(error)
        with contextlib.suppress(OSError):
            packets.send(control, str(error).encode())  # the trainer reads it once it has noticed the end
        os._exit(1)
    os._exit(0)  # nothing here needs an orderly end, and the trainer is waiting


class _ForkServer:
    def __init__(
        self, control: socket.socket, trainer: psutil.Process, user_objects: UserObjects | None, inherited: list[Any]
    ) -> None:
        self._control, self._trainer, self._user_objects, self._inherited = control, trainer, user_objects, inherited
        self._children: list[_ForkedWorker] = []
        self._open = True
        self._trainers_end: int | None = None  # without it, the nursery must wake now and then to look
        try:
            self._trainers_end = kernel.pidfd_open(trainer.pid)
        except OSError as error:
            _LOG.info("The kernel refuses pidfd_open (%s), so the trainer is checked on each second.", error.strerror)
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)

    def run(self) -> None:
        while self._open or self._children:
            ready = self._wait()
            if self._alarm.fileno() in ready:
                self._alarm.recv(4096)
            if self._control.fileno() in ready:
                self._answer()
            elif self._trainers_end in ready or (not ready and not process.is_running(self._trainer)):
                self._open = False
            for child in list(self._children):
                self._supervise(child)

    def _wait(self) -> set[int]:
        poller = select.poll()
        poller.register(self._alarm, select.POLLIN)
        if self._open:
            poller.register(self._control, select.POLLIN)
            if self._trainers_end is not None:
                poller.register(self._trainers_end, select.POLLIN)
        seconds = PATROL_SECONDS if self._trainers_end is None else _LONGEST_SLEEP_SECONDS
        for child in self._children:
            if child.deadline is not None:
                seconds = min(seconds, max(0.01, child.deadline - time.monotonic()))
        return {descriptor for descriptor, _ in poller.poll(seconds * 1000)}

    def _supervise(self, child: _ForkedWorker) -> None:
        if not child.process.is_alive():
            self._children.remove(child)
            with contextlib.suppress(OSError):
                _send(child.replies, encode_reply(Exited(child.id, child.process.pid, child.process.exitcode)))
            child.line.close()
        elif child.deadline is not None and time.monotonic() >= child.deadline:
            child.process.kill()
        elif not self._open:
            child.begin_grace()

    def _answer(self) -> None:
        descriptors: list[int] = []
        payload = packets.receive(self._control, descriptors)
        if not payload:
            self._open = payload is None
            return
        request: StartWorkers | StopWorkers = pickle.loads(payload)
        if isinstance(request, StartWorkers):
            self._start_worker(request, [Connection(descriptor) for descriptor in descriptors])
            return
        for child in self._children:
            if child.pool == request.pool:
                child.begin_grace()

    def _start_worker(self, start_worker: StartWorkers, ends: "list[Connection[Any, Any]]") -> None:
        lines = ends[-len(start_worker.worker_ids) :]
        if start_worker.surroundings is not None:
            self._adopt(start_worker.surroundings)
        forks = self._user_objects is not None or is_safe_to_fork()
        if forks:
            process.limit_threads()
            gc.freeze()
        for worker_id, line in zip(start_worker.worker_ids, lines, strict=True):
            wiring = WorkerSockets(ends[0], ends[1], ends[2], ends[3], None if self._user_objects else ends[4], line)
            others = [self._control, self._alarm, self._bell, *(other for other in lines if other is not line)]
            others += [end for child in self._children for end in (child.replies, child.line) if end not in wiring]
            try:
                child = start_process(
                    multiprocessing.get_context("fork" if forks else "spawn"),
                    f"unstall-worker-{worker_id}",
                    _run_worker,
                    *(
                        self._user_objects,
                        self._inherited,
                        start_worker.config,
                        worker_id,
                        wiring,
                        others if forks else None,
                    ),
                )
            except (OSError, MemoryError) as error:  # the workers of other pools go on
                with contextlib.suppress(ConnectionError):
                    _send(wiring.replies, encode_failure(error, "being started", worker_id))
                break
            self._children.append(_ForkedWorker(start_worker.pool, worker_id, child, wiring.replies, line))
        kept = [end for child in self._children for end in (child.replies, child.line)]
        for end in ends:
            if end not in kept:
                end.close()

    def _adopt(self, surroundings: ProcessEnvironment) -> None:
        os.environ.clear()
        os.environ.update(surroundings.environment)
        os.chdir(surroundings.folder)
        sys.path[:] = surroundings.path
        for name in surroundings.modules:
            with contextlib.suppress(Exception):  # the worker will meet the same error, and report it
                importlib.import_module(name)


def _send(end: "Connection[Any, Any]", payload: bytes) -> None:
    """It needs no new descriptor, since none may be left."""
    borrowed = socket.socket(fileno=end.fileno())
    try:
        borrowed.setblocking(True)
        packets.send(borrowed, payload)
    finally:
        borrowed.detach()


def _as_socket(end: "Connection[Any, Any]") -> socket.socket:
    duplicate = socket.socket(fileno=os.dup(end.fileno()))
    duplicate.setblocking(True)
    return duplicate


def _run_worker(
    user_objects: UserObjects | None,
    inherited: list[Any],
    config: WorkerConfig,
    worker_id: int,
    wiring: WorkerSockets,
    foreign: list[Any] | None,
) -> None:
    process.die_with_parent()
    process.lower_priority()
    process.reset_signals()
    for end in foreign or ():
        end.close()

    def load() -> UserObjects:
        if user_objects is not None:
            return user_objects
        assert wiring.pickled_dataset is not None
        return pickled_dataset.unload(wiring.pickled_dataset.fileno(), inherited)

    send = functools.partial(_send, wiring.replies)
    with contextlib.suppress(BrokenPipeError, ConnectionResetError), reporting_limits(worker_id, send):
        if foreign is None:
            process.limit_threads()
        else:
            process.renew_torch_pool()
        link = _SocketLink(wiring)
        faulthandler.register(STACK_SIGNAL, wiring.line.fileno(), all_threads=True)
        status = WorkerStatus.open(config, worker_id, wiring.arena.fileno())
        serve(load, config, worker_id, wiring.arena.fileno(), status, link, forked=user_objects is not None)


class _SocketLink:
    def __init__(self, wiring: WorkerSockets) -> None:
        line, self._urgent, common, self._replies = map(
            _as_socket, (wiring.line, wiring.urgent, wiring.common, wiring.replies)
        )
        self._buffer = packets.new_buffer()
        self._queues = {queue.fileno(): queue for queue in (line, self._urgent, common)}
        self._glance = select.poll()
        self._sleep = select.epoll()
        for descriptor in self._queues:
            self._glance.register(descriptor, select.POLLIN | kernel.POLLRDHUP)
            try:
                self._sleep.register(descriptor, select.EPOLLIN | kernel.EPOLLEXCLUSIVE)  # a task wakes one worker
            except OSError as error:
                _LOG.info("The kernel refuses EPOLLEXCLUSIVE (%s), so a task wakes all idle workers.", error.strerror)
                self._sleep.register(descriptor, select.EPOLLIN)

    def receive(self, cell: memoryview) -> bytes | None:
        """The most pressing task, or None when it is time to stop."""
        while True:
            ready = self._glance.poll(0)  # in the order of registration
            if not ready:
                self._sleep.poll()
            elif ready[0][1] & (select.POLLHUP | kernel.POLLRDHUP):
                return None
            elif (payload := packets.receive_with_head(self._queues[ready[0][0]], cell, self._buffer)) is not None:
                return payload or None

    def receive_urgent(self, cell: memoryview) -> bytes | None:
        return packets.receive_with_head(self._urgent, cell, self._buffer)

    def send(self, payload: bytes) -> None:
        packets.send(self._replies, payload)
