"""Deferred images: ordinary Pillow images whose pixels are made when something first needs them.

Such an image has an `Operation` among its attributes, and lacks the one in which Pillow keeps the pixels. Whatever
reads that attribute reaches a descriptor on the class, which makes them. So any code can use a deferred image, and it
is a plain image from then on.
"""

import sys
import weakref
from collections import deque
from types import FrameType
from typing import Any

from PIL import Image

from unstall._worker.fused import checks, pillow
from unstall._worker.fused.log import LOG
from unstall._worker.fused.operations import Operation, Solid, Stored
from unstall._worker.fused.pillow import CORE
from unstall._worker.fused.pixels import Pixels, to_pillow

_OPERATION = "_unstall_operation"

# An operation holds its file and what was made on the way, which may be far larger than its result. So an image that
# the user keeps gets its pixels once so many others have been deferred, or once operations have taken so many bytes.
_MAX_RECENT = 256
_MAX_TAKEN_BYTES = 32 << 20
# A longer chain of operations is run before it grows further.
_MAX_OPERATIONS = 64

_recent: deque[weakref.ref[Image.Image]] = deque()


class _PixelsOnDemand:
    """Stands on the class for the attribute that holds an image's pixels. An image's own attribute hides it."""

    def __get__(self, image: Image.Image | None, owner: Any = None) -> Any:
        if image is None:
            return self
        operation = vars(image).get(_OPERATION)
        if operation is not None and type(operation) is not Solid:
            _log_reader(sys._getframe(1))
        make_plain(image)
        try:
            return vars(image)[CORE]
        except KeyError:
            raise AttributeError(f"{type(image).__name__!r} object has no attribute {CORE!r}") from None


def enable() -> None:
    """Let images be deferred in this process. It changes nothing for any other image, and so is never undone."""
    setattr(Image.Image, CORE, _PixelsOnDemand())


def operation_of(image: Any) -> Operation | None:
    """Return the operation of a deferred image, or None for any other image."""
    attributes = image.__dict__
    if CORE in attributes:
        return None
    operation: Operation | None = attributes.get(_OPERATION)
    if operation is None:
        return None
    if image.mode != operation.mode or image.size != operation.size or image.palette is not None:
        make_plain(image)  # ``putpalette``, for one, changes an image without reading its pixels
        return None
    if operation.count > _MAX_OPERATIONS:
        return Stored(operation.mode, pixels_of(image, operation))
    return operation


def derive(parent: Image.Image, operation: Operation) -> Image.Image:
    """Return a new, deferred image, as one of the parent's methods would."""
    image = pillow.derive(parent, operation)
    defer(image, operation)
    return image


def defer(image: Image.Image, operation: Operation) -> None:
    """Give an image an operation in place of its pixels."""
    attributes = image.__dict__
    attributes[_OPERATION] = operation
    attributes.pop(CORE, None)
    _recent.append(weakref.ref(image))
    if len(_recent) > _MAX_RECENT:
        _release_oldest()


def limit_memory() -> None:
    """Call it before taking in another source of pixels. It may give all earlier images that still live theirs."""
    if Operation.taken_bytes > _MAX_TAKEN_BYTES:
        for _ in range(len(_recent)):
            _release_oldest()
        Operation.taken_bytes = 0


def _release_oldest() -> None:
    try:
        kept = _recent.popleft()()
    except IndexError:  # another thread has taken it
        return
    if kept is not None:
        make_plain(kept)


def pixels_of(image: Image.Image, operation: Operation) -> Pixels:
    """Run the operation of a deferred image. The image stays deferred, and lets go of all but the result."""
    pixels = checks.pixels_of(operation)
    if type(operation) is not Stored:
        vars(image)[_OPERATION] = Stored(operation.mode, pixels)
    return pixels


def are_alike(first: Image.Image, second: Image.Image) -> bool:
    """Whether two images have the same type, ``info`` and pixels."""
    if (type(first), first.mode, first.size, first.info) != (type(second), second.mode, second.size, second.info):
        return False
    return first is second or first.tobytes() == second.tobytes()


def make_plain(image: Image.Image) -> None:
    """Give an image its pixels, if it is deferred."""
    attributes = vars(image)
    operation = attributes.get(_OPERATION)
    if operation is not None and CORE not in attributes:
        made = operation.make_directly() or to_pillow(checks.pixels_of(operation), operation.mode)
        attributes.setdefault(CORE, made.im)  # another thread may have been quicker
    attributes.pop(_OPERATION, None)


def _log_reader(frame: FrameType | None) -> None:
    """Name the function of Pillow's that the user's code has called, and that needs the pixels."""
    name = None
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("PIL."):
            name = f"{module.removeprefix('PIL.')}.{frame.f_code.co_name}"
        elif not module.startswith(__name__.rpartition(".")[0]):
            break
        frame = frame.f_back
    if name is not None:
        LOG.not_fused(f"{name} has no kernel, or none for its arguments")
