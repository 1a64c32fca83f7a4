"""Runs a callback just before a generator is next used, so that one which a sample leaves alone needs no seed.

A generator keeps its identity throughout. From its first use until it is made to wait again, it is an ordinary one.
"""

import functools
import random
import types
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from unstall._inspect import kinds
from unstall._inspect.code import is_foundation
from unstall._inspect.kinds import Kind
from unstall._util.package import package_of

_NUMPY_TYPES = (np.random.Generator, np.random.RandomState)
_PYTHON_METHODS = ("random", "getrandbits", "gauss", "getstate", "setstate", "seed")  # the others call these
# These libraries have compiled objects, but none that keeps a pointer to the bits of a NumPy generator.
_WITHOUT_POINTERS = frozenset({"pandas", "PIL", "tokenizers"})


class Trigger:
    """Belongs to one generator. After `arm`, that generator's next use calls `on_use` first."""

    def __init__(self, generator: Any, on_use: Callable[[], None]) -> None:
        self._generator = generator
        self._on_use = on_use
        self._is_armed = False

    def arm(self) -> None:
        self._intercept()
        self._is_armed = True

    def disarm(self) -> None:
        if self._is_armed:
            self._is_armed = False
            self._restore()

    def fire(self) -> None:
        if self._is_armed:
            self.disarm()
            self._on_use()

    def _intercept(self) -> None:
        raise NotImplementedError

    def _restore(self) -> None:
        raise NotImplementedError


class _PythonTrigger(Trigger):
    """Every use of a ``random.Random`` goes through a few methods. An armed one has attributes that hide them."""

    def __init__(self, generator: Any, on_use: Callable[[], None]) -> None:
        super().__init__(generator, on_use)
        self._stand_ins = {name: functools.partial(self._call, getattr(generator, name)) for name in _PYTHON_METHODS}

    def _call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.fire()
        return method(*args, **kwargs)

    def _intercept(self) -> None:
        vars(self._generator).update(self._stand_ins)

    def _restore(self) -> None:
        attributes = vars(self._generator)
        for name in _PYTHON_METHODS:
            del attributes[name]


class _NumpyTrigger(Trigger):
    """A NumPy generator takes its bit generator's lock for every draw. An armed one has stand-ins for both."""

    def __init__(self, generator: Any, on_use: Callable[[], None]) -> None:
        super().__init__(generator, on_use)
        self.bits = _bits_of(generator)
        kind: Any = type(self.bits)
        self._stand_in: object = object.__new__(_stand_in_class(kind))
        object.__setattr__(self._stand_in, "trigger", self)
        self._is_attaching = False

    def _intercept(self) -> None:
        self._is_attaching = True
        self._generator.__init__(self._stand_in)
        self._is_attaching = False

    def _restore(self) -> None:
        self._generator.__init__(self.bits)

    def attribute_of_bits(self, name: str) -> Any:
        if self._is_attaching and name == "lock":
            return self
        self.fire()
        return getattr(self.bits, name)

    def __enter__(self) -> None:
        self.fire()

    def __exit__(self, *exception: object) -> None:
        pass


class _BitsStandIn:
    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "trigger").attribute_of_bits(name)

    def __setattr__(self, name: str, value: Any) -> None:
        trigger = object.__getattribute__(self, "trigger")
        trigger.fire()
        setattr(trigger.bits, name, value)


@functools.cache
def _stand_in_class(kind: type) -> type:
    """SciPy and others make a new bit generator by calling the type of the one that they were given."""
    return type(kind.__name__, (_BitsStandIn,), {"__new__": lambda _, *args, **kwargs: kind(*args, **kwargs)})


def trigger_for(generator: Any, on_use: Callable[[], None]) -> Trigger:
    """For one of those that `deferrable` has named."""
    kind = _PythonTrigger if type(generator) is random.Random else _NumpyTrigger
    return kind(generator, on_use)


def deferrable(generators: list[Any], reachable: Collection[Any]) -> set[int]:
    """The ids of the generators whose every use a trigger would notice, given all that the dataset can reach."""
    if not generators:
        return set()
    # A stored method such as `rng.random` goes straight to C, and so does a bit generator that is held twice.
    bound = {id(value.__self__) for value in reachable if type(value) is types.BuiltinFunctionType}
    holders = Counter(id(_bits_of(generator)) for generator in generators)
    numpy_can_wait = _numpy_allows_it() and not any(map(_may_point_to_bits, reachable))
    found = set()
    for generator in generators:
        if type(generator) is random.Random:
            can_wait = id(generator) not in bound and vars(generator).keys().isdisjoint(_PYTHON_METHODS)
        else:
            can_wait = numpy_can_wait and type(generator) in _NUMPY_TYPES and holders[id(_bits_of(generator))] == 1
        if can_wait:
            found.add(id(generator))
    return found


def _may_point_to_bits(value: Any) -> bool:
    """A compiled object, such as one of SciPy's samplers, can draw without the generator's knowledge."""
    if kinds.kind_of(type(value)) not in (Kind.PICKLED, Kind.OPAQUE) or kinds.is_known_handle(value):
        return False
    module = type(value).__module__
    return not is_foundation(module) and package_of(module) not in _WITHOUT_POINTERS


def _bits_of(generator: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        return getattr(generator, "_bit_generator", generator)
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator


@functools.cache
def _numpy_allows_it() -> bool:
    """Tries a trigger on the installed NumPy, which promises nothing of the kind."""
    try:
        return all(map(_draws_as_if_seeded, _NUMPY_TYPES))
    except Exception:
        return False


def _draws_as_if_seeded(kind: Any) -> bool:
    bits = np.random.PCG64(0)
    generator = kind(bits)
    _NumpyTrigger(generator, functools.partial(np.random.PCG64.__init__, bits, 1)).arm()
    return bool(generator.random() == kind(np.random.PCG64(1)).random())
