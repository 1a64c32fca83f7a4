"""Moves objects that have a ``to`` method of their own.

That method alone decides which tensors move: ``PackedSequence``, for one, keeps its sizes on the host.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from unstall._transport.device.nested import map_contents, unchanged

_IN_PLACE_OPERATORS = frozenset(
    {
        "__set__",
        "__setitem__",
        "__iadd__",
        "__isub__",
        "__imul__",
        "__idiv__",
        "__itruediv__",
        "__ifloordiv__",
        "__imod__",
        "__ipow__",
        "__iand__",
        "__ior__",
        "__ixor__",
        "__ilshift__",
        "__irshift__",
    }
)


def move_object(value: Any, device: torch.device) -> Any:
    """Call ``to(device)`` on a copy of the object, since ``to`` may work in place and the object be the dataset's."""
    clone = map_contents(value, unchanged)
    moved = clone.to(device)
    return clone if moved is None else moved


class UseUploadedCopies(TorchFunctionMode):
    """Answers the ``tensor.to(device)`` calls of one object's ``to`` with copies that are on the device already.

    `copies` is keyed by the ids of the originals. A copy is removed from it when it is used, since the caller may edit
    what it gets. Once ``to`` has written to any tensor on the host, the copies may be out of date and none is used.
    """

    def __init__(self, device: torch.device, copies: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self.requested_ids: set[int] = set()  # of the tensors for which a copy was used, or could have been
        self._device = device
        self._copies = copies
        self._copies_are_stale = False

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._copies_are_stale:
            return func(*args, **kwargs)
        if func is not torch.Tensor.to:
            self._copies_are_stale = _writes_on_host(getattr(func, "__name__", ""), args, kwargs)
        elif any(map(self._is_our_device, (*args, *kwargs.values()))):
            original = args[0]
            self.requested_ids.add(id(original))
            args = (self._copies.pop(id(original), original), *args[1:])
        return func(*args, **kwargs)

    def _is_our_device(self, argument: Any) -> bool:
        return isinstance(argument, torch.device) and argument == self._device


def _writes_on_host(function_name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call of a torch function may change a tensor on the host."""
    is_in_place_method = function_name.endswith("_") and not function_name.endswith("__")
    is_in_place = is_in_place_method or function_name in _IN_PLACE_OPERATORS or bool(kwargs.get("inplace"))
    target = kwargs.get("out")
    if is_in_place and args:
        target = args[0]
    return target is not None and getattr(target, "is_cpu", True)
