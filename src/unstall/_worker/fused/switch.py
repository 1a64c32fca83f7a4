"""Turns the fused path on in a worker, for the libraries that the user's code has imported so far."""

import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from unstall._transport.image_cache import ImageCache
from unstall._worker.fused import extensions, patches, vision
from unstall._worker.fused.log import LOG

if TYPE_CHECKING:
    from unstall._worker.fused.methods import Deferrer
    from unstall._worker.fused.small.batches import SmallImages
    from unstall._worker.fused.transforms import TransformRunner

_PILLOW = "PIL.Image"


def import_ahead() -> None:
    """In the main process, import what each forked worker would otherwise import for itself. It patches nothing."""
    if _PILLOW in sys.modules:
        importlib.import_module("unstall._worker.fused.small.batches")


def _is_imported(name: str) -> bool:
    """It is False too while another thread is importing the module."""
    module = sys.modules.get(name)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


class ImageSwitch:
    """Wraps each library once it has been imported. A worker owns one for as long as it runs.

    It patches those libraries for the whole process, so the main process must not make one.
    """

    def __init__(self, fuse: bool, cache: ImageCache | None, has_threads: bool = False, measures: bool = False) -> None:
        """With `measures`, the decoding of files is measured even if nothing is fused or cached."""
        patches.restore_all()  # a Ray actor, or a worker's own worker, may have been set up before
        LOG.clear()
        self._fuse = fuse
        self._cache = cache
        self._has_threads = has_threads
        self._deferrer: Deferrer | None = None
        self._runner: TransformRunner | None = None
        self._waiting: dict[str, Callable[[], None]] = {}  # what wraps each library, by the name of its module
        if fuse or measures or cache is not None:
            self._waiting[_PILLOW] = self._wrap_pillow
        if fuse:
            self._waiting |= {vision.V1: self._wrap_v1, vision.V2: self._wrap_v2}

    def update(self) -> None:
        """Wrap what has been imported since the last call. A dataset may import Pillow only as it loads."""
        for name in tuple(self._waiting):
            if name in self._waiting and _is_imported(name):
                self._waiting.pop(name)()

    def small_images(self, dataset: Any) -> "SmallImages | None":
        """Return what makes whole batches of this dataset's samples, if it is one of those that are known."""
        if self._runner is None:
            return None
        from unstall._worker.fused.small.batches import SmallImages

        return SmallImages.of(dataset, self._runner)

    def _wrap_pillow(self) -> None:
        from unstall._worker.fused import checks, files, jpeg_files, methods, pillow

        checks.forget()
        jpeg_files.Decode.whole_files_left = 0
        pillow.save_originals()
        patched = pillow.patched_function()
        if patched is not None:
            if self._fuse:
                LOG.not_fused(f"{patched} has been patched")
            if self._cache is not None:
                LOG.decide("image-cache", f"it is not used, since {patched} has been patched")
            self._waiting.clear()
            return
        failure = None if self._cache is None else self._cache.open()
        if failure is not None:
            LOG.decide("image-cache", failure)
        loader = files.FileLoader(self._fuse, None if failure else self._cache)
        methods.wrap_loading(loader)
        if self._fuse and extensions.HAS_KERNELS:
            self._deferrer = methods.Deferrer(loader)
            methods.wrap_methods(self._deferrer)

    def _wrap_v1(self) -> None:
        from unstall._worker.fused import transforms

        vision.forget()
        self._runner = transforms.TransformRunner(self._deferrer, self._has_threads)
        transforms.wrap_v1(self._runner)
        if self._deferrer is not None:
            transforms.wrap_v1_hue(self._deferrer)

    def _wrap_v2(self) -> None:
        from unstall._worker.fused import transforms

        vision.forget()
        if self._runner is not None:
            transforms.wrap_v2(self._runner)
        if self._deferrer is not None:
            transforms.wrap_v2_hue(self._deferrer)
