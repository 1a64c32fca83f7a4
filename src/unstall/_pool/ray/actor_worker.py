"""What runs in an actor: the worker's usual loop on one thread, and the calls that wait for it on Ray's threads."""

import os
import pickle
import queue
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from unstall._pool.monitoring import dump_stacks, user_stacks
from unstall._pool.ray import remote_dataset
from unstall._pool.ray.remote_result import RemoteResult, ScratchMemory, segments_of
from unstall._transport.messages import Collate, ReadStream, Reply, Started, UserObjects, WorkerConfig
from unstall._transport.status import POSITION, TaskPosition, WorkerStatus
from unstall._transport.wire import decode_reply, decode_task, encode_reply, encode_task
from unstall._worker import process
from unstall._worker.loop import serve

# A call takes the GIL several times on its way in and out. Python's 5 ms for each would be most of the round trip.
_SWITCH_SECONDS = 5e-4
_STARTED_ID = -1  # in place of a task's id, for the reply that answers no task

_ReplyAndPayload = tuple[Reply, bytes]  # one reply, decoded and encoded


class _ActorLink:
    """The worker's `PoolLink`, between its loop and Ray's threads. The `ActorWorker` owns it for life.

    Ray's threads may overtake each other, so tasks are put back in the order in which the main process sent them.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._out_of_order: dict[int, tuple[bytes, bool]] = {}  # by sequence number, a task and whether it is urgent
        self._next_sequence_number = 0
        self._ordinary: deque[bytes] = deque()
        self._urgent: deque[bytes] = deque()
        self._awaited: dict[int, queue.SimpleQueue[_ReplyAndPayload]] = {}  # by the id of the task

    # For Ray's threads

    def expect_reply(self, task_id: int) -> Callable[[], _ReplyAndPayload]:
        """Return a function that waits for a task's reply. Call this before the worker can get the task."""
        replies: queue.SimpleQueue[_ReplyAndPayload] = queue.SimpleQueue()
        self._awaited[task_id] = replies
        return replies.get

    def put(self, sequence_number: int, payload: bytes, urgent: bool) -> None:
        """Queue a task for the worker, as soon as all that were sent before it have been queued."""
        with self._changed:
            self._out_of_order[sequence_number] = (payload, urgent)
            while self._next_sequence_number in self._out_of_order:
                payload, urgent = self._out_of_order.pop(self._next_sequence_number)
                tasks = self._urgent if urgent else self._ordinary
                tasks.append(payload)
                self._next_sequence_number += 1
            self._changed.notify()

    # For the worker's loop

    def receive(self, cell: memoryview) -> bytes:
        with self._changed:
            while not self._urgent and not self._ordinary:
                self._changed.wait()
            if self._urgent:
                return self._urgent.popleft()
            return self._ordinary.popleft()

    def receive_urgent(self, cell: memoryview) -> bytes | None:
        if self._urgent:
            return self._urgent.popleft()
        return None

    def send(self, payload: bytes) -> None:
        reply: Any = decode_reply(payload)
        task_id = _STARTED_ID if isinstance(reply, Started) else reply.id
        self._awaited.pop(task_id).put((reply, payload))


class _ReportingThreadStatus:
    """Stands in for the status of the worker's first thread, for as long as the worker lives.

    An actor's status dies with it, and so cannot show which sample killed it. Instead, while the worker has a task that
    was lost before, it reports each new position, and goes on only when the main process has acknowledged that.
    """

    def __init__(self, words: memoryview) -> None:
        self.suspect_tasks: set[int] = set()  # the ids of the worker's tasks that were lost before
        self._words = words
        self._reports: queue.SimpleQueue[TaskPosition] = queue.SimpleQueue()
        self._acknowledged = threading.Semaphore(0)

    def __iter__(self) -> Any:
        return iter(self._words)

    def __getitem__(self, word: int) -> int:
        return self._words[word]

    def __setitem__(self, word: int, value: int) -> None:
        self._words[word] = value
        if self.suspect_tasks and word == POSITION:
            self._reports.put(TaskPosition(*self._words))
            self._acknowledged.acquire()

    def next_position(self, acknowledge: bool) -> TaskPosition:
        """Wait for the next report. With `acknowledge`, first let the worker go on from the last one."""
        if acknowledge:
            self._acknowledged.release()
        return self._reports.get()


