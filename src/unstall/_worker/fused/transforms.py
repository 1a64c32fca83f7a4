"""Wraps torchvision's ``Compose``, ``to_tensor`` and ``adjust_hue`` in this process."""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from PIL import Image

from unstall import _torch
from unstall._worker.fused import arguments, checks, deferred, patches, pillow, proofs, vision
from unstall._worker.fused.conversion import (
    FROM_BYTES,
    FROM_PILLOW,
    Conversion,
    Conversions,
    Input,
    are_identical,
    run_as_written,
    signature_of,
)
from unstall._worker.fused.geometry import RandomGeometry
from unstall._worker.fused.log import LOG
from unstall._worker.fused.methods import Deferrer
from unstall._worker.fused.operations import Hue
from unstall._worker.fused.pixels import MODES, ByteImage, packed
from unstall._worker.fused.rows import OFFER, TakeRow

_STARTS = FROM_PILLOW | FROM_BYTES
# These keep no reference to a tensor, and their results do not depend on its layout.
_ERASING = frozenset({"v1.RandomErasing", "v2.RandomErasing", "timm.RandomErasing"})
_MAX_HUE_FACTOR = 0.5


class _AsWritten(threading.local):
    is_wanted = False  # while this thread runs transforms to compare with


class TransformRunner:
    """Runs the steps of a ``Compose``, with each conversion as one. The wrappers own it, for the worker's life."""

    def __init__(self, deferrer: Deferrer | None, has_threads: bool) -> None:
        """There is no `deferrer` if Pillow's methods are not wrapped."""
        # Its comparisons rewind torch's generator, which loading threads share.
        self._geometry = None if deferrer is None or has_threads else RandomGeometry()
        self._conversions = Conversions()
        self._deferrer = deferrer
        self._schedule = checks.Schedule()
        self._as_written = _AsWritten()

    def run(self, steps: Sequence[Any], value: Any, take_row: TakeRow | None = None) -> Any:
        """Return the result of the steps. `take_row` gives the place in the batch for that result."""
        vision.notice_patches()
        next_position = 0
        for position, step in enumerate(steps):
            if position < next_position:
                continue
            name = vision.name_of_class(cast(Any, type(step))) or ""
            if self._geometry is not None and name in self._geometry.names:
                value = self._geometry.apply(step, value)
                continue
            if name in _STARTS:
                result, count = self.convert(steps[position:], value, take_row)
                if count:
                    value = result
                    next_position = position + count
                    continue
            value = step(value)
        return value

    def convert(self, steps: Sequence[Any], value: Any, take_row: TakeRow | None = None) -> tuple[Any, int]:
        """Do as many of the first steps as make one conversion. Returns its result, and how many those are."""
        if self._as_written.is_wanted:
            return None, 0
        signatures = _leading_signatures(steps, vision.is_image_tensor(value))
        given = self._describe(value, signatures[0][0]) if signatures else None
        if given is None:
            return None, 0
        count = len(signatures)
        conversion = self.find_conversion(steps[:count], signatures, given)
        if conversion is None or checks.is_stopped(conversion.step):
            return None, 0

        source = _bytes_of(value)
        if self._schedule.is_due():
            return self._compare(conversion, source, steps[:count], value), count
        if take_row is not None and all(vision.name_of_transform(step) in _ERASING for step in steps[count:]):
            row = take_row(source.shape)
            if row is not None:
                return conversion.apply_into(source, row), count
        return conversion.apply(source, is_last=count == len(steps) > 1), count

    def find_conversion(self, steps: Sequence[Any], signatures: Sequence[Any], given: Input) -> Conversion | None:
        """Return the conversion that does these steps, if there is one."""
        self._as_written.is_wanted = True
        try:
            return self._conversions.find(steps, signatures, given)
        finally:
            self._as_written.is_wanted = False

    def _describe(self, value: Any, first_step: str) -> Input | None:
        """Return None unless this is a usual image, of the kind that the first step takes."""
        if first_step in FROM_PILLOW and isinstance(value, Image.Image):
            if not type(value).__module__.startswith("PIL."):
                return None
            if self._deferrer is None or self._deferrer.source_if_deferred(value) is None:
                value.load()  # until then, the size and the mode are only what the file's header says
            is_usual = value.mode in MODES and min(value.size) > 1 and arguments.is_usual_size(value.size)
            return Input(len(value.mode), Image.Image) if is_usual else None
        if first_step in FROM_BYTES and (type(value) is torch.Tensor or vision.is_image_tensor(value)):
            return _describe_tensor(value)
        return None

    def _compare(self, conversion: Conversion, source: ByteImage, steps: Sequence[Any], value: Any) -> Any:
        self._as_written.is_wanted = True
        try:
            expected = run_as_written(steps, value)
        finally:
            self._as_written.is_wanted = False
        if not are_identical(conversion.apply(source), expected):
            checks.stop(conversion.step)
        return expected


