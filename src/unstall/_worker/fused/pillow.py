"""Every use of a private name of Pillow's, and Pillow's functions as they were before `methods` wrapped them."""

from types import SimpleNamespace
from typing import Any

from PIL import Image, ImageFile

from unstall._worker.fused.patches import is_written_in

# The attribute in which an image holds its pixels. Since Pillow 11, ``im`` is a property over it.
CORE = "_im" if isinstance(vars(Image.Image).get("im"), property) else "im"

WRAPPED_METHODS = (
    "convert",
    "copy",
    "crop",
    "filter",
    "histogram",
    "load",
    "point",
    "resize",
    "tobytes",
    "transform",
    "transpose",
)
WRAPPED_FUNCTIONS = ("blend", "new")

# Each of those by its name, and ``ImageFile.load`` as ``load_file``.
original = SimpleNamespace()


def save_originals() -> None:
    """Call it while nothing is wrapped."""
    for name in WRAPPED_METHODS:
        setattr(original, name, getattr(Image.Image, name))
    for name in WRAPPED_FUNCTIONS:
        setattr(original, name, getattr(Image, name))
    original.load_file = ImageFile.ImageFile.load


def patched_function() -> str | None:
    """Return the name of a function that fusing would pass by, and that the user has replaced."""
    passed_by: dict[Any, tuple[str, ...]] = {
        Image.Image: (*WRAPPED_METHODS, "_new", "_crop", "frombytes"),
        Image: (*WRAPPED_FUNCTIONS, "_getdecoder"),
        ImageFile.ImageFile: ("load", "load_prepare", "load_end"),
    }
    for owner, names in passed_by.items():
        for name in names:
            if not is_written_in(getattr(owner, name), "PIL"):
                return f"{owner.__name__}.{name}"
    return None


def derive(parent: Image.Image, pixels: Any) -> Image.Image:
    """Return a new image as Pillow's methods make one, with a copy of the parent's ``info``.

    Only the `mode` and the `size` of `pixels` are read.
    """
    return parent._new(pixels)


def is_unloaded_file(image: Any) -> bool:
    return bool(vars(image).get("tile")) and vars(image).get(CORE, True) is None


def mark_loaded(image: Any) -> None:
    """Leave an image's file as loading it would."""
    image.tile = []
    image.map = None
    image.readonly = 0
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    image.fp = None


def use_decoder(image: Any, name: str, arguments: tuple[Any, ...]) -> None:
    """Have a file of one tile loaded by another decoder."""
    tile = image.tile[0]
    _, box, offset, _ = tile
    fields = (name, box, offset, arguments)
    image.tile = [fields if type(tile) is tuple else type(tile)(*fields)]


save_originals()
