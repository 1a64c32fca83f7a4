"""Copies batches to a GPU on a side stream, while the step before runs.

start:     claim a pinned buffer -> fill it -> queue the copies on the side stream -> record an event
delivery:  the consumer's stream waits for the event; each tensor is recorded on that stream
later:     the buffer is claimed again only once the host has seen the event complete
"""

import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from unstall._transport.device import openmp
from unstall._transport.device.cuda import Event, GpuLink
from unstall._transport.device.nested import map_tensors, noting, tensors_in
from unstall._transport.device.objects import UseCopies, move_object
from unstall._transport.device.staging import Staging

# Up to this size, filling the buffer takes the trainer well under a millisecond, and the copy can be queued at once.
# A larger batch is staged by a thread during the step, and its copy is queued in the following ``next()``.
_LARGEST_STAGED_AT_ONCE = 4 << 20


class Upload:
    """The tensors of one batch on their way. It may be dropped at any stage."""

    def __init__(self, link: GpuLink, staging: Staging, tensors: list[torch.Tensor]) -> None:
        self._link, self._tensors = link, tensors
        with _for_any_mode():
            self._buffer, self._places = staging.claim(link, list(map(_bare, tensors)), self)
        self.filling: Future[None] | None = None
        self._queued: tuple[list[torch.Tensor], Event] | None = None

    def fill(self) -> None:
        """The one stage that makes no call to CUDA, and so may run on another thread."""
        with openmp.one_thread():
            for place, tensor in zip(self._places, self._tensors, strict=True):
                place.copy_(_bare(tensor))

    def is_ready_to_queue(self) -> bool:
        return self._queued is None and self.filling is not None and self.filling.done()

    def queue(self) -> tuple[list[torch.Tensor], Event]:
        if self._queued is None:
            if self.filling is not None:
                self.filling.result()
            try:
                with _for_any_mode():
                    copies = self._link.upload(self._places)
            except BaseException:  # out of memory, say: some copies are queued, and the buffer is still needed
                self._buffer.event = self._link.mark()
                raise
            event = self._link.mark()
            self._queued = copies, event
            self._buffer.release_after(event)
        return self._queued

    def finish(self) -> dict[int, torch.Tensor]:
        """The copies, by the id of their originals, safe to use on the consumer's current stream."""
        copies, event = self.queue()
        self._link.wait(event)
        for copy in copies:
            self._link.record_stream(copy)
        return {id(tensor): _dressed_as(tensor, copy) for tensor, copy in zip(self._tensors, copies, strict=True)}


class Uploader:
    """What a loader keeps from epoch to epoch. It starts nothing until it is given a batch."""

    def __init__(self) -> None:
        self._staging = Staging()
        self._thread: ThreadPoolExecutor | None = None
        self._filling: weakref.WeakSet[Upload] = weakref.WeakSet()
        # For each type with its own `to`: whether that, last time, moved most of what the object held.
        self._moves_most: dict[type, bool] = {}

    def start(self, link: GpuLink, batch: Any, ahead: bool) -> Callable[[], Any]:
        self._queue_filled()
        tensors, upload = self._worth_uploading(batch), None
        if tensors:
            upload = Upload(link, self._staging, tensors)
            if ahead and sum(tensor.nbytes for tensor in tensors) > _LARGEST_STAGED_AT_ONCE:
                self._thread = self._thread or ThreadPoolExecutor(1, "unstall-stage")
                upload.filling = self._thread.submit(upload.fill)
                self._filling.add(upload)
            else:
                upload.fill()
                upload.queue()
        return lambda: self._deliver(batch, link.device, {} if upload is None else upload.finish())

    def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            thread.shutdown()
        self._staging.clear()

    def _queue_filled(self) -> None:
        """Where several batches are started ahead, a large one gets its copy queued a whole step early."""
        for upload in [upload for upload in self._filling if upload.is_ready_to_queue()]:
            self._filling.discard(upload)
            try:
                upload.queue()
            except RuntimeError:  # it is tried again at its turn, which is where an error belongs
                return

    def _worth_uploading(self, batch: Any) -> list[torch.Tensor]:
        tensors: list[torch.Tensor] = []
        objects: list[Any] = []
        map_tensors(batch, noting(tensors), noting(objects))
        for value in objects:
            if self._moves_most.get(type(value)):
                tensors += tensors_in(value)
        return list({id(tensor): tensor for tensor in tensors if _can_be_staged(tensor)}.values())

    def _deliver(self, batch: Any, device: torch.device, copies: dict[int, torch.Tensor]) -> Any:
        def move_tensor(tensor: torch.Tensor) -> torch.Tensor:
            copy = copies.pop(id(tensor), None)
            return tensor.to(device) if copy is None else copy

        def move_movable(value: Any) -> Any:
            held = tensors_in(value)
            with UseCopies(device, copies) as mode:
                moved = move_object(value, device)
            sent = [tensor for tensor in held if id(tensor) in mode.asked]
            self._moves_most[type(value)] = 2 * _staged_bytes(sent) >= _staged_bytes(held)
            return moved

        return map_tensors(batch, move_tensor, move_movable)


def _for_any_mode() -> torch.inference_mode:
    """What is made under ``inference_mode`` could not be written to, or trained on, after it."""
    return torch.inference_mode(False)


def _can_be_staged(tensor: torch.Tensor) -> bool:
    """Whether the tensor is no more than its elements in host memory. Others go by their own ``to``."""
    return (
        (type(tensor) is torch.Tensor or _is_simple_subclass(tensor))
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
        and tensor.numel() > 0
    )


def _is_simple_subclass(tensor: torch.Tensor) -> bool:
    inherits = all(getattr(type(tensor), name) is getattr(torch.Tensor, name) for name in ("to", "__torch_dispatch__"))
    return inherits and not tensors_in(vars(tensor))


def _bare(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)


def _staged_bytes(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors if _can_be_staged(tensor))


def _dressed_as(original: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
    """A subclass keeps its type and its attributes, such as the format of torchvision's bounding boxes."""
    if type(original) is torch.Tensor:
        return copy
    copy = copy.as_subclass(type(original))
    vars(copy).update(vars(original))
    return copy
