"""Reads a ``Compose`` as moves of rows and columns, followed by one conversion to floats.

Padding, cropping and flipping only choose pixels. So for each sample they come down to a list of the source's rows and
a list of its columns, and those are worked out for the whole batch at once.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from unstall._worker.fused import vision
from unstall._worker.fused.conversion import FROM_BYTES, FROM_PILLOW, signature_of
from unstall._worker.fused.small.draws import FRACTION, MAX_DRAWS
from unstall._worker.fused.small.sources import UnknownError

ROWS, COLUMNS = 0, 1  # the axes
FILL = -1  # stands for a row or a column of padding

_MAKE_FLOATS = FROM_BYTES | {"v1.ToTensor", "v2.ToTensor", "timm.MaybeToTensor"}
_MAX_LENGTH = 1024  # of a side
_PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]


class Move(NamedTuple):
    """A change to the lists of one axis. Those are an array with a row for each sample."""

    axis: int
    apply: Callable[[Any, Any], Any]  # is given the lists, and what each sample has drawn for this move
    limit: int | None = None  # of its draw, if it has one


class Plan:
    """What a transform does to images of one size. It raises `UnknownError` if that is not known."""

    def __init__(self, transform: Any, bands: int, height: int, width: int) -> None:
        self.converters: list[Any] = []  # the steps that go level by level
        self.signatures: list[Any] = []  # of those
        self.fill: bytes | None = None
        self._bands = bands
        self._source_lengths = (height, width)
        self.lengths = [height, width]  # of the result
        self._moves: list[Move] = []
        for step in _steps_of(transform):
            self._add(step)
        self.limits = [move.limit for move in self._moves if move.limit is not None]
        if not self.signatures or self.signatures[0][0] not in FROM_PILLOW:
            raise UnknownError("its transform makes no tensor")
        if len(self.limits) > MAX_DRAWS or min(self.lengths) < 2:
            raise UnknownError("its transform is unusual")

    def choose_pixels(self, samples: int, draws: list[Any]) -> list[Any]:
        """Return the lists of rows and the lists of columns, given an array of draws for each of `limits`."""
        lists = [np.arange(length, dtype=np.int32)[None] for length in self._source_lengths]
        remaining = iter(draws)
        for move in self._moves:
            lists[move.axis] = move.apply(lists[move.axis], None if move.limit is None else next(remaining))
        return [indices if len(indices) == samples else indices.repeat(samples, axis=0) for indices in lists]

    def _add(self, step: Any) -> None:
        signature = signature_of(step)
        if signature is not None:
            self.converters.append(step)
            self.signatures.append(signature)
            return
        library, _, name = (vision.name_of_transform(step) or "").partition(".")
        if name == "RandomHorizontalFlip":
            self._flip(COLUMNS, step.p)
        elif name == "RandomVerticalFlip":
            self._flip(ROWS, step.p)
        elif name == "Pad":
            self._pad(step, step.padding)
        elif name == "RandomCrop":
            self._crop_at_random(step, library)
        elif name == "CenterCrop":
            self._crop_centre(step.size)
        elif name != "Resize" or not self._keeps_size(step):
            raise UnknownError(f"its transform has {type(step).__name__}")

    def _flip(self, axis: int, probability: Any) -> None:
        if type(probability) not in (float, int):
            raise UnknownError("a flip has an unusual probability")

        def apply(lists: Any, fractions: Any) -> Any:
            return np.where(fractions[:, None] < np.float32(probability), lists[:, ::-1], lists)

        self._moves.append(Move(axis, apply, FRACTION))

    def _pad(self, step: Any, padding: Any) -> None:
        """`padding` has one number for all sides, two for each axis, or the left, top, right and bottom ones."""
        amounts = _whole_numbers(padding, (1, 2, 4))
        left, top, right, bottom = amounts * (4 // len(amounts))
        if step.padding_mode == "constant":
            self._use_fill(step.fill)
        self._pad_axis(ROWS, top, bottom, step.padding_mode)
        self._pad_axis(COLUMNS, left, right, step.padding_mode)

    def _pad_axis(self, axis: int, before: int, after: int, mode: _PaddingMode) -> None:
        length = self.lengths[axis]
        if mode != "constant" and max(before, after) >= length:
            raise UnknownError("its padding is wider than the image")
        positions = np.pad(np.arange(length), (before, after), mode)
        is_fill = np.pad(np.zeros(length, bool), (before, after), constant_values=mode == "constant")
        self._moves.append(Move(axis, lambda lists, _: np.where(is_fill, np.int32(FILL), lists[:, positions])))
        self.lengths[axis] = len(positions)

    def _use_fill(self, fill: Any) -> None:
        levels = _whole_numbers(fill, (1, self._bands))
        has_floats = any(signature[0] in _MAKE_FLOATS for signature in self.signatures)
        if has_floats or max(levels) > 255:
            raise UnknownError("its transform pads with a float")
        colour = bytes(levels * (self._bands // len(levels)))
        if self.fill not in (None, colour):
            raise UnknownError("its transform pads with two colours")
        self.fill = colour

    def _crop_at_random(self, step: Any, library: str) -> None:
        if step.padding and library == "v2":
            left, right, top, bottom = _whole_numbers(step.padding, (4,))  # v2 keeps them in this order
            self._pad(step, (left, top, right, bottom))
        elif step.padding is not None:
            self._pad(step, step.padding)
        size = self._size_within(step.size)
        # v1 draws for both axes unless neither has a choice. v2 draws for each that has one.
        draws_for_both = library == "v1" and size != self.lengths
        for axis, length in enumerate(size):
            choices = self.lengths[axis] - length + 1
            if choices > 1 or draws_for_both:
                self._moves.append(Move(axis, _window_of(length), choices))
        self.lengths = size

    def _crop_centre(self, wanted: Any) -> None:
        size = self._size_within(wanted)
        for axis, length in enumerate(size):
            start = round((self.lengths[axis] - length) / 2)
            self._moves.append(Move(axis, _part_at(slice(start, start + length))))
        self.lengths = size

    def _size_within(self, wanted: Any) -> list[int]:
        height, width = _whole_numbers(wanted, (2,))
        if height > self.lengths[ROWS] or width > self.lengths[COLUMNS]:
            raise UnknownError("its crop is larger than the image")
        return [height, width]

    def _keeps_size(self, resize: Any) -> bool:
        size = _whole_numbers(resize.size, (1, 2))
        return resize.max_size is None and size in (self.lengths, [min(self.lengths)])


def _window_of(length: int) -> Callable[[Any, Any], Any]:
    return lambda lists, starts: np.take_along_axis(lists, starts[:, None] + np.arange(length), axis=1)


def _part_at(part: slice) -> Callable[[Any, Any], Any]:
    return lambda lists, _: lists[:, part]


def _whole_numbers(argument: Any, counts: tuple[int, ...]) -> list[int]:
    numbers = list(argument) if type(argument) in (list, tuple) else [argument]
    if len(numbers) not in counts or not all(type(number) is int and 0 <= number <= _MAX_LENGTH for number in numbers):
        raise UnknownError(f"its transform has the unusual argument {argument!r}")
    return numbers


def _steps_of(transform: Any) -> Iterator[Any]:
    is_compose = vision.name_of_transform(transform) in ("v1.Compose", "v2.Compose")
    if is_compose and type(transform.transforms) in (list, tuple):
        for step in transform.transforms:
            yield from _steps_of(step)
    elif transform is not None:
        yield transform
