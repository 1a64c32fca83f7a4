"""The pool on Linux. Workers take tasks from sockets that they share, so the trainer needs no thread and no lock.

trainer --- urgent queue, common queue, a line to each ---> workers
        <-- replies ---------------------------------------
        --- hires ---> nursery, which forks, reaps and kills the workers
"""

import contextlib
import os
import pickle
import select
import socket
import sys
import time
import weakref
from collections import deque
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

from unstall._errors import name_exit
from unstall._messages import Brief, Job, Reply, Task
from unstall._pool import packets
from unstall._pool.base import GRACE_SECONDS, GUARD_HINT, PATROL_SECONDS, start_process
from unstall._pool.cargo import Cargo
from unstall._pool.nursery import Hire, Surroundings, run_nursery
from unstall._wire import decode_reply, decode_task, encode_task

_HIRED_AT_ONCE = 64  # one message carries only so many descriptors
# Spawned nurseries hold no dataset, so all the loaders of a process can use one.
_spawned: "weakref.WeakValueDictionary[Any, _NurseryHandle]" = weakref.WeakValueDictionary()


class _NurseryHandle:
    def __init__(self, context: Any, job: Job | None, inherited: list[Any]) -> None:
        self.inherited = inherited  # alive for as long as their ids are a key
        self.control, theirs = packets.pair()
        self.has_started_a_worker = False
        with theirs:
            ours = self.control if job is not None else None
            self.process = start_process(
                context, "unstall-nursery", run_nursery, theirs, ours, os.getpid(), job, inherited
            )
        Finalize(self, _stop_nursery, (self.control, self.process), exitpriority=15)


def _stop_nursery(control: socket.socket, process: BaseProcess) -> None:
    """Its pools are closed by now, so it has nothing left to do; and it may be in the middle of its imports."""
    control.close()
    process.kill()
    process.join()
    with contextlib.suppress(ValueError):
        process.close()


class LinuxLauncher:
    def __init__(self, job: Job, context: Any, memfd: int) -> None:
        self._descriptors = [memfd]
        self._surroundings = None
        if context.get_start_method() == "fork":
            self._nursery = _NurseryHandle(context, job, [])
            return
        descriptor = os.memfd_create("unstall-dataset")
        Finalize(self, os.close, (descriptor,))
        self._descriptors.append(descriptor)
        with open(descriptor, "wb", closefd=False) as file:
            cargo = Cargo(job, file)
        self._surroundings = Surroundings(dict(os.environ), os.getcwd(), list(sys.path), cargo.modules)
        key = os.getpid(), context.get_start_method(), *map(id, cargo.inherited)
        nursery = _spawned.get(key)
        if nursery is None or not nursery.process.is_alive():
            nursery = _spawned[key] = _NurseryHandle(context, None, cargo.inherited)
        self._nursery = nursery

    def start(self, brief: Brief) -> "LinuxPool":
        return LinuxPool(self._nursery, brief, self._descriptors, self._surroundings)

    def is_alive(self) -> bool:
        return self._nursery.process.is_alive()

    def lasting_part(self) -> object:
        return self._nursery


class _Outlet:
    """The sending end of a queue, and what does not fit in it yet."""

    def __init__(self, end: socket.socket) -> None:
        self.end = end
        self.backlog: deque[bytes] = deque()

    def flush(self) -> None:
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # the death is reported by itself
            while self.backlog and packets.send(self.end, self.backlog[0], wait=False):
                self.backlog.popleft()


