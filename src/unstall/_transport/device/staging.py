"""The pinned buffers that batches pass through on their way to a GPU."""

import weakref
from collections.abc import Sequence

import torch

from unstall._transport.device.cuda import Event, GpuLink
from unstall._transport.memory import round_up, round_up_to_power_of_two

# Each tensor starts on such a boundary, which suits every dtype and the GPU's copy engine.
_ALIGNMENT = 256
_MIN_BUFFER_BYTES = 1 << 20
# With this many copies unfinished the bus is the limit, and more pinned memory would not help.
_MAX_COPIES_IN_FLIGHT = 3


class StagingBuffer:
    """Pinned memory for one batch at a time. A `StagingPool` owns it.

    It is in use until its claimant releases it or dies, and after that until its event has completed.
    """

    def __init__(self, memory: torch.Tensor) -> None:
        self.memory = memory
        self.claimant: weakref.ref[object] | None = None
        self.event: Event | None = None  # completes when the last copy from this buffer has run

    def is_claimed(self) -> bool:
        """Whether a living claimant has yet to release it."""
        return self.claimant is not None and self.claimant() is not None

    def release_after(self, event: Event) -> None:
        """End the claim. The buffer can be claimed again once `event` has completed."""
        self.event = event  # first, so that the buffer never seems idle in between
        self.claimant = None


class StagingPool:
    """One loader's staging buffers, which are used again from batch to batch. Its `Uploader` owns it."""

    def __init__(self) -> None:
        self._buffers: list[StagingBuffer] = []  # the one claimed longest ago comes first

    def claim(
        self, link: GpuLink, tensors: Sequence[torch.Tensor], claimant: object
    ) -> tuple[StagingBuffer, list[torch.Tensor]]:
        """Claim a buffer that no copy reads any more. Returns it, with an unfilled view of it for each tensor."""
        starts = []
        size = 0
        for tensor in tensors:
            starts.append(size)
            size += round_up(tensor.nbytes, _ALIGNMENT)
        buffer = self._take_idle()
        if buffer is None or len(buffer.memory) < size:
            # torch's allocator of pinned memory rounds up to a power of two in any case.
            capacity = max(_MIN_BUFFER_BYTES, round_up_to_power_of_two(size))
            buffer = StagingBuffer(link.allocate_pinned(capacity))
        buffer.claimant = weakref.ref(claimant)
        buffer.event = None
        self._buffers.append(buffer)
        views = [_view_like(tensor, buffer.memory, start) for start, tensor in zip(starts, tensors, strict=True)]
        return buffer, views

    def clear(self) -> None:
        """Give the memory back to torch, which itself keeps it from reuse while a copy reads it."""
        self._buffers = []

    def _take_idle(self) -> StagingBuffer | None:
        """Remove an idle buffer from the pool. If there is none and many copies are unfinished, wait for the oldest."""
        unclaimed = [buffer for buffer in self._buffers if not buffer.is_claimed()]
        idle = next((buffer for buffer in unclaimed if buffer.event is None or buffer.event.query()), None)
        if idle is None and len(unclaimed) >= _MAX_COPIES_IN_FLIGHT:
            idle = unclaimed[0]
            assert idle.event is not None
            idle.event.synchronize()
        self._buffers = [buffer for buffer in self._buffers if buffer is not idle]
        return idle


def _view_like(tensor: torch.Tensor, memory: torch.Tensor, start: int) -> torch.Tensor:
    """View the bytes of `memory` from `start` on with the dtype and the shape of `tensor`.

    The view has the strides that ``to`` would give, so a channels-last batch stays so and is copied in one piece.
    """
    flat = memory[start : start + tensor.nbytes].view(tensor.dtype)
    if tensor.is_contiguous():
        return flat.view(tensor.shape)
    return flat.as_strided(tensor.shape, torch.empty_like(tensor, device="cpu").stride())
