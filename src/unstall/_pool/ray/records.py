"""The main process's records of tasks and workers, which a `RayPool` and its `ActorManager` share."""

import uuid
from collections import deque
from time import monotonic
from typing import Any, NamedTuple

from unstall._transport.memory import Block
from unstall._transport.status import TaskPosition


class OutgoingTask(NamedTuple):
    """A task, ready to be sent."""

    id: int
    block: Block  # where its result goes, in the main process
    payload: bytes
    urgent: bool
    parallel_calls: int  # how many calls of the dataset it has for an actor's threads to share


class RemoteWorker:
    """One worker, from its start to its death. Its replacement gets a new record, though perhaps the same actor.

    The pool makes it, and adds to its private queue. All else is changed only by the `ActorManager`'s thread.
    """

    def __init__(self, worker_id: int) -> None:
        self.id = worker_id
        self.token = uuid.uuid4().hex  # tells this worker from the others that its actor runs, before or after it
        self.requested_at = monotonic()
        self.actor: Any = None
        self.identity: dict[str, Any] | None = None  # the actor's answer to `identify`; None until Ray has placed it
        self.is_ready = False  # it has started without a failure
        self.is_lost = False
        self.private_queue: deque[OutgoingTask] = deque()
        self.held: dict[int, OutgoingTask] = {}  # by id, the tasks that were sent to it and are not answered
        self.tasks_sent = 0
        self.last_position: TaskPosition | None = None  # it reports this only while it has a task that was lost before

    @property
    def node_name(self) -> str:
        """Its node, as a message names it. The worker must have been placed."""
        assert self.identity is not None
        return f"Ray node {self.identity['node'][:8]} ({self.identity['host']})"
