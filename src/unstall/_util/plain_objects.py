"""Takes apart, and puts together again, the objects that users' states commonly hold beside built-in data.

An object is described by a kind and by parts, which `typed_json` can write. Both are a stored format. A class is named
there, and is looked up among the modules that are imported already. No constructor or method of the user's is called.
"""

import dataclasses
import enum
import pathlib
import random
import sys
from collections import Counter, defaultdict
from typing import Any

import numpy as np
import torch

_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, list, set, dict)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def take_apart(value: Any) -> tuple[str, list[Any]] | None:
    """Return the kind and the parts of an object, or None if it is not of a kind that this module knows."""
    cls = type(value)
    if cls is range:
        return "range", [value.start, value.stop, value.step]
    if cls is Counter:
        return "counter", [dict(value)]
    if cls is defaultdict and value.default_factory in _FACTORIES.values():
        return "defaultdict", [value.default_factory.__name__, dict(value)]
    if isinstance(value, pathlib.Path):
        return "path", [str(value)]
    return _take_generator_apart(value) or _take_record_apart(value)


def _take_generator_apart(value: Any) -> tuple[str, list[Any]] | None:
    cls = type(value)
    if cls is random.Random:
        return "random", [value.getstate()]
    if cls is np.random.RandomState:
        return "numpy-legacy", [value.get_state(legacy=False)]
    if cls is np.random.Generator and type(value.bit_generator).__name__ in _BIT_GENERATORS:
        return "numpy", [value.bit_generator.state]
    if cls is torch.Generator and value.device.type == "cpu":
        return "torch", [value.get_state()]
    return None


def _take_record_apart(value: Any) -> tuple[str, list[Any]] | None:
    cls = type(value)
    names = [cls.__module__, cls.__qualname__]
    if "<locals>" in cls.__qualname__:
        return None
    if cls.__module__ == "__mp_main__":  # a spawned worker's name for the script
        names[0] = "__main__"
    if isinstance(value, enum.Enum) and value.name in type(value).__members__:
        return "enum", [*names, value.name]
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return "namedtuple", [*names, list(value)]
    if dataclasses.is_dataclass(cls):
        return "dataclass", [*names, {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}]
    return None


def put_together(kind: str, parts: list[Any]) -> Any:
    """The reverse of `take_apart`. Raises TypeError if a class cannot be found."""
    if kind == "range":
        return range(*parts)
    if kind == "counter":
        return Counter(parts[0])
    if kind == "defaultdict":
        return defaultdict(_FACTORIES[parts[0]], parts[1])
    if kind == "path":
        return pathlib.Path(parts[0])
    if kind in ("enum", "namedtuple", "dataclass"):
        return _put_record_together(kind, *parts)
    return _put_generator_together(kind, parts[0])


def _put_generator_together(kind: str, state: Any) -> Any:
    if kind == "random":
        generator = random.Random()
        generator.setstate(state)
        return generator
    if kind == "torch":
        return torch.Generator().set_state(state)
    algorithm = state["bit_generator"]
    if algorithm not in _BIT_GENERATORS:
        raise TypeError(f"{algorithm!r} is not one of NumPy's generators")
    bits = getattr(np.random, algorithm)()
    if kind == "numpy":
        bits.state = state
        return np.random.Generator(bits)
    legacy = np.random.RandomState(bits)
    legacy.set_state(state)
    return legacy


def _put_record_together(kind: str, module: str, name: str, contents: Any) -> Any:
    cls: Any = sys.modules.get(module)
    for part in name.split("."):
        cls = getattr(cls, "__dict__", {}).get(part)
    if isinstance(cls, type):
        if kind == "enum" and issubclass(cls, enum.Enum):
            return cls[contents]
        if kind == "namedtuple" and issubclass(cls, tuple):
            return tuple.__new__(cls, contents)
        if kind == "dataclass" and dataclasses.is_dataclass(cls):
            record = object.__new__(cls)
            for field in dataclasses.fields(cls):
                if field.name in contents:
                    object.__setattr__(record, field.name, contents[field.name])
            return record
    raise TypeError(f"The state holds a {module}.{name}, and this program has no such {kind}.")
