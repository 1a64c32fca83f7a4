"""One worker's passes over an iterable dataset."""

from collections.abc import Callable
from typing import Any

from unstall import _torch
from unstall._errors import UserCodeError
from unstall._system.topology import Topology
from unstall._transport.messages import ReadStream, StreamNews, WorkerConfig
from unstall._transport.status import BATCH
from unstall._transport.worker_state import WorkerState
from unstall._worker.profiler import Profiler
from unstall._worker.streams.context import ReadingContext
from unstall._worker.streams.copy import StreamCopy
from unstall._worker.streams.reader import StreamPass

_NOTHING_SENT = WorkerState()


class StreamReader:
    """Reads batches from a worker's copy of the stream, and starts it again for each new pass.

    The worker's context owns it, and it lasts as long as the worker.
    """

    def __init__(self, copy: StreamCopy, config: WorkerConfig, profiler: Profiler, thread_status: Any) -> None:
        self._copy = copy
        self._config = config
        self._profiler = profiler
        self._thread_status = thread_status
        self._pass: StreamPass | None = None
        self._pass_number: int | None = None
        self._collate_fn: Callable[[Any], Any] = copy.collate_fn
        self._sent_state = _NOTHING_SENT  # in this pass

    def next_batch(self, task: ReadStream) -> Any:
        """Return the next batch of the task's pass. It raises StopIteration at the end of the pass."""
        self._copy.snapshots.is_saved = task.is_saved
        if task.pass_number != self._pass_number:
            self._begin_pass(task)
        try:
            if self._pass is None:  # beginning this pass raised an error
                raise StopIteration
            return self._pass.next_batch(self._collate_fn)
        except StopIteration:
            self._profiler.end_stream(0 if self._pass is None else self._pass.dropped)
            raise

    def take_bad_items(self) -> list[tuple[Any, UserCodeError]]:
        if self._pass is None:
            return []
        bad = self._pass.context.bad
        self._pass.context.bad = []
        return bad

    def take_news(self) -> StreamNews:
        """Return what to send with a batch. A large state is sent only once."""
        stream_pass = self._pass
        state = WorkerState(stage="spent") if stream_pass is None else stream_pass.state
        fields = zip(WorkerState._fields, state, self._sent_state, strict=True)
        changes = {name: value for name, value, sent in fields if value is not sent}
        is_first = self._sent_state is _NOTHING_SENT
        self._sent_state = state
        if stream_pass is None:
            return StreamNews(is_first, changes)
        news = StreamNews(is_first, changes, stream_pass.warning, stream_pass.context.source_digests)
        stream_pass.warning = None
        stream_pass.context.source_digests = []
        return news

    def _begin_pass(self, task: ReadStream) -> None:
        config = self._config
        copy = self._copy
        if self._pass_number is not None:  # for the first pass, it was seeded as the worker started
            _torch.seed_pipe(copy.dataset, task.pipe_seed)
        self._pass_number = task.pass_number
        self._pass = None
        self._sent_state = _NOTHING_SENT
        self._collate_fn = self._profiler.begin_stream(copy.collate_fn, config.batched)
        topology = Topology(config.rank, config.world_size)
        context = ReadingContext(copy.options, topology, task.common_number)
        self._pass = StreamPass(copy, context, task.resume_from, self._show_replay)

    def _show_replay(self, batches: int) -> None:
        self._thread_status[BATCH] = batches
