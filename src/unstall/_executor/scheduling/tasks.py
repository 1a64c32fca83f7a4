"""Builds the tasks that the scheduler decides on, gives each its shared memory, and keeps it until it is answered."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from unstall._executor.scheduling.cost_model import CostModel
from unstall._executor.scheduling.records import Batch, Part, PendingTask, SampleSource
from unstall._rng.seeds import Groups, PassInfo
from unstall._transport.encoding import EncodedBatch
from unstall._transport.failure import Failure
from unstall._transport.memory import PAGE, round_up
from unstall._transport.messages import Collate, LoadBatches, LoadSamples, LoadTask, Rows, TaskHeader

# Gives a slot of at least so many bytes. The flag says whether that size was measured, which makes the slot reusable.
TakeSlot = Callable[[int, bool], Any]


class _SampleLayout(NamedTuple):
    """Where in a slot the parts write their samples."""

    slot: Any
    columns: tuple[tuple[int, int], ...]  # for each large tensor of a sample, as in `Rows`
    start: int  # the offset of the first sample's room
    room: int  # the bytes for each sample, beside its rows


class TaskTable:
    """The tasks that have been built and not yet answered. A scheduler owns one.

    The `send` methods only put tasks in `outbox`. The dispatcher takes them from there to the workers.
    """

    def __init__(self, cost_model: CostModel, take_slot: TakeSlot) -> None:
        self.pending: dict[int, PendingTask] = {}  # by id, with those in the outbox
        self.outbox: list[LoadTask] = []
        self.tie_groups: Groups = ()  # of the dataset's stored generators, for the headers of new tasks
        self.in_turn = False  # for the headers too
        self._cost_model = cost_model
        self._take_slot = take_slot
        self._ids = itertools.count(1)  # for tasks and for attempts
        self._attempts: dict[int, int] = {}  # by the number of the pass
        self._current_pass = 0  # the number of the pass that is being delivered

    # Sending

    def send_whole(self, batches: list[Batch], bundle_size: int) -> None:
        """Send one task that loads and collates these batches of one pass. Its slot has room for a full bundle."""
        cost_model = self._cost_model
        slot_bytes = cost_model.room_for_batches(max(bundle_size, len(batches)))
        slot = self._take_slot(slot_bytes, bool(cost_model.batch_bytes))
        slot.undelivered = len(batches)
        for batch in batches:
            batch.sent = True
            batch.slot = slot
        task_id = next(self._ids)
        pass_info = batches[0].pass_info
        header = self._header(pass_info)
        specs = [batch.request.batch_spec(pass_info.seed) for batch in batches]
        task = LoadBatches(task_id, slot.block, header, specs)
        self._send(PendingTask(task, batches, None, [slot]))

    def send_split(self, batch: Batch, part_count: int, full_batch_size: int) -> None:
        """Send the tasks that load one batch's samples in parts.

        Its slot holds a column of rows for each large tensor, then room for each sample, then room for the collation.
        """
        request = batch.request
        cost_model = self._cost_model
        max_samples = max(request.size, full_batch_size)
        columns = []
        offset = 0
        for row_size in cost_model.row_sizes:
            columns.append((offset, row_size))
            offset += round_up(row_size * max_samples, PAGE)
        room = cost_model.room_for_sample(request.size)
        batch.collation_start = offset + room * max_samples

        is_measured = bool(cost_model.batch_bytes and cost_model.sample_bytes)
        batch.slot = self._take_slot(batch.collation_start + cost_model.room_for_batches(1), is_measured)
        layout = _SampleLayout(batch.slot, tuple(columns), offset, room)
        keys = list(request.keys)
        batch.sources = self._send_parts(keys, request.offset, batch.pass_info, layout, part_count, waiting=[batch])
        batch.missing_parts = part_count

    def send_prefetch(
        self, keys: list[int], pass_info: PassInfo, part_count: int, full_batch_size: int
    ) -> list[SampleSource]:
        """Send the tasks that load samples which belong to no batch yet. Returns where each sample will be."""
        room = self._cost_model.room_for_sample(full_batch_size)
        slot = self._take_slot(room * len(keys), bool(self._cost_model.sample_bytes))
        layout = _SampleLayout(slot, columns=(), start=0, room=room)
        return self._send_parts(keys, 0, pass_info, layout, part_count, waiting=[])

    def _send_parts(
        self,
        keys: list[Any],
        offset_in_pass: int,
        pass_info: PassInfo,
        layout: _SampleLayout,
        part_count: int,
        waiting: list[Batch],
    ) -> list[SampleSource]:
        sources = []
        header = self._header(pass_info)
        slot = layout.slot
        bounds = [len(keys) * number // part_count for number in range(part_count + 1)]
        for first, end in itertools.pairwise(bounds):
            part = Part(next(self._ids), slot)
            rows = Rows(layout.columns, first)
            start = layout.start + first * layout.room
            stop = layout.start + end * layout.room
            part_keys = keys[first:end]
            task = LoadSamples(part.task_id, slot.block, header, rows, part_keys, offset_in_pass + first, start, stop)
            self._send(PendingTask(task, list(waiting), part, [slot]))
            sources += [(part, position) for position in range(end - first)]
        return sources

    def send_collation(self, batch: Batch, samples: list[EncodedBatch | Failure], sample_slots: list[Any]) -> None:
        """Send the task that makes a batch of its loaded samples, each of which lies in one of `sample_slots`."""
        if batch.slot is None:  # its samples were prefetched
            cost_model = self._cost_model
            batch.slot = self._take_slot(cost_model.room_for_batches(1), bool(cost_model.batch_bytes))
        blocks = [slot.block for slot in sample_slots]
        task_id = next(self._ids)
        header = self._header(batch.pass_info)
        spec = batch.request.batch_spec(batch.pass_info.seed)
        task = Collate(task_id, batch.slot.block, header, spec, blocks, samples, batch.collation_start)
        self._send(PendingTask(task, [batch], None, [batch.slot, *sample_slots]))

    def send_again(self, task_id: int) -> None:
        """Send a task again with a new header. It was refused only because its pass had not begun."""
        pending = self.pending[task_id]
        task = pending.task._replace(header=self._header(pending.pass_info))
        self._send(pending._replace(task=task))

    def _send(self, pending: PendingTask) -> None:
        self.pending[pending.task.id] = pending
        self.outbox.append(pending.task)

    def has_tasks_in_turn(self) -> bool:
        """Return whether any unanswered task went to the worker whose turn it was."""
        headers = (pending.task.header for pending in self.pending.values())
        return any(header is not None and header.in_turn for header in headers)

    # Forgetting

    def forget(self, task_ids: Iterable[int]) -> None:
        """Release tasks that will never be answered, and for which no worker is writing."""
        for task_id in task_ids:
            del self.pending[task_id]

    def forget_all(self) -> None:
        """Release every task, once the workers have been stopped."""
        self.pending.clear()

    def discard_outbox(self) -> None:
        """Release the tasks that have not gone to the workers yet."""
        for task in self.outbox:
            self.pending.pop(task.id, None)
        self.outbox.clear()

    # Headers

    def begin_pass(self, pass_number: int) -> None:
        """Note which pass is being delivered. Tasks for later ones are marked as early."""
        self._current_pass = pass_number
        self._attempts = {number: attempt for number, attempt in self._attempts.items() if number >= pass_number}

    def end_attempt(self, pass_number: int) -> None:
        """Give this pass's next tasks a new attempt, which tells workers that they may load a sample a second time."""
        self._attempts.pop(pass_number, None)

    def _header(self, pass_info: PassInfo) -> TaskHeader:
        if pass_info.number not in self._attempts:
            self._attempts[pass_info.number] = next(self._ids)
        attempt = self._attempts[pass_info.number]
        is_early = pass_info.number > self._current_pass
        return TaskHeader(pass_info, attempt, self._cost_model.seed_all, is_early, self.tie_groups, self.in_turn)
