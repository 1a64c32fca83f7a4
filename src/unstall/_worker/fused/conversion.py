"""Does a run of transforms from bytes to floats, such as ``ToTensor`` and ``Normalize``, as one lookup in a table.

Those transforms treat each level of each band by itself. So running the user's own objects on an image that has every
level gives the table, whatever their arithmetic, and also shows the layout and the type of their result.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from unstall import _torch
from unstall._transport.memory import view_of
from unstall._util.user_calls import does_step
from unstall._worker.fused import extensions, vision
from unstall._worker.fused.log import LOG
from unstall._worker.fused.pixels import ByteImage

# These take a Pillow image.
FROM_PILLOW = frozenset(
    {
        "v1.ToTensor",
        "v1.PILToTensor",
        "v2.ToTensor",
        "v2.PILToTensor",
        "v2.ToImage",
        "timm.MaybeToTensor",
        "timm.MaybePILToTensor",
    }
)
# These make floats of a tensor of bytes.
FROM_BYTES = frozenset({"v1.ConvertImageDtype", "v2.ConvertImageDtype", "v2.ToDtype"})
_NORMALIZE = frozenset({"v1.Normalize", "v2.Normalize"})
_LEVEL_BY_LEVEL = FROM_PILLOW | FROM_BYTES | _NORMALIZE | {"v2.ToPureTensor"}

_NUMBERS = frozenset({float, int, np.float64, np.float32})
# A dataset may make a new ``Normalize`` for each sample, and a table for each would cost more than it saves.
_MAX_CONVERSIONS = 64
_MIN_STREAMED_BYTES = 256 << 10  # a batch of smaller images may stay in the processor's cache
# Heights and widths. In each, the strides that a result could have all differ.
_TRIAL_SHAPES = ((8, 32), (37, 11))


class Input(NamedTuple):
    """What kind of image a conversion is given."""

    bands: int
    kind: type  # Pillow's image, or a class of tensors
    channels_last: bool = False  # of a tensor


class Conversion(NamedTuple):
    """What a run of transforms does to one kind of input."""

    step: str  # its name in the report
    tables: bytes  # 256 floats for each band
    channels_last: bool
    has_unit_band_stride: bool  # torch gives the only band of a grey image a stride of 1, or that of a whole plane
    kind: type[torch.Tensor]

    @does_step
    def apply(self, source: ByteImage, is_last: bool = False) -> torch.Tensor:
        """Return what the transforms would. The result of a pipeline's last step is seldom read before collation."""
        bands, height, width = source.shape
        strides = (1 if self.has_unit_band_stride else height * width, width, 1)
        if self.channels_last:
            strides = (1, width * bands, bands)
        out = torch.empty_strided(source.shape, strides)
        if is_last and not self.channels_last and out.nbytes >= _MIN_STREAMED_BYTES:
            return self.apply_into(source, out)
        self._write(source, out.data_ptr(), self.channels_last)
        return self._with_type(out)

    @does_step
    def apply_into(self, source: ByteImage, row: torch.Tensor) -> torch.Tensor:
        """Write the result to a contiguous tensor that will not be read soon, and return that."""
        if extensions.HAS_KERNELS:
            extensions.kernels.stream_floats(source, self.tables, row.data_ptr())
        else:
            self._write(source, row.data_ptr(), channels_last=False)
        return self._with_type(row)

    def _with_type(self, floats: torch.Tensor) -> torch.Tensor:
        return floats if self.kind is torch.Tensor else floats.as_subclass(self.kind)

    def _write(self, source: ByteImage, address: int, channels_last: bool) -> None:
        if extensions.HAS_KERNELS:
            extensions.kernels.to_floats(source, self.tables, channels_last, address)
            return
        bands, height, width = source.shape
        memory = source.memory if isinstance(source.memory, bytes) else view_of(source.memory, bands * height * width)
        levels = np.ndarray(source.shape, np.uint8, memory, source.offset, source.strides)
        floats = np.frombuffer(view_of(address, 4 * levels.size), np.float32)
        planes = (
            floats.reshape(height, width, bands).transpose(2, 0, 1) if channels_last else floats.reshape(source.shape)
        )
        for band, table in enumerate(np.frombuffer(self.tables, np.float32).reshape(bands, 256)):
            np.take(table, levels[band], out=planes[band], mode="wrap")  # the default mode goes through a buffer