def _leading_signatures(steps: Sequence[Any], is_image_tensor: bool) -> list[Any]:
    """Return the signatures of the first steps, as far as they go level by level."""
    signatures = []
    for step in steps:
        signature = signature_of(step)
        # What type v1 makes of a ``tv_tensors.Image`` depends on a global setting.
        if signature is None or (is_image_tensor and not str(signature[0]).startswith("v2.")):
            break
        is_image_tensor = is_image_tensor or signature[0] == "v2.ToImage"
        signatures.append(signature)
    return signatures


def _describe_tensor(value: torch.Tensor) -> Input | None:
    with _torch.as_plain_tensors():
        if value.dtype is not torch.uint8 or not value.is_cpu or value.layout is not torch.strided or value.is_nested:
            return None
        if value.ndim != 3 or len(value) != 3:
            return None
        _, height, width = value.shape
        strides = value.stride()
    channels_last = strides == (1, 3 * width, 3)
    is_dense = channels_last or strides == (height * width, width, 1)
    if is_dense and min(height, width) > 1 and arguments.is_usual_size((width, height)):
        return Input(3, type(value), channels_last)
    return None


def _bytes_of(value: Any) -> ByteImage:
    if isinstance(value, torch.Tensor):
        with _torch.as_plain_tensors():
            return ByteImage(value.data_ptr(), 0, tuple(value.shape), value.stride())  # type: ignore[arg-type]
    operation = deferred.operation_of(value)
    if operation is not None:
        return deferred.pixels_of(value, operation).as_bytes(len(value.mode))
    return packed(pillow.original.tobytes(value), value.mode, value.size, (0, 0, value.width, value.height))


def wrap_v1(runner: TransformRunner) -> None:
    """Wrap ``Compose`` and ``to_tensor``. torchvision must have been imported."""
    module = sys.modules[vision.V1]
    original_compose = module.Compose.__call__
    original_to_tensor = module.F.to_tensor
    only_to_tensor = [module.ToTensor()]

    def compose(self: Any, img: Any) -> Any:  # torchvision's name for the argument
        if type(self.transforms) not in (list, tuple):
            return original_compose(self, img)
        return runner.run(self.transforms, img, OFFER.accept(self))

    def to_tensor(pic: Any) -> Any:
        vision.notice_patches()
        result, count = runner.convert(only_to_tensor, pic)
        return result if count else original_to_tensor(pic)

    _replace_if_unpatched(module.Compose, "__call__", compose)
    _replace_if_unpatched(module.F, "to_tensor", to_tensor)


def wrap_v2(runner: TransformRunner) -> None:
    """Wrap v2's ``Compose``, which must have been imported."""
    compose_class = sys.modules[vision.V2].Compose
    original = compose_class.forward

    def compose(self: Any, *inputs: Any) -> Any:
        if len(inputs) != 1 or type(self.transforms) not in (list, tuple) or not self.transforms:
            return original(self, *inputs)
        take_row = None if vision.name_of_transform(self) is None else OFFER.accept(self)
        return runner.run(self.transforms, inputs[0], take_row)

    _replace_if_unpatched(compose_class, "forward", compose)


def wrap_v1_hue(deferrer: Deferrer) -> None:
    module = sys.modules[vision.V1_FOR_PILLOW]
    _replace_if_unpatched(module, "adjust_hue", _deferring_hue(deferrer, module.adjust_hue))


def wrap_v2_hue(deferrer: Deferrer) -> None:
    kernels = vision.hue_kernels()
    if kernels is not None and patches.is_written_in(kernels.get(Image.Image), "torchvision"):
        patches.replace_item(kernels, Image.Image, _deferring_hue(deferrer, kernels[Image.Image]))


def _deferring_hue(deferrer: Deferrer, original: Callable[..., Any]) -> Callable[..., Any]:
    prove = functools.partial(proofs.prove_hue, original)

    def adjust_hue(img: Any, hue_factor: Any) -> Any:  # torchvision's names for the arguments
        factor = arguments.read_number(hue_factor, _MAX_HUE_FACTOR)
        if factor is not None and isinstance(img, Image.Image) and img.mode == "RGB":
            source = deferrer.source_to_retouch(img)
            if source is not None and checks.allows(Hue.step, prove):
                return deferred.derive(Image.Image(), Hue(source, factor, original))  # it has lost its ``info``
        return original(img, hue_factor)

    return adjust_hue


def _replace_if_unpatched(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    if patches.is_written_in(getattr(owner, name), "torchvision"):
        patches.replace(owner, name, replacement)
    else:
        LOG.not_fused(f"{owner.__name__}.{name} has been patched")
