"""Sorts the objects that a dataset holds by how they can be checked for change, and spots handles and shared memory.

A *handle* is something that was opened, such as a file or a connection. Datasets often open one in each worker, on
first use, and that is no change to their data.
"""

import contextlib
import ctypes
import enum
import functools
import io
import logging
import mmap
import pathlib
import random
import sys
import threading
import types
import typing
import weakref
from collections.abc import Container, Hashable, Iterator
from typing import Any

import numpy as np
import torch

from unstall._inspect.children import COLLECTION_TYPES, child_values
from unstall._inspect.mappings import is_shared
from unstall._inspect.ownership import is_core_module, is_user_module
from unstall._rng.generators import GENERATORS
from unstall._util.package import package_of

PRIMITIVES = frozenset({type(None), bool, int, float, complex, str, bytes})

# Bits of a class's `__flags__`. A class that is written in Python has the first, and lacks the second.
_HEAP_TYPE_FLAG = 1 << 9
_IMMUTABLE_TYPE_FLAG = 1 << 8

_CONSTANT_PACKAGES = frozenset({"pyarrow", "typing"})
# These fill private caches as they are read, so their pickled state is the one to compare.
_PICKLED_PACKAGES = frozenset({"pandas", "PIL", "scipy"})
_HANDLE_PACKAGES = frozenset(
    {"h5py", "lmdb", "sqlite3", "socket", "ssl", "zarr", "botocore", "boto3", "requests", "urllib3", "fsspec", "decord"}
)


class NotInspected:
    """A base class for unstall's own state, which change detection takes as constant and does not enter.

    A dataset may refer to such state: its loader's iterator, packed bytes, cached samples.
    """


class Kind(enum.IntEnum):
    """How an object is checked for change. ``visits`` has a function for each kind."""

    CONSTANT = enum.auto()  # only its identity counts
    EXTENSIBLE = enum.auto()  # as CONSTANT, but its attributes count too if the class is the user's
    LIVE = enum.auto()  # shared between processes: workers see changes as they happen
    OPAQUE = enum.auto()  # it cannot be checked
    GENERATOR = enum.auto()  # of random numbers
    LOGGER = enum.auto()
    TEXT = enum.auto()  # its repr shows all of its state
    SEQUENCE = enum.auto()  # sets too
    MAPPING = enum.auto()
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    BUFFER = enum.auto()
    ARROW = enum.auto()  # a table, a column or an array of pyarrow
    TOKENIZER = enum.auto()  # a compiled one of Hugging Face's
    FUNCTION = enum.auto()
    WRAPPER = enum.auto()  # a method, a property and the like
    CLASS = enum.auto()
    MODULE = enum.auto()
    PICKLED = enum.auto()  # it has state outside its attributes, which it may reveal to pickle
    ATTRIBUTES = enum.auto()  # an ordinary object, whose attributes and slots are all of its state


_CONSTANT_TYPES = (
    NotInspected,
    logging.Handler,
    random.SystemRandom,
    torch.dtype,
    types.CodeType,
    type(threading.Lock()),
    type(threading.RLock()),
    type(...),
    type(NotImplemented),
)
_WRAPPER_TYPES = (
    types.MethodType,
    types.BuiltinFunctionType,
    types.MethodWrapperType,
    staticmethod,
    classmethod,
    property,
    weakref.ref,
    type(functools.lru_cache(len)),
)
# The first match wins, so the order matters: SystemRandom is a generator too, and BytesIO is a file too.
_KIND_BY_BASE: tuple[tuple[Any, Kind], ...] = (
    (_CONSTANT_TYPES, Kind.CONSTANT),
    (logging.Logger, Kind.LOGGER),
    (enum.Enum, Kind.EXTENSIBLE),
    (GENERATORS, Kind.GENERATOR),
    (torch.Tensor, Kind.TENSOR),
    (np.ndarray, Kind.ARRAY),
    ((pathlib.PurePath, range, torch.device, np.number, np.bool_, np.character), Kind.TEXT),
    (COLLECTION_TYPES, Kind.SEQUENCE),
    ((dict, types.MappingProxyType), Kind.MAPPING),
    ((bytearray, memoryview, mmap.mmap, ctypes.Array, ctypes.Structure, ctypes.c_int.__base__), Kind.BUFFER),
    (types.FunctionType, Kind.FUNCTION),
    (_WRAPPER_TYPES, Kind.WRAPPER),
    (type, Kind.CLASS),
    (types.ModuleType, Kind.MODULE),
    ((io.BytesIO, io.StringIO), Kind.PICKLED),
    (io.IOBase, Kind.EXTENSIBLE),
    (threading.local, Kind.ATTRIBUTES),
    (weakref.ProxyTypes, Kind.OPAQUE),
)


def kind_of(cls: type) -> Kind:
    """The kind of a class's instances."""
    if type(cls) is type or isinstance(cls, Hashable):
        return _cached_kind_of(cls)
    return _classify(cls)  # its metaclass has made it unhashable


def _classify(cls: type) -> Kind:
    for bases, kind in _KIND_BY_BASE:
        if issubclass(cls, bases):
            return kind
    if _is_from_multiprocessing(cls):
        return Kind.LIVE

    package = package_of(cls.__module__)
    if package == "pyarrow" and any(hasattr(cls, name) for name in ("itercolumns", "iterchunks", "buffers")):
        return Kind.ARROW
    if package == "tokenizers" and cls.__name__ == "Tokenizer":
        return Kind.TOKENIZER
    if package in _CONSTANT_PACKAGES and not issubclass(cls, Iterator):
        return Kind.CONSTANT
    if package in _PICKLED_PACKAGES and not _is_pandas_arrow_column(cls):
        return Kind.PICKLED

    if not any(map(_is_compiled, cls.__mro__)):
        return Kind.ATTRIBUTES
    is_descriptor = hasattr(cls, "__get__") and not issubclass(cls, functools.partial)
    if is_descriptor:
        return Kind.CONSTANT
    if issubclass(cls, Iterator):
        return Kind.OPAQUE
    return Kind.PICKLED


