"""Runs a callback just before a generator is next used, so that one which a sample leaves alone needs no seed.

The generator stays the same object throughout. From its first use until its trigger is armed again, it is an ordinary
generator and runs at full speed.
"""

import functools
import random
import types
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from unstall._inspect import kinds
from unstall._inspect.kinds import Kind
from unstall._inspect.ownership import is_core_module
from unstall._rng.generators import bit_generator_of
from unstall._util.package import package_of

_PYTHON_METHODS = ("random", "getrandbits", "gauss", "getstate", "setstate", "seed")  # the others call these
# These libraries have compiled objects, but none that keeps a pointer to the bits of a NumPy generator.
_PACKAGES_WITHOUT_POINTERS = frozenset({"pandas", "PIL", "tokenizers"})


class Trigger:
    """Calls `on_use` just before one generator's first use after each `arm`.

    A worker's seeder keeps its triggers as long as the worker lives. A call trace keeps its own for one call.
    """

    def __init__(self, generator: Any, on_use: Callable[[], None]) -> None:
        self._generator = generator
        self._on_use = on_use
        self._is_armed = False

    def arm(self) -> None:
        """Begin to wait for the generator's next use."""
        self._intercept()
        self._is_armed = True

    def disarm(self) -> None:
        """Make the generator an ordinary one again, without calling `on_use`."""
        if self._is_armed:
            self._is_armed = False
            self._restore()

    def fire(self) -> None:
        """If the trigger is armed, disarm it and call `on_use`."""
        if self._is_armed:
            self.disarm()
            self._on_use()

    def _intercept(self) -> None:
        raise NotImplementedError

    def _restore(self) -> None:
        raise NotImplementedError


class _PythonTrigger(Trigger):
    """Every use of a ``random.Random`` goes through a few methods. While armed, instance attributes hide them."""

    def __init__(self, generator: Any, on_use: Callable[[], None]) -> None:
        super().__init__(generator, on_use)
        self._proxies = {
            name: functools.partial(self._fire_and_call, getattr(generator, name)) for name in _PYTHON_METHODS
        }

    def _fire_and_call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.fire()
        return method(*args, **kwargs)

    def _intercept(self) -> None:
        vars(self._generator).update(self._proxies)

    def _restore(self) -> None:
        attributes = vars(self._generator)
        for name in _PYTHON_METHODS:
            del attributes[name]


class _NumpyTrigger(Trigger):
    """A NumPy generator takes its bit generator's lock for every draw.

    While armed, the generator has a proxy for its bit generator, and this trigger for the lock. Using either fires it.
    """

    def __init__(self, generator: Any, on_use: Callable[[], None]) -> None:
        super().__init__(generator, on_use)
        self.bits = bit_generator_of(generator)
        bits_class: Any = type(self.bits)
        self._proxy: object = object.__new__(_proxy_class(bits_class))
        object.__setattr__(self._proxy, "trigger", self)
        self._is_attaching = False  # the generator's ``__init__`` is running, and will keep the lock that it is given

    def _intercept(self) -> None:
        self._is_attaching = True
        self._generator.__init__(self._proxy)
        self._is_attaching = False

    def _restore(self) -> None:
        self._generator.__init__(self.bits)

    def attribute_of_bits(self, name: str) -> Any:
        """Look up an attribute on behalf of the proxy."""
        if self._is_attaching and name == "lock":
            return self
        self.fire()
        return getattr(self.bits, name)

    def __enter__(self) -> None:
        self.fire()

    def __exit__(self, *exception: object) -> None:
        pass


class _BitGeneratorProxy:
    """Takes the place of an armed generator's bit generator. Any access fires its trigger and goes to the real one."""

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "trigger").attribute_of_bits(name)

    def __setattr__(self, name: str, value: Any) -> None:
        trigger = object.__getattribute__(self, "trigger")
        trigger.fire()
        setattr(trigger.bits, name, value)


@functools.cache
def _proxy_class(bits_class: type) -> type:
    """Return a class of proxy that has the name of `bits_class`, and makes a real bit generator when it is called.

    SciPy and others make a new bit generator by calling the type of the one that they were given.
    """

    def make_real(_proxy_class: type, /, *args: Any, **kwargs: Any) -> Any:
        return bits_class(*args, **kwargs)

    return type(bits_class.__name__, (_BitGeneratorProxy,), {"__new__": make_real})


# By exact type, since a subclass may draw in ways that a trigger does not see.
_TRIGGERS: dict[type, type[Trigger]] = {
    random.Random: _PythonTrigger,
    np.random.Generator: _NumpyTrigger,
    np.random.RandomState: _NumpyTrigger,
}


def trigger_for(generator: Any, on_use: Callable[[], None]) -> Trigger:
    """Return a trigger, not yet armed, for a generator that `deferrable` has accepted."""
    return _TRIGGERS[type(generator)](generator, on_use)


def deferrable(generators: list[Any], reachable: Collection[Any]) -> set[int]:
    """Return the ids of the generators whose every use a trigger would notice.

    `reachable` is every object that the dataset can reach, since some of those can draw without going through the
    generator.
    """
    if not generators:
        return set()
    # A stored method such as `rng.random` goes straight to C, and so does a bit generator that is held twice.
    with_stored_method = {id(value.__self__) for value in reachable if type(value) is types.BuiltinFunctionType}
    holders_of_bits = Counter(id(bit_generator_of(generator)) for generator in generators)
    numpy_is_deferrable = _numpy_triggers_work() and not any(map(_may_point_to_bits, reachable))

    def is_deferrable(generator: Any) -> bool:
        trigger_class = _TRIGGERS.get(type(generator))
        if trigger_class is _PythonTrigger:
            return id(generator) not in with_stored_method and vars(generator).keys().isdisjoint(_PYTHON_METHODS)
        if trigger_class is _NumpyTrigger:
            return numpy_is_deferrable and holders_of_bits[id(bit_generator_of(generator))] == 1
        return False

    return {id(generator) for generator in generators if is_deferrable(generator)}


def _may_point_to_bits(value: Any) -> bool:
    """A compiled object, such as one of SciPy's samplers, can draw without the generator's knowledge."""
    if kinds.kind_of(type(value)) not in (Kind.PICKLED, Kind.OPAQUE) or kinds.is_known_handle(value):
        return False
    module = type(value).__module__
    return not is_core_module(module) and package_of(module) not in _PACKAGES_WITHOUT_POINTERS


@functools.cache
def _numpy_triggers_work() -> bool:
    """Try the triggers on the installed NumPy, since they rely on details that it does not promise."""
    try:
        return _is_seeded_on_first_use(np.random.Generator) and _is_seeded_on_first_use(np.random.RandomState)
    except Exception:
        return False


def _is_seeded_on_first_use(generator_class: Any) -> bool:
    bits = np.random.PCG64(0)
    generator = generator_class(bits)
    seed_with_one = functools.partial(np.random.PCG64.__init__, bits, 1)
    _NumpyTrigger(generator, seed_with_one).arm()
    return bool(generator.random() == generator_class(np.random.PCG64(1)).random())
