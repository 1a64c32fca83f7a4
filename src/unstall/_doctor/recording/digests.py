"""A digest of a sample's contents. Equal digests show that two workers give the same samples of a stream."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from unstall._inspect import kinds

_MAX_PARTS = 512  # of one sample; what lies beyond is left out
_MAX_ELEMENTS = 1 << 16  # of one array, taken at even strides


def digest_of(sample: Any) -> int | None:
    """Hashes the values in a sample.

    Returns None if part of the sample cannot be read, since the rest alone could make two samples seem the same.
    """
    hasher = xxhash.xxh3_64()
    pending = [sample]
    try:
        for _ in range(_MAX_PARTS):
            if not pending:
                break
            part = pending.pop()
            contents = _bytes_of(part)
            if contents is None:
                pending.extend(_members_of(part))
                contents = b"("
            hasher.update(contents)
    except Exception:
        return None
    return hasher.intdigest()


def _bytes_of(value: Any) -> bytes | None:
    """The bytes that stand for a scalar, an array or a decoded image. None for anything else."""
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if value is None or isinstance(value, str | int | float | complex | np.generic):
        return repr(value).encode()
    if isinstance(value, torch.Tensor) and value.is_cpu:
        value = _as_array(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        stride = (value.size // _MAX_ELEMENTS) | 1  # odd, and so never zero
        return bytes(value.flat[::stride].tobytes())
    image_class = getattr(sys.modules.get("PIL.Image"), "Image", ())  # nothing is an image until PIL is imported
    if isinstance(value, image_class) and not kinds.is_undecoded_image(value):
        return bytes(value.tobytes())
    return None


def _as_array(tensor: torch.Tensor) -> Any:
    if tensor.dtype is torch.bfloat16:  # which NumPy lacks
        return tensor.detach().float().numpy()
    return tensor.detach().numpy()


def _members_of(value: Any) -> Any:
    """What a container holds. Raises TypeError for anything that is not a known container."""
    if isinstance(value, list | tuple):
        return value[:_MAX_PARTS]
    if isinstance(value, dict):
        return dict.values(value)
    if isinstance(value, Mapping) and type(getattr(value, "data", None)) is dict:  # a UserDict, as tokenizers give
        return [value.data]  # type: ignore[attr-defined]
    if hasattr(value, "__dataclass_fields__"):
        return [vars(value)]
    raise TypeError
