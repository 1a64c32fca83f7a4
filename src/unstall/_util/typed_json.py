"""Writes nested data as JSON, and reads it back with its types. Unlike unpickling, reading runs no code from the file.

A scalar is written as it is. Anything else becomes a list that begins with a tag for its type: ``(1, b"a")`` is
``["tuple",1,["bytes","YQ=="]]``. The text is a stored format: saved states hold it, and seeds depend on its hash.
"""

import base64
import contextlib
import dataclasses
import itertools
import json
import struct
from collections import OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from unstall._util import plain_objects

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict}
_SCALARS = {type(None), bool, int, float, str}
_MAX_UNPACKED_WORDS = 64  # a longer tuple of 32-bit numbers, such as the state of `random`, is stored as bytes
_WORD_BYTES = 4
_SCALAR_BYTES = 8
_MAX_FIELDS = 64  # a longer container is taken to have items that are alike
_SAMPLED_ITEMS = 4
_PLAIN_DTYPE_KINDS = "biufcmMSU"  # booleans, numbers, times and strings, but no objects or records


def write(value: Any) -> str:
    """Return a value as JSON text. Raises TypeError for all but built-in data, arrays, tensors and `plain_objects`."""
    return json.dumps(_tag(value), separators=(",", ":"))


def read(text: str) -> Any:
    """Return the value that `write` made this text from. A container of an unknown subclass becomes its base."""
    return _untag(json.loads(text))


def estimate_bytes(value: Any) -> float:
    """Estimate the size of the data in a value, from a few items of each container."""
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, str | bytes):
        return len(value)
    if dataclasses.is_dataclass(type(value)):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        value = value.values()
    elif not isinstance(value, tuple(_COLLECTIONS.values())):
        return _SCALAR_BYTES
    items = list(itertools.islice(value, _MAX_FIELDS if len(value) <= _MAX_FIELDS else _SAMPLED_ITEMS))
    return sum(map(estimate_bytes, items)) * len(value) / max(1, len(items))


def _tag(value: Any) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is list and _SCALARS.issuperset(map(type, value)):  # such as a buffer of tokens, which may be long
        return ["list", *value]
    if _is_long_tuple_of_ints(value):
        with contextlib.suppress(struct.error):  # a number does not fit 32 bits
            return ["words", _base64(struct.pack(f"<{len(value)}I", *value))]
    if kind is deque:
        return ["deque", value.maxlen, *map(_tag, value)]
    taken_apart = None if kind in (list, tuple, dict) else plain_objects.take_apart(value)
    if taken_apart is not None:
        object_kind, parts = taken_apart
        return ["object", object_kind, *map(_tag, parts)]
    for tag, base in _COLLECTIONS.items():
        if isinstance(value, base):
            return [tag, *map(_tag, value)]
    if isinstance(value, Mapping):
        tagged = ["ordered" if kind is OrderedDict else "dict"]
        for key, item in value.items():
            tagged += [_tag(key), _tag(item)]
        return tagged
    if kind is bytes:
        return ["bytes", _base64(value)]
    if isinstance(value, torch.Tensor):
        return _tag_tensor(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _PLAIN_DTYPE_KINDS:
        return _tag_array(value)
    raise TypeError(f"it holds a {kind.__qualname__}, which is not built-in data, an array, a tensor or a dataclass")


def _is_long_tuple_of_ints(value: Any) -> bool:
    return type(value) is tuple and len(value) > _MAX_UNPACKED_WORDS and set(map(type, value)) == {int}


def _tag_tensor(tensor: torch.Tensor) -> list[Any]:
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    return ["tensor", dtype_name, list(tensor.shape), _base64(data)]


def _tag_array(array: Any) -> list[Any]:
    """A NumPy scalar has None for its shape, which tells it from an array of no dimensions."""
    shape = list(array.shape) if isinstance(array, np.ndarray) else None
    return ["array", array.dtype.str, shape, _base64(array.tobytes())]


def _base64(data: Any) -> str:
    return base64.b64encode(data).decode()


def _untag(value: Any) -> Any:
    if type(value) is not list:
        return value
    tag, *parts = value
    if tag == "deque":
        return deque(map(_untag, parts[1:]), maxlen=parts[0])
    if tag == "list" and list not in set(map(type, parts)):
        return parts
    if tag == "object":
        return plain_objects.put_together(parts[0], list(map(_untag, parts[1:])))
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](map(_untag, parts))
    if tag in _MAPPINGS:
        keys = map(_untag, parts[::2])
        items = map(_untag, parts[1::2])
        return _MAPPINGS[tag](zip(keys, items, strict=True))
    data = bytearray(base64.b64decode(parts[-1]))
    if tag == "bytes":
        return bytes(data)
    if tag == "words":
        return struct.unpack(f"<{len(data) // _WORD_BYTES}I", data)
    if tag == "tensor":
        return _untag_tensor(data, dtype_name=parts[0], shape=parts[1])
    return _untag_array(data, dtype_name=parts[0], shape=parts[1])


def _untag_tensor(data: bytearray, dtype_name: str, shape: list[int]) -> torch.Tensor:
    dtype = getattr(torch, dtype_name)
    if not data:  # which ``frombuffer`` refuses
        return torch.empty(0, dtype=dtype, device="cpu").view(shape).clone()
    return torch.frombuffer(data, dtype=dtype).view(shape).clone()


def _untag_array(data: bytearray, dtype_name: str, shape: list[int] | None) -> Any:
    flat = np.frombuffer(data, dtype_name)
    if shape is None:
        return flat[0]
    return flat.reshape(shape)
