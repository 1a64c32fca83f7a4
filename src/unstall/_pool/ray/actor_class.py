"""The actor's class. It is pickled whole and names nothing of ours, so it starts even where unstall is missing.

An actor that answers `greet` has been placed. What takes long, and what can fail, comes after that, in `begin`.
"""

import importlib
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

import ray


def actor_class() -> Any:
    class UnstallWorker:
        def __init__(self) -> None:
            self.term: str | None = None
            self.resident: Any = None

        def greet(self) -> dict[str, Any]:
            node = ray.get_runtime_context().get_node_id()
            return {"pid": os.getpid(), "node": node, "host": socket.gethostname(), "used": self.term is not None}

        def begin(self, term: str, path: list[str], version: str, *arguments: Any) -> Any:
            self.term = term
            sys.path += [folder for folder in path if folder not in sys.path and os.path.exists(folder)]
            own = importlib.import_module("unstall._pool.ray.version").VERSION
            if own and version and own != version:
                raise ImportError(f"it has unstall {own}, and the trainer has {version}")
            self.resident = importlib.import_module("unstall._pool.ray.actor_worker").ActorWorker()
            return self.resident.begin(*arguments)

        def call(self, term: str, method: str, *arguments: Any) -> Any:
            """None if the call was meant for the process that this one was restarted in place of."""
            return getattr(self.resident, method)(*arguments) if term == self.term and self.resident else None

    return ray.remote(UnstallWorker)


def probe() -> Any:
    """A task whose only result is the proof that its node can still run one."""
    nothing: Callable[[], None] = lambda: None  # noqa: E731
    return ray.remote(nothing)
