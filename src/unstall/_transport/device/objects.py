"""Objects with a ``to`` of their own. That alone decides what moves: ``PackedSequence`` keeps its sizes on the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from unstall._transport.device.nested import map_contents, same

_WRITING_OPERATORS = frozenset(
    f"__{name}__"
    for name in (
        *("set", "setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow"),
        *("iand", "ior", "ixor", "ilshift", "irshift"),
    )
)


def move_object(value: Any, device: torch.device) -> Any:
    """Many a ``to`` works in place, and the object may be the dataset's own: so it is called on a copy."""
    clone = map_contents(value, same)
    moved = clone.to(device)
    return clone if moved is None else moved


class UseCopies(TorchFunctionMode):
    """While a ``to`` runs, answers its ``tensor.to(device)`` calls from copies that are on the device already.

    `copies` go by the id of their originals. Each serves once, since the caller may edit what it gets.
    """

    def __init__(self, device: torch.device, copies: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self.asked: set[int] = set()
        self._device, self._copies = device, copies
        self._stale = False

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.Tensor.to:
            self._stale = self._stale or _writes_on_host(getattr(func, "__name__", ""), args, kwargs)
        elif not self._stale and any(map(self._is_target, (*args, *kwargs.values()))):
            self.asked.add(id(args[0]))
            args = (self._copies.pop(id(args[0]), args[0]), *args[1:])
        return func(*args, **kwargs)

    def _is_target(self, argument: Any) -> bool:
        return isinstance(argument, torch.device) and argument == self._device


def _writes_on_host(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
    target = args[0] if in_place and args else kwargs.get("out")
    return target is not None and getattr(target, "is_cpu", True)
