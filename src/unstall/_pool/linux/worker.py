"""What runs in a worker process of the Linux pool."""

import contextlib
import ctypes
import faulthandler
import functools
import logging
import os
import select
import signal
import socket
import sys
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from unstall._pool import pickled_dataset
from unstall._pool.linux import packets
from unstall._system import kernel
from unstall._transport.memory import open_block
from unstall._transport.messages import UserObjects, WorkerConfig
from unstall._transport.status import WorkerStatus, stop_time_at
from unstall._worker import process
from unstall._worker.loop import reporting_limits, serve

_LOG = logging.getLogger("unstall")
# It makes a worker write its stacks to its private queue. Nothing else is known to use this signal.
STACK_SIGNAL = signal.SIGRTMIN + 9
# The exit status of a worker that has stopped because its loader was idle. Its fork server may then end too.
IDLE_EXIT_CODE = 117
_IDLE_CHECK_SECONDS = 2.0


class WorkerDescriptors(NamedTuple):
    """A worker's sockets and files. Each is wrapped in a `Connection` only because multiprocessing can pass that on."""

    urgent_queue: "Connection[Any, Any]"
    common_queue: "Connection[Any, Any]"
    replies: "Connection[Any, Any]"
    arena: "Connection[Any, Any]"
    dataset_file: "Connection[Any, Any] | None"  # None if the worker inherits the dataset
    private_queue: "Connection[Any, Any]"  # the main process shuts it down to stop the worker


def run_worker(
    user_objects: UserObjects | None,
    inherited: list[Any],
    config: WorkerConfig,
    worker_id: int,
    descriptors: WorkerDescriptors,
    foreign_sockets: list[Any] | None,
) -> None:
    """The main function of a worker's process.

    Args:
        user_objects: None if they are to be read from the dataset's file.
        inherited: The objects that the file refers to but does not hold.
        foreign_sockets: Those of the fork server and of other workers, which a forked worker must close.
            None if the worker was spawned.
    """
    process.die_with_parent()
    process.lower_priority()
    process.reset_signals()
    for end in foreign_sockets or ():
        end.close()

    def load() -> UserObjects:
        if user_objects is not None:
            return user_objects
        assert descriptors.dataset_file is not None
        return pickled_dataset.load(descriptors.dataset_file.fileno(), inherited)

    send = functools.partial(send_packet, descriptors.replies)
    with contextlib.suppress(BrokenPipeError, ConnectionResetError), reporting_limits(worker_id, send):
        if foreign_sockets is None:
            process.limit_threads()
        else:  # the fork server set the limits before it forked
            process.renew_torch_pool()
        memfd = descriptors.arena.fileno()
        assert config.status is not None
        mapping = open_block(config.status, memfd)
        link = _SocketLink(descriptors, stop_time_at(mapping.address, config, mapping))
        faulthandler.register(STACK_SIGNAL, descriptors.private_queue.fileno(), all_threads=True)
        status = WorkerStatus.open(config, worker_id, memfd)
        status.pid = os.getpid()  # only now, since the signal would have killed it
        serve(load, config, worker_id, memfd, status, link, forked=user_objects is not None)
        if link.was_idle_too_long:
            sys.exit(IDLE_EXIT_CODE)


def send_packet(end: "Connection[Any, Any]", payload: bytes) -> None:
    """Send a message on the socket that `end` wraps, without duplicating it, since no descriptor may be left."""
    borrowed = socket.socket(fileno=end.fileno())
    try:
        borrowed.setblocking(True)
        packets.send(borrowed, payload)
    finally:
        borrowed.detach()


def _duplicate_as_socket(end: "Connection[Any, Any]") -> socket.socket:
    duplicate = socket.socket(fileno=os.dup(end.fileno()))
    duplicate.setblocking(True)
    return duplicate


class _SocketLink:
    """The worker's `PoolLink`, which lasts as long as the worker.

    It has two pollers on the same queues. ``poll`` lists them in the order of registration, and so finds the most
    pressing task. ``epoll`` is for sleeping, since it lets a task wake only one of the idle workers.
    """

    def __init__(self, descriptors: WorkerDescriptors, stop_time: ctypes.c_double) -> None:
        self.was_idle_too_long = False
        self._stop_time = stop_time
        ends = (descriptors.private_queue, descriptors.urgent_queue, descriptors.common_queue, descriptors.replies)
        private_queue, self._urgent_queue, common_queue, self._replies = map(_duplicate_as_socket, ends)
        self._buffer = packets.new_buffer()
        self._queues = {queue.fileno(): queue for queue in (private_queue, self._urgent_queue, common_queue)}
        self._poller = select.poll()
        self._sleeper = select.epoll()
        for descriptor in self._queues:
            self._poller.register(descriptor, select.POLLIN | kernel.POLLRDHUP)
            try:
                self._sleeper.register(descriptor, select.EPOLLIN | kernel.EPOLLEXCLUSIVE)
            except OSError as error:
                _LOG.info("The kernel refuses EPOLLEXCLUSIVE (%s), so a task wakes all idle workers.", error.strerror)
                self._sleeper.register(descriptor, select.EPOLLIN)

    def receive(self, cell: memoryview) -> bytes | None:
        """Wait for the most pressing task. Returns None when it is time to stop."""
        while True:
            ready = self._poller.poll(0)
            if not ready:
                if not self._sleeper.poll(_IDLE_CHECK_SECONDS) and 0 < self._stop_time.value < time.monotonic():
                    self.was_idle_too_long = True
                    return None
                continue
            descriptor, events = ready[0]
            if events & (select.POLLHUP | kernel.POLLRDHUP):
                return None
            payload = packets.receive_with_head(self._queues[descriptor], cell, self._buffer)
            if payload is not None:  # otherwise another worker took the task first
                return payload or None

    def receive_urgent(self, cell: memoryview) -> bytes | None:
        return packets.receive_with_head(self._urgent_queue, cell, self._buffer)

    def send(self, payload: bytes) -> None:
        packets.send(self._replies, payload)
