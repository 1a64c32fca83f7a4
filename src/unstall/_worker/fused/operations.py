"""What a deferred image has in place of pixels: the operations that will make them.

Each operation can be run in two ways, which must agree: by a kernel, for any part of its result, and by Pillow.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from unstall._util.user_calls import does_step
from unstall._worker.fused.extensions import kernels
from unstall._worker.fused.pillow import original
from unstall._worker.fused.pixels import Box, Pixels, Size, from_kernel, moved, size_of, to_pillow

Colour = tuple[int, int, int]  # a grey has three equal levels

FILTER_NAMES = {0: "nearest", 1: "Lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "Hamming"}


class Operation:
    """One step, with the steps that make its input. Deferred images and later operations keep it alive.

    Its result never changes, so any number of them can share it. It keeps the pixels that it has made.
    """

    step: str | None = None  # its name in proofs and in the report; None if it computes nothing
    taken_bytes = 0  # by all the operations of this process, since `deferred` last set it to 0

    def __init__(self, mode: str, size: Size, *sources: "Operation") -> None:
        self.mode = mode
        self.size = size
        self.whole: Box = (0, 0, *size)
        self.sources = sources
        self.count = 1  # of the operations that lead to this one, or more if they share some
        for source in sources:
            self.count += source.count
        self.made: tuple[Box, Pixels] | None = None

    @does_step
    def render(self, box: Box) -> Pixels:
        """Return a part of the result, made by the kernels."""
        made = self.made
        if made is None or not _contains(made[0], box):
            # After two different parts, more are likely to follow.
            wanted = self.box_to_make(box) if made is None else self.whole
            made = wanted, self.make(wanted)
            self.made = made
            Operation.taken_bytes += len(made[1].data)
        made_box, pixels = made
        if made_box == box:
            return pixels
        return pixels.region(moved(box, -made_box[0], -made_box[1]))

    def box_to_make(self, box: Box) -> Box:
        """Return the part to make, when `box` is the first that is asked for."""
        return box

    def make(self, box: Box) -> Pixels:
        """Run the kernel."""
        raise NotImplementedError

    def run_pillow(self, *inputs: Image.Image) -> Image.Image:
        """Return the whole result as Pillow makes it, from the results of the sources."""
        raise NotImplementedError

    def make_directly(self) -> Image.Image | None:
        """Return the whole result from Pillow, if that is cheaper than copying the kernel's into a plain image."""
        return None

    def pillow_results(self) -> Iterator[tuple["Operation", Image.Image]]:
        """Run all that leads to this operation with Pillow, and yield each result. Its own comes last."""
        results: dict[Operation, Image.Image] = {}
        order = self.in_order()
        last_reader = {source: operation for operation in order for source in operation.sources}
        for operation in order:
            results[operation] = operation.run_pillow(*(results[source] for source in operation.sources))
            for source in set(operation.sources):
                if last_reader[source] is operation:
                    del results[source]
            yield operation, results[operation]

    def pillow_result(self) -> Image.Image:
        """Return the last of `pillow_results`."""
        return next(result for operation, result in self.pillow_results() if operation is self)

    def in_order(self) -> list["Operation"]:
        """Return all that leads to this operation, each once and after its sources."""
        earlier = [operation for source in self.sources for operation in source.in_order()]
        return [*dict.fromkeys(earlier), self]


def _contains(outer: Box, inner: Box) -> bool:
    return outer[0] <= inner[0] and outer[1] <= inner[1] and inner[2] <= outer[2] and inner[3] <= outer[3]


def _as_pixel(colour: Colour) -> bytes:
    return bytes((*colour, 0))


def _in_mode(colour: Colour, mode: str) -> Any:
    return colour if mode == "RGB" else colour[0]


