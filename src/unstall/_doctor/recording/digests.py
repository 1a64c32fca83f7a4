"""A digest of a sample's contents, by which two workers can be seen to give the same."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from unstall._inspect import kinds

_MOST_PARTS = 512  # of one sample; what lies beyond is left out
_MOST_ELEMENTS = 1 << 16  # of one array, taken at even strides


def digest_of(sample: Any) -> int | None:
    """None if part of the sample cannot be read: the rest alone could make two samples seem the same."""
    state, pending = xxhash.xxh3_64(), [sample]
    try:
        for _ in range(_MOST_PARTS):
            if not pending:
                break
            state.update(_contents(pending.pop(), pending))
    except Exception:
        return None
    return state.intdigest()


def _contents(value: Any, pending: list[Any]) -> bytes:
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if value is None or isinstance(value, str | int | float | complex | np.generic):
        return repr(value).encode()
    if isinstance(value, torch.Tensor) and value.is_cpu:
        value = (value.detach().float() if value.dtype is torch.bfloat16 else value.detach()).numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return bytes(value.flat[:: (value.size // _MOST_ELEMENTS) | 1].tobytes())
    is_image = isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))
    if is_image and not kinds.is_undecoded_image(value):
        return bytes(value.tobytes())
    if isinstance(value, list | tuple):
        pending.extend(value[:_MOST_PARTS])
    elif isinstance(value, dict):
        pending.extend(dict.values(value))
    elif isinstance(value, Mapping) and type(getattr(value, "data", None)) is dict:  # a UserDict, as tokenizers give
        pending.append(value.data)  # type: ignore[attr-defined]
    elif hasattr(value, "__dataclass_fields__"):
        pending.append(vars(value))
    else:
        raise TypeError
    return b"("
