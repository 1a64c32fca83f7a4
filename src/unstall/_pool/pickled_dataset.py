"""The dataset, pickled once into a file that every worker maps, for workers that cannot inherit it."""

import ast
import functools
import mmap
import pickle
import socket
import struct
import sys
import types
from pathlib import Path
from typing import IO, Any

import cloudpickle
import numpy as np
import torch

from unstall import _torch
from unstall._inspect import kinds
from unstall._inspect.unpicklable import path_to_unpicklable
from unstall._pool.gpu_memory import loan_of
from unstall._transport.encoding import ALIGNMENT
from unstall._transport.files import HoldsFiles, SharedFile
from unstall._transport.memory import PAGE, round_up, view_of
from unstall._transport.messages import UserObjects
from unstall._transport.pickling import register_classes

_FOOTER = struct.Struct("Q")
_inherited: list[Any] = []


class PickledDataset:
    def __init__(
        self,
        user_objects: UserObjects,
        file: IO[bytes],
        kind: "type[DatasetPickler] | None" = None,
        extras: dict[str, Any] | None = None,
    ) -> None:
        """Write the objects and any named `extras` to an empty file: large buffers, then the pickle, then an index."""
        kind, extras = kind or DatasetPickler, extras or {}
        spans: list[tuple[int, int]] = []

        def write_buffer(buffer: pickle.PickleBuffer) -> bool:
            with buffer.raw() as data:
                if data.nbytes < PAGE:
                    return True
                spans.append((file.seek(round_up(file.tell(), ALIGNMENT)), data.nbytes))
                file.write(data)
            return False

        stream = _Chunks()
        pickler = self.pickler = kind(stream, 5, write_buffer)
        try:
            pickler.dump((user_objects, extras))
        except Exception as error:
            part = path_to_unpicklable({**user_objects._asdict(), **extras}, functools.partial(_try_pickling, kind))
            raise TypeError(kind.REFUSAL.format(part=part or "one of them", error=error)) from error
        classes = [(id(kind), kind) for kind in pickler.local_classes]
        pickler.dump(classes)
        register_classes(classes)
        start = file.tell()
        file.writelines(stream.chunks)
        index = file.tell()
        pickle.dump((start, spans), file)
        file.write(_FOOTER.pack(index))
        file.flush()
        self.modules = list(pickler.modules)
        # What only multiprocessing can pass on, as a process starts. Its owner keeps it while there are workers.
        self.inherited = pickler.inherited


def unload(descriptor: int, inherited: list[Any]) -> UserObjects:
    return unload_with_extras(descriptor, inherited)[0]


def unload_with_extras(descriptor: int, inherited: list[Any]) -> tuple[UserObjects, dict[str, Any]]:
    """Arrays and tensors stay in the file's pages, which the workers share until one writes to them."""
    _inherited[:] = inherited
    file = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    view = memoryview(file)
    (index,) = _FOOTER.unpack(view[-_FOOTER.size :])
    start, spans = pickle.loads(view[index:])
    file.seek(start)
    unpickler = pickle.Unpickler(file, buffers=[view[offset : offset + size] for offset, size in spans])
    user_objects, extras = unpickler.load()
    register_classes(unpickler.load())
    return user_objects, extras


class _Chunks:
    def __init__(self) -> None:
        self.chunks: list[bytes] = []

    def write(self, data: Any) -> None:
        self.chunks.append(data if type(data) is bytes else bytes(data))


def _try_pickling(kind: "type[DatasetPickler]", value: Any) -> None:
    kind(_Chunks(), 5, lambda _: False).dump(value)


def _take_inherited(number: int) -> Any:
    return _inherited[number]


def _storage(buffer: Any) -> torch.UntypedStorage:
    tensor = torch.from_numpy(np.frombuffer(buffer, np.uint8))
    return (tensor if len(tensor) >= PAGE else tensor.clone()).untyped_storage()


class DatasetPickler(cloudpickle.Pickler):  # type: ignore[misc]
    REFUSAL = (
        "Workers that are not forked need a pickled copy of the dataset, collate_fn and worker_init_fn, "
        "but {part} cannot be pickled: {error}. Open such things lazily, in __getitem__ or worker_init_fn."
    )

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.modules: dict[str, None] = {}
        self.local_classes: list[type] = []
        self.inherited: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, type | types.FunctionType):
            return self._reduce_definition(value)
        if kind is types.ModuleType:
            self.modules[value.__name__] = None
        elif (reduced := self.reduce_shared(value)) is not NotImplemented:
            return reduced
        elif kind is torch.TypedStorage and _torch.is_on_cpu(value):
            return _torch.reduce_typed_storage(value)
        elif kind is torch.UntypedStorage and value.device.type == "cpu":
            return _storage, (pickle.PickleBuffer(view_of(value.data_ptr(), value.nbytes())),)
        return super().reducer_override(value)

    def reduce_shared(self, value: Any) -> Any:
        """How to pass on what the trainer shares with its workers. ``NotImplemented`` for all else."""
        if issubclass(type(value), HoldsFiles):
            return value.reduce_for_child()
        if issubclass(type(value), torch.Tensor) and value.is_cuda:
            return NotImplemented  # pickled as usual, down to its storage
        if type(value) is torch.TypedStorage and _torch.is_on_cuda(value):
            return _torch.reduce_typed_storage(value)
        if type(value) is torch.UntypedStorage and value.is_cuda:
            loan = loan_of(value)
            self.inherited.append(loan)
            return loan.reduce_storage()
        return self.inherit(value) if must_be_inherited(value) else NotImplemented

    def inherit(self, value: Any) -> Any:
        self.inherited.append(value)
        return _take_inherited, (len(self.inherited) - 1,)

    def is_importable(self, definition: Any) -> bool:
        """For a class or function of the main script."""
        return _workers_can_find(definition)

    def _reduce_definition(self, value: Any) -> Any:
        if value.__module__ == "__main__" and self.is_importable(value):
            return NotImplemented  # by name, as torch's workers get it
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            self.modules[value.__module__] = None
        elif isinstance(value, type):
            self.local_classes.append(value)
        return reduced


def must_be_inherited(value: Any) -> bool:
    """Whether workers must share this with the trainer, so that a pickled copy would not do."""
    if type(value) is SharedFile:
        return True
    if issubclass(type(value), torch.Tensor):
        return bool(value.is_cuda or (value.is_cpu and value.layout is torch.strided and value.is_shared()))
    return kinds.kind_of(type(value)) is kinds.Kind.LIVE or kinds.is_shared_ctype(value) or type(value) is socket.socket


def _workers_can_find(definition: Any) -> bool:
    """Whether importing the main script again defines this. Not so in a notebook, or under the ``__main__`` guard."""
    main = found = sys.modules["__main__"]
    if getattr(getattr(main, "__spec__", None), "name", "").rpartition(".")[2] == "__main__":
        return False
    path = definition.__qualname__.split(".")
    for name in path:
        found = getattr(found, name, None)  # type: ignore[assignment]
    return found is definition and path[0] in _unguarded_names(getattr(main, "__file__", None))


@functools.cache
def _unguarded_names(file: str | None) -> frozenset[str]:
    try:
        pending: list[ast.AST] = list(ast.parse(Path(file or "").read_bytes()).body)
    except (OSError, SyntaxError, ValueError):
        return frozenset()
    names, guarded = set(), set()
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.If) and "__name__" in ast.unparse(node.test):
            guarded |= {child.name for child in node.body if isinstance(child, ast.FunctionDef | ast.ClassDef)}
        else:
            pending += ast.iter_child_nodes(node)
    return frozenset(names - guarded)
