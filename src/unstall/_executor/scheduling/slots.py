"""Chooses how large a slot of shared memory to ask for, given what the system allows."""

from typing import NamedTuple

from unstall._system import limits
from unstall._transport.encoding import ALIGNMENT
from unstall._transport.memory import round_up, round_up_finely

# The size of a slot before any batch has been measured. What does not fit travels in the message.
_FIRST_SLOT_BYTES = 64 << 20
# A sample prefetch takes one slot for up to 16 batches, each with a margin, and that slot must fit the limits.
_BATCHES_WITHIN_LIMITS = 32
_MAX_GENEROUS_BYTES_UNLESS_SPARSE = 1 << 20
_TIGHT_MARGIN = 1 / 8


class SlotSizes(NamedTuple):
    """The system's bounds on slots, which a cost model reads once.

    Pages that are never written usually cost nothing, so slots are generous. Under a limit, those pages do count.
    """

    max_mapped_bytes: int  # of all slots together
    max_split_batch_bytes: int  # a larger batch is loaded whole, since splitting takes several times its size
    max_generous_bytes: int  # a larger slot gets only a tight margin

    @classmethod
    def for_this_system(cls) -> "SlotSizes":
        """Read the bounds from this process's resource limits."""
        max_mapped_bytes = limits.mapping_budget()
        max_slot_bytes = min(max_mapped_bytes, limits.soft_limit("RLIMIT_FSIZE"))
        max_split_batch_bytes = max_slot_bytes // _BATCHES_WITHIN_LIMITS
        max_generous_bytes = max_split_batch_bytes if limits.has_sparse_files() else _MAX_GENEROUS_BYTES_UNLESS_SPARSE
        return cls(max_mapped_bytes, max_split_batch_bytes, max_generous_bytes)

    def unmeasured(self) -> int:
        """Return the bytes to reserve for a batch whose size is not known yet."""
        return max(ALIGNMENT, min(_FIRST_SLOT_BYTES, self.max_generous_bytes))

    def room_for(self, size: int, count: int = 1) -> int:
        """Return the bytes to reserve for each of `count` values of about `size` bytes.

        The result grows in coarse steps, so that offsets within a slot seldom move.
        """
        room = 2 << size.bit_length()
        if room * count > self.max_generous_bytes:
            room = round_up_finely(size + int(size * _TIGHT_MARGIN))
        return round_up(room, ALIGNMENT)
