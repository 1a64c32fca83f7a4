"""The pool on Linux. Workers take tasks from sockets that they share, so the trainer needs no thread and no lock.

trainer --- urgent queue, common queue, a line to each ---> workers
        <-- replies ---------------------------------------
        --- hires ---> nursery, which forks, reaps and kills the workers
"""

import contextlib
import functools
import itertools
import os
import pickle
import select
import socket
import sys
import time
import weakref
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any

from unstall._errors import name_exit
from unstall._pool.base import GRACE_SECONDS, PATROL_SECONDS, STACK_SECONDS, ForkServerLostError, startup_hint
from unstall._pool.children import Child, start_process
from unstall._pool.dataset_file import write_dataset
from unstall._pool.linux import packets
from unstall._pool.linux.fork_server import STACK_SIGNAL, ProcessEnvironment, StartWorkers, StopWorkers, run_fork_server
from unstall._pool.monitoring import WorkerStatuses, users_frames
from unstall._system import kernel
from unstall._system.causes import suspected_limits
from unstall._transport.arena import Arena
from unstall._transport.messages import Reply, Started, Task, UserObjects, WorkerConfig
from unstall._transport.status import Activity
from unstall._transport.wire import decode_reply, decode_task, encode_task
from unstall._worker.handles import remember_offsets

_HIRED_AT_ONCE = 64  # one message carries only so many descriptors
_pool_numbers = itertools.count()
# Spawned nurseries hold no dataset, so all the loaders of a process can use one.
_spawned: "weakref.WeakValueDictionary[Any, _ForkServerHandle]" = weakref.WeakValueDictionary()


class _ForkServerHandle:
    def __init__(self, context: Any, user_objects: UserObjects | None, inherited: list[Any]) -> None:
        self.inherited = inherited  # alive for as long as their ids are a key
        self.control, theirs = packets.pair()
        self.has_started_a_worker = False
        with theirs:
            ours = self.control if user_objects is not None else None
            try:
                self.process = start_process(
                    context, "unstall-nursery", run_fork_server, theirs, ours, os.getpid(), user_objects, inherited
                )
            except BaseException:
                self.control.close()
                raise
        Finalize(self, _stop_fork_server, (self.control, self.process), exitpriority=15)

    def send(self, request: StartWorkers | StopWorkers, descriptors: Sequence[int] = ()) -> None:
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # its death is reported by itself
            packets.send(self.control, pickle.dumps(request), descriptors=descriptors)

    @functools.cached_property
    def last_words(self) -> str:
        """The limit that stopped it, if it has died and could say."""
        # If it died with requests unread, the first read only reports that.
        return (packets.receive(self.control) or packets.receive(self.control) or b"").decode()


def _stop_fork_server(control: socket.socket, process: Child) -> None:
    """Its pools are closed by now, so it has nothing left to do; and it may be in the middle of its imports."""
    control.close()
    process.kill()
    process.join()


class LinuxLauncher:
    def __init__(self, user_objects: UserObjects, context: Any, arena: Arena) -> None:
        assert arena.store.memfd is not None
        self._arena, self._descriptors = arena, [arena.store.memfd]
        self._surroundings = None
        if context.get_start_method() == "fork":
            remember_offsets()
            self._fork_server = _ForkServerHandle(context, user_objects, [])
            return
        descriptor = kernel.memfd_create("unstall-dataset")
        Finalize(self, os.close, (descriptor,))
        self._descriptors.append(descriptor)
        pickled_dataset = write_dataset(user_objects, descriptor)
        self._surroundings = ProcessEnvironment(dict(os.environ), os.getcwd(), list(sys.path), pickled_dataset.modules)
        key = os.getpid(), context.get_start_method(), *map(id, pickled_dataset.inherited)
        fork_server = _spawned.get(key)
        if fork_server is None or not fork_server.process.is_alive():
            fork_server = _spawned[key] = _ForkServerHandle(context, None, pickled_dataset.inherited)
        self._fork_server = fork_server

    def start(self, config: WorkerConfig) -> "LinuxPool":
        return LinuxPool(self._fork_server, WorkerStatuses(self._arena, config), self._descriptors, self._surroundings)

    def is_alive(self) -> bool:
        return self._fork_server.process.is_alive()

    def lasting_part(self) -> object:
        return self._fork_server


class _Outlet:
    """The sending end of a queue, and what does not fit in it yet."""

    def __init__(self, end: socket.socket) -> None:
        self.end = end
        self.backlog: deque[tuple[bytes, bytes]] = deque()

    def flush(self) -> None:
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # the death is reported by itself
            while self.backlog and packets.send(self.end, self.backlog[0][1], False, (), self.backlog[0][0]):
                self.backlog.popleft()


