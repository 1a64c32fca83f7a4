"""Brings a copy of a stream to a recorded position: to its latest snapshot, and from there by reading again."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from unstall._inspect import huggingface
from unstall._transport.worker_state import ReplayCheck, StreamSnapshot, WorkerState
from unstall._util.own_state import load_between_passes
from unstall._worker.generator_saver import Marks, used_between
from unstall._worker.streams.batches import StreamBatches, open_stream
from unstall._worker.streams.copy import StreamCopy
from unstall._worker.streams.recorder import draws_at_start
from unstall._worker.streams.snapshots import digest_items, digest_snapshot, open_at, take_snapshot

_DIFFERS = "so the rest of this epoch may repeat or miss samples, unless the items differ only in random augmentations"
_DIFFERS_FROM_START = (
    f"The IterableDataset gave other items when it was replayed, {_DIFFERS}. To resume exactly, seed its shuffles, "
    "or give it state_dict and load_state_dict."
)
_DIFFERS_FROM_SNAPSHOT = (
    f"The IterableDataset gave other items after its state was loaded, {_DIFFERS}. If its state_dict leaves something "
    "out, such as a buffer, pass resume='replay'. If it cannot give the same items twice, "
    "pass snapshot_every_n_steps=1."
)


def restore_between_passes(copy: StreamCopy, state: WorkerState) -> None:
    """Give a copy the dataset's state and its carried attributes, which are from between two passes."""
    dataset = copy.dataset
    if copy.in_worker:  # in the main process they were restored with the state, and set_epoch may have come since
        copy.attributes.restore(state.attributes)
    if state.stream is None:
        return
    with huggingface.resuming(dataset):
        try:
            load_between_passes(dataset, state.stream)
        except AttributeError:  # it needs the file that it opens for each pass
            next(open_stream(dataset), None)
            load_between_passes(dataset, state.stream)


class Replay:
    """One attempt to reach a position. Its attributes are the result of `run`."""

    batches: StreamBatches
    marks_at_start: Marks

    def __init__(self, copy: StreamCopy, target: WorkerState, on_progress: Callable[[int], None]) -> None:
        """`on_progress` is told how many batches have been read again."""
        self.warning: str | None = None
        self._copy = copy
        self._target = target
        self._on_progress = on_progress
        self._checks = {check.batch: check for check in target.checks}
        self._errors_left = target.errors
        self._has_differed = False

    def run(self) -> None:
        """Reach the position, or raise the stream's exception."""
        target = self._target
        snapshot = target.snapshot
        if snapshot is not None:
            try:
                self._from_snapshot(snapshot)
            except _NotOpenError:
                snapshot = None
        if snapshot is None:
            self._from_start()
        if self._has_differed and (snapshot is None or target.loss is None):  # a known loss has been warned of
            self.warning = _DIFFERS_FROM_START if snapshot is None else _DIFFERS_FROM_SNAPSHOT

    def _from_start(self) -> None:
        restore_between_passes(self._copy, self._target)
        self._rewind_generators()
        self._use(open_stream(self._copy.dataset))
        if self._target.stream is not None:
            self.batches.retry_if_empty(self._copy.dataset)
        self._read_from(0)

    def _from_snapshot(self, snapshot: StreamSnapshot) -> None:
        """Open the stream at a snapshot, and read on from there.

        A stream may shuffle as its first item is read, which needs the generators as they were at the pass's start.
        Or it may pick each item by a draw, which needs them as they were at the snapshot. So the batch after the
        snapshot is read in the first way, and if that leaves the stream in another state, again in the second.
        """
        if snapshot.next_digest is not None and draws_at_start(self._target):
            self._open_at(snapshot, as_at_start=True)
            if self._passes_first_batch(snapshot):
                self._read_from(snapshot.batches + 1)
                return
        self._open_at(snapshot, as_at_start=False)
        self._read_from(snapshot.batches)

    def _open_at(self, snapshot: StreamSnapshot, as_at_start: bool) -> None:
        copy = self._copy
        if copy.in_worker:
            copy.attributes.restore(self._target.attributes)
        self._rewind_generators()
        try:
            self._use(open_at(copy.dataset, snapshot))
        except AttributeError as error:
            if not self._target.checks:  # a state from before version 3, which cannot be replayed
                raise
            raise _NotOpenError from error
        if not as_at_start:
            copy.generators.restore(snapshot.generators)
            return
        in_its_state = set(used_between(self.marks_at_start, copy.generators.marks())) - copy.generators.global_names
        copy.generators.restore(self._target.checks[0].before, without=in_its_state)

    def _passes_first_batch(self, snapshot: StreamSnapshot) -> bool:
        """Read the batch after a snapshot. If the stream then stands where it did, put the generators right."""
        check = self._checks[snapshot.batches]
        try:
            items = self.batches.read()
            is_same = digest_items(items) == check.digest
            if not is_same:
                now = take_snapshot(self._copy.dataset, self.batches.iterator, snapshot.batches + 1)
                is_same = digest_snapshot(now) == snapshot.next_digest
        except Exception:
            return False
        if is_same:
            self._finish_batch(items, check, collates=self._target.collates == "always")
        return is_same

    def _rewind_generators(self) -> None:
        self._copy.generators.restore(self._target.generators)
        self.marks_at_start = self._copy.generators.marks()

    def _use(self, iterator: Iterator[Any]) -> None:
        options = self._copy.options
        self.batches = StreamBatches(iterator, options.batch_size, options.drop_last)

    def _read_from(self, first: int) -> None:
        """Read the batches from this one up to the position."""
        target = self._target
        latest_check = max(self._checks, default=0)
        for batch in range(first, target.batches or 0):
            self._on_progress(batch - first + 1)
            check = self._checks.get(batch)
            if check is not None:
                self._copy.generators.restore(check.before)
            try:
                items = self.batches.read()
            except StopIteration:
                self._has_differed = True
                return
            except Exception:
                if not self._errors_left:
                    raise
                self._errors_left -= 1
                continue
            if check is not None and digest_items(items) != check.digest:
                self._has_differed = True
            is_late = batch > latest_check
            self._finish_batch(items, check, target.collates == "always" or (target.collates == "late" and is_late))

    def _finish_batch(self, items: list[Any], check: ReplayCheck | None, collates: bool) -> None:
        copy = self._copy
        if collates:
            copy.prepare_collation(self.batches, items)
            with contextlib.suppress(Exception):  # the user has had that error
                self.batches.collate(copy.collate_fn, items)
            copy.add_late_generators()
        if check is not None:
            copy.generators.restore(check.after)


class _NotOpenError(Exception):
    """The stream cannot take its state before it has been read, since it has yet to open its file."""
