"""Carries what a task wrote, from an actor's own memory to the same places in the trainer's slot."""

import ctypes
import functools
import os
import threading
import weakref
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from unstall._transport.encoding import ALIGNMENT, EncodedBatch, Span
from unstall._transport.files import SharedFile
from unstall._transport.memory import Block, Mapping, open_block, view_of
from unstall._transport.messages import Collate, Done, Reply

Bytes = npt.NDArray[np.uint8]

_SPARE_BLOCKS = 4  # of sizes that tasks no longer ask for
_MAPPINGS_KEPT = 256


class RemoteResult(NamedTuple):
    reply: bytes
    stretches: list[tuple[int, Bytes]]  # each with its offset in the block
    seconds: float  # for which the actor had the task


class Scratch:
    """An actor's stand-ins for the trainer's blocks. Each is free again once Ray has read the last view of it."""

    def __init__(self) -> None:
        self.file = SharedFile.create("unstall-batches")
        self._free: deque[tuple[Block, Mapping]] = deque()
        self._taking = threading.Lock()

    def take(self, size: int) -> tuple[Block, Bytes]:
        with self._taking:
            block, mapping = self._reuse(size) or self._create(size)
        memory = np.frombuffer(view_of(mapping.address, size), np.uint8)
        weakref.finalize(memory, self._free.append, (block, mapping))
        return block, memory

    def _reuse(self, size: int) -> tuple[Block, Mapping] | None:
        free = [self._free.popleft() for _ in range(len(self._free))]
        found = next((entry for entry in reversed(free) if entry[0].size == size), None)
        outgrown = [entry for entry in free if entry[0].size != size][:-_SPARE_BLOCKS]
        for block, mapping in outgrown:
            mapping.release(0, block.size)
        self._free.extendleft(entry for entry in reversed(free) if entry is not found and entry not in outgrown)
        return found

    def _create(self, size: int) -> tuple[Block, Mapping]:
        block = Block(end := self.file.size(), size)
        os.ftruncate(self.file.descriptor, end + size)
        return block, open_block(block, self.file.descriptor)


def stretches(reply: Reply, memory: Bytes) -> list[tuple[int, Bytes]]:
    """The bytes that a reply refers to. Only padding is taken along: other tasks write the rest of the block."""
    encoded_batches = (
        [outcome for outcome in reply.outcomes if isinstance(outcome, EncodedBatch)] if isinstance(reply, Done) else []
    )
    spans = [
        span for encoded in encoded_batches for span in (encoded.stream, *encoded.spans) if not isinstance(span, bytes)
    ]
    merged: list[list[int]] = []
    for start, size in sorted(span for span in spans if span[1]):
        if merged and start - merged[-1][1] < ALIGNMENT:
            merged[-1][1] = max(merged[-1][1], start + size)
        else:
            merged.append([start, start + size])
    return [(start, memory[start:stop]) for start, stop in merged]


class Dock:
    """The trainer's blocks, by their names."""

    def __init__(self, memfd: int | None) -> None:
        self._map = functools.lru_cache(_MAPPINGS_KEPT)(functools.partial(open_block, memfd=memfd))

    def unload(self, remote_result: RemoteResult, block: Block) -> None:
        for start, data in remote_result.stretches:
            mapping = self._map(block)
            mapping.prepare(start, start + data.nbytes)
            ctypes.memmove(mapping.address + start, data.ctypes.data, data.nbytes)  # it lets go of the GIL

    def with_samples(self, task: Collate) -> Collate:
        """The task with its samples inside it, since no actor can read the blocks that they lie in."""
        samples: list[Any] = [
            EncodedBatch(self._read(block, sample.stream), [self._read(block, span) for span in sample.spans])
            if isinstance(sample, EncodedBatch)
            else sample
            for block, sample in zip(task.blocks, task.samples, strict=True)
        ]
        return task._replace(samples=samples)

    def _read(self, block: Block, span: Span) -> bytes:
        if isinstance(span, bytes):
            return span
        mapping = self._map(block)
        return bytes(view_of(mapping.address + span[0], span[1]))
