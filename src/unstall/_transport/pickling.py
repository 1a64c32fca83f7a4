"""Pickling that can move the bytes of tensors and arrays apart from the pickle, and that knows local classes."""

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

from unstall._torch import ignoring_tensor_subclasses, is_on_cpu, reduce_typed_storage, sparse_parts
from unstall._transport.memory import view_of

CPU = torch.device("cpu")
_DTYPES_BY_NAME = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES_BY_NAME.items()}
_QUANTIZED_DTYPES = {dtype for name, dtype in _DTYPES_BY_NAME.items() if name.startswith("torch.q")}
# NumPy's codes for the kinds of dtype whose values lie in the array itself: numbers, times, strings and records.
_FIXED_SIZE_KINDS = "biufcmMSUV"

# Classes that pickle cannot find by name, under a number that the main process and its workers agree on.
_classes_by_number: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()
_numbers_by_class: "weakref.WeakKeyDictionary[type, int]" = weakref.WeakKeyDictionary()

# Where a tensor's bytes come from: an address or `bytes` to copy, or an array of bytes to use without copying.
ByteSource = int | bytes | np.ndarray[Any, np.dtype[np.uint8]]


def register_classes(classes: Iterable[tuple[int, type]]) -> None:
    """Let these classes be pickled by number, as those defined inside functions must be.

    Both ends must register the same pairs, unless one is forked from the other afterwards.
    """
    for number, kind in classes:
        with contextlib.suppress(TypeError):  # a metaclass made it unhashable
            _classes_by_number[number] = kind
            _numbers_by_class[kind] = number


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether this is an ordinary CPU tensor, which its dtype, shape, strides and bytes describe completely."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.dtype not in _QUANTIZED_DTYPES
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_conj() or tensor.is_neg() or tensor.__dict__)
    )


# A STORED FORMAT, from here to the copyreg codes. Users' pickles and cache files call these five functions, so each
# must keep its name, its signature and this module.


def rebuild_tensor(
    source: ByteSource, dtype_name: str, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    """Unpickle a plain tensor. It uses the memory of a `source` that is an array, and copies any other."""
    dtype = _DTYPES_BY_NAME[dtype_name]
    if isinstance(source, np.ndarray):
        storage = torch.from_numpy(source).untyped_storage()
        # share_memory_() swaps a storage's bytes, while NumPy views of it still read the old ones. So keep those alive.
        vars(storage)["_unstall_source"] = source
        return torch.empty(0, dtype=dtype, device=CPU).set_(storage, 0, shape, strides)
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=CPU)
    ctypes.memmove(tensor.data_ptr(), source, tensor.nbytes)
    return tensor


def _array(source: ByteSource, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    """Unpickle a NumPy array, treating `source` as `rebuild_tensor` does."""
    if isinstance(source, np.ndarray):
        return np.ndarray(shape, dtype, source, order=order)
    array = np.empty(shape, dtype, order)
    ctypes.memmove(array.ctypes.data, source, array.nbytes)
    return array


def _sparse(layout: str, parts: tuple[torch.Tensor, ...], shape: tuple[int, ...], coalesced: bool) -> torch.Tensor:
    """Unpickle a sparse tensor from what `sparse_parts` gave."""
    if layout == "sparse_coo":
        indices, values = parts
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False, is_coalesced=coalesced)
    compressed_indices, plain_indices, values = parts
    return torch.sparse_compressed_tensor(
        compressed_indices, plain_indices, values, shape, layout=getattr(torch, layout), check_invariants=False
    )


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    """Unpickle a storage, which travels as a tensor of its bytes."""
    return tensor.untyped_storage()


def _registered_class(number: int) -> type:
    """Unpickle a class that was given to `register_classes`."""
    return _classes_by_number[number]


# A pickle holds these codes in place of the names, so they too are a stored format. Looking a function up by name would
# be half the cost of pickling a small tensor, and of unpickling it.
copyreg.add_extension(__name__, "rebuild_tensor", 0x756E7330)  # "uns0" in ASCII
copyreg.add_extension(__name__, "_array", 0x756E7331)  # "uns1"


class Pickler(pickle.Pickler):
    """Pickles tensors and arrays as their raw bytes, and registered classes by their number.

    This class puts the bytes in the pickle itself. Subclasses put them elsewhere by overriding `place`.
    """

    def place(self, address: int, size: int) -> Any:
        """Take the bytes of one tensor or array, and return what the unpickler is to pass on as their `ByteSource`.

        The address is valid only during the call.
        """
        return bytes(view_of(address, size))

    def reducer_override(self, value: Any) -> Any:
        # This runs for every tensor of every batch, so the cases are written out here and not in methods.
        kind = type(value)
        if kind is torch.Tensor and is_plain(value):
            if not value.is_contiguous():
                value = value.clone()  # leaves out gaps, and keeps an order such as channels-last
            source = self.place(value.data_ptr(), value.nbytes)
            return rebuild_tensor, (source, _DTYPE_NAMES[value.dtype], tuple(value.shape), value.stride())

        if kind is torch.Tensor and value.layout is not torch.strided:
            parts = sparse_parts(value)
            if parts is not None:
                return _sparse, parts  # torch's own way keeps every sparse tensor alive until the next torch.load

        if issubclass(kind, torch.Tensor) and _is_view_of_larger_storage(value):
            compact = value.clone()  # or the whole storage would travel
            if type(compact) is kind:
                vars(compact).update(vars(value))
                return compact.__reduce_ex__(pickle.HIGHEST_PROTOCOL)

        if kind is np.ndarray:
            is_only_bytes = value.dtype.kind in _FIXED_SIZE_KINDS and not value.dtype.hasobject
            if is_only_bytes and value.itemsize:
                order: Any = "F" if value.flags.fnc else "C"
                value = np.asarray(value, order=order)
                dtype = value.dtype
                if dtype.isbuiltin == 1:  # a short string describes it completely
                    dtype = dtype.str
                return _array, (self.place(value.ctypes.data, value.nbytes), dtype, value.shape, order)

        # Storages lie beneath the tensors that torch pickles in its own way, such as subclasses.
        if kind is torch.TypedStorage and is_on_cpu(value):
            return reduce_typed_storage(value)
        if kind is torch.UntypedStorage and value.device == CPU:
            return _storage, (torch.empty(0, dtype=torch.uint8, device=CPU).set_(value),)

        if isinstance(value, type) and isinstance(value, Hashable) and value in _numbers_by_class:
            return _registered_class, (_numbers_by_class[value],)
        return NotImplemented


def _is_view_of_larger_storage(tensor: torch.Tensor) -> bool:
    with ignoring_tensor_subclasses():
        if tensor.layout is not torch.strided or tensor.requires_grad or tensor.is_nested:
            return False
        return tensor.untyped_storage().nbytes() > tensor.nbytes


def dumps(value: Any) -> bytes:
    """Like ``pickle.dumps``, with `Pickler`. ``pickle.loads`` reads the result."""
    file = io.BytesIO()
    Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class _CountingPickler(Pickler):
    """Adds up the bytes of tensors and arrays instead of copying them. Its pickle cannot be loaded."""

    placed_bytes = 0

    def place(self, address: int, size: int) -> None:
        self.placed_bytes += size


def estimate_bytes(value: Any) -> int:
    """Estimate the bytes that a value holds. The count stops at the first part that cannot be pickled."""
    file = io.BytesIO()
    pickler = _CountingPickler(file, pickle.HIGHEST_PROTOCOL)
    with contextlib.suppress(Exception):
        pickler.dump(value)
    return pickler.placed_bytes + file.tell()
