"""Accelerate rebuilds any loader as a stock one. This module, which imports nothing of it, notices that coming."""

import sys
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)


class _Unprepared:
    """Accelerate asks a loader whether it is prepared just before it rebuilds it, which is the moment to step in."""

    def __init__(self, loader_class: type) -> None:
        self._loader_class = loader_class

    def __get__(self, loader: Any, kind: type | None = None) -> bool:
        if loader is not None and "accelerate.accelerator" in sys.modules:
            from unstall.integrations._hooks import accelerate_wrappers

            accelerate_wrappers.enable(self._loader_class)
        return False


def survives_accelerate(kind: _Class) -> _Class:
    """Makes ``Accelerator.prepare`` keep this class of loader, whichever package was imported first."""
    kind._is_accelerate_prepared = _Unprepared(kind)  # type: ignore[attr-defined]
    return kind
