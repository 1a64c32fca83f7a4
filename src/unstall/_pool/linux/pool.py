"""The main process's side of the Linux pool.

Workers take tasks from sockets that they share, so the main process needs no thread and no lock.
"""

import contextlib
import itertools
import os
import select
import socket
import sys
import time
from collections import deque
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any

from unstall._errors import name_exit
from unstall._pool.base import GRACE_SECONDS, POLL_SECONDS, STACK_SECONDS, ForkServerLostError, startup_hint
from unstall._pool.dataset_file import write_dataset
from unstall._pool.linux import packets
from unstall._pool.linux.fork_server import ProcessEnvironment, StartWorkers, StopWorkers
from unstall._pool.linux.fork_server_handle import ForkServerHandle, spawned_fork_server
from unstall._pool.linux.worker import STACK_SIGNAL
from unstall._pool.monitoring import WorkerStatuses, user_stacks
from unstall._system import kernel
from unstall._system.causes import suspected_limits
from unstall._transport.arena import Arena
from unstall._transport.messages import Reply, Retire, Task, UserObjects, WorkerConfig
from unstall._transport.status import Activity
from unstall._transport.wire import decode_reply, decode_task, encode_task
from unstall._worker.handles import remember_offsets

_MAX_WORKERS_PER_REQUEST = 64  # one message carries only so many descriptors
_TASK_ID_BYTES = 8  # the id is the head of a task's packet, and fills one cell of the worker's status
# How long, beyond the grace period, closing waits for the fork server to kill and reap the workers.
_KILLING_SECONDS = 4.0
_KILLING_SECONDS_PER_WORKER = 1.0
_pool_ids = itertools.count()


class LinuxLauncher:
    """A `Launcher` whose workers are children of a fork server.

    With the ``fork`` start method it has a fork server of its own, which inherits the dataset. With any other, it
    pickles the dataset into a memfd, which it closes when it is dropped, and may share its fork server.
    """

    renews_workers = True

    def __init__(self, user_objects: UserObjects, context: Any, arena: Arena) -> None:
        assert arena.store.memfd is not None
        self._arena = arena
        self._files = [arena.store.memfd]  # the descriptors that each worker gets
        self._environment: ProcessEnvironment | None = None
        if context.get_start_method() == "fork":
            remember_offsets()
            self._fork_server = ForkServerHandle(context, user_objects, inherited=[])
            return
        dataset_file = kernel.memfd_create("unstall-dataset")
        Finalize(self, os.close, (dataset_file,))
        self._files.append(dataset_file)
        pickled_dataset = write_dataset(user_objects, dataset_file)
        self._environment = ProcessEnvironment(
            variables=dict(os.environ),
            working_directory=os.getcwd(),
            sys_path=list(sys.path),
            modules=pickled_dataset.modules,
        )
        self._fork_server = spawned_fork_server(context, pickled_dataset.inherited)

    def start(self, config: WorkerConfig) -> "LinuxPool":
        return LinuxPool(self._fork_server, WorkerStatuses(self._arena, config), self._files, self._environment)

    def is_alive(self) -> bool:
        return self._fork_server.process.is_alive()

    def reusable_part(self) -> object:
        return self._fork_server


class _QueueWriter:
    """The sending end of one of a pool's task queues, and the tasks that do not fit in its socket yet."""

    def __init__(self, end: socket.socket) -> None:
        self.end = end
        self.backlog: deque[tuple[bytes, bytes]] = deque()  # the head and the payload of each packet

    def flush(self) -> None:
        """Send as much of the backlog as the socket takes without waiting."""
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # the worker's death is reported separately
            while self.backlog:
                head, payload = self.backlog[0]
                if not packets.send(self.end, payload, wait=False, head=head):
                    break
                self.backlog.popleft()


class _OpenDescriptors:
    """All that a pool has opened so far. Its finalizer closes them, however far the start got."""

    def __init__(self) -> None:
        self.private_queues: dict[int, _QueueWriter] = {}
        self.shared: list[Any] = []  # both ends of the sockets that the workers share, and the files
        self.replies: socket.socket | None = None  # the one of those that the main process reads

    def open_pair(self) -> tuple[socket.socket, socket.socket]:
        ends = packets.pair()
        self.shared += ends
        return ends

    def duplicate(self, files: list[int]) -> list[int]:
        duplicates: list[Any] = [Connection(os.dup(file)) for file in files]
        self.shared += duplicates
        return [duplicate.fileno() for duplicate in duplicates]


