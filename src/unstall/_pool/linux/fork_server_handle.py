"""The main process's side of a fork server: it starts one, sends it requests, and ends it."""

import contextlib
import functools
import os
import pickle
import socket
import weakref
from collections.abc import Sequence
from multiprocessing.util import Finalize
from typing import Any

from unstall._pool.children import ChildProcess, start_process
from unstall._pool.linux import packets
from unstall._pool.linux.fork_server import StartWorkers, StopWorkers, run_fork_server
from unstall._transport.messages import UserObjects

_spawned: "weakref.WeakValueDictionary[Any, ForkServerHandle]" = weakref.WeakValueDictionary()
_all: "weakref.WeakSet[ForkServerHandle]" = weakref.WeakSet()


class ForkServerHandle:
    """Starts a fork server, which is killed when the last reference to this goes.

    Launchers and pools refer to it. So does a loader that keeps a spawned one between epochs, to save the imports.

    Args:
        user_objects: What a forked server is to inherit. None for one that is spawned.
        inherited: For a spawned one, the objects that the dataset's file refers to but does not hold.
    """

    def __init__(self, context: Any, user_objects: UserObjects | None, inherited: list[Any]) -> None:
        _reap_ended()
        self._owner_pid = os.getpid()
        self._inherited = inherited  # they must live for as long as their ids are a key in `_spawned`
        self._control, their_end = packets.pair()
        self.has_started_a_worker = False
        with their_end:
            copied_end = self._control if user_objects is not None else None
            arguments = (their_end, copied_end, os.getpid(), user_objects, inherited)
            try:
                self.process = start_process(context, "unstall-fork-server", run_fork_server, *arguments)
            except BaseException:
                self._control.close()
                raise
        Finalize(self, _stop_fork_server, (self._control, self.process), exitpriority=15)  # at exit, after its pools
        _all.add(self)

    def send(self, request: StartWorkers | StopWorkers, descriptors: Sequence[int] = ()) -> None:
        """Send a request. It is no error here if the fork server is dead: the pool finds that out as it collects."""
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            packets.send(self._control, pickle.dumps(request), descriptors=descriptors)

    @functools.cached_property
    def failure_message(self) -> str:
        """For a fork server that has died: the resource limit that stopped it, if it could say. Otherwise empty."""
        message = packets.receive(self._control)
        if not message:  # if it died with requests unread, the first read only reports that
            message = packets.receive(self._control)
        return message.decode() if message else ""


def _reap_ended() -> None:
    """Remove from the table of processes the fork servers of idle loaders, which have ended by themselves."""
    for fork_server in list(_all):
        if fork_server._owner_pid == os.getpid():
            fork_server.process.is_alive()


def _stop_fork_server(control: socket.socket, process: ChildProcess) -> None:
    # Killing is safe, since its pools are closed by now. It is also quick, even in the middle of its imports.
    control.close()
    process.kill()
    process.join()


def spawned_fork_server(context: Any, inherited: list[Any]) -> ForkServerHandle:
    """A running fork server that has inherited these very objects. One is spawned if there is none.

    A spawned fork server holds no dataset, so all the loaders of a process can use the same one.
    """
    key = (os.getpid(), context.get_start_method(), *map(id, inherited))
    fork_server = _spawned.get(key)
    if fork_server is None or not fork_server.process.is_alive():
        fork_server = ForkServerHandle(context, user_objects=None, inherited=inherited)
        _spawned[key] = fork_server
    return fork_server
