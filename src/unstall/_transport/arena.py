"""The main process's side of shared memory: it hands out slots, and takes each back when nothing refers to it.

A large tensor is not copied out of its slot but *lent*: the user's tensor uses the slot's own bytes, and keeps the slot
alive for as long as it lives itself.
"""

import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from unstall._system import limits, use_linux_features
from unstall._transport import forks
from unstall._transport.file_store import FileStore
from unstall._transport.memory import Block, Mapping, MemfdStore, round_up_finely, round_up_to_power_of_two

MIN_SLOT_BYTES = 1 << 20
# Smaller tensors are copied out: that is as fast as lending them, and a kept label then holds no slot.
MIN_LENT_BYTES = 128 << 10
# Beyond this many slots in the user's hands, batches are copied out. Linux allows 65,530 mappings in all.
_MAX_LENT_SLOTS = 8192
# The same limit, for blocks of which the store cannot lend many.
_MAX_LENT_SCARCE_SLOTS = 8
# A training loop holds this batch and the one before. An older slot that is still alive is one that the user keeps.
_RECENT_SLOTS = 2


class _Loan:
    """The owner of one lent tensor's bytes, as NumPy and torch see it. It keeps the slot alive."""

    def __init__(self, slot: "Slot", start: int, size: int) -> None:
        self.slot = slot
        self.start = start
        self.stop = start + size
        is_read_only = False
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (slot.address + start, is_read_only)}


