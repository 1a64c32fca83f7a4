"""Messages as bytes.

Pickle takes ten times as long over a named tuple as over a plain one, so the frequent records travel plain.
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
    Rows,
    Task,
    TaskHeader,
)

_new: Any = tuple.__new__


def _dumps(value: Any, keys: Any) -> bytes:
    """Keys can be anything, but seldom are."""
    first = keys[0] if type(keys) is list and keys else keys
    return pickle.dumps(value, 5) if type(first) is int else pickling.dumps(value)


def _flatten(header: TaskHeader | None) -> Any:
    return header and (tuple(header.pass_info), *header[1:])


def _header(flat: Any) -> Any:
    return flat and _new(TaskHeader, (_new(PassInfo, flat[0]), *flat[1:]))


def _flatten_parcels(outcomes: list[Any]) -> list[Any]:
    return [tuple(outcome) if type(outcome) is EncodedBatch else outcome for outcome in outcomes]


def _encoded_batches(flat: list[Any]) -> list[Any]:
    return [_new(EncodedBatch, outcome) if type(outcome) is tuple else outcome for outcome in flat]


def encode_task(task: Task) -> bytes:
    head = type(task).__name__, task.id, tuple(task.block)
    if isinstance(task, LoadBatches):
        return _dumps((*head, _flatten(task.header), list(map(tuple, task.batches))), task.batches[0].keys)
    if isinstance(task, LoadSamples):
        return _dumps((*head, _flatten(task.header), tuple(task.rows), *task[4:]), task.keys)
    if isinstance(task, Collate):
        blocks, samples = list(map(tuple, task.blocks)), _flatten_parcels(task.samples)
        return _dumps((*head, _flatten(task.header), tuple(task.batch), blocks, samples, task.start), task.batch.keys)
    return pickle.dumps(task, 5)


def decode_task(payload: bytes) -> Task:
    flat: Any = pickle.loads(payload)
    if type(flat) is not tuple:
        return flat  # type: ignore[no-any-return]
    kind, number, block, header, first, *rest = flat
    head = number, _new(Block, block), _header(header)
    if kind == LoadBatches.__name__:
        return LoadBatches(*head, [_new(BatchSpec, batch) for batch in first])
    if kind == LoadSamples.__name__:
        return LoadSamples(*head, _new(Rows, first), *rest)
    blocks, samples, start = rest
    blocks, samples = [_new(Block, block) for block in blocks], _encoded_batches(samples)
    return Collate(*head, _new(BatchSpec, first), blocks, samples, start)


def encode_reply(reply: Reply) -> bytes:
    if not isinstance(reply, Done):
        return pickle.dumps(reply, 5)
    outcomes = _flatten_parcels(reply.outcomes)
    dumps = pickle.dumps if reply.bad is None else pickling.dumps  # keys can be anything
    return dumps((reply.id, outcomes, tuple(reply.cost), *reply[3:]))


def decode_reply(payload: bytes) -> Reply:
    flat: Any = pickle.loads(payload)
    if type(flat) is not tuple:
        return flat  # type: ignore[no-any-return]
    number, outcomes, cost, *rest = flat
    return Done(number, _encoded_batches(outcomes), _new(Cost, cost), *rest)
