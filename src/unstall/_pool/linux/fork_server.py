"""An idle process that starts workers, reports their exits, and kills them when the main process is done or gone.

If it is forked from the main process, it keeps the dataset as it was, so later workers start clean and free of the main
process's threads. If it is spawned, it pays for the imports once, and forks workers that each unpickle the dataset.
"""

import contextlib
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
from unstall._pool.base import GRACE_SECONDS, POLL_SECONDS
from unstall._pool.children import ChildProcess, start_process
from unstall._pool.linux import packets
from unstall._pool.linux.fork_safety import is_safe_to_fork
from unstall._pool.linux.worker import IDLE_EXIT_CODE, WorkerDescriptors, run_worker, send_packet
from unstall._system import kernel
from unstall._system.causes import limit_behind
from unstall._transport.messages import Exited, UserObjects, WorkerConfig
from unstall._transport.wire import encode_reply
from unstall._worker import process
from unstall._worker.loop import encode_failure

_LOG = logging.getLogger("unstall")
_MIN_SLEEP_SECONDS = 0.01  # so that it does not spin while a worker that it has killed is dying
_MAX_SLEEP_SECONDS = 3600.0
_WANTED_DESCRIPTORS = 4096  # it holds three for each worker


class ProcessEnvironment(NamedTuple):
    """What a newly spawned process would get from the main process. A spawned fork server may be older than this."""

    variables: dict[str, str]
    working_directory: str
    sys_path: list[str]
    modules: list[str]  # those that the pickled dataset needs

    def apply(self) -> None:
        """Give this process that environment, and import the modules, so that forked workers need not."""
        os.environ.clear()
        os.environ.update(self.variables)
        os.chdir(self.working_directory)
        sys.path[:] = self.sys_path
        for name in self.modules:
            with contextlib.suppress(Exception):  # the worker will meet the same error, and report it
                importlib.import_module(name)


class StartWorkers(NamedTuple):
    """A request to start some of a pool's workers.

    It is sent with descriptors: first those that the workers share, in the order of `WorkerDescriptors`, and then the
    private queue of each worker.
    """

    pool_id: int
    config: WorkerConfig
    worker_ids: range
    environment: ProcessEnvironment | None  # None if the fork server was forked


class StopWorkers(NamedTuple):
    """A pool's workers have been told to stop, and are to be killed if they do not."""

    pool_id: int


@dataclass
class _ChildWorker:
    """The fork server's record of a worker, from its start until its exit has been reported."""

    pool_id: int
    worker_id: int
    process: ChildProcess
    replies: "Connection[Any, Any]"  # where its exit is reported
    private_queue: "Connection[Any, Any]"  # closed after its exit, which the main process then sees as a hang-up
    kill_time: float | None = None

    def begin_grace_period(self) -> None:
        if self.kill_time is None:
            self.kill_time = time.monotonic() + GRACE_SECONDS

    def report_exit(self) -> None:
        exited = Exited(self.worker_id, self.process.pid, self.process.exitcode)
        with contextlib.suppress(OSError):
            send_packet(self.replies, encode_reply(exited))
        self.private_queue.close()


def run_fork_server(
    control: socket.socket,
    main_end: socket.socket | None,
    main_pid: int,
    user_objects: UserObjects | None,
    inherited: list[Any],
) -> None:
    """The main function of the fork server's process. It ends the process rather than return.

    Args:
        control: The socket on which requests arrive.
        main_end: The main process's end of that socket, if a fork has copied it here.
        user_objects: None if the fork server was spawned. Each request then brings a dataset's file.
        inherited: The objects that such a file refers to but does not hold.
    """
    if main_end is not None:
        main_end.close()
    process.reset_signals()
    _raise_descriptor_limit()
    try:
        # A variable keeps it until the exit, since freeing it would warn of its open sockets.
        fork_server = _ForkServer(control, psutil.Process(main_pid), user_objects, inherited)
        fork_server.run()
    except psutil.NoSuchProcess:
        pass
    except Exception as error:
        if not limit_behind(error):
            raise
        name_limit(error)
        with contextlib.suppress(OSError):
            packets.send(control, str(error).encode())  # the main process reads it once it has noticed the end
        os._exit(1)
    os._exit(0)  # nothing here needs an orderly end, and the main process is waiting


