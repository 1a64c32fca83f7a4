"""An idle process that starts workers, reports their ends, and kills them when the trainer is done or gone.

Forked from the trainer, it keeps the dataset as it was, so later workers start clean and free of the trainer's
threads. Spawned, it pays for the imports once, and forks workers that each unpickle the dataset.
"""

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import pickle
import resource
import select
import signal
import socket
import sys
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import psutil
import torch

from unstall._pool import cargo, packets
from unstall._pool.base import GRACE_SECONDS, PATROL_SECONDS, start_process
from unstall._protocol.board import Board
from unstall._protocol.messages import Brief, Exited, Job
from unstall._protocol.wire import encode_reply
from unstall._watch import code, kinds
from unstall._worker import process
from unstall._worker.serve import serve

STACK_SIGNAL = signal.SIGRTMIN + 9  # one that nothing else is known to use
_LONGEST_SLEEP_SECONDS = 3600.0
_ENOUGH_DESCRIPTORS = 4096


class Surroundings(NamedTuple):
    """What a newly spawned process would get from the trainer."""

    environment: dict[str, str]
    folder: str
    path: list[str]
    modules: list[str]


class Hire(NamedTuple):
    """Sent with descriptors: those of `Wiring` but the line, then one line for each worker."""

    brief: Brief
    worker_ids: range
    surroundings: Surroundings | None


class Wiring(NamedTuple):
    """A worker's descriptors, in objects that multiprocessing can pass on."""

    urgent: "Connection[Any, Any]"
    common: "Connection[Any, Any]"
    replies: "Connection[Any, Any]"
    arena: "Connection[Any, Any]"
    cargo: "Connection[Any, Any] | None"
    line: "Connection[Any, Any]"  # this worker's own tasks; the trainer shuts it down to stop the worker


@dataclass
class _Child:
    id: int
    process: BaseProcess
    replies: "Connection[Any, Any]"
    line: "Connection[Any, Any]"
    deadline: float | None = None


def run_nursery(
    control: socket.socket, trainers_end: socket.socket | None, trainer: int, job: Job | None, inherited: list[Any]
) -> None:
    if trainers_end is not None:
        trainers_end.close()
    process.reset_signals()
    with contextlib.suppress(ValueError, OSError):  # it holds three descriptors for each worker
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _ENOUGH_DESCRIPTORS)), hard))
    with contextlib.suppress(psutil.NoSuchProcess):
        nursery = _Nursery(control, psutil.Process(trainer), job, inherited)  # freeing it would warn of its sockets
        nursery.run()
    os._exit(0)  # nothing here needs an orderly end, and the trainer is waiting


class _Nursery:
    def __init__(self, control: socket.socket, trainer: psutil.Process, job: Job | None, inherited: list[Any]) -> None:
        self._control, self._trainer, self._job, self._inherited = control, trainer, job, inherited
        self._children: list[_Child] = []
        self._open = True
        self._trainers_end: int | None = None  # without it, the nursery must wake now and then to look
        with contextlib.suppress(AttributeError, OSError):
            self._trainers_end = os.pidfd_open(trainer.pid)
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
                self._supervise(child, told_to_stop=child.line.fileno() in ready or not self._open)

    def _wait(self) -> set[int]:
        poller = select.poll()
        poller.register(self._alarm, select.POLLIN)
        if self._open:
            poller.register(self._control, select.POLLIN)
            if self._trainers_end is not None:
                poller.register(self._trainers_end, select.POLLIN)
        seconds = PATROL_SECONDS if self._trainers_end is None else _LONGEST_SLEEP_SECONDS
        for child in self._children:
            if child.deadline is None:
                poller.register(child.line, select.POLLRDHUP)
            else:
                seconds = min(seconds, max(0.01, child.deadline - time.monotonic()))
        return {descriptor for descriptor, _ in poller.poll(seconds * 1000)}

    def _supervise(self, child: _Child, told_to_stop: bool) -> None:
        if child.process.exitcode is not None:
            self._children.remove(child)
            with contextlib.suppress(OSError), _as_socket(child.replies) as replies:
                packets.send(replies, encode_reply(Exited(child.id, child.process.pid, child.process.exitcode)))
            child.line.close()
            child.process.close()
        elif child.deadline is not None and time.monotonic() >= child.deadline:
            child.process.kill()
        elif child.deadline is None and told_to_stop:
            child.deadline = time.monotonic() + GRACE_SECONDS

    def _answer(self) -> None:
        descriptors: list[int] = []
        payload = packets.receive(self._control, descriptors)
        if not payload:
            self._open = payload is None
            return
        hire: Hire = pickle.loads(payload)
        ends = [Connection(descriptor) for descriptor in descriptors]
        lines = ends[-len(hire.worker_ids) :]
        if hire.surroundings is not None:
            self._adopt(hire.surroundings)
        forks = self._job is not None or _is_safe_to_fork()
        if forks:
            process.limit_threads()
            gc.freeze()
        for worker_id, line in zip(hire.worker_ids, lines, strict=True):
            wiring = Wiring(ends[0], ends[1], ends[2], ends[3], None if self._job else ends[4], line)
            others = [self._control, self._alarm, self._bell, *(other for other in lines if other is not line)]
            others += [end for child in self._children for end in (child.replies, child.line) if end not in wiring]
            child = start_process(
                multiprocessing.get_context("fork" if forks else "spawn"),
                f"unstall-worker-{worker_id}",
                _run_worker,
                *(self._job, self._inherited, hire.brief, worker_id, wiring, others if forks else None),
            )
            self._children.append(_Child(worker_id, child, wiring.replies, line))
        for end in ends[: -len(lines)]:
            if end is not ends[2]:
                end.close()

    def _adopt(self, surroundings: Surroundings) -> None:
        os.environ.clear()
        os.environ.update(surroundings.environment)
        os.chdir(surroundings.folder)
        sys.path[:] = surroundings.path
        for name in surroundings.modules:
            with contextlib.suppress(Exception):  # the worker will meet the same error, and report it
                importlib.import_module(name)


