"""Getting and setting the state of any random generator."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from unstall._util import typed_json as _text

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator, torch.Generator)
States = dict[str, Any]


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def digest_of(generator: Any) -> int:
    """Equal in any process, for generators that are in the same state."""
    return xxhash.xxh3_64_intdigest(_text.write(get_state(generator)).encode())


def get_states(generators: Mapping[str, Any]) -> States:
    return {name: get_state(generator) for name, generator in generators.items()}


def set_states(generators: Mapping[str, Any], states: States) -> None:
    for name in generators.keys() & states.keys():
        set_state(generators[name], states[name])


@contextlib.contextmanager
def untouched(generators: Mapping[str, Any]) -> Iterator[None]:
    """Whatever is drawn meanwhile leaves no trace."""
    states = get_states(generators)
    try:
        yield
    finally:
        set_states(generators, states)


def name_of(place: object, generator: Any) -> str:
    """A name under which a state can only meet a generator that it fits."""
    bits = getattr(generator, "bit_generator", generator)
    return f"{place}:{type(bits).__name__}:{getattr(generator, 'device', 'cpu')}"


def global_generators() -> list[Any]:
    return [torch.default_generator, random.seed.__self__, np.random.rand.__self__]  # type: ignore[attr-defined]


def is_global_generator(value: Any) -> bool:
    return any(value is generator for generator in global_generators())