def _raise_descriptor_limit() -> None:
    with contextlib.suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = min(hard, _WANTED_DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


class _ForkServer:
    """The fork server's event loop. It owns the workers of all its pools, and lasts as long as its process."""

    def __init__(
        self,
        control: socket.socket,
        main_process: psutil.Process,
        user_objects: UserObjects | None,
        inherited: list[Any],
    ) -> None:
        self._control = control
        self._main_process = main_process
        self._user_objects = user_objects
        self._inherited = inherited
        self._children: list[_ChildWorker] = []
        self._is_serving = True  # until the main process ends, or closes the control socket
        self._main_pidfd = _open_pidfd(main_process.pid)

        # A worker's exit wakes the loop through this pair. Python writes to it only for a signal that has a handler.
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)

    def run(self) -> None:
        """Serve requests until the main process is done or gone, and then stay until the last worker has ended."""
        if self._user_objects is not None:
            process.limit_threads()  # while the main process makes its first request
        while self._is_serving or self._children:
            ready = self._wait()
            if self._wakeup_reader.fileno() in ready:
                self._wakeup_reader.recv(4096)
            if self._control.fileno() in ready:
                self._handle_request()
            elif self._has_main_process_ended(ready):
                self._is_serving = False
            for child in list(self._children):
                self._supervise(child)

    def _wait(self) -> set[int]:
        """Sleep until something happens or is due. Returns the descriptors that can be read."""
        poller = select.poll()
        poller.register(self._wakeup_reader, select.POLLIN)
        if self._is_serving:
            poller.register(self._control, select.POLLIN)
            if self._main_pidfd is not None:
                poller.register(self._main_pidfd, select.POLLIN)
        return {descriptor for descriptor, _ in poller.poll(self._sleep_seconds() * 1000)}

    def _sleep_seconds(self) -> float:
        # Without a pidfd, it must wake now and then to look at the main process.
        seconds = POLL_SECONDS if self._main_pidfd is None else _MAX_SLEEP_SECONDS
        for child in self._children:
            if child.kill_time is not None:
                until_kill = max(_MIN_SLEEP_SECONDS, child.kill_time - time.monotonic())
                seconds = min(seconds, until_kill)
        return seconds

    def _has_main_process_ended(self, ready: set[int]) -> bool:
        if ready:
            return self._main_pidfd in ready
        return not process.is_running(self._main_process)

    def _supervise(self, child: _ChildWorker) -> None:
        if not child.process.is_alive():
            self._children.remove(child)
            child.report_exit()
            is_loader_idle = child.process.exitcode == IDLE_EXIT_CODE and not self._children
            if is_loader_idle and self._user_objects is not None:  # its copy of the dataset is too old to serve again
                self._is_serving = False
        elif child.kill_time is not None and time.monotonic() >= child.kill_time:
            child.process.kill()
        elif not self._is_serving:
            child.begin_grace_period()

    def _handle_request(self) -> None:
        descriptors: list[int] = []
        payload = packets.receive(self._control, descriptors)
        if payload is None:
            return
        if not payload:  # the main process has closed its end
            self._is_serving = False
            return
        request: StartWorkers | StopWorkers = pickle.loads(payload)
        if isinstance(request, StartWorkers):
            self._start_workers(request, [Connection(descriptor) for descriptor in descriptors])
            return
        for child in self._children:
            if child.pool_id == request.pool_id:
                child.begin_grace_period()

    def _start_workers(self, request: StartWorkers, ends: "list[Connection[Any, Any]]") -> None:
        urgent_queue, common_queue, replies, arena, *rest = ends
        dataset_file = rest.pop(0) if self._user_objects is None else None
        private_queues = rest

        if request.environment is not None:
            request.environment.apply()
        forks = self._user_objects is not None or is_safe_to_fork()
        if forks:
            process.limit_threads()
            gc.freeze()  # or a collection in a worker would copy the pages that it shares with the others

        for worker_id, private_queue in zip(request.worker_ids, private_queues, strict=True):
            descriptors = WorkerDescriptors(urgent_queue, common_queue, replies, arena, dataset_file, private_queue)
            foreign_sockets = self._sockets_foreign_to(descriptors, private_queues) if forks else None
            arguments = (self._user_objects, self._inherited, request.config, worker_id, descriptors, foreign_sockets)
            context = multiprocessing.get_context("fork" if forks else "spawn")
            try:
                child_process = start_process(context, f"unstall-worker-{worker_id}", run_worker, *arguments)
            except (OSError, MemoryError) as error:  # the workers of other pools go on
                with contextlib.suppress(ConnectionError):
                    send_packet(replies, encode_failure(error, "being started", worker_id))
                break
            self._children.append(_ChildWorker(request.pool_id, worker_id, child_process, replies, private_queue))

        still_needed = self._sockets_of_children()
        for end in ends:
            if end not in still_needed:
                end.close()

    def _sockets_of_children(self) -> "list[Connection[Any, Any]]":
        return [end for child in self._children for end in (child.replies, child.private_queue)]

    def _sockets_foreign_to(
        self, descriptors: WorkerDescriptors, new_private_queues: "list[Connection[Any, Any]]"
    ) -> list[Any]:
        """The sockets that a fork would copy into the worker with these descriptors, and that are not its own."""
        workers_sockets = [*new_private_queues, *self._sockets_of_children()]
        others_sockets = [end for end in workers_sockets if end not in descriptors]
        return [self._control, self._wakeup_reader, self._wakeup_writer, *others_sockets]


def _open_pidfd(pid: int) -> int | None:
    """A descriptor that becomes readable when the process ends, or None if the kernel gives none."""
    try:
        return kernel.pidfd_open(pid)
    except OSError as error:
        _LOG.info("The kernel refuses pidfd_open (%s), so the main process is checked on each second.", error.strerror)
        return None
