"""Each message comes back from its bytes with the same values, and as the same records."""

import pytest
import torch

from unstall._rng.seeds import PassInfo
from unstall._transport.encoding import EncodedBatch
from unstall._transport.failure import Failure
from unstall._transport.memory import Block
from unstall._transport.messages import (
    BatchSpec,
    Collate,
    Cost,
    Done,
    Exited,
    LoadBatches,
    LoadSamples,
    ReadStream,
    Retry,
    Rows,
    Started,
    TaskHeader,
    WorkerState,
)
from unstall._transport.wire import decode_reply, decode_task, encode_reply, encode_task

BLOCK = Block(4096, 1 << 20)
FILE_BLOCK = Block("unstall-blocks/3", 2 << 20)
HEADER = TaskHeader(PassInfo(2, 1234, True, 99), 7, False, True, (0, 1), {(0, 3): "A worker died here."})
BATCH = BatchSpec(5, 20, [8, 1, 6], [2, 9], 77)
ENCODED = EncodedBatch(b"a short pickle", [(64, 128), b"bytes that did not fit"])
FAILURE = Failure.capture(KeyError("label"), "loading dataset index 6", 1)
COST = Cost(3, 0.5, 0.125, 1.0, 4096, 512, (1024, 2048), False, 0.25, 0.75)

TASKS = {
    "batches": LoadBatches(1, BLOCK, HEADER, [BATCH, BatchSpec(6, 23, [4])]),
    "batches in torch's mode": LoadBatches(2, FILE_BLOCK, None, [BATCH]),
    "a single key": LoadBatches(3, BLOCK, HEADER, [BatchSpec(0, 0, 4)]),
    "no keys": LoadBatches(4, BLOCK, HEADER, [BatchSpec(0, 0, [])]),
    "keys that are not integers": LoadBatches(5, BLOCK, HEADER, [BatchSpec(0, 0, [("shard", 1), "name"])]),
    "samples": LoadSamples(6, BLOCK, HEADER, Rows(((0, 1024), (8192, 2048)), 2), [8, 1], 22, 300, 400),
    "collation": Collate(7, BLOCK, HEADER, BATCH, [BLOCK, FILE_BLOCK, BLOCK], [ENCODED, ENCODED, FAILURE], 500),
    "stream": ReadStream(8, BLOCK, 3, 4321),
}
REPLIES = {
    "done": Done(1, [ENCODED, FAILURE], COST),
    "the end of a stream": Done(2, [], Cost(), worker_state=WorkerState("generators", "position", None, "spent")),
    "done, with every field": Done(
        3, [ENCODED], COST, (0, 1.5), WorkerState(), {0: [(6, FAILURE)]}, {0: {((0, 1), ((0,), (1,)))}}
    ),
    "retry": Retry(4, "unseeded"),
    "started": Started(0, 123, None, "a warning"),
    "failed to start": Started(1, 124, FAILURE),
    "exited": Exited(1, 124, -9),
}


def with_types(value):
    """A named tuple equals a plain one, so a comparison of values alone would miss a record that stayed flat."""
    if isinstance(value, tuple | list):
        return type(value), [with_types(item) for item in value]
    if isinstance(value, dict):
        return {key: with_types(item) for key, item in value.items()}
    return value


@pytest.mark.parametrize("name", TASKS)
def test_a_task_round_trips(name):
    assert with_types(decode_task(encode_task(TASKS[name]))) == with_types(TASKS[name])


@pytest.mark.parametrize("name", REPLIES)
def test_a_reply_round_trips(name):
    assert with_types(decode_reply(encode_reply(REPLIES[name]))) == with_types(REPLIES[name])


def test_the_frequent_messages_name_no_class_that_pickle_must_look_up():
    collate = TASKS["collation"]._replace(samples=[ENCODED] * 3)
    payloads = [encode_task(task) for task in (TASKS["batches"], TASKS["samples"], collate)]
    payloads.append(encode_reply(Done(1, [ENCODED], COST)))
    assert [b"unstall._" in payload for payload in payloads] == [False] * 4


def test_keys_that_are_a_view_travel_without_the_rest_of_their_tensor():
    keys = torch.arange(100_000)[10:13]
    payload = encode_task(LoadBatches(1, BLOCK, HEADER, [BatchSpec(0, 0, keys)]))
    assert decode_task(payload).batches[0].keys.tolist() == [10, 11, 12]
    assert len(payload) < 1000


def test_the_key_of_a_bad_sample_travels_without_the_rest_of_its_tensor():
    key = torch.arange(100_000)[7]
    payload = encode_reply(Done(1, [ENCODED], COST, bad={0: [(key, FAILURE)]}))
    [(decoded_key, failure)] = decode_reply(payload).bad[0]
    assert (decoded_key.item(), type(failure.rebuild())) == (7, KeyError)
    assert len(payload) < 10_000
