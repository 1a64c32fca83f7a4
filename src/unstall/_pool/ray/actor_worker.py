"""What lives in an actor: the worker's usual loop on one thread, and the calls that wait for it on Ray's threads."""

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

from unstall._pool.monitoring import own_stacks, users_frames
from unstall._pool.ray import remote_dataset, remote_result
from unstall._transport.messages import Collate, ReadStream, Reply, Started, UserObjects, WorkerConfig
from unstall._transport.status import POSITION, TaskPosition, WorkerStatus
from unstall._transport.wire import decode_reply, decode_task, encode_reply, encode_task
from unstall._worker import process
from unstall._worker.loop import serve

# A call takes the GIL several times on its way in and out. Python's 5 ms for each would be most of the round trip.
_SWITCH_SECONDS = 5e-4
_STARTING = -1  # in place of a task's id


class _Mailbox:
    """The worker's link. Ray's threads may overtake each other, so tasks are put back in the trainer's order."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._early: dict[int, tuple[bytes, bool]] = {}
        self._turn = 0
        self._ordinary, self._urgent = deque[bytes](), deque[bytes]()
        self._awaited: dict[int, queue.SimpleQueue[tuple[Reply, bytes]]] = {}

    def expect(self, task: int) -> Callable[[], tuple[Reply, bytes]]:
        """Returns a function that waits for the reply."""
        self._awaited[task] = replies = queue.SimpleQueue[tuple[Reply, bytes]]()
        return replies.get

    def put(self, turn: int, payload: bytes, urgent: bool) -> None:
        with self._changed:
            self._early[turn] = payload, urgent
            while self._turn in self._early:
                payload, urgent = self._early.pop(self._turn)
                (self._urgent if urgent else self._ordinary).append(payload)
                self._turn += 1
            self._changed.notify()

    def receive(self, cell: memoryview) -> bytes:
        with self._changed:
            return self._changed.wait_for(lambda: self._urgent or self._ordinary).popleft()

    def receive_urgent(self, cell: memoryview) -> bytes | None:
        return self._urgent.popleft() if self._urgent else None

    def send(self, payload: bytes) -> None:
        reply: Any = decode_reply(payload)
        self._awaited.pop(_STARTING if isinstance(reply, Started) else reply.id).put((reply, payload))


class _ReportedLane:
    """An actor's board dies with it. So while it has a task that was lost before, it tells the trainer each step."""

    def __init__(self, words: memoryview) -> None:
        self.suspects: set[int] = set()
        self._words = words
        self._spots: queue.SimpleQueue[TaskPosition] = queue.SimpleQueue()
        self._heard = threading.Semaphore(0)

    def __iter__(self) -> Any:
        return iter(self._words)

    def __getitem__(self, word: int) -> int:
        return self._words[word]

    def __setitem__(self, word: int, value: int) -> None:
        self._words[word] = value
        if self.suspects and word == POSITION:
            self._spots.put(TaskPosition(*self._words))
            self._heard.acquire()

    def next_spot(self, heard: bool) -> TaskPosition:
        if heard:
            self._heard.release()
        return self._spots.get()


class ActorWorker:
    def __init__(self) -> None:
        self._mailbox, self._scratch = _Mailbox(), remote_result.Scratch()
        self._status: WorkerStatus | None = None
        self._warning: str | None = None

    def begin(self, orders: bytes, data: Any, handles: list[Any]) -> bytes:
        """Start the worker, and wait until it has said how that went."""
        config, worker, label = pickle.loads(orders)
        sys.setswitchinterval(_SWITCH_SECONDS)
        status = WorkerStatus.open(config, worker, None)
        self._thread_status = _ReportedLane(status.thread_statuses[0])
        status.thread_statuses[0] = self._thread_status  # type: ignore[call-overload]
        self._status, encoded = status, [data]

        def load() -> UserObjects:
            label.surroundings.adopt()
            user_objects, self._dataset_file = remote_dataset.unpack(
                label, encoded.pop(), handles
            )  # the store may then evict it
            self._warning = label.expected.warning()
            process.limit_threads()
            return user_objects

        wait = self._mailbox.expect(_STARTING)
        threading.Thread(target=self._serve, args=(load, config, worker, status), name="unstall", daemon=True).start()
        started, _ = wait()
        assert isinstance(started, Started)
        return encode_reply(started._replace(warning=self._warning or started.warning))

    def _serve(self, load: Callable[[], UserObjects], config: WorkerConfig, worker: int, status: WorkerStatus) -> None:
        try:
            serve(load, config, worker, self._scratch.file.descriptor, status, self._mailbox)
        except BaseException:  # such as sys.exit() in the dataset, which ends a local worker too
            traceback.print_exc()
        finally:
            os._exit(1)

    def run(self, turn: int, payload: bytes, urgent: bool) -> remote_result.RemoteResult:
        start, task = perf_counter(), decode_task(payload)
        block, memory = self._scratch.take(task.block.size)
        task = task._replace(block=block)
        if isinstance(task, Collate):
            task = task._replace(blocks=[block] * len(task.blocks))
        if not isinstance(task, ReadStream) and task.header is not None and task.header.poisoned is not None:
            self._thread_status.suspects.add(task.id)
        wait = self._mailbox.expect(task.id)
        self._mailbox.put(turn, encode_task(task), urgent)
        reply, payload = wait()
        self._thread_status.suspects.discard(task.id)
        return remote_result.RemoteResult(payload, remote_result.stretches(reply, memory), perf_counter() - start)

    def follow(self, heard: bool) -> TaskPosition:
        """The worker's next reported step. One such call is always open, so the trainer also hears of a death."""
        return self._thread_status.next_spot(heard)

    def spots(self) -> list[TaskPosition]:
        return [] if self._status is None else self._status.activity().spots

    def stacks(self) -> str:
        return users_frames(own_stacks())
