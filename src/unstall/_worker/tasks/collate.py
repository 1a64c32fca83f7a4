"""The `Collate` task: a worker collates a batch whose samples were loaded in parts, and lie in shared memory."""

from collections.abc import Callable
from typing import Any

from unstall._errors import Raised
from unstall._inspect.copies import NotCopyableError
from unstall._transport.encoding import Region
from unstall._transport.failure import CapturedError, Failure
from unstall._transport.memory import Block, Mapping
from unstall._transport.messages import Collate, Cost
from unstall._transport.pickling import ByteSource
from unstall._worker.collation.stacking import MIN_ROW_BYTES, bytes_at
from unstall._worker.tasks.batch_maker import BatchMaker
from unstall._worker.tasks.context import TaskContext
from unstall._worker.tasks.outcomes import Outcomes
from unstall._worker.worker_context import WorkerContext


def collate(worker: WorkerContext, context: TaskContext, task: Collate) -> tuple[Outcomes, Cost]:
    """Return the batch as the only outcome, and a cost that holds its size.

    It raises `NotCopyableError` if the samples cannot be decoded, or if ``collate_fn`` could tell that they are copies.
    """
    mappings = {block: worker.mappings.open(block) for block in {task.block, *task.blocks}}
    try:
        samples = _decode_samples(task, mappings, in_place=worker.has_default_collation)
    except Exception as error:
        raise NotCopyableError from error
    if worker.copy_check is not None:
        samples = worker.copy_check.unwrap(samples)
    region = Region(mappings[task.block], task.start, task.block.size)
    maker = BatchMaker(worker, context, region, from_parts=True)
    outcome = maker.make(task.batch, 0, samples)
    return [outcome], Cost(largest=maker.writer.encoded_bytes)


def _decode_samples(task: Collate, mappings: dict[Block, Mapping], in_place: bool) -> list[Any]:
    """Return the samples, with a `Raised` for each that failed to load."""
    samples = []
    for block, encoded in zip(task.blocks, task.samples, strict=True):
        if isinstance(encoded, Failure):
            samples.append(Raised(CapturedError(encoded)))
        else:
            address = mappings[block].address
            samples.append(encoded.decode(address, _span_reader(address, in_place)))
    return samples


def _span_reader(address: int, in_place: bool) -> Callable[[int, int], ByteSource]:
    """Return the function that gives a tensor's bytes: a view to read them in place, or an address to copy them from.

    The default collation reads large tensors where they lie. The user's gets copies, since it might keep them.
    """

    def read(offset: int, size: int) -> ByteSource:
        if in_place and size >= MIN_ROW_BYTES:
            return bytes_at(address + offset, size)
        return address + offset

    return read
