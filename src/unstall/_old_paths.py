"""Keeps importable the private paths that users' pickles hold, for the classes that have moved since.

Pickles and cache files also hold paths that have not moved. ``tests/saved`` has a sample of each.
"""

import importlib
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

# For each module that is gone: the names that pickles take from it, and their module and name today.
_MOVED: dict[str, dict[str, tuple[str, str]]] = {
    "unstall._accelerate": {
        "_Carrier": ("unstall.integrations._hooks.accelerate_wrappers", "_Carrier"),
        "_Dispatcher": ("unstall.integrations._hooks.accelerate_wrappers", "_PreparedDispatcher"),
        "_Shard": ("unstall.integrations._hooks.accelerate_wrappers", "_PreparedShard"),
    },
    "unstall._arguments": {
        "AutoWorkers": ("unstall._config.arguments", "AutoWorkers"),
        "DefaultFactor": ("unstall._config.arguments", "DefaultFactor"),
    },
    "unstall._engine": {},
    "unstall._engine.tally": {"BadSample": ("unstall", "BadSample")},
    "unstall._install": {"install": ("unstall", "install"), "uninstall": ("unstall", "uninstall")},
}


class _MovedModule(types.ModuleType):
    """Stands in ``sys.modules`` for a module that is gone, for as long as the process lives.

    It imports nothing until one of its names is asked for.
    """

    def __getattr__(self, name: str) -> Any:
        moved = _MOVED[self.__name__]
        if name not in moved:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, new_name = moved[name]
        return getattr(importlib.import_module(module), new_name)


def register() -> None:
    """Make the old paths importable. It is called once, when ``unstall`` is imported."""
    for name in _MOVED:
        module = _MovedModule(name)
        module.__spec__ = ModuleSpec(name, loader=None)  # or ``importlib.util.find_spec`` would raise
        sys.modules[name] = module