class Slot:
    """One use of a block of shared memory.

    Tasks, undelivered batches and the user's tensors refer to the slot. When the last reference dies, the block goes
    back to the arena.
    """

    def __init__(self, arena: "Arena", block: Block, mapping: Mapping, reusable: bool) -> None:
        self.block = block
        self.address = mapping.address
        self.children: list[forks.ChildSentinel] = []  # those that were forked while the slot was lent
        self._arena = arena
        self._mapping = mapping
        self._reusable = reusable
        self._loans: list[weakref.ref[_Loan]] = []
        self.undelivered = 0  # how many batches in this slot are still to be delivered

    def __del__(self, getpid: Callable[[], int] = os.getpid, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # The functions are default arguments because a loader can outlive the modules' globals.
        if self._arena.owner_pid == getpid() and not exiting():
            self._arena.take_back(self.block, self._mapping, self.children, self._reusable)

    def abandon(self) -> None:
        """Keep the store from handing out this block again, because a process may yet write to it."""
        self._arena.abandoned.add(self.block)

    def locate(self, start: int, size: int) -> int:
        """Like `lend_or_locate`, but it never lends: the result is always an address to copy from."""
        return self.address + start

    def lend_or_locate(self, start: int, size: int) -> int | npt.NDArray[np.uint8]:
        """Give the bytes of one tensor to `EncodedBatch.decode`.

        If they are lent, the result is an array that keeps this slot alive. Otherwise it is an address to copy from.
        """
        if size < MIN_LENT_BYTES:
            return self.address + start
        if not self._loans and not self._arena.try_lend(self):
            return self.address + start
        loan = _Loan(self, start, size)
        self._loans.append(weakref.ref(loan))
        return np.asarray(loan)

    def trim(self) -> None:
        """Give every page back to the system but those of the lent tensors that are still alive.

        It does nothing while an undelivered batch or a forked child may need the others.
        """
        if self.undelivered or not forks.all_gone(self.children):
            return
        position = 0
        for start, stop in self._ranges_in_use():
            self._mapping.release(position, start)
            position = stop
        self._mapping.release(position, self.block.size)

    def _ranges_in_use(self) -> list[tuple[int, int]]:
        ranges = []
        for reference in self._loans:
            loan = reference()
            if loan is not None:
                ranges.append((loan.start, loan.stop))
        return sorted(ranges)


class _InheritedBlock(NamedTuple):
    """A block whose slot has died, but which a forked child may still read. The fields are `take_back`'s arguments."""

    block: Block
    mapping: Mapping
    children: list[forks.ChildSentinel]
    reusable: bool


class Arena:
    """All of one loader's shared memory for batches. It keeps a few unused blocks mapped, to hand them out again.

    The loader's worker manager creates it when workers are first needed, and closes it when the loader is closed. Each
    slot keeps it alive. Slots may die on any thread and inside the garbage collector, so their return takes no lock and
    uses only atomic steps.
    """

    def __init__(self) -> None:
        self.owner_pid = os.getpid()
        self.store = MemfdStore() if use_linux_features() else FileStore()
        self.max_free_blocks = 4  # how many unused blocks to keep; the executors adjust it to their depth
        self.abandoned: set[Block] = set()
        self._max_lent_bytes = limits.mapping_budget() // 2
        is_limited = limits.is_address_space_short() or limits.soft_limit("RLIMIT_FSIZE") != limits.UNLIMITED
        self._pays_for_unwritten_pages = is_limited or not limits.has_sparse_files()
        self._free: deque[tuple[Block, Mapping]] = deque()
        self._inherited: deque[_InheritedBlock] = deque()
        self._lent: weakref.WeakSet[Slot] = weakref.WeakSet()
        self._untrimmed: deque[weakref.ref[Slot]] = deque()  # lent slots, the oldest first
        # The collector finalises all of a cycle. A mapping that only its slot held would be unmapped as it is reused.
        self._mappings: set[Mapping] = set()
        self._closed = False

    def take(self, size: int, reusable: bool = True) -> Slot:
        """Hand out a slot of at least `size` bytes, which may still hold old data.

        A `reusable` slot gets a free block if one is large enough, and its block may be kept for the next slot. Any
        other slot gets its block from the store, and returns it there.
        """
        self._recheck_inherited()
        while reusable and self._free:
            block, mapping = self._free.pop()  # the one that was freed last is the likeliest to be in the CPU's cache
            if block.size >= size:
                return Slot(self, block, mapping, reusable)
            self._discard(block, mapping)
        self._trim_kept_slots()
        size = self._block_size_for(size)
        try:
            block, mapping = self.store.create(size)
        except OSError as error:
            raise MemoryError(f"Could not get {size:,} bytes of shared memory for a batch: {error}") from error
        self._mappings.add(mapping)
        return Slot(self, block, mapping, reusable)

    def try_lend(self, slot: Slot) -> bool:
        """Record that the user is about to get tensors in this slot. Returns False if too much is lent already."""
        max_slots = _MAX_LENT_SLOTS if self.store.can_lend_many(slot.block) else _MAX_LENT_SCARCE_SLOTS
        if len(self._lent) >= max_slots or len(self._lent) * slot.block.size > self._max_lent_bytes:
            return False
        while self._untrimmed and self._untrimmed[0]() is None:
            self._untrimmed.popleft()
        self._lent.add(slot)
        self._untrimmed.append(weakref.ref(slot))
        forks.lent_slots.add(slot)
        return True

    def take_back(self, block: Block, mapping: Mapping, children: list[forks.ChildSentinel], reusable: bool) -> None:
        """Take the block of a slot that has died: keep it for the next slot, discard it, or wait for `children`."""
        if children and not forks.all_gone(children):
            if self._closed:
                self._mappings.discard(mapping)  # unmap it here, and leave its pages to the children
            else:
                self._inherited.append(_InheritedBlock(block, mapping, children, reusable))
        elif reusable and not self._closed and len(self._free) < self.max_free_blocks:
            self._free.append((block, mapping))
        else:
            self._discard(block, mapping)

    def close(self) -> None:
        """Free all memory but that of the tensors which the user still holds. Those stay valid."""
        self._closed = True
        self._recheck_inherited()
        while self._free:
            self._discard(*self._free.pop())
        for slot in list(self._lent):
            slot.trim()
        self.store.close()

    def _block_size_for(self, size: int) -> int:
        size = max(MIN_SLOT_BYTES, size)
        if self._pays_for_unwritten_pages:
            return round_up_finely(size)
        return round_up_to_power_of_two(size)

    def _trim_kept_slots(self) -> None:
        """Free the unused pages of the slots that the user is keeping, before more memory is taken."""
        while len(self._untrimmed) > _RECENT_SLOTS:
            reference = self._untrimmed.popleft()
            slot = reference()
            if slot is not None:
                slot.trim()

    def _recheck_inherited(self) -> None:
        """Take back the blocks whose children have ended since. The others go to the end of the queue."""
        for _ in range(len(self._inherited)):
            self.take_back(*self._inherited.popleft())

    def _discard(self, block: Block, mapping: Mapping) -> None:
        mapping.release(0, block.size)
        if block not in self.abandoned:
            self.store.discard(block)
        self._mappings.discard(mapping)
