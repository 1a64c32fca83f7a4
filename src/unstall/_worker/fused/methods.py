"""Wraps Pillow's methods in this process, so that they return deferred images.

Each function of `Deferrer` stands for the one of Pillow's with its name. It returns None to decline, and Pillow's then
runs as written.
"""

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from PIL import Image, ImageFile, ImageFilter

from unstall._worker.fused import arguments, checks, deferred, operations, patches, pillow, proofs
from unstall._worker.fused.extensions import kernels
from unstall._worker.fused.files import FileLoader, is_jpeg_or_png
from unstall._worker.fused.log import LOG
from unstall._worker.fused.operations import Affine, Blend, Convert, Crop, Flip, Operation, Point, Resize, Smooth
from unstall._worker.fused.pixels import MODES, from_pillow

# An image that Pillow has loaded is copied for the kernels. For a smaller one that costs more than they save, and
# for a larger one it takes too much memory. A grey one takes four times its own memory there.
_MIN_COPIED_PIXELS = 48 * 48
_MAX_COPIED_PIXELS = {"RGB": 1 << 23, "L": 1 << 21}
_MAX_COPIED_PER_RESULT_PIXEL = 4  # for an affine transform, whose own cost follows the size of its result
# Each operation keeps its result while the image lives. So larger images are only decoded, cut, flipped and resized.
_MAX_RETOUCHED_PIXELS = 1 << 20
# Some releases of Pillow resize an image in another order if it is this many times as tall as it is wide.
_MAX_TALLNESS = 100
_MAX_SHARE = 1000.0  # of a blend
_SMOOTH_ARGUMENTS = ((3, 3), 13, 0, (1, 1, 1, 1, 5, 1, 1, 1, 1))
_BLACK = (0, 0, 0)


