"""The operations that begin with a JPEG file: decoding it, or taking its pixels from the image cache."""

import io
from time import perf_counter
from typing import Any

from PIL import Image

from unstall._transport.image_cache import ImageCache
from unstall._worker.fused import pillow
from unstall._worker.fused.extensions import jpeg, kernels
from unstall._worker.fused.log import LOG
from unstall._worker.fused.operations import Operation
from unstall._worker.fused.pixels import Box, Pixels, Size, from_kernel, from_pillow, packed, size_of

# After a file has had to be decoded a second time, so many more are decoded whole at once.
_WHOLE_FILES_AFTER_REUSE = 32
# For a smaller file, having Pillow read the header again takes longer than copying the pixels.
_MIN_DIRECT_PIXELS = 1 << 19


class JpegFile(Operation):
    """A file that Pillow is known to load without an error."""

    def __init__(self, mode: str, size: Size, data: bytes) -> None:
        super().__init__(mode, size)
        self._data = data
        Operation.taken_bytes += len(data)

    def run_pillow(self, *inputs: Image.Image) -> Any:
        from PIL.JpegImagePlugin import JpegImageFile  # opening the file has imported it

        image = JpegImageFile(io.BytesIO(self._data))
        pillow.original.load_file(image)
        return image


class Decode(JpegFile):
    """Decodes as little as it can, unless the image cache is to have the pixels."""

    step = "JPEG decoding"
    whole_files_left = 0  # for the process; a pipeline that takes several crops of each file keeps it above 0

    def __init__(self, mode: str, size: Size, data: bytes, cache: ImageCache | None = None, key: bytes = b"") -> None:
        super().__init__(mode, size, data)
        self._cache = cache
        self._key = key
        self._first_box: Box | None = None

    def render(self, box: Box) -> Pixels:
        if self._first_box is None:
            self._first_box = box
        elif box != self._first_box:
            Decode.whole_files_left = _WHOLE_FILES_AFTER_REUSE
        return super().render(box)

    def box_to_make(self, box: Box) -> Box:
        if Decode.whole_files_left > 0:
            Decode.whole_files_left -= 1
            return self.whole
        return box if self._cache is None else self.whole

    def make(self, box: Box) -> Pixels:
        start = perf_counter()
        fields = jpeg.decode(self._data, self.size, len(self.mode), box)
        if fields is None:
            LOG.not_fused("Pillow decodes damaged JPEG files")
            pixels = from_pillow(self.run_pillow()).region(box)
        else:
            pixels = Pixels(*fields)
        LOG.decoded(perf_counter() - start)
        if self._cache is not None:
            self._cache.put(self._key, kernels.pack(pixels, len(self.mode)))
        return pixels

    def make_directly(self) -> Any:
        if self.made is not None or self._cache is not None or self.size[0] * self.size[1] < _MIN_DIRECT_PIXELS:
            return None
        start = perf_counter()
        image = self.run_pillow()
        LOG.decoded(perf_counter() - start)
        return image


class FromCache(JpegFile):
    """Copies only the part that is needed."""

    step = "reading the image cache"

    def __init__(self, mode: str, size: Size, data: bytes, cache: ImageCache, address: int) -> None:
        super().__init__(mode, size, data)
        self._cache = cache  # which keeps the address valid
        self._address = address

    def make(self, box: Box) -> Pixels:
        return from_kernel(kernels.unpack(packed(self._address, self.mode, self.size, box)), size_of(box))