def _is_safe_to_fork() -> bool:
    """False if the imports made something that each spawned worker should have had a fresh one of."""
    if threading.active_count() > 1 or torch.cuda.is_initialized() or _has_connections():
        return False
    for name, module in list(sys.modules.items()):
        if code.is_own(name):
            for value in getattr(module, "__dict__", {}).values():
                if issubclass(type(value), kinds.GENERATORS) or kinds.is_known_handle(value):
                    return False
    return True


def _has_connections() -> bool:
    try:
        return bool(psutil.Process().net_connections("inet"))
    except (OSError, psutil.Error):
        return False


def _as_socket(end: "Connection[Any, Any]") -> socket.socket:
    duplicate = socket.socket(fileno=os.dup(end.fileno()))
    duplicate.setblocking(True)
    return duplicate


def _run_worker(
    job: Job | None, inherited: list[Any], brief: Brief, worker_id: int, wiring: Wiring, foreign: list[Any] | None
) -> None:
    process.die_with_parent()
    process.defer_to_trainer()
    process.reset_signals()
    if foreign is None:
        process.limit_threads()
    for end in foreign or ():
        end.close()

    def load() -> Job:
        if job is not None:
            return job
        assert wiring.cargo is not None
        return cargo.unload(wiring.cargo.fileno(), inherited)

    link = _Link(wiring)
    faulthandler.register(STACK_SIGNAL, wiring.line.fileno(), all_threads=True)
    board = Board.open(brief, worker_id, wiring.arena.fileno())
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):
        serve(load, brief, worker_id, wiring.arena.fileno(), board, link, forked=job is not None)


class _Link:
    def __init__(self, wiring: Wiring) -> None:
        line, self._urgent, common, self._replies = map(
            _as_socket, (wiring.line, wiring.urgent, wiring.common, wiring.replies)
        )
        self._buffer = packets.new_buffer()
        self._queues = {queue.fileno(): queue for queue in (line, self._urgent, common)}
        self._glance = select.poll()
        self._sleep = select.epoll()
        for descriptor in self._queues:
            self._glance.register(descriptor, select.POLLIN | select.POLLRDHUP)
            self._sleep.register(descriptor, select.EPOLLIN | select.EPOLLEXCLUSIVE)  # a task wakes one worker

    def receive(self, cell: memoryview) -> bytes | None:
        """The most pressing task, or None when it is time to stop."""
        while True:
            ready = self._glance.poll(0)  # in the order of registration
            if not ready:
                self._sleep.poll()
            elif ready[0][1] & (select.POLLHUP | select.POLLRDHUP):
                return None
            elif (payload := packets.receive_with_head(self._queues[ready[0][0]], cell, self._buffer)) is not None:
                return payload or None

    def receive_urgent(self, cell: memoryview) -> bytes | None:
        return packets.receive_with_head(self._urgent, cell, self._buffer)

    def send(self, payload: bytes) -> None:
        packets.send(self._replies, payload)
