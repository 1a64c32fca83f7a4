"""Notices when Accelerate is about to rebuild one of unstall's loaders as one of torch's, and steps in.

This module does not import Accelerate. `accelerate_wrappers` does, and is imported only at that moment.
"""

import sys
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)


class _PreparedFlag:
    """A descriptor on the class of loader, for the attribute that tells Accelerate whether a loader is prepared.

    It always reads False. Accelerate reads it just before it rebuilds a loader, so reading it enables the wrappers.
    """

    def __init__(self, loader_class: type) -> None:
        self._loader_class = loader_class

    def __get__(self, loader: Any, owner: type | None = None) -> bool:
        if loader is not None and "accelerate.accelerator" in sys.modules:
            from unstall.integrations._hooks import accelerate_wrappers

            accelerate_wrappers.enable(self._loader_class)
        return False


def survives_accelerate(loader_class: _Class) -> _Class:
    """A class decorator. It makes ``Accelerator.prepare`` keep the class, whichever package was imported first."""
    loader_class._is_accelerate_prepared = _PreparedFlag(loader_class)  # type: ignore[attr-defined]
    return loader_class
