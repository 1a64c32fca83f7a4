"""Sorts the objects that a dataset holds by how they can be checked for change."""

import collections
import ctypes
import enum
import functools
import io
import logging
import mmap
import pathlib
import random
import threading
import types
import typing
import weakref
from collections.abc import Container, Hashable, Iterator
from typing import Any

import numpy as np
import torch

from unstall._inspect.code import is_foundation, is_own
from unstall._inspect.mappings import is_shared
from unstall._rng.generators import GENERATORS
from unstall._util.package import package_of

PRIMITIVES = frozenset({type(None), bool, int, float, complex, str, bytes})

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_CONSTANT = (
    logging.Handler,
    random.SystemRandom,
    torch.dtype,
    types.CodeType,
    type(threading.Lock()),
    type(threading.RLock()),
    type(...),
    type(NotImplemented),
)
_CONSTANT_PACKAGES = frozenset({"pyarrow", "typing"})
# These fill private caches as they are read, so their pickled state is the one to compare.
# pandas' Arrow columns are the exception: pickling them makes a new Arrow array each time.
_PICKLED_PACKAGES = frozenset({"pandas", "PIL", "scipy"})
_HANDLE_PACKAGES = frozenset(
    {"h5py", "lmdb", "sqlite3", "socket", "ssl", "zarr", "botocore", "boto3", "requests", "urllib3", "fsspec", "decord"}
)


class NotInspected:
    """Mixed in to unstall's own state, which a dataset may refer to: the engine, packed bytes, cached samples."""


class Kind(enum.IntEnum):
    CONSTANT = enum.auto()  # only its identity counts
    EXTENSIBLE = enum.auto()  # as CONSTANT, unless the class is the user's
    LIVE = enum.auto()  # shared between processes: workers see changes as they happen
    OPAQUE = enum.auto()
    GENERATOR = enum.auto()
    LOGGER = enum.auto()
    TEXT = enum.auto()  # its repr says it all
    SEQUENCE = enum.auto()
    MAPPING = enum.auto()
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    BUFFER = enum.auto()
    ARROW = enum.auto()
    FUNCTION = enum.auto()
    WRAPPER = enum.auto()  # a method, a property and the like
    CLASS = enum.auto()
    MODULE = enum.auto()
    PICKLED = enum.auto()  # has state outside its attributes, which it may reveal to pickle
    ATTRIBUTES = enum.auto()


_WRAPPERS = (
    types.MethodType,
    types.BuiltinFunctionType,
    types.MethodWrapperType,
    staticmethod,
    classmethod,
    property,
    weakref.ref,
    type(functools.lru_cache(len)),
)
_BY_BASE: tuple[tuple[Any, Kind], ...] = (
    ((NotInspected, *_CONSTANT), Kind.CONSTANT),
    (logging.Logger, Kind.LOGGER),
    (enum.Enum, Kind.EXTENSIBLE),
    (GENERATORS, Kind.GENERATOR),
    (torch.Tensor, Kind.TENSOR),
    (np.ndarray, Kind.ARRAY),
    ((pathlib.PurePath, range, torch.device, np.number, np.bool_, np.character), Kind.TEXT),
    ((list, tuple, set, frozenset, collections.deque), Kind.SEQUENCE),
    ((dict, types.MappingProxyType), Kind.MAPPING),
    ((bytearray, memoryview, mmap.mmap, ctypes.Array, ctypes.Structure, ctypes.c_int.__base__), Kind.BUFFER),
    (types.FunctionType, Kind.FUNCTION),
    (_WRAPPERS, Kind.WRAPPER),
    (type, Kind.CLASS),
    (types.ModuleType, Kind.MODULE),
    ((io.BytesIO, io.StringIO), Kind.PICKLED),
    (io.IOBase, Kind.EXTENSIBLE),
    (threading.local, Kind.ATTRIBUTES),
    (weakref.ProxyTypes, Kind.OPAQUE),
)


def kind_of(cls: type) -> Kind:
    return _kind_of(cls) if type(cls) is type or isinstance(cls, Hashable) else _kind_of.__wrapped__(cls)


