"""Loads image files: from the image cache, later and in part, or by Pillow."""

import io
from time import perf_counter
from typing import Any

import xxhash
from PIL import Image, ImageFile, ImageMode

from unstall._transport.image_cache import ImageCache
from unstall._transport.memory import view_of
from unstall._worker.fused import checks, deferred, extensions, pillow
from unstall._worker.fused.jpeg_files import Decode, FromCache
from unstall._worker.fused.log import LOG
from unstall._worker.fused.operations import Operation
from unstall._worker.fused.patches import is_written_in
from unstall._worker.fused.pixels import MODES

MAX_PIXELS = 1 << 26  # of an image that is deferred or cached; Pillow warns of a bomb not far above

_CACHE_DECODER = "unstall_cache"
_KNOWN_CLASSES = {("PIL.JpegImagePlugin", "JpegImageFile"), ("PIL.PngImagePlugin", "PngImageFile")}
# A file is not read at once if it is larger than its pixels, at this size each, and this much for its metadata.
_MAX_BYTES_PER_PIXEL = 8
_MAX_METADATA_BYTES = 1 << 20


class _CacheDecoder(ImageFile.PyDecoder):
    """Takes the place of a file's own decoder. Pillow still does all the rest, such as reading a PNG's last chunks."""

    def decode(self, buffer: Any) -> tuple[int, int]:
        pixels, raw_mode = self.args[:2]
        self.set_as_raw(pixels, raw_mode)
        return -1, 0


class FileLoader:
    """Stands in for ``ImageFile.load``. The wrappers of Pillow's methods own it, for the worker's life."""

    def __init__(self, fuse: bool, cache: ImageCache | None) -> None:
        self._defers = fuse and extensions.HAS_KERNELS
        self._lacks_kernels = fuse and not extensions.HAS_KERNELS
        self._cache = cache
        self._is_unpatched: dict[type, bool] = {}
        if cache is not None:
            Image.register_decoder(_CACHE_DECODER, _CacheDecoder)

    def load(self, image: Any, may_defer: bool) -> Any:
        """Load an image that has not been loaded, and return what Pillow would. It returns None if it defers."""
        if self._lacks_kernels:
            LOG.not_fused(extensions.NO_KERNELS)
        if not self._is_usual(image):
            return pillow.original.load_file(image)
        may_defer = may_defer and self._defers and _can_be_deferred(image)
        size = _decoded_bytes(image)
        data = None
        if self._cache is not None or (may_defer and _can_decode(image)):
            data = _read_file(image)

        key = b""
        address = None
        if self._cache is not None and data is not None:
            key = _key_of(image, data)
            address = self._cache.find(key, size)
        LOG.opened(size, is_cached=address is not None)
        admits = bool(key) and address is None and self._has_room(size)

        if may_defer and data is not None:
            deferred.limit_memory()
            operation = self._operation_for(image, data, address, key if admits else None)
            if operation is not None:
                pillow.mark_loaded(image)
                deferred.defer(image, operation)
                return None
        if address is not None:
            pillow.use_decoder(image, _CACHE_DECODER, (view_of(address, size), image.mode))
            return pillow.original.load_file(image)
        return self._load_with_pillow(image, key if admits else None)

    def _is_usual(self, image: Any) -> bool:
        """Whether this is one picture in a JPEG or PNG file, which Pillow's own code would load."""
        kind = type(image)
        if not is_jpeg_or_png(image):
            self._log_other_format(image)
            return False
        if kind not in self._is_unpatched:
            methods = (kind.load, kind.load_prepare, kind.load_read, kind.load_end)
            self._is_unpatched[kind] = all(is_written_in(method, "PIL") for method in methods)
        if not self._is_unpatched[kind]:
            LOG.not_fused(f"{kind.__name__} has been patched")
            return False
        width, height = image.size
        is_one_tile = len(image.tile) == 1 and image.tile[0][1] == (0, 0, width, height)
        return is_one_tile and width * height <= MAX_PIXELS and not getattr(image, "is_animated", False)

    def _log_other_format(self, image: Any) -> None:
        if self._defers:
            LOG.not_fused(f"Pillow decodes {image.format} files")
        if self._cache is not None:
            LOG.decide("image-cache", f"it does not hold {image.format} files")

    def _has_room(self, size: int) -> bool:
        assert self._cache is not None
        reason = self._cache.why_no_room(size)
        if reason is not None:
            LOG.decide("image-cache", reason)
        return reason is None

    def _operation_for(self, image: Any, data: bytes, address: int | None, key: bytes | None) -> Operation | None:
        """`address` is that of the pixels in the cache. `key` is given if they are to go there."""
        if address is not None:
            assert self._cache is not None
            is_allowed = checks.allows(FromCache.step)
            return FromCache(image.mode, image.size, data, self._cache, address) if is_allowed else None
        if not _can_decode(image):
            return None
        if not extensions.jpeg.is_whole(data, image.size, len(image.mode)):
            LOG.not_fused("Pillow decodes JPEG files that are damaged or have an unusual layout")
            return None
        if key is None:
            return Decode(image.mode, image.size, data)
        return Decode(image.mode, image.size, data, self._cache, key)

    def _load_with_pillow(self, image: Any, key: bytes | None) -> Any:
        start = perf_counter()
        result = pillow.original.load_file(image)
        LOG.decoded(perf_counter() - start)
        if key is not None:
            assert self._cache is not None
            self._cache.put(key, pillow.original.tobytes(image))
        return result


