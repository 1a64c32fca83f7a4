"""Reads, restores and names the random generators of torch, NumPy and ``random``, whatever their kind."""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from unstall._rng.adapters import GeneratorControls, adapter_for
from unstall._util import typed_json

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator, torch.Generator)
States = dict[str, Any]  # the state of each generator, by its name


def get_state(generator: Any) -> Any:
    """Return a copy of the state, which `set_state` accepts and `typed_json` can write."""
    return adapter_for(generator).get_state(generator)


def set_state(generator: Any, state: Any) -> None:
    """Put a generator into a state that `get_state` gave for one of its kind."""
    adapter_for(generator).set_state(generator, state)


def comparable_state(generator: Any) -> object:
    """Return a value that equals an earlier one as long as the generator has not been used."""
    return adapter_for(generator).comparable_state(generator)


def controls_of(generator: Any) -> GeneratorControls:
    """Return functions that seed this generator and draw from it, with as little overhead as its kind allows."""
    return adapter_for(generator).controls(generator)


def new_like(generator: Any) -> Any:
    """Return a separate generator that gives the same draws once both have been given the same seed."""
    return adapter_for(generator).new_like(generator)


def bit_generator_of(generator: Any) -> Any:
    """Return the bit generator inside one of NumPy's generators. Any other generator is returned as it is."""
    return adapter_for(generator).bit_generator(generator)


def digest_of(generator: Any) -> int:
    """Hash a generator's state. Generators in the same state have the same digest, in any process.

    Digests are saved, and seeds are made from them, so they are a stored format.
    """
    text = typed_json.write(get_state(generator))
    return xxhash.xxh3_64_intdigest(text.encode())


def get_states(generators: Mapping[str, Any]) -> States:
    """Return the state of each generator, under the generator's name."""
    return {name: get_state(generator) for name, generator in generators.items()}


def set_states(generators: Mapping[str, Any], states: States) -> None:
    """Restore each generator that has a state under its name. Other generators and other states are ignored."""
    for name in generators.keys() & states.keys():
        set_state(generators[name], states[name])


@contextlib.contextmanager
def untouched(generators: Mapping[str, Any]) -> Iterator[None]:
    """Restore the generators when the block ends, so that what it draws leaves no trace."""
    states = get_states(generators)
    try:
        yield
    finally:
        set_states(generators, states)


@contextlib.contextmanager
def restored_if_moved(generators: Sequence[Any]) -> Iterator[None]:
    """Like `untouched`, but it never writes to a generator that has not moved, which another thread may be using."""
    before = [(generator, get_state(generator), comparable_state(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, state, comparable in before:
            if comparable_state(generator) != comparable:
                set_state(generator, state)


def name_of(position: object, generator: Any) -> str:
    """Return the name that a generator's state is saved under. `position` tells it apart from others of its kind.

    The name includes the type and the device, so a state is only ever restored to a generator that it fits.
    """
    # Not `bit_generator_of`: in saved states a RandomState goes by its own type, whatever its algorithm.
    bits = getattr(generator, "bit_generator", generator)
    device = getattr(generator, "device", "cpu")
    return f"{position}:{type(bits).__name__}:{device}"


def global_generators() -> list[Any]:
    """Return the global generators of torch, ``random`` and NumPy. Seeds and saved states depend on that order."""
    return [torch.default_generator, random.seed.__self__, np.random.rand.__self__]  # type: ignore[attr-defined]


def is_global_generator(value: Any) -> bool:
    return any(value is generator for generator in global_generators())
