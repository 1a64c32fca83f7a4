"""The two C extensions, either of which may be missing, and what to tell the user then."""

import importlib
from typing import TYPE_CHECKING, Any

_CURE = "Install {needs}, then install unstall again with pip's --force-reinstall --no-deps --no-cache-dir"
NO_KERNELS = "unstall was installed without its C kernels. " + _CURE.format(
    needs="a C compiler and the headers of Python and libjpeg-turbo (apt install gcc python3-dev libjpeg-dev)"
)
NO_DECODER = "Pillow decodes whole files, since unstall was installed without its JPEG decoder. " + _CURE.format(
    needs="libjpeg-turbo with its headers (apt install libjpeg-dev)"
)


def _import(name: str) -> Any:
    try:
        return importlib.import_module(f"{__package__}.{name}")
    except ImportError:
        return None


if TYPE_CHECKING:
    from unstall._worker.fused import _jpeg as jpeg
    from unstall._worker.fused import _kernels as kernels
else:
    kernels = _import("_kernels")
    jpeg = _import("_jpeg")

HAS_KERNELS = kernels is not None
HAS_DECODER = HAS_KERNELS and jpeg is not None

__all__ = ["HAS_DECODER", "HAS_KERNELS", "NO_DECODER", "NO_KERNELS", "jpeg", "kernels"]
