"""How much room to ask for, given what the system allows."""

from typing import NamedTuple

from unstall._system import limits
from unstall._transport.encoding import ALIGNMENT
from unstall._transport.memory import round_up, round_up_finely

# Before anything is measured. What does not fit travels in the message.
_FIRST_SLOT_BYTES = 64 << 20
# A stock of samples takes one slot for up to 16 batches, each with room to spare, and that slot must fit the limits.
_BATCHES_WITHIN_LIMITS = 32
_TIGHT_MARGIN = 1 / 8


class SlotSizes(NamedTuple):
    """Pages that are never written usually cost nothing, so slots are generous. Under a limit, they do count."""

    most_mapped: int  # all slots together
    largest_shared: int  # a larger batch is loaded whole, since sharing takes several times its size
    most_generous: int  # more room than this is measured out tightly

    @classmethod
    def here(cls) -> "SlotSizes":
        most_mapped = limits.mapping_budget()
        largest_shared = min(most_mapped, limits.soft_limit("RLIMIT_FSIZE")) // _BATCHES_WITHIN_LIMITS
        most_generous = largest_shared if limits.has_sparse_files() else 1 << 20
        return cls(most_mapped, largest_shared, most_generous)

    def unmeasured(self) -> int:
        return max(ALIGNMENT, min(_FIRST_SLOT_BYTES, self.most_generous))

    def room_for(self, size: int, count: int = 1) -> int:
        """For each of `count` things of about this size, in steps so coarse that offsets seldom move."""
        room = 2 << size.bit_length()
        if room * count > self.most_generous:
            room = round_up_finely(size + int(size * _TIGHT_MARGIN))
        return round_up(room, ALIGNMENT)
