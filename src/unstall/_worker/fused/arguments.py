"""Reads the arguments of Pillow's methods. Each function returns None for anything unusual, which Pillow then handles.

They run none of the user's code and raise nothing, so an error is always Pillow's own.
"""

import functools
import math
from typing import Any

import numpy as np
from PIL import Image

from unstall._worker.fused.files import MAX_PIXELS
from unstall._worker.fused.operations import Colour
from unstall._worker.fused.pillow import original
from unstall._worker.fused.pixels import Box, Size

# Below 32,768, where Pillow changes its arithmetic for an affine transform, with room to spare.
MAX_LENGTH = 30_000

_INTEGERS = frozenset({int, np.int64, np.int32})
_NUMBERS = _INTEGERS | {float, np.float64}
_PYTHON_NUMBERS = frozenset({int, float})
_CODES = frozenset({int, Image.Resampling, Image.Transpose, Image.Transform})


def _is_sequence_of(values: Any, kinds: frozenset[type], length: int) -> bool:
    return type(values) in (tuple, list) and len(values) == length and kinds.issuperset(map(type, values))


def read_code(value: Any) -> int | None:
    """Read a member of one of Pillow's enumerations."""
    return int(value) if type(value) in _CODES else None


def read_number(value: Any, limit: float) -> float | None:
    if type(value) in _NUMBERS and abs(value) <= limit:
        return float(value)
    return None


def is_usual_size(size: Size) -> bool:
    """Whether an image is not empty, and so small that Pillow does not take it for a decompression bomb."""
    width, height = size
    max_pixels = min(MAX_PIXELS, Image.MAX_IMAGE_PIXELS or MAX_PIXELS)
    return 0 < width <= MAX_LENGTH and 0 < height <= MAX_LENGTH and width * height <= max_pixels


def read_size(size: Any) -> Size | None:
    if not _is_sequence_of(size, _INTEGERS, 2):
        return None
    size = (int(size[0]), int(size[1]))
    return size if is_usual_size(size) else None


def read_box(box: Any, size: Size) -> Box | None:
    """Read a box that is not empty, and lies within an image of this size."""
    if not _is_sequence_of(box, _NUMBERS, 4):
        return None
    left, top, right, bottom = box
    if not (0 <= left < right <= size[0] and 0 <= top < bottom <= size[1]):
        return None
    left, top, right, bottom = map(round, box)
    return (left, top, right, bottom) if is_usual_size((right - left, bottom - top)) else None


def read_range(ends: Any) -> tuple[float, float] | None:
    """Read two positive numbers, the lower first."""
    if _is_sequence_of(ends, _PYTHON_NUMBERS, 2) and 0 < ends[0] <= ends[1] <= MAX_LENGTH:
        return ends[0], ends[1]
    return None


def read_levels(levels: Any, mode: str) -> list[int] | None:
    """Copy the argument of ``Image.point``."""
    if _is_sequence_of(levels, _INTEGERS, 256 * len(mode)) and min(levels) > -MAX_LENGTH and max(levels) < MAX_LENGTH:
        return list(levels)
    return None


def read_colour(colour: Any, mode: str) -> Colour | None:
    if type(colour) is int or (type(colour) is tuple and _is_sequence_of(colour, _INTEGERS, len(mode))):
        return _as_pillow_reads(colour, mode)
    return None


@functools.lru_cache(maxsize=512)
def _as_pillow_reads(colour: Any, mode: str) -> Colour | None:
    try:
        levels = original.tobytes(original.new(mode, (1, 1), colour))
    except Exception:
        return None
    red, green, blue = levels * (3 // len(mode))
    return red, green, blue


def read_matrix(matrix: Any, size: Size, resampling: int) -> tuple[float, ...] | None:
    """Read the matrix of an affine transform whose result has this size."""
    if not _is_sequence_of(matrix, _NUMBERS, 6) or not all(abs(value) <= MAX_LENGTH for value in matrix):
        return None
    a, b, c, d, e, f = map(float, matrix)
    width, height = size
    reach = max(abs(a) * width + abs(b) * height + abs(c), abs(d) * width + abs(e) * height + abs(f))
    if reach > MAX_LENGTH:
        return None
    # Without rotation or shear, Pillow finds the nearest pixel by other arithmetic. Whole steps are exact in both.
    is_upright = b == 0 and d == 0
    if resampling == Image.Resampling.NEAREST and is_upright and any(math.modf(value)[0] for value in (a, c, e, f)):
        return None
    return a, b, c, d, e, f
