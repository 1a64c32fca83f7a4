"""The trainer's side of shared memory: it hands out slots, and takes each back when nothing refers to it."""

import os
import sys
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from unstall._system import limits, use_linux_features
from unstall._transport import forks
from unstall._transport.file_store import FileStore
from unstall._transport.memory import Block, Mapping, MemfdStore, round_up_finely

SMALLEST_SLOT = 1 << 20
# Smaller tensors are copied out: that is as fast as lending them, and a kept label then holds no slot.
SMALLEST_LOAN = 128 << 10
# Beyond this many slots in the user's hands, batches are copied out. Linux allows 65,530 mappings in all.
_MOST_LENT = 8192
_FEW_LENT = 8  # where the store cannot lend many
# A training loop holds this batch and the one before. Whatever is older is being kept.
_LENT_IN_PASSING = 2


class _Loan:
    """The owner of one tensor's bytes, as NumPy and torch see it."""

    def __init__(self, slot: "Slot", start: int, size: int) -> None:
        self.slot, self.start, self.stop = slot, start, start + size
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (slot.address + start, False)}


class Slot:
    """One use of a block. Tasks, undelivered batches and the user's tensors refer to it; the last one frees it."""

    def __init__(self, arena: "Arena", block: Block, mapping: Mapping, reusable: bool) -> None:
        self.block, self.address = block, mapping.address
        self.witnesses: list[forks.Witness] = []
        self._arena, self._mapping, self._reusable = arena, mapping, reusable
        self._loans: list[weakref.ref[_Loan]] = []
        self.unopened = 0  # batches in this slot that are still to be delivered

    def __del__(self, getpid: Callable[[], int] = os.getpid, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._arena.owner == getpid() and not exiting():  # a loader can outlive the modules' globals
            self._arena.take_back(self.block, self._mapping, self.witnesses, self._reusable)

    def abandon(self) -> None:
        """A process may yet write here, so the block must never serve again."""
        self._arena.abandoned.add(self.block)

    def locate(self, start: int, size: int) -> int:
        return self.address + start

    def fetch(self, start: int, size: int) -> int | npt.NDArray[np.uint8]:
        """Bytes for the user: an array that keeps this slot alive, or an address to copy from."""
        if size < SMALLEST_LOAN or not (self._loans or self._arena.lend(self)):
            return self.address + start
        loan = _Loan(self, start, size)
        self._loans.append(weakref.ref(loan))
        return np.asarray(loan)

    def trim(self) -> None:
        """Give back every page but those of the tensors that are alive."""
        if self.unopened or not all(witness.child_is_gone() for witness in self.witnesses):
            return
        position = 0
        for start, stop in sorted((loan.start, loan.stop) for ref in self._loans if (loan := ref())):
            self._mapping.release(position, start)
            position = stop
        self._mapping.release(position, self.block.size)


class Arena:
    """Slots may die on any thread and inside the garbage collector, so their return uses only atomic steps."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.store = MemfdStore() if use_linux_features() else FileStore()
        self.spare = 4  # how many unused blocks to keep
        self.abandoned: set[Block] = set()
        self._most_lent_bytes = limits.mapping_budget() // 2
        is_limited = limits.is_address_space_short() or limits.soft_limit("RLIMIT_FSIZE") != limits.UNLIMITED
        self._counts_unwritten_pages = is_limited or not limits.has_sparse_files()
        self._free: deque[tuple[Block, Mapping]] = deque()
        self._forked: deque[tuple[Block, Mapping, list[forks.Witness], bool]] = deque()
        self._lent: weakref.WeakSet[Slot] = weakref.WeakSet()
        self._untrimmed: deque[weakref.ref[Slot]] = deque()
        # The collector finalises all of a cycle. A mapping that only its slot held would be unmapped as it is reused.
        self._mappings: set[Mapping] = set()
        self._closed = False

    def take(self, size: int, reusable: bool = True) -> Slot:
        """A slot of at least `size` bytes, which may hold old ones. The one freed last comes first: it is warm."""
        self._recheck_forked()
        while reusable and self._free:
            block, mapping = self._free.pop()
            if block.size >= size:
                return Slot(self, block, mapping, reusable)
            self._discard(block, mapping)
        while len(self._untrimmed) > _LENT_IN_PASSING:
            if slot := self._untrimmed.popleft()():
                slot.trim()
        size = max(SMALLEST_SLOT, size)
        size = round_up_finely(size) if self._counts_unwritten_pages else 1 << (size - 1).bit_length()
        try:
            block, mapping = self.store.create(size)
        except OSError as error:
            raise MemoryError(f"Could not get {size:,} bytes of shared memory for a batch: {error}") from error
        self._mappings.add(mapping)
        return Slot(self, block, mapping, reusable)

    def lend(self, slot: Slot) -> bool:
        most = _MOST_LENT if self.store.can_lend_many(slot.block) else _FEW_LENT
        if len(self._lent) >= most or len(self._lent) * slot.block.size > self._most_lent_bytes:
            return False
        while self._untrimmed and self._untrimmed[0]() is None:
            self._untrimmed.popleft()
        self._lent.add(slot)
        self._untrimmed.append(weakref.ref(slot))
        forks.exposed.add(slot)
        return True

    def take_back(self, block: Block, mapping: Mapping, witnesses: list[forks.Witness], reusable: bool) -> None:
        if witnesses and not all(witness.child_is_gone() for witness in witnesses):
            if self._closed:
                self._mappings.discard(mapping)
            else:
                self._forked.append((block, mapping, witnesses, reusable))
        elif reusable and not self._closed and len(self._free) < self.spare:
            self._free.append((block, mapping))
        else:
            self._discard(block, mapping)

    def close(self) -> None:
        """Free all but what the user still holds, which stays valid."""
        self._closed = True
        self._recheck_forked()
        while self._free:
            self._discard(*self._free.pop())
        for slot in list(self._lent):
            slot.trim()
        self.store.close()

    def _recheck_forked(self) -> None:
        for _ in range(len(self._forked)):
            self.take_back(*self._forked.popleft())

    def _discard(self, block: Block, mapping: Mapping) -> None:
        mapping.release(0, block.size)
        if block not in self.abandoned:
            self.store.discard(block)
        self._mappings.discard(mapping)
