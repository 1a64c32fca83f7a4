"""Act on a package once the program has imported it, without importing it any sooner."""

import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(package: str, action: Callable[[], object]) -> None:
    """Call `action` as soon as the import of `package` is complete, or now if it is imported already."""
    if sys.modules.get(package) is not None:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(package, action))


class _ThreadState(threading.local):
    searching = False
    depth = 0


class _Watcher:
    """A finder that finds nothing itself, and learns when the modules that others find have run.

    It follows unstall's own modules too: if one of them imports the package, the action must wait for it,
    or it would meet that module half made.
    """

    def __init__(self, package: str, action: Callable[[], object]) -> None:
        self._package, self._action = package, action
        self._thread = _ThreadState()
        self._arrived = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if self._thread.searching or not (name == self._package or name.startswith("unstall.")):
            return None
        self._thread.searching = True
        try:
            spec = importlib.util.find_spec(name) if name not in sys.modules else None
        finally:
            self._thread.searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _WatchedLoader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def execute(self, loader: Any, module: ModuleType) -> None:
        self._thread.depth += 1
        try:
            loader.exec_module(module)
        finally:
            self._thread.depth -= 1
        self._arrived |= module.__name__ == self._package
        if self._arrived and not self._thread.depth and self in sys.meta_path:
            # A new list, since another thread may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            self._action()


class _WatchedLoader:
    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ is not None:
            module.__loader__ = module.__spec__.loader = self._loader
        self._watcher.execute(self._loader, module)
