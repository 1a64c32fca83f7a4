"""Carries what a task wrote, from an actor's own memory to the same offsets in the main process's slot."""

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
Segment = tuple[int, Bytes]  # an offset in a block, and the bytes there; a named tuple would be slow to pickle

_MAX_OTHER_SIZED_BLOCKS = 4  # how many free blocks to keep of sizes that tasks no longer ask for
_MAX_CACHED_MAPPINGS = 256


class RemoteResult(NamedTuple):
    """An actor's answer to one task."""

    reply: bytes
    segments: list[Segment]  # the parts of the block that the reply refers to
    seconds: float  # for which the actor had the task


class _ScratchBlock(NamedTuple):
    block: Block
    mapping: Mapping


class ScratchMemory:
    """An actor's stand-ins for the main process's blocks, all in one file. The `ActorWorker` owns it for life."""

    def __init__(self) -> None:
        self.file = SharedFile.create("unstall-batches")
        # Finalizers append to it without the lock, on any thread. The block that was freed last is on the right.
        self._free: deque[_ScratchBlock] = deque()
        self._lock = threading.Lock()

    def take(self, size: int) -> tuple[Block, Bytes]:
        """A block of this size, and an array of its bytes. It is free again once Ray has read the last view of that."""
        with self._lock:
            scratch = self._reuse(size)
            if scratch is None:
                scratch = self._create(size)
        memory = np.frombuffer(view_of(scratch.mapping.address, size), np.uint8)
        weakref.finalize(memory, self._free.append, scratch)
        return scratch.block, memory

    def _reuse(self, size: int) -> _ScratchBlock | None:
        """Take the block of this size that was freed last, and give back the memory of old blocks of other sizes."""
        free = [self._free.popleft() for _ in range(len(self._free))]
        same_sized = [scratch for scratch in free if scratch.block.size == size]
        other_sized = [scratch for scratch in free if scratch.block.size != size]
        chosen = same_sized[-1] if same_sized else None
        surplus = other_sized[:-_MAX_OTHER_SIZED_BLOCKS]
        for block, mapping in surplus:
            mapping.release(0, block.size)
        kept = [scratch for scratch in free if scratch is not chosen and scratch not in surplus]
        self._free.extendleft(reversed(kept))
        return chosen

    def _create(self, size: int) -> _ScratchBlock:
        offset = self.file.size()
        block = Block(offset, size)
        os.ftruncate(self.file.descriptor, offset + size)
        return _ScratchBlock(block, open_block(block, self.file.descriptor))


def segments_of(reply: Reply, memory: Bytes) -> list[Segment]:
    """The parts of a block's `memory` that a reply refers to, as views.

    Neighbours are merged only across padding, since other tasks write the rest of the main process's block.
    """
    if not isinstance(reply, Done):
        return []
    spans = []
    for outcome in reply.outcomes:
        if isinstance(outcome, EncodedBatch):
            spans += [span for span in (outcome.pickled, *outcome.spans) if not isinstance(span, bytes)]
    starts: list[int] = []
    stops: list[int] = []
    for start, size in sorted(spans):
        if size == 0:
            continue
        if stops and start - stops[-1] < ALIGNMENT:
            stops[-1] = max(stops[-1], start + size)
        else:
            starts.append(start)
            stops.append(start + size)
    return [(start, memory[start:stop]) for start, stop in zip(starts, stops, strict=True)]


class MappedBlocks:
    """Reads and writes the main process's blocks on behalf of actors, which cannot map them.

    A pool and its `ActorManager` share one. It keeps the blocks that were used last mapped.
    """

    def __init__(self, memfd: int | None) -> None:
        self._map = functools.lru_cache(_MAX_CACHED_MAPPINGS)(functools.partial(open_block, memfd=memfd))

    def write_result(self, result: RemoteResult, block: Block) -> None:
        """Copy a result's segments into the task's block, where a local worker would have written them."""
        for start, data in result.segments:
            mapping = self._map(block)
            mapping.prepare(start, start + data.nbytes)
            ctypes.memmove(mapping.address + start, data.ctypes.data, data.nbytes)  # it lets go of the GIL

    def embed_samples(self, task: Collate) -> Collate:
        """A copy of the task with its samples' bytes inside it, since no actor can read the blocks that they lie in."""
        samples: list[Any] = []
        for block, sample in zip(task.blocks, task.samples, strict=True):
            if isinstance(sample, EncodedBatch):
                pickled = self._read(block, sample.pickled)
                samples.append(EncodedBatch(pickled, [self._read(block, span) for span in sample.spans]))
            else:
                samples.append(sample)
        return task._replace(samples=samples)

    def _read(self, block: Block, span: Span) -> bytes:
        if isinstance(span, bytes):
            return span
        start, size = span
        mapping = self._map(block)
        return bytes(view_of(mapping.address + start, size))
