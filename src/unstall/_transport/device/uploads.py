"""Copies batches to a GPU on a side stream, while the step before runs.

start:     claim a pinned buffer -> fill it -> queue the copies on the side stream -> record an event
delivery:  the consumer's stream waits for the event; each tensor is recorded on that stream
later:     the buffer is claimed again only once the host has seen the event complete

To *stage* a tensor is to copy it into the pinned buffer.
"""

import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from unstall._transport.device import openmp
from unstall._transport.device.cuda import Event, GpuLink
from unstall._transport.device.nested import collect_into, map_tensors, tensors_in
from unstall._transport.device.objects import UseUploadedCopies, move_object
from unstall._transport.device.staging import StagingPool

# Up to this size, filling the buffer takes the consumer well under a millisecond, and the copy can be queued at once.
# A larger batch is staged by a thread during the step, and its copy is queued in the following ``next()``.
_MAX_BYTES_STAGED_AT_ONCE = 4 << 20


class Upload:
    """The tensors of one batch on their way to the GPU: `fill`, then `queue`, then `finish`.

    The function that `Uploader.start` returns owns it. It may be dropped at any stage.
    """

    def __init__(self, link: GpuLink, staging: StagingPool, tensors: list[torch.Tensor]) -> None:
        self._link = link
        self._tensors = tensors
        with _outside_inference_mode():
            self._buffer, self._staged = staging.claim(link, list(map(_as_base_tensor, tensors)), claimant=self)
        self.filling: Future[None] | None = None  # set if a thread runs `fill`
        self._queued: tuple[list[torch.Tensor], Event] | None = None  # what `queue` returned

    def fill(self) -> None:
        """Copy the tensors into the pinned buffer. This stage alone makes no call to CUDA, so any thread may run it."""
        with openmp.one_thread():
            for staged, tensor in zip(self._staged, self._tensors, strict=True):
                staged.copy_(_as_base_tensor(tensor))

    def is_ready_to_queue(self) -> bool:
        """Whether the thread has filled the buffer, and the copies have yet to be queued."""
        return self._queued is None and self.filling is not None and self.filling.done()

    def queue(self) -> tuple[list[torch.Tensor], Event]:
        """Queue the copies, unless that has been done. Returns the tensors on the GPU, and the event that ends them."""
        if self._queued is not None:
            return self._queued
        if self.filling is not None:
            self.filling.result()
        try:
            with _outside_inference_mode():
                copies = self._link.upload(self._staged)
        except BaseException:  # out of memory, say: some copies are queued, and the buffer is still needed
            self._buffer.event = self._link.record_event()
            raise
        event = self._link.record_event()
        self._queued = (copies, event)
        self._buffer.release_after(event)
        return self._queued

    def finish(self) -> dict[int, torch.Tensor]:
        """Make the copies safe to use on the consumer's current stream. Returns them by the ids of their originals."""
        copies, event = self.queue()
        self._link.wait(event)
        for copy in copies:
            self._link.record_stream(copy)
        return {id(tensor): _restore_subclass(copy, tensor) for tensor, copy in zip(self._tensors, copies, strict=True)}


class Uploader:
    """Starts the upload of each batch, with the pinned buffers and the thread that last from epoch to epoch.

    A loader's `Transfers` owns it. It starts nothing until it is given a batch, and can be used again after `close`.
    """

    def __init__(self) -> None:
        self._staging = StagingPool()
        self._thread: ThreadPoolExecutor | None = None
        self._filling: weakref.WeakSet[Upload] = weakref.WeakSet()  # the uploads that were given to the thread
        # For each type with its own `to`: whether that, last time, moved at least half of the bytes in the object.
        self._moves_most_bytes: dict[type, bool] = {}

    def start(self, link: GpuLink, batch: Any, ahead: bool) -> Callable[[], Any]:
        """Begin to upload a batch. Returns a function that gives the batch on the GPU.

        `ahead` says that the batch is not yet due, so that there is time for the thread to stage a large one.
        """
        self._queue_filled()
        tensors = self._tensors_to_upload(batch)
        if not tensors:
            return lambda: self._deliver(batch, link.device, {})
        upload = Upload(link, self._staging, tensors)
        if ahead and sum(tensor.nbytes for tensor in tensors) > _MAX_BYTES_STAGED_AT_ONCE:
            if self._thread is None:
                self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="unstall-stage")
            upload.filling = self._thread.submit(upload.fill)
            self._filling.add(upload)
        else:
            upload.fill()
            upload.queue()
        return lambda: self._deliver(batch, link.device, upload.finish())

    def close(self) -> None:
        """Wait for the thread to end, and free the pinned buffers."""
        thread = self._thread
        self._thread = None
        if thread is not None:
            thread.shutdown()
        self._staging.clear()

    def _queue_filled(self) -> None:
        """Queue the copies of what the thread has staged. With several batches started ahead, that is a step early."""
        ready = [upload for upload in self._filling if upload.is_ready_to_queue()]
        for upload in ready:
            self._filling.discard(upload)
            try:
                upload.queue()
            except RuntimeError:  # it is tried again at its turn, which is where an error belongs
                return

    def _tensors_to_upload(self, batch: Any) -> list[torch.Tensor]:
        """The tensors that are to go by the side stream, each once.

        Those inside an object with its own ``to`` are included once that method has been seen to move most of them.
        """
        tensors: list[torch.Tensor] = []
        movables: list[Any] = []
        map_tensors(batch, on_tensor=collect_into(tensors), on_movable=collect_into(movables))
        for movable in movables:
            if self._moves_most_bytes.get(type(movable)):
                tensors += tensors_in(movable)
        by_id = {id(tensor): tensor for tensor in tensors if _can_be_staged(tensor)}
        return list(by_id.values())

    def _deliver(self, batch: Any, device: torch.device, copies: dict[int, torch.Tensor]) -> Any:
        """Rebuild the batch around the uploaded `copies`. A tensor that has none is moved by its own ``to``."""

        def move_tensor(tensor: torch.Tensor) -> torch.Tensor:
            copy = copies.pop(id(tensor), None)
            return tensor.to(device) if copy is None else copy

        def move_movable(movable: Any) -> Any:
            held = tensors_in(movable)
            with UseUploadedCopies(device, copies) as mode:
                moved = move_object(movable, device)
            requested = [tensor for tensor in held if id(tensor) in mode.requested_ids]
            self._moves_most_bytes[type(movable)] = 2 * _stageable_bytes(requested) >= _stageable_bytes(held)
            return moved

        return map_tensors(batch, on_tensor=move_tensor, on_movable=move_movable)


def _outside_inference_mode() -> torch.inference_mode:
    """Leave ``inference_mode`` for a block: tensors made under it could not be written to, or trained on, after it."""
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
    """Whether an instance of a subclass moves as any tensor does, and holds no other tensors."""
    for name in ("to", "__torch_dispatch__"):
        if getattr(type(tensor), name) is not getattr(torch.Tensor, name):
            return False
    return not tensors_in(vars(tensor))


def _stageable_bytes(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors if _can_be_staged(tensor))


def _as_base_tensor(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is torch.Tensor:
        return tensor
    return tensor.as_subclass(torch.Tensor)


def _restore_subclass(copy: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """Give the copy of a subclass its type and its attributes, such as the format of torchvision's bounding boxes."""
    if type(original) is torch.Tensor:
        return copy
    copy = copy.as_subclass(type(original))
    vars(copy).update(vars(original))
    return copy