class LinuxPool:
    def __init__(
        self, nursery: _NurseryHandle, brief: Brief, files: list[int], surroundings: Surroundings | None
    ) -> None:
        self._nursery = nursery
        self._spawned = surroundings is not None
        self._heard = False
        self._lines: list[_Outlet] = []
        self._backed_up: set[_Outlet] = set()
        sockets: list[socket.socket] = []
        self._stop = Finalize(self, _stop_pool, (nursery, self._lines, sockets, brief.workers), exitpriority=20)
        with contextlib.ExitStack() as theirs:
            self._replies, their_replies = packets.pair()
            sockets.append(self._replies)
            theirs.enter_context(their_replies)
            urgent, their_urgent = packets.pair()
            sockets.append(urgent)
            theirs.enter_context(their_urgent)
            common, self._unclaimed = packets.pair()
            sockets += [common, self._unclaimed]
            self._urgent, self._common = _Outlet(urgent), _Outlet(common)
            shared = [their_urgent.fileno(), self._unclaimed.fileno(), their_replies.fileno(), *files]
            for first in range(0, brief.workers, _HIRED_AT_ONCE):
                ids = range(first, min(brief.workers, first + _HIRED_AT_ONCE))
                self._hire(Hire(brief, ids, surroundings), shared)
        self._poller = select.poll()
        self._poller.register(self._replies, select.POLLIN)

    def _hire(self, hire: Hire, shared: list[int]) -> None:
        with contextlib.ExitStack() as theirs:
            descriptors = list(shared)
            for _ in hire.worker_ids:
                line, their_line = packets.pair()
                self._lines.append(_Outlet(line))
                descriptors.append(theirs.enter_context(their_line).fileno())
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # `collect` will say why
                packets.send(self._nursery.control, pickle.dumps(hire), descriptors=descriptors)

    def submit(self, task: Task, worker: int | None = None, urgent: bool = False) -> None:
        outlet = self._lines[worker] if worker is not None else self._urgent if urgent else self._common
        outlet.backlog.append(encode_task(task))
        outlet.flush()
        if outlet.backlog:
            self._backed_up.add(outlet)

    def withdraw(self) -> list[Task]:
        payloads = list(iter(lambda: packets.receive(self._unclaimed) or None, None)) + list(self._common.backlog)
        self._common.backlog.clear()
        return [decode_task(payload) for payload in payloads]

    def collect(self, timeout: float) -> list[Reply]:
        if self._backed_up:
            for outlet in self._backed_up:
                outlet.flush()
            self._backed_up = {outlet for outlet in self._backed_up if outlet.backlog}
        replies: list[Reply] = []
        ready = self._poller.poll(min(timeout, PATROL_SECONDS) * 1000)
        if not ready and timeout and not self._nursery.process.is_alive():
            raise self._lost()
        while ready and (payload := packets.receive(self._replies)) is not None:
            if not payload:
                if replies:
                    break
                raise self._lost()
            self._heard = self._nursery.has_started_a_worker = True
            replies.append(decode_reply(payload))
        return replies

    def close(self) -> None:
        self._stop()
        vars(self).pop("_nursery", None)  # it stops when its last pool and launcher let go

    def _lost(self) -> RuntimeError:
        process = self._nursery.process
        process.join(GRACE_SECONDS * 5)
        text = f"The process that starts the DataLoader's workers (pid {process.pid}) {name_exit(process.exitcode)}."
        return RuntimeError(text + (GUARD_HINT if self._spawned and not self._heard else ""))


def _stop_pool(nursery: _NurseryHandle, lines: list[_Outlet], sockets: list[socket.socket], workers: int) -> None:
    # Unlike closing, shutting down reaches the other end even if a forked process holds a copy of this one.
    for line in lines:
        line.end.shutdown(socket.SHUT_WR)
    if sockets:
        sockets[0].shutdown(socket.SHUT_RDWR)
    # A line hangs up once its worker is dead. A worker that has yet to start will find no task, and writes nothing.
    deadline = time.monotonic() + GRACE_SECONDS + (workers + 4 if nursery.has_started_a_worker else 0)
    for line in lines:
        poller = select.poll()
        poller.register(line.end, select.POLLHUP)
        poller.poll(max(0.0, deadline - time.monotonic()) * 1000)
        line.end.close()
    for end in sockets:
        end.close()