@functools.lru_cache(maxsize=1024)
def _kind_of(cls: type) -> Kind:
    for bases, kind in _BY_BASE:
        if issubclass(cls, bases):
            return kind
    if is_multiprocessing(cls):
        return Kind.LIVE
    package = package_of(cls.__module__)
    if package == "pyarrow" and any(hasattr(cls, name) for name in ("itercolumns", "iterchunks", "buffers")):
        return Kind.ARROW
    if package in _CONSTANT_PACKAGES and not issubclass(cls, Iterator):
        return Kind.CONSTANT
    if package in _PICKLED_PACKAGES and not any(base.__name__ == "ArrowExtensionArray" for base in cls.__mro__):
        return Kind.PICKLED
    if not any(map(_is_native, cls.__mro__)):
        return Kind.ATTRIBUTES
    if hasattr(cls, "__get__") and not issubclass(cls, functools.partial):
        return Kind.CONSTANT
    return Kind.OPAQUE if issubclass(cls, Iterator) else Kind.PICKLED


def is_multiprocessing(cls: type) -> bool:
    modules = [str(base.__module__) for base in cls.__mro__]
    return any(package_of(name) in ("multiprocessing", "multiprocess") and "dummy" not in name for name in modules)


def _is_native(cls: Any) -> bool:
    if cls is object or cls is typing.Generic:
        return False
    compiled_new = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return compiled_new or not cls.__flags__ & _HEAP_TYPE or bool(cls.__flags__ & _IMMUTABLE_TYPE)


def compiled_properties(cls: type) -> list[str]:
    """The names of the public properties that a library's class defines in compiled code."""
    if is_foundation(cls.__module__) or package_of(cls.__module__) in _PICKLED_PACKAGES:
        return []
    members = [item for base in cls.__mro__ for item in vars(base).items()]
    return [name for name, member in members if type(member) is types.GetSetDescriptorType and name[0] != "_"]


def attributes_of(value: Any) -> Any:
    """Its ``__dict__``, or an empty one, without calling any of its code."""
    try:
        if issubclass(type(value), threading.local):  # this thread's, which is the one that a fork keeps
            return threading.local.__getattribute__(value, "__dict__")
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def is_known_handle(value: Any) -> bool:
    return package_of(type(value).__module__) in _HANDLE_PACKAGES


def is_undecoded_image(value: Any) -> bool:
    return package_of(type(value).__module__) == "PIL" and bool(getattr(value, "tile", None))


def looks_like_handle(value: Any, older: Container[int], depth: int = 3) -> bool:
    """Whether a worker that has made this has only opened something, and holds no data that it could edit."""
    cls = type(value)
    if issubclass(cls, np.ndarray):
        return sharing_of(value) is not None
    if issubclass(cls, io.BytesIO | io.StringIO | types.GeneratorType) or package_of(cls.__module__) == "PIL":
        return False
    if is_known_handle(value):
        return True
    if cls in (list, tuple, dict) or is_own(cls.__module__):
        members = value if cls in (list, tuple) else (value if cls is dict else getattr(value, "__dict__", {})).values()
        new = [member for member in members if type(member) not in PRIMITIVES and id(member) not in older]
        return bool(depth and new) and all(looks_like_handle(member, older, depth - 1) for member in new)
    return any(callable(getattr(cls, name, None)) for name in ("close", "release", "__exit__"))


def sharing_of(value: Any) -> Kind | None:
    """LIVE for memory that other processes can write, CONSTANT for a read-only file, None for private memory."""
    while value is not None:
        if isinstance(value, np.memmap) and value.mode is not None:
            return {"r": Kind.CONSTANT, "c": None}.get(value.mode, Kind.LIVE)
        if isinstance(value, mmap.mmap):
            if value.closed or "ACCESS_READ" in repr(value):
                return Kind.CONSTANT
            return None if "ACCESS_COPY" in repr(value) else Kind.LIVE
        if isinstance(value, torch.Tensor):
            return Kind.LIVE if is_shared(value) else None
        if isinstance(value, np.ndarray):
            value = value.base
        elif isinstance(value, memoryview):
            value = value.obj
        else:
            return Kind.LIVE if is_shared_ctype(value) else None
    return None


def is_shared_ctype(value: Any) -> bool:
    """True for a ``RawValue`` or a ``RawArray``."""
    return kind_of(type(value)) is Kind.BUFFER and hasattr(value, "_wrapper")
