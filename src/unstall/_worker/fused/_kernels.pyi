"""The kernels, which are written in C. Each releases the GIL, and raises ValueError for arguments out of range.

One that returns ``bytes`` for an image gives four bytes for each pixel, and no gap between the rows.
"""

from collections.abc import Sequence

from unstall._worker.fused.pixels import ByteImage, Pixels

# The whole length of the source and of the result, then the start and the stop of the part of it that is wanted.
_Axis = tuple[int, int, int, int]

def set_avx2(wanted: bool, /) -> bool:
    """Choose between the AVX2 code and the portable code, and return whether AVX2 is now in use."""

def flip(source: Pixels, left_right: bool, top_bottom: bool, /) -> bytes: ...
def unpack(source: ByteImage, /) -> bytes:
    """Make pixels from an image that has its bands side by side."""

def pack(source: Pixels, bands: int, /) -> bytes:
    """Return one byte for each band of each pixel, as ``Image.tobytes`` does."""

def source_span(axis: _Axis, filter: int, /) -> tuple[int, int]:
    """Return the start and the stop of the source pixels that the wanted part depends on."""

def resample(source: Pixels, x: _Axis, y: _Axis, filter: int, vertical_first: bool, /) -> bytes:
    """Return the wanted part of a resized image. `source` has just the spans that `source_span` gives."""

def to_grey(source: Pixels, /) -> bytes: ...
def look_up(source: Pixels, tables: bytes, /) -> bytes:
    """`tables` has 256 levels for each of three bands."""

def blend(first: Pixels, second: Pixels, share: float, /) -> bytes: ...
def shift_hue(source: Pixels, shift: int, /) -> bytes: ...
def smooth(source: Pixels, /) -> bytes: ...
def count_levels(source: Pixels, bands: int, /) -> bytes:
    """Return 256 unsigned 32-bit counts for each band."""

def affine(source: Pixels, size: tuple[int, int], matrix: Sequence[float], filter: int, fill: int, /) -> bytes: ...
def to_floats(source: ByteImage, tables: bytes, channels_last: bool, out: int, /) -> None:
    """Write a float32 for each byte to the address `out`. `tables` has 256 floats for each band."""

def stream_floats(source: ByteImage, tables: bytes, out: int, /) -> None:
    """Like `to_floats` with the bands one after another. It is quicker if this process will not read the result."""

def gather_floats(
    first_image: ByteImage, offsets: bytes, rows: bytes, columns: bytes, fill: bytes, tables: bytes, out: int, /
) -> None:
    """Write a batch of float32 images to the address `out`.

    Each image has an int64 offset from the first in memory, and the int32 numbers of the rows and of the columns to
    take from it. A number of -1 stands for the colour `fill`.
    """

def first_words(seeds: bytes, count: int, /) -> bytes:
    """Return the first `count` words of MT19937 for each seed. Seeds and words are unsigned, and have 32 bits."""