def signature_of(transform: Any) -> tuple[Hashable, ...] | None:
    """Return the name of a transform that goes level by level, and all that its result depends on. Otherwise None."""
    name = vision.name_of_transform(transform)
    if name not in _LEVEL_BY_LEVEL:
        return None
    if name in _NORMALIZE:
        mean = _numbers_of(transform.mean)
        std = _numbers_of(transform.std)
        return mean and std and (name, mean, std, bool(transform.inplace))
    if name in FROM_BYTES:
        return (name, bool(getattr(transform, "scale", True))) if transform.dtype is torch.float32 else None
    return (name,)


def _numbers_of(argument: Any) -> tuple[Any, ...] | None:
    """Read a ``mean`` or a ``std``, unless it can differ from pixel to pixel."""
    kind = type(argument)
    if kind is torch.Tensor or kind is np.ndarray:
        if argument.ndim != 1 or getattr(argument, "requires_grad", False) or not getattr(argument, "is_cpu", True):
            return None
        return (kind, argument.dtype, *argument.tolist())
    values = argument if kind is list or kind is tuple else (argument,)
    return (kind, *values) if _NUMBERS.issuperset(map(type, values)) else None


class Conversions:
    """Finds the conversion for each run of transforms, once. The wrappers of ``Compose`` own it."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Conversion | None] = {}

    def find(self, transforms: Sequence[Any], signatures: Sequence[Any], given: Input) -> Conversion | None:
        """Return None unless the transforms make float32 of this input, in a way that a table is shown to match."""
        if torch.get_default_dtype() is not torch.float32 or _torch.has_default_device():
            return None
        key = (given, *signatures)
        if key not in self._known:
            if len(self._known) >= _MAX_CONVERSIONS:
                return None
            names = [signature[0].partition(".")[2] for signature in signatures]
            self._known[key] = _derive(" + ".join(names), transforms, given)
        return self._known[key]


def run_as_written(transforms: Sequence[Any], value: Any) -> Any:
    for transform in transforms:
        value = transform(value)
    return value


def are_identical(first: Any, second: Any) -> bool:
    """Whether two tensors have the same type, layout and bits."""
    if (type(first), first.dtype, first.shape) != (type(second), second.dtype, second.shape):
        return False
    # After ``numpy()`` a tensor could not be resized, so copies are read.
    return bool(
        first.stride() == second.stride() and first.clone().numpy().tobytes() == second.clone().numpy().tobytes()
    )


def _derive(step: str, transforms: Sequence[Any], given: Input) -> Conversion | None:
    trials = [_every_level(given.bands, height, width) for height, width in _TRIAL_SHAPES]
    try:
        results = [run_as_written(transforms, _as_input(levels, given)) for levels in trials]
    except Exception:  # which the real sample will raise too
        return None
    first = results[0]
    if not isinstance(first, torch.Tensor) or first.dtype is not torch.float32 or len(first) != given.bands:
        return None
    tables = np.empty((given.bands, 256), np.float32)
    for band, plane in enumerate(first.numpy()):
        tables[band, trials[0][..., band]] = plane
    conversion = Conversion(step, tables.tobytes(), first.stride(2) > 1, first.stride(0) == 1, type(first))
    for levels, result in zip(trials, results, strict=True):
        height, width, bands = levels.shape
        source = ByteImage(levels.tobytes(), 0, (bands, height, width), (1, width * bands, bands))
        if not are_identical(conversion.apply(source), result):
            LOG.not_fused(f"{step} does not give torchvision's result")
            return None
    LOG.fused(step)
    return conversion


def _every_level(bands: int, height: int, width: int) -> Any:
    """Return an image with its bands side by side. Each has every level, in an order of its own."""
    positions = np.arange(height * width).reshape(height, width, 1)
    return ((positions * np.array([1, 7, 13][:bands]) + height) % 256).astype(np.uint8)


def _as_input(levels: Any, given: Input) -> Any:
    if given.kind is Image.Image:
        return Image.fromarray(levels if given.bands > 1 else levels[..., 0])
    tensor = torch.tensor(levels).permute(2, 0, 1)
    return (tensor if given.channels_last else tensor.contiguous()).as_subclass(given.kind)
