"""Turns tasks and replies into bytes, and back.

Pickle takes ten times as long over a named tuple as over a plain one. So the frequent records are *flattened* to plain
tuples, with their fields in the same order. A flattened task begins with the name of its class, and a flattened reply
is always a `Done`. The other messages are pickled as they are.
"""

import pickle
from typing import Any

from unstall._rng.seeds import PassInfo
from unstall._transport import pickling
from unstall._transport.encoding import EncodedBatch
from unstall._transport.memory import Block
from unstall._transport.messages import (
    BatchSpec,
    Collate,
    Cost,
    Done,
    LoadBatches,
    LoadSamples,
    Reply,
    Retire,
    Rows,
    Task,
    TaskHeader,
)

_PROTOCOL = 5
_RETIRE = b"retire"  # no pickle begins like this
# Makes a named tuple from a plain one. It is quicker than the class's own constructor, which is written in Python.
_new_record: Any = tuple.__new__


def encode_task(task: Task | Retire) -> bytes:
    """Turn a task into the bytes that `decode_task` reads. `is_retire` tells that order from the tasks."""
    if isinstance(task, Retire):
        return _RETIRE
    common = (type(task).__name__, task.id, tuple(task.block))
    flat: tuple[Any, ...]
    if isinstance(task, LoadBatches):
        flat = (*common, _flatten_header(task.header), list(map(tuple, task.batches)))
        return _dumps_with_keys(flat, task.batches[0].keys)
    if isinstance(task, LoadSamples):
        flat = (*common, _flatten_header(task.header), tuple(task.rows), task.keys, task.offset, task.start, task.stop)
        return _dumps_with_keys(flat, task.keys)
    if isinstance(task, Collate):
        blocks = list(map(tuple, task.blocks))
        samples = _flatten_outcomes(task.samples)
        flat = (*common, _flatten_header(task.header), tuple(task.batch), blocks, samples, task.start)
        return _dumps_with_keys(flat, task.batch.keys)
    return pickle.dumps(task, _PROTOCOL)


def is_retire(payload: bytes) -> bool:
    """Whether `encode_task` was given a `Retire`."""
    return payload == _RETIRE


def decode_task(payload: bytes) -> Task:
    """Rebuild the task that `encode_task` was given."""
    message: Any = pickle.loads(payload)
    if type(message) is not tuple:
        return message  # type: ignore[no-any-return]
    class_name, task_id, flat_block, flat_header, *fields = message
    block = _new_record(Block, flat_block)
    header = _restore_header(flat_header)
    if class_name == LoadBatches.__name__:
        (flat_batches,) = fields
        return LoadBatches(task_id, block, header, [_new_record(BatchSpec, batch) for batch in flat_batches])
    if class_name == LoadSamples.__name__:
        flat_rows, keys, offset, start, stop = fields
        return LoadSamples(task_id, block, header, _new_record(Rows, flat_rows), keys, offset, start, stop)
    flat_batch, flat_blocks, flat_samples, start = fields
    blocks = [_new_record(Block, sample_block) for sample_block in flat_blocks]
    samples = _restore_outcomes(flat_samples)
    return Collate(task_id, block, header, _new_record(BatchSpec, flat_batch), blocks, samples, start)


def encode_reply(reply: Reply) -> bytes:
    """Turn a reply into the bytes that `decode_reply` reads."""
    if not isinstance(reply, Done):
        return pickle.dumps(reply, _PROTOCOL)
    other_fields = reply[3:]
    flat = (reply.id, _flatten_outcomes(reply.outcomes), tuple(reply.cost), *other_fields)
    if reply.bad is None:
        return pickle.dumps(flat)
    return pickling.dumps(flat)  # the keys of bad samples can be anything


def decode_reply(payload: bytes) -> Reply:
    """Rebuild the reply that `encode_reply` was given."""
    message: Any = pickle.loads(payload)
    if type(message) is not tuple:
        return message  # type: ignore[no-any-return]
    task_id, flat_outcomes, flat_cost, *other_fields = message
    return Done(task_id, _restore_outcomes(flat_outcomes), _new_record(Cost, flat_cost), *other_fields)


def _dumps_with_keys(flat: tuple[Any, ...], keys: Any) -> bytes:
    """Pickle a flattened task. Keys can be anything, even tensors, but the usual integers need no slower pickler."""
    first_key = keys
    if type(keys) is list and keys:
        first_key = keys[0]
    if type(first_key) is int:
        return pickle.dumps(flat, _PROTOCOL)
    return pickling.dumps(flat)


def _flatten_header(header: TaskHeader | None) -> tuple[Any, ...] | None:
    if header is None:
        return None
    return (tuple(header.pass_info), *header[1:])


def _restore_header(flat: tuple[Any, ...] | None) -> Any:
    if flat is None:
        return None
    pass_info = _new_record(PassInfo, flat[0])
    return _new_record(TaskHeader, (pass_info, *flat[1:]))


def _flatten_outcomes(outcomes: list[Any]) -> list[Any]:
    """Failures are rare, and stay as they are. That is also how `_restore_outcomes` tells the two apart."""
    return [tuple(outcome) if type(outcome) is EncodedBatch else outcome for outcome in outcomes]


def _restore_outcomes(flat: list[Any]) -> list[Any]:
    return [_new_record(EncodedBatch, outcome) if type(outcome) is tuple else outcome for outcome in flat]
