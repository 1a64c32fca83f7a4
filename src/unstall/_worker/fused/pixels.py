"""Pixels as the kernels take them, and their way to and from Pillow's images."""

from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image

from unstall._worker.fused.extensions import kernels
from unstall._worker.fused.pillow import original

Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom

# The modes that the kernels know. Each has a letter for each band.
MODES = ("RGB", "L")

_STRIP_PIXELS = 1 << 19


class ByteImage(NamedTuple):
    """An image with a byte for each band of each pixel, in any layout."""

    memory: bytes | int  # or an address, which the caller must keep valid
    offset: int
    shape: tuple[int, int, int]  # bands, height, width
    strides: tuple[int, int, int]


class Pixels(NamedTuple):
    """A rectangle of pixels, which never changes.

    Each has four bytes: red, green, blue and one that means nothing. A grey image has the same level in all three.
    """

    data: bytes
    offset: int
    width: int
    height: int
    stride: int  # bytes from one row to the next; 0 if all rows are the same

    def region(self, box: Box) -> "Pixels":
        """Return a part of these pixels, without copying."""
        left, top, right, bottom = box
        return Pixels(self.data, self.offset + top * self.stride + 4 * left, right - left, bottom - top, self.stride)

    def as_bytes(self, bands: int) -> ByteImage:
        return ByteImage(self.data, self.offset, (bands, self.height, self.width), (1, self.stride, 4))


def size_of(box: Box) -> Size:
    left, top, right, bottom = box
    return right - left, bottom - top


def moved(box: Box, x: int, y: int) -> Box:
    left, top, right, bottom = box
    return left + x, top + y, right + x, bottom + y


def from_kernel(data: bytes, size: Size) -> Pixels:
    width, height = size
    return Pixels(data, 0, width, height, 4 * width)


def packed(memory: bytes | int, mode: str, size: Size, box: Box) -> ByteImage:
    """Describe a part of an image that lies in memory as ``Image.tobytes`` gives it."""
    left, top, right, bottom = box
    bands = len(mode)
    row_bytes = size[0] * bands
    return ByteImage(memory, top * row_bytes + left * bands, (bands, bottom - top, right - left), (1, row_bytes, bands))


def from_pillow(image: Image.Image) -> Pixels:
    """Copy the pixels of an image."""
    if image.mode == "RGB":
        return from_kernel(original.tobytes(image, "raw", "RGBX"), image.size)
    levels = packed(original.tobytes(image), "L", image.size, (0, 0, *image.size))
    return from_kernel(kernels.unpack(levels), image.size)


def packed_strips(pixels: Pixels, mode: str) -> Iterator[tuple[Box, bytes]]:
    """Yield the pixels as ``Image.tobytes`` would give them, some rows at a time, so that no whole copy is made."""
    rows = max(1, _STRIP_PIXELS // pixels.width)
    for top in range(0, pixels.height, rows):
        box = (0, top, pixels.width, min(top + rows, pixels.height))
        yield box, kernels.pack(pixels.region(box), len(mode))


def to_pillow(pixels: Pixels, mode: str) -> Image.Image:
    """Copy pixels into a new image."""
    image: Image.Image = original.new(mode, (pixels.width, pixels.height), None)
    for box, levels in packed_strips(pixels, mode):
        if size_of(box) == image.size:
            image.frombytes(levels)
        else:
            strip = original.new(mode, size_of(box), None)
            strip.frombytes(levels)
            image.paste(strip, box)
    return image