class Stored(Operation):
    """Pixels that exist already."""

    def __init__(self, mode: str, pixels: Pixels) -> None:
        super().__init__(mode, (pixels.width, pixels.height))
        self.pixels = pixels
        self.made = self.whole, pixels
        Operation.taken_bytes += len(pixels.data)

    def run_pillow(self, *inputs: Image.Image) -> Image.Image:
        return to_pillow(self.pixels, self.mode)


class Solid(Operation):
    """An image of one colour."""

    def __init__(self, mode: str, size: Size, colour: Colour) -> None:
        super().__init__(mode, size)
        self._colour = colour

    def make(self, box: Box) -> Pixels:
        width, height = size_of(box)
        return Pixels(_as_pixel(self._colour) * width, 0, width, height, 0)

    def run_pillow(self, *inputs: Image.Image) -> Any:
        return original.new(self.mode, self.size, _in_mode(self._colour, self.mode))

    def make_directly(self) -> Any:
        return self.run_pillow()


class Crop(Operation):
    """A box that lies within the source."""

    step = "crop"

    def __init__(self, source: Operation, box: Box) -> None:
        super().__init__(source.mode, size_of(box), source)
        self._box = box

    def make(self, box: Box) -> Pixels:
        return self.sources[0].render(moved(box, self._box[0], self._box[1]))

    def run_pillow(self, *inputs: Image.Image) -> Any:
        return original.crop(inputs[0], self._box)


class Flip(Operation):
    """A mirror image, or a half turn."""

    step = "flip"
    # For each of Pillow's methods, whether it swaps left and right, and whether top and bottom.
    SWAPS: dict[Any, tuple[bool, bool]] = {  # noqa: RUF012
        Image.Transpose.FLIP_LEFT_RIGHT: (True, False),
        Image.Transpose.FLIP_TOP_BOTTOM: (False, True),
        Image.Transpose.ROTATE_180: (True, True),
    }

    def __init__(self, source: Operation, method: int) -> None:
        super().__init__(source.mode, source.size, source)
        self._method = method

    def make(self, box: Box) -> Pixels:
        left_right, top_bottom = self.SWAPS[self._method]
        left, top, right, bottom = box
        width, height = self.size
        if left_right:
            left, right = width - right, width - left
        if top_bottom:
            top, bottom = height - bottom, height - top
        source = self.sources[0].render((left, top, right, bottom))
        return from_kernel(kernels.flip(source, left_right, top_bottom), size_of(box))

    def run_pillow(self, *inputs: Image.Image) -> Any:
        return original.transpose(inputs[0], self._method)


class Resize(Operation):
    """The whole source at another size, with any filter but the nearest pixel."""

    def __init__(self, source: Operation, size: Size, resampling: int, vertical_first: bool) -> None:
        super().__init__(source.mode, size, source)
        self.step = self.step_for(resampling)
        self._resampling = resampling
        self._vertical_first = vertical_first

    @staticmethod
    def step_for(resampling: int) -> str:
        return f"{FILTER_NAMES[resampling]} resize"

    def make(self, box: Box) -> Pixels:
        source = self.sources[0]
        x_axis = (source.size[0], self.size[0], box[0], box[2])
        y_axis = (source.size[1], self.size[1], box[1], box[3])
        left, right = kernels.source_span(x_axis, self._resampling)
        top, bottom = kernels.source_span(y_axis, self._resampling)
        pixels = source.render((left, top, right, bottom))
        data = kernels.resample(pixels, x_axis, y_axis, self._resampling, self._vertical_first)
        return from_kernel(data, size_of(box))

    def run_pillow(self, *inputs: Image.Image) -> Any:
        return original.resize(inputs[0], self.size, self._resampling)


class Convert(Operation):
    """Colour to grey, or grey to colour."""

    step = "convert"

    def __init__(self, source: Operation, mode: str) -> None:
        super().__init__(mode, source.size, source)

    def make(self, box: Box) -> Pixels:
        source = self.sources[0].render(box)
        if self.mode == "RGB":
            return source
        return from_kernel(kernels.to_grey(source), size_of(box))

    def run_pillow(self, *inputs: Image.Image) -> Any:
        return original.convert(inputs[0], self.mode)


