"""The code that Ray itself runs. It is pickled by value and names nothing of ours, so it runs where unstall is missing.

An actor that answers `identify` has been placed. What takes long, and what can fail, comes after that, in `start`.
"""

import importlib
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

import ray


def actor_class() -> Any:
    """Ray's actor class for a worker. It is defined in a function so that it is pickled by value."""

    class UnstallWorker:
        """Imports unstall, and then passes calls on to an `ActorWorker`. Ray makes one in each process of an actor.

        Ray restarts an actor whose process has died. So each call bears the token of the worker that it is meant for.
        """

        def __init__(self) -> None:
            self.token: str | None = None
            self.worker: Any = None

        def identify(self) -> dict[str, Any]:
            """Say where this process runs, and whether a worker has been started in it."""
            return {
                "pid": os.getpid(),
                "node": ray.get_runtime_context().get_node_id(),
                "host": socket.gethostname(),
                "used": self.token is not None,
            }

        def start(self, token: str, main_sys_path: list[str], main_version: str, *arguments: Any) -> Any:
            """Import unstall, check its version, and pass the `arguments` to `ActorWorker.start`."""
            self.token = token
            sys.path += [folder for folder in main_sys_path if folder not in sys.path and os.path.exists(folder)]
            node_version = importlib.import_module("unstall._pool.ray.version").VERSION
            if node_version and main_version and node_version != main_version:
                raise ImportError(f"it has unstall {node_version}, and the main process has {main_version}")
            self.worker = importlib.import_module("unstall._pool.ray.actor_worker").ActorWorker()
            return self.worker.start(*arguments)

        def call(self, token: str, method: str, *arguments: Any) -> Any:
            """Call a method of the `ActorWorker`. Returns None if it has none yet, or the token is an earlier one's."""
            if token != self.token or self.worker is None:
                return None
            return getattr(self.worker, method)(*arguments)

    return ray.remote(UnstallWorker)


def probe() -> Any:
    """A remote function that does nothing. Its result proves that its node can still run a task."""
    nothing: Callable[[], None] = lambda: None  # noqa: E731
    return ray.remote(nothing)
