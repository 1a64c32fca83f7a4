"""Every call to CUDA, behind an interface that a simulator can implement."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from unstall import _torch
from unstall._transport.device.forks import keep_in_forks
from unstall._transport.device.nested import tensors_in


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class GpuLink(Protocol):
    """The way from the host to one GPU. It is used on the consumer's thread alone."""

    device: torch.device

    def pinned(self, size: int) -> torch.Tensor:
        """New page-locked bytes."""

    def upload(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Queue a copy of each on the side stream."""

    def mark(self) -> Event:
        """An event that completes once the copies queued so far have run."""

    def wait(self, event: Event) -> None:
        """Make the consumer's current stream wait for the event. The host does not wait."""

    def record_stream(self, tensor: torch.Tensor) -> None:
        """Once the tensor is freed, keep its memory from reuse until the consumer's current stream is done with it."""


class CudaLink:
    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        self._side = torch.cuda.Stream(self.device)

    def pinned(self, size: int) -> torch.Tensor:
        with torch.cuda.device(self.device):  # or pinning makes a context on the current GPU, which may be another's
            memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        keep_in_forks(memory.untyped_storage())
        return memory

    def upload(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._side):
            return [tensor.to(self.device, non_blocking=True) for tensor in tensors]

    def mark(self) -> Event:
        event: Event = _record_event(self._side)
        return event

    def wait(self, event: Any) -> None:
        torch.cuda.current_stream(self.device).wait_event(event)

    def record_stream(self, tensor: torch.Tensor) -> None:
        _record_stream(tensor, torch.cuda.current_stream(self.device))


def link_to(device: torch.device) -> GpuLink:
    """Starts CUDA. A device without an index is the one that is current on this thread."""
    return _link(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _link(index: int) -> GpuLink:
    """All loaders share a GPU's side stream: torch caches freed memory for each stream apart."""
    return CudaLink(index)


def current_index() -> int:
    """This thread's current GPU. It does not start CUDA."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def select(index: int) -> None:
    """Give a thread of ours the GPU that `current_index` gave on another. Each thread begins with the first GPU.

    Selecting a GPU starts CUDA and makes a context there, so it is left out where it would change nothing.
    """
    if index != current_index():
        torch.cuda.set_device(index)


class Handover:
    """Passes on a batch that a source made on the GPU. Create it on the source's thread, right after its ``next()``."""

    def __init__(self, batch: Any) -> None:
        tensors = tensors_in(batch) if torch.cuda.is_initialized() else ()
        self._tensors = [part for tensor in tensors if tensor.is_cuda for part in _dense_parts(tensor)]
        self._streams = [torch.cuda.current_stream(device) for device in {tensor.device for tensor in self._tensors}]
        self._events = [_record_event(stream) for stream in self._streams]

    def accept(self) -> None:
        """Call it on the consumer's thread, before the batch is used."""
        for made_on, event in zip(self._streams, self._events, strict=True):
            current = torch.cuda.current_stream(made_on.device)
            if current != made_on:
                current.wait_event(event)
                for tensor in self._tensors:
                    if tensor.device == made_on.device:
                        _record_stream(tensor, current)


def _record_event(stream: torch.cuda.Stream) -> Any:
    event = stream.record_event()
    keep_in_forks(event)
    return event


def _record_stream(tensor: torch.Tensor, stream: torch.cuda.Stream) -> None:
    keep_in_forks(tensor.untyped_storage())
    tensor.record_stream(stream)


def _dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """``record_stream`` is not defined for every layout."""
    if tensor.layout is torch.jagged:
        return (tensor.values(),)
    sparse = None if tensor.layout is torch.strided else _torch.sparse_parts(tensor.detach())
    return (tensor,) if sparse is None else sparse[1]
