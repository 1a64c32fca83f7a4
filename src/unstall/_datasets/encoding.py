"""Single items as bytes. What is written here is part of the stored formats of ``PackedList`` and ``cache``."""

import io
import pickle
import sys
import types
from collections.abc import Callable, Hashable
from typing import IO, Any

from unstall._transport.pickling import Pickler

PROTOCOL = 5


class Encoder(Pickler):
    """`refer` gives a key for a class or a function that is to be looked up by `decode`, or None to go by its name."""

    def __init__(self, file: IO[bytes], refer: Callable[[Any], Hashable | None]) -> None:
        super().__init__(file, PROTOCOL)
        self._refer = refer

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, type | types.FunctionType):
            key = self._refer(value)
            return NotImplemented if key is None else (definition, (key,))
        if is_image(value):
            return _reduce_image(value)
        return super().reducer_override(value)


def definition(key: Hashable) -> Any:
    """Stands in the stream for the `look_up` that `decode` is given."""
    raise LookupError(key)


class _Decoder(pickle.Unpickler):
    look_up: Callable[[Any], Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.look_up if found is definition else found


def decode(data: bytes | memoryview, look_up: Callable[[Any], Any]) -> Any:
    decoder = _Decoder(io.BytesIO(data))
    decoder.look_up = look_up
    return decoder.load()


def has_name(value: Any) -> bool:
    """Whether pickle can find a class or a function by its name."""
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value or value.__module__ == "builtins"


def is_image(value: Any) -> bool:
    return type(value).__module__.startswith("PIL.") and isinstance(value, sys.modules["PIL.Image"].Image)


def copy_image(image: Any) -> Any:
    """Unlike Pillow's own copy, it keeps the format and the file's name."""
    return restore_image(*_reduce_image(image)[1])


def _reduce_image(image: Any) -> tuple[Any, ...]:
    """Pillow's own way loses a palette's alpha, and gives file images that lack their file."""
    pixels = image.tobytes()  # first, since loading settles the rest
    palette = None
    if image.palette is not None and image.mode in ("P", "PA"):
        mode = image.im.getpalettemode()
        palette = bytes(image.getpalette(mode)), mode
    extras = {name: value for name in ("info", "format", "filename") if (value := getattr(image, name, None))}
    return restore_image, (image.mode, image.size, pixels, palette, extras)


def restore_image(
    mode: str, size: tuple[int, int], pixels: bytes, palette: tuple[bytes, str] | None, extras: dict[str, Any]
) -> Any:
    from PIL import Image

    image = Image.frombytes(mode, size, pixels)
    if palette is not None:
        image.putpalette(*palette)
    vars(image).update(extras)
    return image
