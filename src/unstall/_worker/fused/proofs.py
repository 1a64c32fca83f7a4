"""Compares each kernel with the installed Pillow, whose results change between releases, before its first use.

A proof takes a few milliseconds. Its images are noise, in which a difference in rounding shows at once.
"""

import functools
import io
import random
from collections.abc import Callable, Iterable, Iterator

from PIL import Image

from unstall._worker.fused import operations
from unstall._worker.fused.extensions import jpeg, kernels
from unstall._worker.fused.jpeg_files import Decode, FromCache
from unstall._worker.fused.operations import Affine, Blend, Convert, Crop, Flip, Hue, Operation, Point, Resize, Smooth
from unstall._worker.fused.pillow import original
from unstall._worker.fused.pixels import MODES, Box, Size, from_kernel, from_pillow, to_pillow

Proof = Callable[[], bool]
# Says whether a resize from one size to another does its vertical pass first.
PassOrder = Callable[[Size, Size], bool]

HISTOGRAM = "histogram"
RESIZE_FILTERS = (1, 2, 3, 4, 5)
AFFINE_FILTERS = (0, 2, 3)

# Pairs of sizes on both sides of each condition in `_PASS_ORDERS`.
_TELLING_SIZES = (
    ((20, 29), (16, 20)),
    ((20, 28), (16, 20)),
    ((20, 21), (23, 20)),
    ((20, 19), (23, 20)),
    ((90, 31), (10, 8)),
    ((11, 90), (10, 8)),
)
_OTHER_SIZES = (((37, 29), (17, 23)), ((13, 11), (40, 31)), ((33, 20), (33, 9)), ((64, 16), (16, 16)), ((3, 2), (9, 5)))
_MATRICES = (
    (0.8660254037844387, 0.5, -7.3, -0.5, 0.8660254037844387, 11.9),
    (1, 0.27, 0, 0, 1, 0),
    (1, 0, 0, -0.3, 1, 0),
    (1, 0, 5, 0, 1, -3),
    (0.7, 0.1, 2.5, 0.2, 1.3, -4.25),
)


def noise(mode: str, size: Size, seed: int = 0) -> Operation:
    """Return an image of random pixels. It leaves the global generators alone."""
    width, height = size
    pixels = from_kernel(random.Random(seed).randbytes(4 * width * height), size)
    if mode == "L":
        pixels = from_pillow(to_pillow(pixels, "L"))
    return operations.Stored(mode, pixels)


def _agrees(operation: Operation, box: Box | None = None) -> bool:
    """Whether the kernels give Pillow's result, or that part of it."""
    box = box or operation.whole
    expected = operation.pillow_result()
    is_same: bool = kernels.pack(operation.render(box), len(operation.mode)) == original.crop(expected, box).tobytes()
    return is_same and (expected.mode, expected.size) == (operation.mode, operation.size)


def _for_each_mode(cases: Callable[[Operation], Iterable[Operation]], size: Size = (37, 29)) -> Proof:
    return lambda: all(_agrees(case) for mode in MODES for case in cases(noise(mode, size)))


def _always_horizontal_first(source: Size, result: Size) -> bool:
    return False


def _vertical_first_if_it_shrinks_more(source: Size, result: Size) -> bool:
    lost_rows = source[1] - result[1]
    lost_columns = source[0] - result[0]
    return lost_rows > 0 and lost_rows > 2 * lost_columns


_PASS_ORDERS = (_vertical_first_if_it_shrinks_more, _always_horizontal_first)  # of Pillow 13, and of earlier ones


def _resizes_agree(sizes: Iterable[tuple[Size, Size]], mode: str, resampling: int, order: PassOrder) -> bool:
    return all(_agrees(Resize(noise(mode, old), new, resampling, order(old, new))) for old, new in sizes)


@functools.cache
def pass_order() -> PassOrder:
    """Return the rule that the installed Pillow follows. If it follows none, the proofs of resizing fail."""
    for order in _PASS_ORDERS:
        if _resizes_agree(_TELLING_SIZES, "RGB", Image.Resampling.BILINEAR, order):
            return order
    return _always_horizontal_first


def _prove_resize(resampling: int) -> bool:
    order = pass_order()
    part = Resize(noise("RGB", (50, 40)), (31, 27), resampling, order((50, 40), (31, 27)))
    return (
        _resizes_agree(_TELLING_SIZES + _OTHER_SIZES, "RGB", resampling, order)
        and _resizes_agree(_TELLING_SIZES[:2] + _OTHER_SIZES[:2], "L", resampling, order)
        and _agrees(part, (5, 3, 24, 20))
    )


def _affine_cases(resampling: int, source: Operation) -> Iterator[Operation]:
    fill = (124, 116, 104) if source.mode == "RGB" else (124, 124, 124)
    for matrix in _MATRICES:
        yield Affine(source, (35, 31), matrix, resampling, fill)


def _blend_cases(source: Operation) -> Iterator[Operation]:
    # With tenths, many exact results are whole numbers, where the precision decides.
    for share in (0.1, 0.7, 1.3, -0.6):
        yield Blend(source, noise(source.mode, source.size, seed=1), share)


def _point_cases(source: Operation) -> Iterator[Operation]:
    yield Point(source, random.Random(0).choices(range(-9, 265), k=256 * len(source.mode)))


def _prove_histogram() -> bool:
    sources = [noise(mode, (37, 29)) for mode in MODES]
    counts = [operations.histogram_of(source.render(source.whole), source.mode) for source in sources]
    return counts == [original.histogram(source.run_pillow()) for source in sources]


def _prove_decoding() -> bool:
    size = (67, 45)
    for mode, subsampling in (("RGB", 0), ("RGB", 1), ("RGB", 2), ("L", 0)):
        file = io.BytesIO()
        noise(mode, size).run_pillow().save(file, "JPEG", quality=90, subsampling=subsampling)
        data = file.getvalue()
        expected = Decode(mode, size, data).run_pillow()
        for box in ((0, 0, *size), (32, 17, 48, 32), (19, 31, 66, 45)):
            fields = jpeg.decode(data, size, len(mode), box)
            if fields is None or kernels.pack(fields, len(mode)) != original.crop(expected, box).tobytes():  # type: ignore[arg-type]
                return False
    return True


def prove_hue(adjust: Callable[[Image.Image, float], Image.Image]) -> bool:
    """`adjust` is torchvision's function."""
    return all(_agrees(Hue(noise("RGB", (64, 48)), factor, adjust)) for factor in (-0.31, -0.001, 0.07))


# By the name of the step.
PROOFS: dict[str | None, Proof] = {
    Decode.step: _prove_decoding,
    FromCache.step: _for_each_mode(lambda source: [source]),
    Crop.step: _for_each_mode(lambda source: [Crop(source, (3, 5, 30, 17))]),
    Flip.step: _for_each_mode(lambda source: [Flip(source, method) for method in Flip.SWAPS]),
    Convert.step: _for_each_mode(lambda source: [Convert(source, mode) for mode in MODES if mode != source.mode]),
    Point.step: _for_each_mode(_point_cases),
    Blend.step: _for_each_mode(_blend_cases),
    Smooth.step: _for_each_mode(lambda source: [Smooth(source)]),
    HISTOGRAM: _prove_histogram,
}
for _resampling in RESIZE_FILTERS:
    PROOFS[Resize.step_for(_resampling)] = functools.partial(_prove_resize, _resampling)
for _resampling in AFFINE_FILTERS:
    PROOFS[Affine.step_for(_resampling)] = _for_each_mode(functools.partial(_affine_cases, _resampling))
