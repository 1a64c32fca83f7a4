"""Turns single items into bytes, and back. Stored format: ``PackedList`` and ``cache`` save what is written here."""

import io
import pickle
import sys
import types
from collections.abc import Callable, Hashable
from typing import IO, Any

from unstall._transport.pickling import Pickler

_PROTOCOL = 5
_IMAGE_ATTRIBUTES = ("info", "format", "filename")


class Encoder(Pickler):
    """A pickler that keeps Pillow images whole, and can refer to classes and functions that have no importable name.

    Whoever has items to write makes one, and drops it afterwards.

    Args:
        file: Where the bytes go.
        key_of: Called with each class and function. It returns a key, which `decode` will pass to its `look_up`; or
            None, to have it pickled by its name.
    """

    def __init__(self, file: IO[bytes], key_of: Callable[[Any], Hashable | None]) -> None:
        super().__init__(file, _PROTOCOL)
        self._key_of = key_of

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), type | types.FunctionType):
            key = self._key_of(value)
            if key is None:
                return NotImplemented
            return definition, (key,)
        if is_image(value):
            return restore_image, _image_state(value)
        return super().reducer_override(value)


def definition(key: Hashable) -> Any:
    """Stands in a pickle for the `look_up` that `decode` is given, and fails if the pickle is loaded in another way.

    Stored format: users' pickles and cache files hold this function's path.
    """
    raise LookupError(key)


class _Decoder(pickle.Unpickler):
    """Loads one item, with `look_up` in the place of `definition`."""

    look_up: Callable[[Any], Any]

    def find_class(self, module: str, name: str) -> Any:
        imported = super().find_class(module, name)
        if imported is definition:
            return self.look_up
        return imported


def decode(data: bytes | memoryview, look_up: Callable[[Any], Any]) -> Any:
    """Load what an `Encoder` wrote. `look_up` gives the class or the function for each key."""
    decoder = _Decoder(io.BytesIO(data))
    decoder.look_up = look_up
    return decoder.load()


def is_importable(value: Any) -> bool:
    """Whether pickle can find a class or a function by its name."""
    named: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        named = getattr(named, name, None)
    return named is value or value.__module__ == "builtins"


def is_image(value: Any) -> bool:
    """Whether the value is an image of one of Pillow's own classes. This does not import Pillow."""
    return type(value).__module__.startswith("PIL.") and isinstance(value, sys.modules["PIL.Image"].Image)


def copy_image(image: Any) -> Any:
    """Copy a Pillow image. Unlike Pillow's own copy, this keeps the format and the file's name."""
    return restore_image(*_image_state(image))


def _image_state(image: Any) -> tuple[Any, ...]:
    """The arguments of `restore_image`.

    Pillow's own pickling loses a palette's alpha, and gives file images that lack their file.
    """
    pixels = image.tobytes()  # first, since loading the pixels settles the rest
    palette = None
    if image.palette is not None and image.mode in ("P", "PA"):
        palette_mode = image.im.getpalettemode()
        palette = (bytes(image.getpalette(palette_mode)), palette_mode)
    attributes = {}
    for name in _IMAGE_ATTRIBUTES:
        value = getattr(image, name, None)
        if value:
            attributes[name] = value
    return image.mode, image.size, pixels, palette, attributes


def restore_image(
    mode: str, size: tuple[int, int], pixels: bytes, palette: tuple[bytes, str] | None, attributes: dict[str, Any]
) -> Any:
    """Rebuild an image. Stored format: users' pickles and cache files hold this path, and the arguments' order."""
    from PIL import Image

    image = Image.frombytes(mode, size, pixels)
    if palette is not None:
        image.putpalette(*palette)
    vars(image).update(attributes)
    return image