def is_jpeg_or_png(image: Any) -> bool:
    """Whether an image is of exactly one of Pillow's classes for those files."""
    kind = type(image)
    return (kind.__module__, kind.__name__) in _KNOWN_CLASSES


def _can_be_deferred(image: Any) -> bool:
    """Whether loading this file does nothing but make pixels that the kernels know."""
    if image.format != "JPEG":
        LOG.not_fused(f"Pillow decodes {image.format} files")
        return False
    if image.mode not in MODES:
        LOG.not_fused(f"Pillow decodes {image.mode} files")
        return False
    if image.decoderconfig or tuple(image.tile[0][2:]) != (0, (image.mode, "")):
        LOG.not_fused("Pillow decodes files after draft() or thumbnail()")
        return False
    return True


def _can_decode(image: Any) -> bool:
    if not extensions.HAS_DECODER:
        LOG.not_fused(extensions.NO_DECODER)
        return False
    if "progressive" in image.info:
        LOG.not_fused("Pillow decodes progressive JPEG files")
        return False
    return checks.allows(Decode.step)


def _decoded_bytes(image: Any) -> int:
    """Return the length of ``image.tobytes()``."""
    width, height = image.size
    if image.mode == "1":
        return int((width + 7) // 8 * height)
    mode = ImageMode.getmode(image.mode)
    return int(width * height * len(mode.bands) * int(mode.typestr[2:]))


def _read_file(image: Any) -> bytes | None:
    """Return the whole file. If it cannot be read, Pillow is left to say why."""
    width, height = image.size
    limit = _MAX_BYTES_PER_PIXEL * width * height + _MAX_METADATA_BYTES
    try:
        length = image.fp.seek(0, io.SEEK_END)
        if type(length) is not int or length > limit:
            return None
        image.fp.seek(0)
        data = image.fp.read(length)
    except Exception:
        return None
    return data if type(data) is bytes and len(data) == length else None


def _key_of(image: Any, data: bytes) -> bytes:
    """Hash all that decides the pixels: the file's content, and what has been asked of the decoder."""
    settings = (image.mode, image.size, tuple(image.tile[0]), image.decoderconfig, ImageFile.LOAD_TRUNCATED_IMAGES)
    return xxhash.xxh3_128_digest(data, xxhash.xxh3_64_intdigest(repr(settings).encode()))
