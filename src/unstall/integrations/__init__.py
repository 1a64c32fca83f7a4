"""Adapters for trainers. Each module imports its trainer, so none is imported until it is named."""

import importlib as _importlib
import typing as _typing

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        if name not in ("accelerate", "lightning"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _importlib.import_module(f"{__name__}.{name}")
