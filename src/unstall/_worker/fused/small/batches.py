"""Makes all the samples of a batch with one call of a kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from unstall._worker.collation.stacking import without_wrapper
from unstall._worker.fused import checks, extensions
from unstall._worker.fused.conversion import Conversion, Input
from unstall._worker.fused.log import LOG
from unstall._worker.fused.pixels import ByteImage
from unstall._worker.fused.small.draws import Draws
from unstall._worker.fused.small.plan import Plan
from unstall._worker.fused.small.sources import ImageArray, UnknownError
from unstall._worker.fused.transforms import TransformRunner

_STEP = "whole batches of small images"

# The first samples of a worker are also loaded as written and compared, and then a few after every so many.
_FIRST_CHECKED = 8
_LATER_CHECKED = 2
_CHECK_PERIOD = 4096

Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]


class SmallImages:
    """Makes what loading the samples one by one would, with the same draws. A worker owns one while it runs."""

    def __init__(self, source: ImageArray, plan: Plan, conversion: Conversion) -> None:
        self._source = source
        self._plan = plan
        self._conversion = conversion
        self._to_check = _FIRST_CHECKED
        self._unchecked = 0  # samples since the last check

    @classmethod
    def of(cls, dataset: Any, runner: TransformRunner) -> "SmallImages | None":
        """Return None unless the dataset and all of its transform are known."""
        try:
            source = ImageArray.of(dataset)
            if source is None:
                return None
            if not extensions.HAS_KERNELS:
                LOG.not_fused(extensions.NO_KERNELS)
                return None
            _, bands, height, width = source.pixels.shape
            plan = Plan(source.transform, bands, height, width)
            conversion = runner.find_conversion(plan.converters, plan.signatures, Input(bands, Image.Image))
            if conversion is None:
                raise UnknownError("its transform does not end in float32")
            if type(without_wrapper(torch.empty(0).as_subclass(conversion.kind))) is not torch.Tensor:
                raise UnknownError("torchvision has been asked to keep the types of its tensors")
        except UnknownError as error:
            LOG.not_fused(f"small images are loaded one by one, since {error}")
            return None
        return cls(source, plan, conversion)

    def load(
        self, keys: Any, draws: Draws, allocate: Allocate, load_sample: Callable[[int], Any]
    ) -> tuple[torch.Tensor, list[Any]] | None:
        """Return the stacked images and the labels, or None if the samples must be loaded one by one.

        `load_sample` loads the sample at a position in the batch, as written.
        """
        if checks.is_stopped(_STEP):
            return None
        try:
            rows = self._source.rows_of(keys)
            labels = self._source.labels_at(rows)
            expected = [load_sample(position) for position in range(min(self._to_check, len(rows)))]
        except Exception:  # loading one by one will name the sample
            draws.rewind()
            return None
        if expected:
            draws.rewind()
        images = self._make_images(rows, draws, allocate)

        for position, (image, label) in enumerate(expected):
            if not _has_same_bits(images[position], image) or not _is_same_label(labels[position], label):
                draws.rewind()
                checks.stop(_STEP)
                return None
        self._count(len(rows), len(expected))
        return images, labels

    def _make_images(self, rows: Any, draws: Draws, allocate: Allocate) -> torch.Tensor:
        plan = self._plan
        pixels = self._source.pixels
        count = len(rows)
        bands = pixels.shape[1]
        chosen_rows, chosen_columns = plan.choose_pixels(count, draws.take(count, plan.limits) if plan.limits else [])
        images = allocate((count, bands, *plan.lengths), torch.float32)
        extensions.kernels.gather_floats(
            ByteImage(pixels.ctypes.data, 0, pixels.shape[1:], pixels.strides[1:]),
            (rows * pixels.strides[0]).tobytes(),
            chosen_rows.tobytes(),
            chosen_columns.tobytes(),
            plan.fill or bytes(bands),
            self._conversion.tables,
            images.data_ptr(),
        )
        return images

    def _count(self, samples: int, checked: int) -> None:
        if checked:
            LOG.fused(_STEP)
        self._to_check -= checked
        self._unchecked += samples
        if self._unchecked >= _CHECK_PERIOD:
            self._to_check = _LATER_CHECKED
            self._unchecked = 0


def _has_same_bits(made: torch.Tensor, expected: Any) -> bool:
    if not isinstance(expected, torch.Tensor) or (expected.dtype, expected.shape) != (made.dtype, made.shape):
        return False
    return made.numpy().tobytes() == np.asarray(expected).tobytes()


def _is_same_label(made: Any, expected: Any) -> bool:
    return made is expected or (type(made) is type(expected) and bool(made == expected))
