"""Puts into words where an object lies, such as ``dataset.transform.steps[0]``. It runs no user code."""

import types
from typing import Any

from unstall._inspect import children
from unstall._inspect.shallow import ShallowFingerprint
from unstall._inspect.snapshot import Change, entries_of
from unstall._inspect.visits.containers import MAX_SHORT_LENGTH

_MAX_STEPS = 12


class Paths:
    """Names the objects of one fingerprint. Whoever needs a name makes one, and drops it."""

    def __init__(self, fingerprint: ShallowFingerprint, roots: list[tuple[str, Any]]) -> None:
        """`roots` has the objects that the walk began from, each after its name."""
        self._fingerprint = fingerprint
        self._root_names: dict[int, str] = {id(root): name for name, root in reversed(roots)}

    def of_change(self, change: Change) -> str:
        """Name what has changed."""
        if not change.is_attribute:
            return self.of(change.owner)
        return self._of_entry(change.owner, change.key, _MAX_STEPS)

    def of(self, value: Any, steps_left: int = _MAX_STEPS) -> str:
        """Name an object that the walk has reached. One with no better name goes by that of what holds it."""
        if id(value) in self._root_names:
            return self._root_names[id(value)]
        if issubclass(type(value), type | types.FunctionType):
            return f"{value.__name__}"
        parent = self._fingerprint.parents.get(id(value))
        if parent is None or not steps_left:
            return f"a {type(value).__name__}"
        for (owner, name), held in zip(self._fingerprint.variables, self._fingerprint.variable_values(), strict=True):
            if held is value and (owner is parent or type(parent) is types.FunctionType):
                return self._of_entry(owner, name, steps_left - 1)
        if children.stored_length(parent) <= MAX_SHORT_LENGTH:
            for key, entry in entries_of(parent).items():
                if entry is value:
                    return self._of_entry(parent, key, steps_left - 1)
        return self.of(parent, steps_left - 1)

    def _of_entry(self, owner: Any, key: Any, steps_left: int) -> str:
        is_closure = type(owner) is types.FunctionType and key in owner.__code__.co_freevars
        if children.is_globals(owner) or is_closure:
            return str(key)
        if not issubclass(type(owner), (dict, *children.COLLECTION_TYPES)):
            return f"{self.of(owner, steps_left)}.{key}"
        return f"{self.of(owner, steps_left)}[{children.label_of(key)}]"
