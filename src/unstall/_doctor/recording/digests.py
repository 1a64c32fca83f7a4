"""A digest of a sample's contents. Equal digests show that two workers, or two runs, give the same samples.

Saved states hold loose digests, so how those are made is a stored format.
"""

import datetime
import enum
import itertools
import pathlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from unstall._inspect import kinds
from unstall._util.package import package_of

_MAX_PARTS = 512  # of one sample
_MAX_FIELDS = 16
_MAX_ELEMENTS = 1 << 16  # of one array, taken at even strides
_MAX_LISTED_NUMBERS = 256  # of one list, likewise


def digest_of(sample: Any) -> int | None:
    """Hashes the values in a sample.

    Returns None if part of the sample cannot be read, since the rest alone could make two samples seem the same.
    """
    try:
        return _digest(sample, _exact_bytes_of, _exact_members_of, may_stop=False)
    except Exception:
        return None


def digests_of_fields(batch: Any) -> list[int | None]:
    """Hashes each of a batch's first fields by itself. The columns of a narrow table count as fields."""
    fields: Any = [batch]
    if isinstance(batch, torch.Tensor) and batch.dim() == 2 and batch.shape[1] <= _MAX_FIELDS:
        fields = batch.unbind(1)
    elif isinstance(batch, Mapping):
        fields = batch.values()
    elif isinstance(batch, list | tuple):
        fields = batch
    return [digest_of(field) for field in itertools.islice(fields, _MAX_FIELDS)]


def loose_digest_of(sample: Any) -> int:
    """Hashes as much of a sample as can be read. Different digests show that two samples differ."""
    try:
        return _digest(sample, _loose_bytes_of, _loose_members_of, may_stop=True)
    except Exception:
        return 0


def _digest(
    sample: Any, bytes_of: Callable[[Any], bytes | None], members_of: Callable[[Any], Any], may_stop: bool
) -> int:
    hasher = xxhash.xxh3_64()
    pending = [sample]
    for _ in range(_MAX_PARTS):
        if not pending:
            break
        part = pending.pop()
        contents = bytes_of(part)
        if contents is None:
            pending.extend(members_of(part))
            contents = b"("
        hasher.update(contents)
    if pending and not may_stop:
        raise ValueError("the sample has too many parts")
    return hasher.intdigest()


def _exact_bytes_of(value: Any) -> bytes | None:
    """A list of tokens is one part. An image that has not been decoded counts by its file."""
    if type(value) in (list, tuple) and value and set(map(type, value[:_MAX_ELEMENTS])) <= {int, float, bool, str}:
        return repr(value[:_MAX_ELEMENTS]).encode(errors="replace")
    if isinstance(value, pathlib.PurePath | datetime.date | datetime.timedelta | enum.Enum):
        return repr(value).encode()
    if kinds.is_undecoded_image(value) and getattr(value, "filename", None):
        return repr((value.filename, value.tell())).encode()
    return _bytes_of(value)


def _exact_members_of(value: Any) -> Any:
    if package_of(type(value).__module__) == "torch_geometric":
        return [value.to_dict()]
    return _members_of(value)


def _loose_bytes_of(value: Any) -> bytes | None:
    """An image counts by its size, since it may or may not have been decoded yet. A list of numbers is one part."""
    if isinstance(value, _image_class()):
        return repr(value.size).encode()
    if type(value) is list and value and set(map(type, value[:_MAX_ELEMENTS])) <= {int, float}:
        return repr(value[:: len(value) // _MAX_LISTED_NUMBERS + 1]).encode()
    if isinstance(value, np.generic):  # whose repr depends on NumPy's version
        return value.tobytes()
    return _bytes_of(value)


def _loose_members_of(value: Any) -> Any:
    try:
        return _members_of(value)
    except TypeError:
        attributes = {} if callable(value) else getattr(value, "__dict__", {})
        return [member for member in attributes.values() if member is not value]


def _image_class() -> Any:
    return getattr(sys.modules.get("PIL.Image"), "Image", ())  # nothing is an image until PIL is imported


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
    if isinstance(value, _image_class()) and not kinds.is_undecoded_image(value):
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
