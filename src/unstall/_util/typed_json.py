"""Nested data as JSON, with its types. Unlike unpickling, reading it runs no code from the file."""

import base64
import contextlib
import json
import struct
from collections import OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
_WORDS_AT_LEAST = 64  # a longer tuple of 32-bit numbers, such as the state of `random`, is stored as bytes


def write(value: Any) -> str:
    """Raises TypeError for anything but built-in data, arrays and tensors."""
    return json.dumps(_tag(value), separators=(",", ":"))


def read(text: str) -> Any:
    return _untag(json.loads(text))


def _ascii(data: Any) -> str:
    return base64.b64encode(data).decode()


def _tag(value: Any) -> Any:
    """All but scalars become lists that begin with the name of their type."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is tuple and len(value) > _WORDS_AT_LEAST and set(map(type, value)) == {int}:
        with contextlib.suppress(struct.error):
            return ["words", _ascii(struct.pack(f"<{len(value)}I", *value))]
    if kind is deque:
        return ["deque", value.maxlen, *map(_tag, value)]
    for name, base in _SEQUENCES.items():
        if isinstance(value, base):
            return [name, *map(_tag, value)]
    if isinstance(value, Mapping):
        return ["ordered" if kind is OrderedDict else "dict", *(_tag(part) for item in value.items() for part in item)]
    if kind is bytes:
        return ["bytes", _ascii(value)]
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return ["tensor", str(value.dtype).removeprefix("torch."), list(value.shape), _ascii(data)]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMSU":
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return ["array", value.dtype.str, shape, _ascii(value.tobytes())]
    raise TypeError(f"it holds a {kind.__qualname__}, and only built-in data, arrays and tensors can be saved")


def _untag(value: Any) -> Any:
    if type(value) is not list:
        return value
    name, *parts = value
    if name == "deque":
        return deque(map(_untag, parts[1:]), parts[0])
    if name in _SEQUENCES:
        return _SEQUENCES[name](map(_untag, parts))
    if name in ("dict", "ordered"):
        items = zip(map(_untag, parts[::2]), map(_untag, parts[1::2]), strict=True)
        return dict(items) if name == "dict" else OrderedDict(items)
    data = bytearray(base64.b64decode(parts[-1]))
    if name == "bytes":
        return bytes(data)
    if name == "words":
        return struct.unpack(f"<{len(data) // 4}I", data)
    if name == "tensor":
        dtype = getattr(torch, parts[0])
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
        return flat.view(parts[1]).clone()
    found = np.frombuffer(data, parts[0])
    return found[0] if parts[1] is None else found.reshape(parts[1])
