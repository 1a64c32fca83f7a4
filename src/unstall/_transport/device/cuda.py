"""Every call to CUDA, behind an interface that a simulator can implement."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from unstall import _torch
from unstall._transport.device.forks import keep_in_forks
from unstall._transport.device.nested import tensors_in


class Event(Protocol):
    """The part of ``torch.cuda.Event`` that the host uses."""

    def query(self) -> bool:
        """Whether the event has completed."""

    def synchronize(self) -> None:
        """Block until the event has completed."""


class GpuLink(Protocol):
    """The calls that copy tensors from the host to one GPU. They are made on the consumer's thread alone.

    Copies run on a *side stream*, so that they overlap the work on the consumer's stream.
    """

    device: torch.device

    def allocate_pinned(self, size: int) -> torch.Tensor:
        """Allocate `size` bytes of page-locked host memory."""

    def upload(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Queue a copy of each tensor on the side stream. Returns the tensors on the GPU, which are not yet filled."""

    def record_event(self) -> Event:
        """Record an event that completes once the copies queued so far have run."""

    def wait(self, event: Event) -> None:
        """Make the consumer's current stream wait for the event. The host does not wait."""

    def record_stream(self, tensor: torch.Tensor) -> None:
        """Once the tensor is freed, keep its memory from reuse until the consumer's current stream is done with it."""


class CudaLink:
    """The `GpuLink` to a real GPU. There is one for each GPU that is used, and it lasts as long as the process."""

    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        self._side_stream = torch.cuda.Stream(self.device)

    def allocate_pinned(self, size: int) -> torch.Tensor:
        with torch.cuda.device(self.device):  # or pinning makes a context on the current GPU, which may be another's
            memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        keep_in_forks(memory.untyped_storage())
        return memory

    def upload(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._side_stream):
            return [tensor.to(self.device, non_blocking=True) for tensor in tensors]

    def record_event(self) -> Event:
        event: Event = _record_event(self._side_stream)
        return event

    def wait(self, event: Any) -> None:
        torch.cuda.current_stream(self.device).wait_event(event)

    def record_stream(self, tensor: torch.Tensor) -> None:
        _record_stream(tensor, torch.cuda.current_stream(self.device))


def link_to(device: torch.device) -> GpuLink:
    """Return the link to a GPU, which starts CUDA. A device without an index is the one current on this thread."""
    index = device.index
    if index is None:
        index = torch.cuda.current_device()
    return _shared_link(index)


@functools.cache
def _shared_link(index: int) -> GpuLink:
    """All loaders share a GPU's side stream, because torch caches freed memory for each stream apart."""
    return CudaLink(index)


def current_index() -> int:
    """The index of this thread's current GPU. It does not start CUDA."""
    if not torch.cuda.is_initialized():
        return 0
    return torch.cuda.current_device()


def select(index: int) -> None:
    """Give a thread of ours the GPU that `current_index` gave on another. Each thread begins with the first GPU.

    Selecting a GPU starts CUDA and makes a context there, so it is left out where it would change nothing.
    """
    if index != current_index():
        torch.cuda.set_device(index)


class Handover:
    """Makes a batch that another thread built on the GPU safe to use on the consumer's stream.

    ``unstall.prefetch`` creates one for each batch, on the source's thread and right after its ``next()``, and keeps it
    until the batch is delivered. It does nothing for a batch on the host.
    """

    def __init__(self, batch: Any) -> None:
        self._tensors: list[torch.Tensor] = []
        if torch.cuda.is_initialized():
            for tensor in tensors_in(batch):
                if tensor.is_cuda:
                    self._tensors.extend(_dense_parts(tensor))
        devices = {tensor.device for tensor in self._tensors}
        self._source_streams = [torch.cuda.current_stream(device) for device in devices]
        self._events = [_record_event(stream) for stream in self._source_streams]

    def accept(self) -> None:
        """Make the consumer's streams wait for the source's. The consumer calls it before it uses the batch."""
        for source_stream, event in zip(self._source_streams, self._events, strict=True):
            consumer_stream = torch.cuda.current_stream(source_stream.device)
            if consumer_stream != source_stream:
                consumer_stream.wait_event(event)
                for tensor in self._tensors:
                    if tensor.device == source_stream.device:
                        _record_stream(tensor, consumer_stream)


def _record_event(stream: torch.cuda.Stream) -> Any:
    event = stream.record_event()
    keep_in_forks(event)
    return event


def _record_stream(tensor: torch.Tensor, stream: torch.cuda.Stream) -> None:
    keep_in_forks(tensor.untyped_storage())
    tensor.record_stream(stream)


def _dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The dense tensors that hold a tensor's data, since ``record_stream`` is not defined for every layout."""
    if tensor.layout is torch.jagged:
        return (tensor.values(),)
    if tensor.layout is torch.strided:
        return (tensor,)
    sparse = _torch.sparse_parts(tensor.detach())
    if sparse is None:
        return (tensor,)
    _layout, parts, _shape, _coalesced = sparse
    return parts