class Point(Operation):
    """A table of 256 whole numbers for each band. Those beyond the range of a byte are clipped."""

    step = "lookup table"

    def __init__(self, source: Operation, levels: Sequence[int]) -> None:
        super().__init__(source.mode, source.size, source)
        self._levels = levels

    def make(self, box: Box) -> Pixels:
        try:
            tables = bytes(self._levels)
        except ValueError:
            tables = np.clip(self._levels, 0, 255).astype(np.uint8).tobytes()
        if self.mode == "L":
            tables *= 3
        return from_kernel(kernels.look_up(self.sources[0].render(box), tables), size_of(box))

    def run_pillow(self, *inputs: Image.Image) -> Any:
        return original.point(inputs[0], self._levels)


class Blend(Operation):
    """A share of the way from one image to another. Brightness, contrast, saturation and sharpness end in one."""

    step = "blend"

    def __init__(self, first: Operation, second: Operation, share: float) -> None:
        super().__init__(first.mode, first.size, first, second)
        self._share = share

    def make(self, box: Box) -> Pixels:
        first, second = (source.render(box) for source in self.sources)
        return from_kernel(kernels.blend(first, second, self._share), size_of(box))

    def run_pillow(self, *inputs: Image.Image) -> Any:
        return original.blend(*inputs, self._share)


class Hue(Operation):
    """torchvision's ``adjust_hue``, which is given as `adjust`."""

    step = "hue"

    def __init__(self, source: Operation, factor: float, adjust: Callable[[Image.Image, float], Image.Image]) -> None:
        super().__init__("RGB", source.size, source)
        self._factor = factor
        self._adjust = adjust

    def make(self, box: Box) -> Pixels:
        shift = int(self._factor * 255) % 256
        return from_kernel(kernels.shift_hue(self.sources[0].render(box), shift), size_of(box))

    def run_pillow(self, *inputs: Image.Image) -> Image.Image:
        return self._adjust(inputs[0], self._factor)


class Smooth(Operation):
    """``ImageFilter.SMOOTH``, from which sharpness is adjusted."""

    step = "smooth"

    def __init__(self, source: Operation) -> None:
        super().__init__(source.mode, source.size, source)

    def box_to_make(self, box: Box) -> Box:
        return self.whole

    def make(self, box: Box) -> Pixels:
        return from_kernel(kernels.smooth(self.sources[0].render(box)), self.size)

    def run_pillow(self, *inputs: Image.Image) -> Any:
        return original.filter(inputs[0], ImageFilter.SMOOTH)


class Affine(Operation):
    """A rotation, a shear or a translation."""

    def __init__(self, source: Operation, size: Size, matrix: Sequence[float], resampling: int, fill: Colour) -> None:
        super().__init__(source.mode, size, source)
        self.step = self.step_for(resampling)
        self._matrix = matrix
        self._resampling = resampling
        self._fill = fill

    @staticmethod
    def step_for(resampling: int) -> str:
        return f"{FILTER_NAMES[resampling]} affine transform"

    def box_to_make(self, box: Box) -> Box:
        return self.whole

    def make(self, box: Box) -> Pixels:
        source = self.sources[0]
        fill = int.from_bytes(_as_pixel(self._fill), "little")
        data = kernels.affine(source.render(source.whole), self.size, self._matrix, self._resampling, fill)
        return from_kernel(data, self.size)

    def run_pillow(self, *inputs: Image.Image) -> Any:
        method = Image.Transform.AFFINE
        fill = _in_mode(self._fill, self.mode)
        return original.transform(inputs[0], self.size, method, self._matrix, self._resampling, fillcolor=fill)


def histogram_of(pixels: Pixels, mode: str) -> list[int]:
    """Return what ``Image.histogram`` would."""
    return memoryview(kernels.count_levels(pixels, len(mode))).cast("I").tolist()
