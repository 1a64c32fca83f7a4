"""The executor for an iterable dataset without workers."""

from time import perf_counter, thread_time
from typing import Any, NamedTuple

from unstall import _torch
from unstall._config.settings import Settings
from unstall._doctor.recording.events import Events
from unstall._errors import warn_user
from unstall._executor.base import BatchesLeft
from unstall._executor.shard_audit import ShardAudit
from unstall._inspect.fingerprint import scan_contents
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.position import WorkerStates
from unstall._transport.device.transfer import Transfer
from unstall._transport.messages import Cost
from unstall._transport.worker_state import WorkerState
from unstall._util.replay_progress import ReplayProgress
from unstall._worker.streams.context import ReadingContext
from unstall._worker.streams.copy import StreamCopy
from unstall._worker.streams.reader import StreamPass
from unstall._worker.streams.recorder import state_after_pass


class MainProcessStream:
    """Keeps the main process's own `StreamCopy` from pass to pass. A loader's state owns one."""

    def __init__(self) -> None:
        self._copy: StreamCopy | None = None

    def copy_for(self, settings: Settings) -> StreamCopy:
        last = self._copy
        options = settings.stream_options
        is_same_dataset = last is not None and last.dataset is settings.dataset
        if last is not None and is_same_dataset and last.collate_fn is settings.collate_fn and last.options == options:
            return last
        generators = []
        if options.resume != "never":
            generators = scan_contents([settings.dataset, settings.collate_fn]).generators
        copy = StreamCopy(settings.dataset, settings.collate_fn, options, generators, in_worker=False, lives_on=True)
        if last is not None and is_same_dataset:
            copy.passes = last.passes
            copy.attributes = last.attributes
        self._copy = copy
        return copy

    def states_between_passes(self, settings: Settings) -> WorkerStates:
        return _as_worker_states(settings, _whole_state_after_pass(self.copy_for(settings)).carried_over())


class _DeliveredState:
    """The stream's state as of the last delivered batch. The cursor keeps it for ``state_dict``."""

    def __init__(self, settings: Settings, copy: StreamCopy, delivered: int, state: WorkerState) -> None:
        self._settings = settings
        self._copy = copy
        # Each is a number of delivered batches, and the state after them. One tuple, so that Ctrl-C cannot split it.
        self._states = ((delivered, state), (delivered, state))

    def record(self, delivered: int, state: WorkerState) -> None:
        self._states = (self._states[1], (delivered, state))

    def worker_states(self, delivered: int) -> WorkerStates:
        (_, earlier), (latest_count, latest) = self._states
        state = latest if latest_count <= delivered else earlier
        if state.stage == "spent" and self._copy.passes:  # it is taken only now, since it may never be needed
            state = _whole_state_after_pass(self._copy)
        return _as_worker_states(self._settings, state)


def _whole_state_after_pass(copy: StreamCopy) -> WorkerState:
    copy.snapshots.is_saved = True
    return state_after_pass(copy)


def _as_worker_states(settings: Settings, state: WorkerState) -> WorkerStates:
    return WorkerStates(settings.topology.rank, workers=0, base_seed=0, turn=0, states=(state,))


class _ReadBatch(NamedTuple):
    """A batch that has been read and not delivered. An error takes its place, and StopIteration is the end."""

    batch: Any
    error: Exception | None


class InProcessStreamExecutor:
    """An `Executor` that reads each batch on the calling thread, when it is asked for."""

    def __init__(
        self,
        settings: Settings,
        cursor: SamplerCursor,
        events: Events,
        transfer: Transfer | None,
        saved: WorkerStates | None,
        copy: StreamCopy,
    ) -> None:
        self.closed = False
        self._settings = settings
        self._cursor = cursor
        self._events = events
        self._transfer = transfer
        self._snapshots = copy.snapshots
        self._snapshots.is_saved = cursor.is_saved
        self._audit = ShardAudit(settings, cursor)
        self._read_ahead: _ReadBatch | None = None
        topology = settings.topology
        _torch.seed_pipe(settings.dataset, cursor.pipe_seed)
        _torch.shard_pipe(settings.dataset, *topology)

        resumed = None if saved is None else saved.states[0]
        self._progress = ReplayProgress(0 if resumed is None else resumed.batches_to_replay, topology.rank == 0)
        context = ReadingContext(copy.options, topology, cursor.common_number)
        self._pass = StreamPass(copy, context, resumed, self._progress.update)
        self._delivered_state = _DeliveredState(settings, copy, cursor.delivered, self._pass.state)
        cursor.worker_states = self._delivered_state.worker_states

    def begin(self) -> None:
        """Do nothing, since no batch is loaded ahead."""

    def batches_left(self) -> BatchesLeft:
        if self._read_ahead is None:
            self._read_ahead = self._read()
        if isinstance(self._read_ahead.error, StopIteration):
            return BatchesLeft(0, is_all=True)
        return BatchesLeft(1, is_all=False)

    def take(self) -> Any:
        cursor = self._cursor
        stream_pass = self._pass
        batch, error = self._read_ahead or self._read()
        self._read_ahead = None
        if stream_pass.context.bad:
            cursor.bad += [(position, caught.annotated()) for position, caught in stream_pass.context.bad]
            stream_pass.context.bad = []
        if isinstance(error, StopIteration):
            self._delivered_state.record(cursor.delivered, stream_pass.state)
            raise StopIteration
        self._delivered_state.record(cursor.delivered + 1, stream_pass.state)
        cursor.deliver(None)
        if self._audit.shuffled_shard is not None:
            self._audit.on_delivery(cursor.delivered)
        if error is not None:
            try:
                raise error
            finally:
                del error  # its traceback refers to this frame, which would make a cycle
        if self._transfer is None:
            return batch
        return self._transfer.move(batch)

    def _read(self) -> _ReadBatch:
        stream_pass = self._pass
        self._snapshots.is_saved = self._cursor.is_saved
        start = perf_counter()
        cpu_start = thread_time()
        try:
            batch = stream_pass.next_batch(self._settings.collate_fn)
        except StopIteration:
            self._pass_on_news()
            return _ReadBatch(None, StopIteration())
        except Exception as error:
            return _ReadBatch(None, error)
        seconds = perf_counter() - start
        collating = stream_pass.collating_seconds
        cost = Cost(loading=seconds - collating, total=seconds, collating=collating, cpu=thread_time() - cpu_start)
        self._events.worked(cost, None)
        if stream_pass.warning is not None or stream_pass.context.source_digests:
            self._pass_on_news()
        return _ReadBatch(batch, None)

    def _pass_on_news(self) -> None:
        warning = self._pass.warning
        source_digests = self._pass.context.source_digests
        self._pass.warning = None
        self._pass.context.source_digests = []
        for source_digest in source_digests:
            self._audit.add(source_digest)
        if warning is not None:
            warn_user(warning)

    def begin_epoch(self, settings: Settings) -> None:
        """Do nothing: the stream goes on."""

    def abort(self) -> None:
        self.closed = True

    def close(self) -> None:
        """Do nothing. The stream stays open, since it holds no worker."""
