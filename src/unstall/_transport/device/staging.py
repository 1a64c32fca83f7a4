"""The pinned buffers that batches pass through on their way to a GPU."""

import weakref
from collections.abc import Sequence

import torch

from unstall._transport.device.cuda import Event, GpuLink

# Each tensor starts on such a boundary, which suits every dtype and the GPU's copy engine.
_ALIGNMENT = 256
_SMALLEST_BUFFER = 1 << 20
# With this many copies unfinished the bus is the limit, and more pinned memory would not help.
_MOST_IN_FLIGHT = 3


class StagingBuffer:
    """In use for as long as its claimant lives, and then until its event has completed."""

    def __init__(self, memory: torch.Tensor) -> None:
        self.memory = memory
        self.claimant: weakref.ref[object] | None = None
        self.event: Event | None = None

    def is_claimed(self) -> bool:
        return self.claimant is not None and self.claimant() is not None

    def release_after(self, event: Event) -> None:
        self.event, self.claimant = event, None


class Staging:
    def __init__(self) -> None:
        self._buffers: list[StagingBuffer] = []  # the one claimed longest ago comes first

    def claim(
        self, link: GpuLink, tensors: Sequence[torch.Tensor], claimant: object
    ) -> tuple[StagingBuffer, list[torch.Tensor]]:
        """A buffer that no copy reads any more, and a place in it for each of the tensors."""
        starts, size = [], 0
        for tensor in tensors:
            starts.append(size)
            size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        buffer = self._take_idle()
        if buffer is None or len(buffer.memory) < size:
            # torch's allocator of pinned memory rounds up to a power of two in any case.
            buffer = StagingBuffer(link.pinned(max(_SMALLEST_BUFFER, 1 << (size - 1).bit_length())))
        buffer.claimant, buffer.event = weakref.ref(claimant), None
        self._buffers.append(buffer)
        return buffer, [_place(buffer.memory, start, tensor) for start, tensor in zip(starts, tensors, strict=True)]

    def clear(self) -> None:
        """The memory goes back to torch, which itself holds it back while a copy reads it."""
        self._buffers = []

    def _take_idle(self) -> StagingBuffer | None:
        unclaimed = [buffer for buffer in self._buffers if not buffer.is_claimed()]
        idle = next((buffer for buffer in unclaimed if buffer.event is None or buffer.event.query()), None)
        if idle is None and len(unclaimed) >= _MOST_IN_FLIGHT:
            idle = unclaimed[0]
            assert idle.event is not None
            idle.event.synchronize()
        self._buffers = [buffer for buffer in self._buffers if buffer is not idle]
        return idle


def _place(memory: torch.Tensor, start: int, like: torch.Tensor) -> torch.Tensor:
    """It has the strides that ``to`` would give, so a channels-last batch stays so and is copied in one piece."""
    flat = memory[start : start + like.nbytes].view(like.dtype)
    if like.is_contiguous():
        return flat.view(like.shape)
    return flat.as_strided(like.shape, torch.empty_like(like, device="cpu").stride())