class Deferrer:
    """Records what is asked of images. The wrappers own it, for the worker's life."""

    def __init__(self, files: FileLoader) -> None:
        self._files = files

    def source_if_deferred(self, image: Any, becomes_colour: bool = False) -> Operation | None:
        """Return the operation of a deferred image. An unloaded JPEG file is first deferred or loaded.

        The kernels take four bytes for a pixel, so a grey file is deferred only if it `becomes_colour`.
        """
        operation = deferred.operation_of(image)
        if operation is None and pillow.is_unloaded_file(image) and type(image).__name__ == "JpegImageFile":
            if type(image).load is not ImageFile.ImageFile.load or "load" in vars(image):
                return None
            self._files.load(image, may_defer=becomes_colour or image.mode != "L")
            return deferred.operation_of(image)
        return operation

    def source(self, image: Any, result_pixels: int = 0) -> Operation | None:
        """Like `source_if_deferred`, for a step that is worth copying the pixels of a plain image for."""
        operation = self.source_if_deferred(image)
        if operation is not None:
            return operation if arguments.is_usual_size(operation.size) else None
        # Loading a file of another format can change its size and mode, which Pillow's method may have read before.
        if type(image) is not Image.Image and not is_jpeg_or_png(image):
            return None
        if image.mode not in MODES:
            LOG.not_fused(f"the kernels do not know images of mode {image.mode}")
            return None
        pixel_count = image.width * image.height
        is_too_small = max(pixel_count, result_pixels) < _MIN_COPIED_PIXELS
        if is_too_small or pixel_count > _MAX_COPIED_PIXELS[image.mode] or not arguments.is_usual_size(image.size):
            return None
        deferred.limit_memory()
        return operations.Stored(image.mode, from_pillow(image))

    def source_to_retouch(self, image: Any, may_copy: bool = True) -> Operation | None:
        """Like `source`, for a step whose result is as large. Pillow is as quick with a plain grey image."""
        if image.width * image.height > _MAX_RETOUCHED_PIXELS:
            LOG.not_fused("images of over a megapixel are only decoded, cut, flipped and resized by the kernels")
            return None
        return self.source(image) if may_copy and image.mode != "L" else self.source_if_deferred(image)

    def copy(self, image: Any) -> Any:
        source = self.source_if_deferred(image)
        return source and deferred.derive(image, source)

    def convert(self, image: Any, mode: Any = None) -> Any:
        if type(mode) is not str or mode not in MODES or "transparency" in image.info:
            return None
        source = self.source_if_deferred(image, becomes_colour=mode == "RGB")
        if source is None:
            return None
        if source.mode == mode:
            return deferred.derive(image, source)
        return _derive(image, Convert(source, mode))

    def crop(self, image: Any, box: Any = None) -> Any:
        box = arguments.read_box(box, image.size)
        source = box and self.source_if_deferred(image)
        return source and _derive(image, Crop(source, box))

    def transpose(self, image: Any, method: Any) -> Any:
        method = arguments.read_code(method)
        if method not in Flip.SWAPS:
            return None
        source = self.source_if_deferred(image)
        return source and _derive(image, Flip(source, method))

    def resize(self, image: Any, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> Any:
        size = arguments.read_size(size)
        resampling = arguments.read_code(Image.Resampling.BICUBIC if resample is None else resample)
        if size is None or resampling not in proofs.RESIZE_FILTERS or box is not None or reducing_gap is not None:
            return None
        if size == image.size:
            return self.copy(image)
        source = self.source(image, size[0] * size[1])
        if source is None or source.size[1] > _MAX_TALLNESS * source.size[0]:
            return None
        if not checks.allows(Resize.step_for(resampling)):
            return None
        vertical_first = proofs.pass_order()(source.size, size)
        resized = deferred.derive(image, Resize(source, size, resampling, vertical_first))
        if source.mode == "L" and type(source) is operations.Stored:
            deferred.make_plain(resized)  # Pillow's next steps are quicker with a byte for each pixel
        return resized

    def point(self, image: Any, lut: Any, mode: Any = None) -> Any:
        source = self.source_to_retouch(image, may_copy=False) if mode is None else None
        if source is None:
            return None
        if type(lut) is FunctionType:  # which must be called only once for each level
            return image.point(list(map(lut, range(256))) * len(source.mode))
        levels = arguments.read_levels(lut, source.mode)
        return levels and _derive(image, Point(source, levels))

    def filter(self, image: Any, filter: Any) -> Any:
        if filter is not ImageFilter.SMOOTH or filter.filterargs != _SMOOTH_ARGUMENTS:
            return None
        source = self.source_to_retouch(image)
        return source and _derive(image, Smooth(source))

    def transform(
        self,
        image: Any,
        size: Any,
        method: Any,
        data: Any = None,
        resample: Any = Image.Resampling.NEAREST,
        fill: Any = 1,
        fillcolor: Any = None,
    ) -> Any:
        size = arguments.read_size(size) if type(size) is tuple else None
        resampling = arguments.read_code(resample)
        is_affine = arguments.read_code(method) == Image.Transform.AFFINE
        if size is None or not is_affine or resampling not in proofs.AFFINE_FILTERS or image.mode not in MODES:
            return None
        matrix = arguments.read_matrix(data, size, resampling)
        colour = _BLACK if fillcolor is None else arguments.read_colour(fillcolor, image.mode)
        # Pillow copies the ``info`` before it loads the file, and loading a PNG can add to it.
        may_change = image.format == "PNG" and pillow.is_unloaded_file(image)
        if matrix is None or colour is None or may_change or size[0] * size[1] > _MAX_RETOUCHED_PIXELS:
            return None
        is_worth_copying = image.width * image.height <= _MAX_COPIED_PER_RESULT_PIXEL * size[0] * size[1]
        source = self.source_to_retouch(image, may_copy=is_worth_copying and resampling != Image.Resampling.NEAREST)
        return source and _derive(image, Affine(source, size, matrix, resampling, colour))

    def histogram(self, image: Any, mask: Any = None) -> Any:
        source = self.source_if_deferred(image) if mask is None else None
        if source is None or not checks.allows(proofs.HISTOGRAM):
            return None
        return operations.histogram_of(deferred.pixels_of(image, source), source.mode)

    def tobytes(self, image: Any) -> Any:
        source = self.source_if_deferred(image)
        return source and kernels.pack(deferred.pixels_of(image, source), len(source.mode))

    def blend(self, im1: Any, im2: Any, alpha: Any) -> Any:
        share = arguments.read_number(alpha, _MAX_SHARE)
        if share is None or not isinstance(im1, Image.Image) or not isinstance(im2, Image.Image):
            return None
        first = self.source_to_retouch(im1)
        second = first and self.source_to_retouch(im2)
        if first is None or second is None or (first.mode, first.size) != (second.mode, second.size):
            return None
        return _derive(im1, Blend(first, second, share))

    def new(self, mode: Any, size: Any, color: Any = 0) -> Any:
        size = arguments.read_size(size) if type(mode) is str and mode in MODES else None
        if size is None or not _MIN_COPIED_PIXELS <= size[0] * size[1] <= _MAX_RETOUCHED_PIXELS:
            return None
        colour = arguments.read_colour(color, mode)
        return colour and deferred.derive(Image.Image(), operations.Solid(mode, size, colour))


def _derive(parent: Image.Image, operation: Operation) -> Image.Image | None:
    return deferred.derive(parent, operation) if checks.allows(operation.step) else None


def wrap_methods(deferrer: Deferrer) -> None:
    """Let Pillow's methods defer, but for ``ImageFile.load``, which `wrap_loading` takes care of."""
    deferred.enable()
    for name in pillow.WRAPPED_METHODS:
        if name != "load":
            patches.replace(Image.Image, name, _wrapper(getattr(deferrer, name), getattr(pillow.original, name)))
    for name in pillow.WRAPPED_FUNCTIONS:
        patches.replace(Image, name, _wrapper(getattr(deferrer, name), getattr(pillow.original, name)))

    def load(self: Any) -> Any:
        if deferred.operation_of(self) is not None and _drops_result():
            return None
        return pillow.original.load(self)

    patches.replace(Image.Image, "load", load)


def wrap_loading(files: FileLoader) -> None:
    """Have `files` load every image file."""

    def load(self: Any) -> Any:
        if pillow.is_unloaded_file(self):
            return files.load(self, may_defer=self.mode != "L" and _drops_result())
        if deferred.operation_of(self) is not None and _drops_result():
            return None
        return pillow.original.load_file(self)

    patches.replace(ImageFile.ImageFile, "load", load)


def _wrapper(defer: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            result = defer(*args, **kwargs)
        except TypeError as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
                raise
            result = None  # the call itself failed: it has arguments that only Pillow's function takes
        return original(*args, **kwargs) if result is None else result

    return wrapper


def _drops_result() -> bool:
    """Whether the caller of ``load()`` throws its result away. That result gives access to the pixels."""
    caller = sys._getframe(2)
    return _is_followed_by_pop(caller.f_code, caller.f_lasti)


@functools.lru_cache(maxsize=256)
def _is_followed_by_pop(code: CodeType, offset: int) -> bool:
    following = (instruction for instruction in dis.get_instructions(code) if instruction.offset > offset)
    return next((instruction.opname for instruction in following), None) == "POP_TOP"
