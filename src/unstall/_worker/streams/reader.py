"""One pass over one copy of a stream."""

import contextlib
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from unstall._inspect import huggingface
from unstall._rng.generators import global_generators, restored_if_moved
from unstall._sampling import samplers
from unstall._transport.worker_state import StreamSnapshot, WorkerState
from unstall._worker.streams.batches import StreamBatches, open_stream
from unstall._worker.streams.context import ReadingContext, gives_context
from unstall._worker.streams.copy import StreamCopy
from unstall._worker.streams.recorder import StreamRecorder, state_after_pass, state_before_pass
from unstall._worker.streams.replay import Replay, restore_between_passes


class StreamPass:
    """Gives the batches of one pass, and the state after each. A worker or an executor owns it for that pass.

    A new pass calls ``iter()`` at once, as torch does. One that goes on from a state waits for its first batch to be
    asked for, since trainers call ``set_epoch`` in between.
    """

    def __init__(
        self,
        copy: StreamCopy,
        context: ReadingContext,
        resumed: WorkerState | None,
        on_replay: Callable[[int], None],
    ) -> None:
        """`on_replay` is told how many batches have been read again, and 0 once that is over."""
        self.context = context
        self.collating_seconds = 0.0  # of the latest batch
        self.warning: str | None = None  # for the owner to take, and give to the user
        self._copy = copy
        self._on_replay = on_replay
        self._batches: StreamBatches | None = None
        self._recorder: StreamRecorder | None = None
        self._resumed = resumed
        self._state_without_recorder = resumed or WorkerState(stage="spent")
        if resumed is None:
            self._begin()

    @property
    def state(self) -> WorkerState:
        """Where the copy stands, after the batches that have been given."""
        if self._recorder is None:
            return self._state_without_recorder
        return self._recorder.state

    @property
    def dropped(self) -> int:
        """The items that ``drop_last`` has left out at the end of the pass."""
        return 0 if self._batches is None else self._batches.dropped

    @gives_context
    def next_batch(self, collate_fn: Callable[[Any], Any]) -> Any:
        """Return the next batch, or raise the user's exception, or StopIteration at the end of the pass."""
        resumed = self._resumed
        if resumed is None:
            return self._read(collate_fn)
        self._resumed = None  # if the state fails to load, nothing is left of the pass
        with huggingface.resuming(self._copy.dataset):
            self._resume(resumed)
            return self._read(collate_fn)

    def _read(self, collate_fn: Callable[[Any], Any]) -> Any:
        batches = self._batches
        recorder = self._recorder
        if batches is None or recorder is None:
            raise StopIteration
        check_maker = recorder.begin_batch()
        try:
            items = batches.read()
        except StopIteration:
            recorder.on_end()
            raise
        except Exception:
            recorder.on_error()
            raise
        if self._copy.generators.awaits_late_ones:
            self._copy.prepare_collation(batches, items)
        if check_maker is not None and not check_maker.on_read(items):
            check_maker = None
        start = perf_counter()
        try:
            return batches.collate(collate_fn, items)
        finally:
            self.collating_seconds = perf_counter() - start
            recorder.on_batch(check_maker)

    @gives_context
    def _begin(self) -> None:
        copy = self._copy
        state = state_before_pass(copy)
        marks = {} if copy.options.resume == "never" else copy.generators.marks()
        copy.passes += 1
        batches = StreamBatches(open_stream(copy.dataset), copy.options.batch_size, copy.options.drop_last)
        if copy.may_stand_at_end:
            copy.may_stand_at_end = False
            batches.retry_if_empty(copy.dataset)
        self._batches = batches
        self._recorder = StreamRecorder(copy, batches, state, marks)

    def _resume(self, resumed: WorkerState) -> None:
        copy = self._copy
        if resumed.stage == "going":
            self._go_on_from(_as_version_3(resumed))
        elif resumed.stage == "spent":
            if copy.lives_on:
                self._restore_after_pass(resumed)
                self._state_without_recorder = state_after_pass(copy)
        else:
            # An unread copy needs no state from before the first pass, which may show that the user peeked.
            if resumed.stage == "earlier" or copy.passes:
                self._restore_after_pass(resumed)
            self._begin()

    def _go_on_from(self, target: WorkerState) -> None:
        replay = self._replay(target)
        self.warning = replay.warning
        self._batches = replay.batches
        self._recorder = StreamRecorder(self._copy, replay.batches, target, replay.marks_at_start)

    def _restore_after_pass(self, earlier: WorkerState) -> None:
        """Make the copy as it was when an earlier pass was over."""
        copy = self._copy
        epochs = samplers.epochs_of(copy.dataset)
        with huggingface.resuming(copy.dataset):
            if earlier.batches is None:
                with self._keeping_global_generators():
                    restore_between_passes(copy, earlier)
                    copy.generators.restore(earlier.generators)
            else:  # it was left unfinished
                self._replay(earlier)
        if not copy.in_worker:  # set_epoch may have been called since the state was loaded
            samplers.restore_epochs(copy.dataset, epochs)
        copy.passes = copy.passes or 1
        copy.may_stand_at_end = earlier.stream is not None

    def _replay(self, target: WorkerState) -> Replay:
        replay = Replay(self._copy, target, self._on_replay)
        self.context.compares_sources = target.snapshot is None and target.stage == "going"
        self._copy.passes += 1
        try:
            with self._keeping_global_generators(), self.context.replaying():
                replay.run()
        finally:
            self._on_replay(0)
        return replay

    @contextlib.contextmanager
    def _keeping_global_generators(self) -> Iterator[None]:
        """Those of the main process are the user's to save and to restore."""
        with restored_if_moved([] if self._copy.in_worker else global_generators()):
            yield


def _as_version_3(state: WorkerState) -> WorkerState:
    """Earlier versions had the stream's state from after the last batch, and no count. The count begins there."""
    if state.batches is not None:
        return state
    snapshot = None if state.stream is None else StreamSnapshot(0, state.stream, None)
    return WorkerState(state.generators, batches=0, snapshot=snapshot)