class ActorWorker:
    """The worker inside an actor. It lasts as long as the actor's process, which ends if the worker's loop does.

    The main process calls the public methods by name, through `UnstallWorker`. Several may run at once.
    """

    def __init__(self) -> None:
        self._link = _ActorLink()
        self._scratch = ScratchMemory()
        self._status: WorkerStatus | None = None
        self._node_warning: str | None = None

    def start(self, setup: bytes, data: Any, handles: list[Any]) -> bytes:
        """Start the worker's loop, and wait for its `Started`, which is returned encoded.

        Args:
            setup: A pickle of the config, the worker's id and the dataset's metadata.
            data, handles: Those of the `RemoteDataset`.
        """
        config, worker_id, metadata = pickle.loads(setup)
        sys.setswitchinterval(_SWITCH_SECONDS)
        status = WorkerStatus.open(config, worker_id, memfd=None)
        self._thread_status = _ReportingThreadStatus(status.thread_statuses[0])
        status.thread_statuses[0] = self._thread_status  # type: ignore[call-overload]
        self._status = status
        # `load` lives as long as the loop. It takes the data out of this list, so that the object store may evict it.
        pending_data = [data]

        def load() -> UserObjects:
            metadata.settings.apply()
            user_objects, self._dataset_file = remote_dataset.load(metadata, pending_data.pop(), handles)
            self._node_warning = metadata.expectations.warning()
            process.limit_threads()
            return user_objects

        wait_for_reply = self._link.expect_reply(_STARTED_ID)
        loop = threading.Thread(target=self._serve, args=(load, config, worker_id, status), name="unstall", daemon=True)
        loop.start()
        started, _ = wait_for_reply()
        assert isinstance(started, Started)
        if self._node_warning:
            started = started._replace(warning=self._node_warning)
        return encode_reply(started)

    def _serve(
        self, load: Callable[[], UserObjects], config: WorkerConfig, worker_id: int, status: WorkerStatus
    ) -> None:
        try:
            serve(load, config, worker_id, self._scratch.file.descriptor, status, self._link)
        except BaseException:  # such as sys.exit() in the dataset, which ends a local worker too
            traceback.print_exc()
        finally:
            os._exit(1)

    def run(self, sequence_number: int, payload: bytes, urgent: bool) -> RemoteResult:
        """Have the loop run one task, on scratch memory in place of the main process's block, and wait for it."""
        start_time = perf_counter()
        task = decode_task(payload)
        block, memory = self._scratch.take(task.block.size)
        task = task._replace(block=block)
        if isinstance(task, Collate):  # its samples are inside it, but it must still name blocks that exist here
            task = task._replace(blocks=[block] * len(task.blocks))
        header = None if isinstance(task, ReadStream) else task.header
        if header is not None and header.poisoned is not None:
            self._thread_status.suspect_tasks.add(task.id)
        wait_for_reply = self._link.expect_reply(task.id)
        self._link.put(sequence_number, encode_task(task), urgent)
        reply, reply_payload = wait_for_reply()
        self._thread_status.suspect_tasks.discard(task.id)
        return RemoteResult(reply_payload, segments_of(reply, memory), perf_counter() - start_time)

    def next_position(self, acknowledge: bool) -> TaskPosition:
        """Wait for the next position that the worker reports.

        One such call is always open, so the main process also learns of a death.
        """
        return self._thread_status.next_position(acknowledge)

    def positions(self) -> list[TaskPosition]:
        """Where the worker's busy threads are."""
        if self._status is None:
            return []
        return self._status.activity().positions

    def stacks(self) -> str:
        """The stacks of the threads that are in the user's code."""
        return user_stacks(dump_stacks())
