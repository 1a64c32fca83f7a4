"""How tensors, arrays, buffers and Arrow data enter the digest: by their bytes, unless workers share those."""

from typing import Any

import numpy as np
import torch

from unstall import _torch
from unstall._inspect import kinds
from unstall._inspect.kinds import Kind
from unstall._inspect.visits.containers import SAMPLED_ITEMS, is_left_unread, visit_sequence
from unstall._inspect.visits.objects import visit_attributes
from unstall._inspect.walk import PER_ENTRY, PER_OBJECT, Walk
from unstall._transport.memory import view_of

# An array with gaps has to be copied before it is hashed, so it is charged so many times its size.
_COPY_PRICE_FACTOR = 10
# Up to so many elements stand for an array whose bytes are not read.
_SAMPLED_ELEMENTS = 256


def visit_tensor(walk: Walk, tensor: torch.Tensor) -> None:
    """Add a tensor's form and bytes. Only a dense tensor on the CPU can be checked."""
    if type(tensor) is not torch.Tensor or tensor.__dict__:
        visit_attributes(walk, tensor)
    with _torch.ignoring_tensor_subclasses():
        _add_form_and_bytes(walk, tensor)


def _add_form_and_bytes(walk: Walk, tensor: torch.Tensor) -> None:
    walk.tokens.append(f"{tensor.dtype}{tuple(tensor.shape)}{tensor.requires_grad}")
    if not _has_readable_bytes(tensor):
        walk.tokens += [id(tensor), _torch.tensor_version(tensor)]
        walk.add_opaque(tensor)
        return
    walk.tokens += [tensor.stride(), tensor.is_conj(), tensor.is_neg()]
    if walk.is_live_tensor(tensor):
        walk.tokens.append(tensor.data_ptr())
        walk.add_live(tensor)
        return
    if not walk.fingerprint.has_shared_memory:
        walk.fingerprint.has_shared_memory = walk.shared_mappings.hold(tensor)
    if tensor.requires_grad and tensor.is_leaf:
        walk.add(tensor.grad)
    size = tensor.nbytes
    if size and not tensor.is_contiguous():
        size = _span_of(tensor)
    if walk.charge_for_hashing(size):
        walk.hasher.update(view_of(tensor.data_ptr(), size))
    else:
        walk.tokens += [walk.identity_of_tensor(tensor), _torch.tensor_version(tensor)]


def _has_readable_bytes(tensor: torch.Tensor) -> bool:
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_quantized:
        return False
    return tensor.data_ptr() != 0 or tensor.numel() == 0


def _span_of(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to its last, with the gaps between them."""
    last_offset = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.itemsize * (last_offset + 1)


def visit_array(walk: Walk, array: Any) -> None:
    """Add a NumPy array's form, and its bytes or the Python objects that it holds."""
    if type(array) is not np.ndarray and type(array) is not np.memmap:
        visit_attributes(walk, array)
    walk.tokens += [array.dtype.str, array.dtype.names, array.shape, array.strides]
    if _add_if_shared(walk, array):
        return
    if not walk.fingerprint.has_shared_memory:
        walk.fingerprint.has_shared_memory = walk.shared_mappings.hold(array)
    array = np.asarray(array)
    if array.dtype.hasobject:
        if is_left_unread(walk, array):
            return
        if array.size * PER_ENTRY > walk.budget_left:
            walk.note_too_large()
            array = array.flat[:SAMPLED_ITEMS]
        visit_sequence(walk, array.ravel().tolist())
        return

    is_contiguous = array.flags.forc
    charged_bytes = array.nbytes
    if not is_contiguous:
        charged_bytes *= _COPY_PRICE_FACTOR
    if walk.charge_for_hashing(charged_bytes):
        if not is_contiguous:
            array = array.copy()
        walk.hasher.update(view_of(array.ctypes.data, array.nbytes))
    else:
        step = array.size // _SAMPLED_ELEMENTS + 1
        walk.tokens += [array.ctypes.data, array.flat[::step].tobytes()]


def visit_buffer(walk: Walk, buffer: Any) -> None:
    """Add the bytes of a ``bytearray``, an ``mmap``, a ctypes value or the like."""
    if _add_if_shared(walk, buffer):
        return
    with memoryview(buffer) as view:
        if walk.charge_for_hashing(view.nbytes):
            walk.hasher.update(view if view.c_contiguous else view.tobytes())


def _add_if_shared(walk: Walk, value: Any) -> bool:
    """Add a value in shared memory by its identity. Returns True if workers see the same bytes, which need no check."""
    sharing = kinds.sharing_of(value)
    if sharing is None:
        return False
    if sharing is Kind.CONSTANT:
        walk.add_by_identity(value)
        return True
    walk.add_live(value)
    return walk.forks or kinds.is_shared_ctype(value)  # spawned workers get a copy of anything else


def visit_arrow(walk: Walk, value: Any) -> None:
    """Add an Arrow table, column or array by its identity, and by those of its buffers that can be written.

    Arrow never edits its data. But the data may be a view of a NumPy array, which the user can edit.
    """
    walk.add_by_identity(value)
    for column in _parts_or_whole(value, "itercolumns"):
        for chunk in _parts_or_whole(column, "iterchunks"):
            walk.budget_left -= PER_OBJECT
            buffers = [buffer for buffer in chunk.buffers() if buffer is not None and buffer.is_mutable]
            if not buffers:  # a mapped file, which may have very many chunks
                break
            if not _hash_arrow_buffers(walk, buffers):
                return


def _parts_or_whole(value: Any, method_name: str) -> Any:
    """What the method lists, or the value alone if it has no such method."""
    if hasattr(value, method_name):
        return getattr(value, method_name)()
    return [value]


def _hash_arrow_buffers(walk: Walk, buffers: list[Any]) -> bool:
    """Hash each buffer once in a walk, since slices share theirs. Returns False if the walk will hash no more."""
    for buffer in buffers:
        extent = (buffer.address, buffer.size)
        if extent in walk.read_arrow_buffers:
            continue
        walk.read_arrow_buffers.add(extent)
        if not walk.charge_for_hashing(buffer.size):
            return False
        walk.hasher.update(buffer)
    return True
