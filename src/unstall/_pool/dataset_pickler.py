"""How each kind of object in a dataset is pickled for workers on the same machine."""

import pickle
import socket
import types
from typing import Any

import cloudpickle
import numpy as np
import torch

from unstall import _torch
from unstall._inspect import kinds, main_script
from unstall._pool.gpu_memory import share_of
from unstall._transport.files import HoldsFiles, SharedFile
from unstall._transport.memory import PAGE, view_of

PROTOCOL = 5  # the first that lets buffers travel outside the pickle
_inherited: list[Any] = []  # in a worker, the objects that the pickle refers to by their position


class DatasetPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles as cloudpickle does, but keeps tensors' memory out of the pickle, and shares what must not be copied.

    Each serves one pickling, and records what a worker needs beside the pickle.

    Attributes:
        modules: The modules that the pickle takes names from. It is a dict for the sake of their order.
        local_classes: The classes that were pickled by value.
        inherited: The objects that were left out, and that a worker must be given as its process starts.
    """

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
            return super().reducer_override(value)
        reduced = self.reduce_shared(value)
        if reduced is not NotImplemented:
            return reduced
        if kind is torch.TypedStorage and _torch.is_on_cpu(value):
            return _torch.reduce_typed_storage(value)
        if kind is torch.UntypedStorage and value.device.type == "cpu":
            buffer = pickle.PickleBuffer(view_of(value.data_ptr(), value.nbytes()))
            return _rebuild_storage, (buffer,)
        return super().reducer_override(value)

    def reduce_shared(self, value: Any) -> Any:
        """Reduce something that the main process shares with its workers. Returns ``NotImplemented`` for all else."""
        kind = type(value)
        if issubclass(kind, HoldsFiles):
            return value.reduce_for_child()
        if issubclass(kind, torch.Tensor) and value.is_cuda:
            return NotImplemented  # pickled as usual, down to its storage
        if kind is torch.TypedStorage and _torch.is_on_cuda(value):
            return _torch.reduce_typed_storage(value)
        if kind is torch.UntypedStorage and value.is_cuda:
            share = share_of(value)
            self.inherited.append(share)
            return share.reduce_storage()
        if must_be_inherited(value):
            return self.reduce_inherited(value)
        return NotImplemented

    def reduce_inherited(self, value: Any) -> Any:
        """Leave a value out of the pickle, which holds only its position in `inherited`."""
        self.inherited.append(value)
        return _look_up_inherited, (len(self.inherited) - 1,)

    def is_importable(self, definition: Any) -> bool:
        """Whether a worker can find a class or function of the main script by its name."""
        return main_script.is_defined_on_import(definition)

    def _reduce_definition(self, definition: Any) -> Any:
        """Reduce a class or function. ``NotImplemented`` has it pickled by name."""
        if definition.__module__ == "__main__" and self.is_importable(definition):
            return NotImplemented  # as torch's workers get it
        reduced = super().reducer_override(definition)
        if reduced is NotImplemented:
            self.modules[definition.__module__] = None
        elif isinstance(definition, type):
            self.local_classes.append(definition)
        return reduced


def must_be_inherited(value: Any) -> bool:
    """Whether workers must share this with the main process, so that a pickled copy would not do."""
    kind = type(value)
    if kind is SharedFile:
        return True
    if issubclass(kind, torch.Tensor):
        if value.is_cuda:
            return True
        return bool(value.is_cpu and value.layout is torch.strided and value.is_shared())
    return kinds.kind_of(kind) is kinds.Kind.LIVE or kinds.is_shared_ctype(value) or kind is socket.socket


def provide_inherited(inherited: list[Any]) -> None:
    """In a worker, before it unpickles: supply the objects that the pickler listed in its `inherited`."""
    _inherited[:] = inherited


def _look_up_inherited(position: int) -> Any:
    return _inherited[position]


def _rebuild_storage(buffer: Any) -> torch.UntypedStorage:
    """A storage on the buffer's own memory, or on a copy if the buffer was small enough to travel in the pickle."""
    tensor = torch.from_numpy(np.frombuffer(buffer, np.uint8))
    if len(tensor) < PAGE:
        tensor = tensor.clone()
    return tensor.untyped_storage()