class LinuxPool:
    def __init__(
        self,
        fork_server: _ForkServerHandle,
        boards: WorkerStatuses,
        files: list[int],
        surroundings: ProcessEnvironment | None,
    ) -> None:
        self._fork_server, self._boards, self._surroundings = fork_server, boards, surroundings
        self._heard = False
        self._lines: dict[int, _Outlet] = {}
        self._pids: dict[int, int] = {}
        self._backed_up: set[_Outlet] = set()
        ends: list[Any] = []
        self._number = next(_pool_numbers)
        self._stop = Finalize(self, _stop_pool, (fork_server, self._number, boards, self._lines, ends), exitpriority=20)
        try:
            self._start(files, ends)
        except BaseException:  # the traceback would keep the descriptors and the workers
            self.close()
            raise

    def _start(self, files: list[int], ends: list[Any]) -> None:
        for _ in range(3):
            ends += packets.pair()
        self._replies, their_replies, urgent, their_urgent, common, self._unclaimed = ends
        self._urgent, self._common = _Outlet(urgent), _Outlet(common)
        # The dataset's file must outlast its launcher, for the sake of workers that start later.
        ends += [Connection(os.dup(file)) for file in files]
        self._shared = [end.fileno() for end in (their_urgent, self._unclaimed, their_replies, *ends[6:])]
        workers = self._boards.config.workers
        for first in range(0, workers, _HIRED_AT_ONCE):
            self._start_worker(range(first, min(workers, first + _HIRED_AT_ONCE)))
        self._poller = select.poll()
        self._poller.register(self._replies, select.POLLIN)

    def start_worker(self, worker: int) -> None:
        self._pids.pop(worker, None)
        if (line := self._lines.pop(worker, None)) is not None:
            self._backed_up.discard(line)
            line.end.close()
        self._boards.of(worker).clear()
        self._start_worker(range(worker, worker + 1))

    def _start_worker(self, workers: range) -> None:
        with contextlib.ExitStack() as theirs:
            descriptors = list(self._shared)
            for worker in workers:
                line, their_line = packets.pair()
                self._lines[worker] = _Outlet(line)
                descriptors.append(theirs.enter_context(their_line).fileno())
            self._fork_server.send(
                StartWorkers(self._number, self._boards.config, workers, self._surroundings), descriptors
            )

    def activity(self, worker: int) -> Activity:
        return self._boards.of(worker).activity()

    def stack(self, worker: int) -> str:
        """A signal makes the worker write it to its line, even from native code that holds the GIL."""
        if worker not in self._pids:
            return ""
        line, pieces, poller = self._lines[worker].end, list[bytes](), select.poll()
        poller.register(line, select.POLLIN)
        while packets.receive(line):  # a late answer to an earlier signal
            pass
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pids[worker], STACK_SIGNAL)
        while poller.poll(1000 * (STACK_SECONDS / 10 if pieces else STACK_SECONDS)) and (
            piece := packets.receive(line)
        ):
            pieces.append(piece)
        return users_frames(b"".join(pieces).decode(errors="replace"))

    def submit(self, task: Task, worker: int | None = None, urgent: bool = False) -> None:
        outlet = self._lines[worker] if worker is not None else self._urgent if urgent else self._common
        outlet.backlog.append((task.id.to_bytes(8, sys.byteorder), encode_task(task)))
        outlet.flush()
        if outlet.backlog:
            self._backed_up.add(outlet)

    def withdraw(self) -> list[Task]:
        head, buffer = memoryview(bytearray(8)), packets.new_buffer()
        payloads = list(iter(lambda: packets.receive_with_head(self._unclaimed, head, buffer) or None, None))
        payloads += [payload for _, payload in self._common.backlog]
        self._common.backlog.clear()
        return [decode_task(payload) for payload in payloads]

    def collect(self, timeout: float) -> list[Reply]:
        if self._backed_up:
            for outlet in self._backed_up:
                outlet.flush()
            self._backed_up = {outlet for outlet in self._backed_up if outlet.backlog}
        replies: list[Reply] = []
        ready = self._poller.poll(min(timeout, PATROL_SECONDS) * 1000)
        if not ready and timeout and not self._fork_server.process.is_alive():
            raise self._lost()
        while ready and (payload := packets.receive(self._replies)):
            self._heard = self._fork_server.has_started_a_worker = True
            replies.append(reply := decode_reply(payload))
            if type(reply) is Started:
                self._pids[reply.worker] = reply.pid
        return replies

    def close(self) -> None:
        self._stop()
        vars(self).pop("_fork_server", None)  # it stops when its last pool and launcher let go

    def _lost(self) -> Exception:
        process = self._fork_server.process
        text = f"The process that starts the DataLoader's workers (pid {process.pid}) {name_exit(process.exitcode)}."
        if self._fork_server.last_words:
            return RuntimeError(f"{text} {self._fork_server.last_words}")
        if self._heard or (process.exitcode or 0) < 0:
            return ForkServerLostError(text + suspected_limits())
        text += suspected_limits() if self._surroundings is None else startup_hint()
        # Without its exit code, only a second try tells a kill from a failure to start.
        return ForkServerLostError(text) if process.exitcode is None else RuntimeError(text)


def _stop_pool(
    fork_server: _ForkServerHandle, number: int, boards: WorkerStatuses, lines: dict[int, _Outlet], ends: list[Any]
) -> None:
    # Unlike closing, shutting down reaches the other end even if a forked process holds a copy of this one.
    for line in lines.values():
        line.end.shutdown(socket.SHUT_WR)
    if ends:
        ends[0].shutdown(socket.SHUT_RDWR)
    fork_server.send(StopWorkers(number))
    # A line hangs up once its worker is dead. A worker that has yet to start finds no task, and writes only its board.
    deadline = time.monotonic() + GRACE_SECONDS + (len(lines) + 4 if fork_server.has_started_a_worker else 0)
    for line in lines.values():
        if not _wait_for_hang_up(line.end, deadline):
            boards.abandon()
        line.end.close()
    for end in ends:
        end.close()


def _wait_for_hang_up(end: socket.socket, deadline: float) -> bool:
    """It reads to the end, since not every gVisor wakes a poll for POLLHUP alone."""
    poller = select.poll()
    poller.register(end, select.POLLIN)
    while poller.poll(max(0.0, deadline - time.monotonic()) * 1000):
        if packets.receive(end) == b"":
            return True
    return False