_cached_kind_of = functools.lru_cache(maxsize=1024)(_classify)


def _is_from_multiprocessing(cls: type) -> bool:
    """``multiprocessing.dummy`` does not count, since it uses threads."""
    modules = [str(base.__module__) for base in cls.__mro__]
    return any(package_of(name) in ("multiprocessing", "multiprocess") and "dummy" not in name for name in modules)


def _is_pandas_arrow_column(cls: type) -> bool:
    """The pickles of such a column cannot be compared, since pickling it makes a new Arrow array each time."""
    return any(base.__name__ == "ArrowExtensionArray" for base in cls.__mro__)


def _is_compiled(cls: Any) -> bool:
    """Whether a class is written in compiled code, so that its instances may have state that no attribute shows."""
    if cls is object or cls is typing.Generic:
        return False
    if isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType):
        return True
    return not cls.__flags__ & _HEAP_TYPE_FLAG or bool(cls.__flags__ & _IMMUTABLE_TYPE_FLAG)


def compiled_properties(cls: type) -> list[str]:
    """The names of the public properties that a library's class defines in compiled code."""
    if is_core_module(cls.__module__) or package_of(cls.__module__) in _PICKLED_PACKAGES:
        return []
    members = [item for base in cls.__mro__ for item in vars(base).items()]
    return [name for name, member in members if type(member) is types.GetSetDescriptorType and name[0] != "_"]


def is_undecoded_image(value: Any) -> bool:
    """Whether this is a Pillow image that has been opened, but whose pixels have not been read yet."""
    return package_of(type(value).__module__) == "PIL" and bool(getattr(value, "tile", None))


def is_known_handle(value: Any) -> bool:
    """Whether the value comes from a library of files, databases or connections."""
    cls = type(value)
    if package_of(cls.__module__) in _HANDLE_PACKAGES:
        return True
    # LMDB's compiled classes name no module.
    return cls.__module__ == "builtins" and getattr(sys.modules.get("lmdb"), cls.__name__, None) is cls


def is_opaque_handle(value: Any) -> bool:
    """Whether an object that cannot be inspected is the same for as long as it is the same object, as a file is.

    A cursor is not, since reading moves it.
    """
    return is_known_handle(value) and not issubclass(type(value), Iterator) and not hasattr(type(value), "iternext")


def rows_changed_through(handle: Any) -> int:
    """How many rows an SQLite connection has written. Its database may lie in memory, which a fork copies."""
    with contextlib.suppress(Exception):  # it is closed, or of another kind
        return int(handle.total_changes)
    return 0


def looks_like_handle(value: Any, older: Container[int], depth: int = 3) -> bool:
    """Whether a worker that made this value has only opened something, and holds no data that it could edit.

    A plain container, or an object of the user's, counts if it has new members and they all look like handles.
    `older` has the ids of the objects that are not new, and `depth` is how many such levels there may be.
    """
    cls = type(value)
    if issubclass(cls, np.ndarray):
        return sharing_of(value) is not None
    holds_data = issubclass(cls, io.BytesIO | io.StringIO | types.GeneratorType) or package_of(cls.__module__) == "PIL"
    if holds_data:  # although they can be closed
        return False
    if is_known_handle(value):
        return True
    if cls in (list, tuple, dict) or is_user_module(cls.__module__):
        new_members = [
            member for member in child_values(value) if type(member) not in PRIMITIVES and id(member) not in older
        ]
        if depth == 0 or not new_members:
            return False
        return all(looks_like_handle(member, older, depth - 1) for member in new_members)
    return any(callable(getattr(cls, name, None)) for name in ("close", "release", "__exit__"))


def sharing_of(value: Any) -> Kind | None:
    """How the memory behind an array, a tensor or a buffer is shared, judged by the object that owns it.

    LIVE is memory that other processes can write, CONSTANT is a read-only file, and None is private memory.
    """
    while value is not None:
        if isinstance(value, np.memmap) and value.mode is not None:
            return _sharing_of_memmap(value.mode)
        if isinstance(value, mmap.mmap):
            return _sharing_of_mmap(value)
        if isinstance(value, torch.Tensor):
            return Kind.LIVE if is_shared(value) else None
        if isinstance(value, np.ndarray):
            value = value.base
        elif isinstance(value, memoryview):
            value = value.obj
        elif is_shared_ctype(value):
            return Kind.LIVE
        else:
            break
    return None


def _sharing_of_memmap(mode: str) -> Kind | None:
    if mode == "r":
        return Kind.CONSTANT
    if mode == "c":  # copy on write
        return None
    return Kind.LIVE


def _sharing_of_mmap(mapping: mmap.mmap) -> Kind | None:
    """Only the repr of an ``mmap`` tells how it was opened."""
    if mapping.closed or "ACCESS_READ" in repr(mapping):
        return Kind.CONSTANT
    if "ACCESS_COPY" in repr(mapping):
        return None
    return Kind.LIVE


def is_shared_ctype(value: Any) -> bool:
    """Whether this is a ``RawValue`` or a ``RawArray`` of multiprocessing."""
    return kind_of(type(value)) is Kind.BUFFER and hasattr(value, "_wrapper")