class LinuxPool:
    """A `Pool` whose queues are packet sockets. Its workers stop when it is closed or dropped."""

    def __init__(
        self,
        fork_server: ForkServerHandle,
        statuses: WorkerStatuses,
        files: list[int],
        environment: ProcessEnvironment | None,
    ) -> None:
        self._fork_server = fork_server
        self._statuses = statuses
        self._environment = environment
        self._has_had_reply = False
        self._backed_up: set[_QueueWriter] = set()
        self._id = next(_pool_ids)
        opened = _OpenDescriptors()
        self._private_queues = opened.private_queues
        self._stop = Finalize(self, _stop_pool, (fork_server, self._id, statuses, opened), exitpriority=20)
        try:
            self._start(files, opened)
        except BaseException:  # the traceback would keep the descriptors and the workers
            self.close()
            raise

    def _start(self, files: list[int], opened: _OpenDescriptors) -> None:
        self._replies, their_replies = opened.open_pair()
        opened.replies = self._replies
        urgent_writer, urgent_reader = opened.open_pair()
        common_writer, self._common_reader = opened.open_pair()
        self._urgent_queue = _QueueWriter(urgent_writer)
        self._common_queue = _QueueWriter(common_writer)
        # These are in the order of `WorkerDescriptors`. The pool has its own copies of the files, since the dataset's
        # must outlast its launcher, for the sake of workers that start later.
        sockets = [urgent_reader.fileno(), self._common_reader.fileno(), their_replies.fileno()]
        self._shared_descriptors = sockets + opened.duplicate(files)

        count = self._statuses.config.workers
        for first in range(0, count, _MAX_WORKERS_PER_REQUEST):
            self._request_workers(range(first, min(count, first + _MAX_WORKERS_PER_REQUEST)), self._statuses.config)
        self._poller = select.poll()
        self._poller.register(self._replies, select.POLLIN)

    def start_worker(self, worker: int, base_seed: int) -> None:
        old_queue = self._private_queues.pop(worker, None)
        if old_queue is not None:
            self._backed_up.discard(old_queue)
            old_queue.end.close()
        self._statuses.of(worker).clear()
        self._request_workers(range(worker, worker + 1), self._statuses.config._replace(base_seed=base_seed))

    def _request_workers(self, workers: range, config: WorkerConfig) -> None:
        """Make a private queue for each worker, and ask the fork server to start them."""
        with contextlib.ExitStack() as their_ends:
            descriptors = list(self._shared_descriptors)
            for worker in workers:
                our_end, their_end = packets.pair()
                self._private_queues[worker] = _QueueWriter(our_end)
                their_ends.enter_context(their_end)
                descriptors.append(their_end.fileno())
            request = StartWorkers(self._id, config, workers, self._environment)
            self._fork_server.send(request, descriptors)

    def activity(self, worker: int) -> Activity:
        return self._statuses.of(worker).activity()

    def stack(self, worker: int) -> str:
        """Signal the worker to write its stacks to its private queue. That works even if native code holds the GIL."""
        pid = self._statuses.of(worker).pid
        if not pid:
            return ""
        end = self._private_queues[worker].end
        while packets.receive(end):  # a late answer to an earlier signal
            pass
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, STACK_SIGNAL)
        return user_stacks(_read_stack_dump(end))

    def submit(self, task: Task | Retire, worker: int | None = None, urgent: bool = False) -> None:
        if worker is not None:
            queue = self._private_queues[worker]
        elif urgent:
            queue = self._urgent_queue
        else:
            queue = self._common_queue
        head = task.id.to_bytes(_TASK_ID_BYTES, sys.byteorder)
        queue.backlog.append((head, encode_task(task)))
        queue.flush()
        if queue.backlog:
            self._backed_up.add(queue)

    def withdraw(self) -> list[Task]:
        """Read the common queue empty, as a worker would. So each task is either withdrawn or begun, and never both."""
        head = memoryview(bytearray(_TASK_ID_BYTES))
        buffer = packets.new_buffer()
        payloads = []
        while payload := packets.receive_with_head(self._common_reader, head, buffer):
            payloads.append(payload)
        payloads += [unsent for _, unsent in self._common_queue.backlog]
        self._common_queue.backlog.clear()
        return [decode_task(payload) for payload in payloads]

    def collect(self, timeout: float) -> list[Reply]:
        if self._backed_up:
            for queue in self._backed_up:
                queue.flush()
            self._backed_up = {queue for queue in self._backed_up if queue.backlog}
        if not self._poller.poll(min(timeout, POLL_SECONDS) * 1000):
            if timeout and not self._fork_server.process.is_alive():
                raise self._fork_server_error()
            return []
        replies: list[Reply] = []
        while payload := packets.receive(self._replies):
            self._has_had_reply = True
            self._fork_server.has_started_a_worker = True
            replies.append(decode_reply(payload))
        return replies

    def stop_after(self, seconds: float | None) -> None:
        self._statuses.stop_time.value = 0.0 if seconds is None else time.monotonic() + seconds

    def close(self) -> None:
        self._stop()
        vars(self).pop("_fork_server", None)  # it stops when its last pool and launcher let go

    def _fork_server_error(self) -> Exception:
        """The exception for a fork server that has died. It is a `ForkServerLostError` if a new one might do better."""
        process = self._fork_server.process
        text = f"The process that starts the DataLoader's workers (pid {process.pid}) {name_exit(process.exitcode)}."
        if self._fork_server.failure_message:
            return RuntimeError(f"{text} {self._fork_server.failure_message}")
        was_killed = process.exitcode is not None and process.exitcode < 0
        if self._has_had_reply or was_killed:
            return ForkServerLostError(text + suspected_limits())
        was_forked = self._environment is None
        text += suspected_limits() if was_forked else startup_hint()
        if process.exitcode is None:  # only a second try can tell a kill from a failure to start
            return ForkServerLostError(text)
        return RuntimeError(text)


