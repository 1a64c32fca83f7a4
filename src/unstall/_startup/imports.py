"""Acts on a package once the program has imported it, without importing it any sooner."""

import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(package: str, action: Callable[[], object]) -> None:
    """Call `action` as soon as the import of `package` is complete, or at once if it is imported already."""
    if sys.modules.get(package) is not None:
        action()
    else:
        sys.meta_path.insert(0, _PostImportHook(package, action))


class _ImportState(threading.local):
    """What one thread is doing inside one `_PostImportHook`."""

    is_searching = False  # the hook is asking the other finders, and so must pass when it is asked in turn
    depth = 0  # how many of the modules that the hook follows are in the middle of their import


class _PostImportHook:
    """A finder that finds nothing itself, and learns when the modules that others find have run.

    It stays on ``sys.meta_path`` until it calls its action. It follows unstall's own modules too: if one of them
    imports the package, the action must wait for it, or it would meet that module half made.
    """

    def __init__(self, package: str, action: Callable[[], object]) -> None:
        self._package = package
        self._action = action
        self._state = _ImportState()
        self._is_package_imported = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """The spec that the other finders give, with a loader that runs the module through `execute`."""
        is_followed = name == self._package or name.startswith("unstall.")
        if self._state.is_searching or not is_followed or name in sys.modules:
            return None
        self._state.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._state.is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _HookedLoader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def execute(self, loader: Any, module: ModuleType) -> None:
        """Run a module with its real loader, and then call the action if there is nothing more to wait for."""
        self._state.depth += 1
        try:
            loader.exec_module(module)
        finally:
            self._state.depth -= 1
        if module.__name__ == self._package:
            self._is_package_imported = True
        is_due = self._is_package_imported and self._state.depth == 0
        if is_due and self in sys.meta_path:
            # A new list, since another thread may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            self._action()


class _HookedLoader:
    """Stands in for a module's loader until the module is about to run, and then puts the real one back."""

    def __init__(self, loader: Any, hook: _PostImportHook) -> None:
        self._loader = loader
        self._hook = hook

    def __getattr__(self, name: str) -> Any:
        # ``self._loader`` would recurse on an instance that has no attributes yet, as while it is being copied.
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ is not None:
            module.__loader__ = self._loader
            module.__spec__.loader = self._loader
        self._hook.execute(self._loader, module)
