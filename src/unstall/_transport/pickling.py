"""Pickling that moves the bytes of tensors and arrays apart from the stream, and knows local classes."""

import contextlib
import copyreg
import ctypes
import io
import pickle
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch

from unstall._torch import is_on_cpu, reduce_typed_storage, sparse_parts
from unstall._transport.memory import view_of

CPU = torch.device("cpu")
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_QUANTIZED = {dtype for name, dtype in _DTYPES.items() if name.startswith("torch.q")}

# Classes that pickle cannot find by name, under a number that the trainer and its workers agree on.
_classes: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()
_numbers: "weakref.WeakKeyDictionary[type, int]" = weakref.WeakKeyDictionary()

# Where a tensor's bytes come from: an address or `bytes` to copy, or an array of bytes to adopt.
ByteSource = int | bytes | np.ndarray[Any, np.dtype[np.uint8]]


def register_classes(classes: Iterable[tuple[int, type]]) -> None:
    for number, kind in classes:
        with contextlib.suppress(TypeError):  # a metaclass made it unhashable
            _classes[number], _numbers[kind] = kind, number


def _registered_class(number: int) -> type:
    return _classes[number]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a dtype, a shape, strides and bytes say all there is to say of it."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.dtype not in _QUANTIZED
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_conj() or tensor.is_neg() or tensor.__dict__)
    )


def _is_view_of_more(tensor: torch.Tensor) -> bool:
    is_simple = tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_nested)
    return is_simple and tensor.untyped_storage().nbytes() > tensor.nbytes


def rebuild_tensor(
    source: ByteSource, dtype_name: str, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    dtype = _DTYPES[dtype_name]
    if isinstance(source, np.ndarray):
        storage = torch.from_numpy(source).untyped_storage()
        # share_memory_() swaps a storage's bytes, while NumPy views of it still read the old ones.
        vars(storage)["_unstall_source"] = source
        return torch.empty(0, dtype=dtype, device=CPU).set_(storage, 0, shape, strides)
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=CPU)
    ctypes.memmove(tensor.data_ptr(), source, tensor.nbytes)
    return tensor


def _array(source: ByteSource, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    if isinstance(source, np.ndarray):
        return np.ndarray(shape, dtype, source, order=order)
    array = np.empty(shape, dtype, order)
    ctypes.memmove(array.ctypes.data, source, array.nbytes)
    return array


def _sparse(layout: str, parts: tuple[torch.Tensor, ...], shape: tuple[int, ...], coalesced: bool) -> torch.Tensor:
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(parts[0], parts[1], shape, check_invariants=False, is_coalesced=coalesced)
    first, second, values = parts
    return torch.sparse_compressed_tensor(
        first, second, values, shape, layout=getattr(torch, layout), check_invariants=False
    )


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


# Looking a function up by name would be half the cost of pickling a small tensor, and of unpickling it.
for _code, _function in enumerate((rebuild_tensor, _array), int.from_bytes(b"uns0", "big")):
    copyreg.add_extension(__name__, _function.__name__, _code)


class Pickler(pickle.Pickler):
    """Puts the bytes in the stream itself. Subclasses put them elsewhere by overriding `place`."""

    def place(self, address: int, size: int) -> Any:
        """Take these bytes now, and return what the unpickler will pass on as their `ByteSource`."""
        return bytes(view_of(address, size))

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.Tensor and is_plain(value):
            if not value.is_contiguous():
                value = value.clone()  # leaves out gaps, and keeps an order such as channels-last
            source = self.place(value.data_ptr(), value.nbytes)
            return rebuild_tensor, (source, _DTYPE_NAMES[value.dtype], tuple(value.shape), value.stride())
        if kind is torch.Tensor and value.layout is not torch.strided and (parts := sparse_parts(value)):
            return _sparse, parts  # torch's own way keeps every sparse tensor alive until the next torch.load
        if issubclass(kind, torch.Tensor) and _is_view_of_more(value):  # or the whole storage would travel
            compact = value.clone()
            if type(compact) is kind:
                vars(compact).update(vars(value))
                return compact.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if kind is np.ndarray and value.dtype.kind in "biufcmMSUV" and not value.dtype.hasobject and value.itemsize:
            order: Any = "F" if value.flags.fnc else "C"
            value = np.asarray(value, order=order)
            dtype = value.dtype.str if value.dtype.isbuiltin == 1 else value.dtype
            return _array, (self.place(value.ctypes.data, value.nbytes), dtype, value.shape, order)
        if kind is torch.TypedStorage and is_on_cpu(value):  # beneath sparse tensors, subclasses and the like
            return reduce_typed_storage(value)
        if kind is torch.UntypedStorage and value.device == CPU:
            return _storage, (torch.empty(0, dtype=torch.uint8, device=CPU).set_(value),)
        if isinstance(value, type) and isinstance(value, Hashable) and value in _numbers:
            return _registered_class, (_numbers[value],)
        return NotImplemented


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class _Scales(Pickler):
    total = 0

    def place(self, address: int, size: int) -> None:
        self.total += size


def weigh(value: Any) -> int:
    """Roughly the bytes that a value holds, up to the first part that cannot be pickled."""
    file = io.BytesIO()
    scales = _Scales(file, pickle.HIGHEST_PROTOCOL)
    with contextlib.suppress(Exception):
        scales.dump(value)
    return scales.total + file.tell()