def _read_stack_dump(end: socket.socket) -> str:
    """Read what faulthandler writes. It comes in many packets with no mark at the end, so a pause is taken for that."""
    poller = select.poll()
    poller.register(end, select.POLLIN)
    pieces = []
    timeout = STACK_SECONDS
    while poller.poll(timeout * 1000):
        piece = packets.receive(end)
        if not piece:
            break
        pieces.append(piece)
        timeout = STACK_SECONDS / 10
    return b"".join(pieces).decode(errors="replace")


def _stop_pool(fork_server: ForkServerHandle, pool_id: int, statuses: WorkerStatuses, opened: _OpenDescriptors) -> None:
    """The pool's finalizer. It tells the workers to stop, waits until they are dead, and closes the descriptors."""
    # Unlike closing, shutting down reaches the other end even if a forked process holds a copy of this one.
    for queue in opened.private_queues.values():
        queue.end.shutdown(socket.SHUT_WR)
    if opened.replies is not None:
        opened.replies.shutdown(socket.SHUT_RDWR)
    fork_server.send(StopWorkers(pool_id))

    # A private queue hangs up once its worker is dead. A worker that has yet to start finds no task, and writes only
    # its status, so there is no need to wait for a fork server that may still be importing.
    deadline = time.monotonic() + GRACE_SECONDS
    if fork_server.has_started_a_worker:
        deadline += _KILLING_SECONDS + _KILLING_SECONDS_PER_WORKER * len(opened.private_queues)
    for queue in opened.private_queues.values():
        if not _wait_for_hang_up(queue.end, deadline):
            statuses.abandon()
        queue.end.close()
    for end in opened.shared:
        end.close()


def _wait_for_hang_up(end: socket.socket, deadline: float) -> bool:
    """Whether the other end was closed by the deadline.

    It reads to the end, since not every gVisor wakes a poll for POLLHUP alone.
    """
    poller = select.poll()
    poller.register(end, select.POLLIN)
    while poller.poll(max(0.0, deadline - time.monotonic()) * 1000):
        if packets.receive(end) == b"":
            return True
    return False
