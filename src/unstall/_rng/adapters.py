"""How each kind of random generator is read, restored and seeded. Code elsewhere treats them all alike."""

import copy
import pickle
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

# How much of a seed each library is given. These decide users' draws, so they must not change.
_LOW_32_BITS = (1 << 32) - 1
_LOW_63_BITS = (1 << 63) - 1  # so that ``torch.initial_seed()`` fits a tensor. torch's draws depend on 32 bits alone


class GeneratorControls(NamedTuple):
    """Two functions that are bound to one generator. They run for each sample, so they test no types."""

    seed: Callable[[int], object]  # takes 64 bits
    draw: Callable[[], object]  # returns a value that can be compared and hashed


class GeneratorAdapter:
    """The operations on one kind of generator. An adapter holds nothing, so one of each serves the whole process."""

    def get_state(self, generator: Any) -> Any:
        """Return the state in the library's own form. Saved states and digests hold that form."""
        raise NotImplementedError

    def set_state(self, generator: Any, state: Any) -> None:
        raise NotImplementedError

    def comparable_state(self, generator: Any) -> object:
        """Return a value that ``==`` can compare with an earlier one, to tell whether the generator was used."""
        raise NotImplementedError

    def controls(self, generator: Any) -> GeneratorControls:
        raise NotImplementedError

    def new_like(self, generator: Any) -> Any:
        """Return a separate generator that gives the same draws once both have been given the same seed."""
        return copy.deepcopy(generator)

    def bit_generator(self, generator: Any) -> Any:
        """Return the object that holds the state. Only NumPy keeps that apart from the generator."""
        return generator


class _TorchGeneratorAdapter(GeneratorAdapter):
    """For ``torch.Generator``."""

    def get_state(self, generator: Any) -> Any:
        return generator.get_state()

    def set_state(self, generator: Any, state: Any) -> None:
        generator.set_state(state)

    def comparable_state(self, generator: Any) -> object:
        return generator.get_state().numpy().tobytes()

    def controls(self, generator: Any) -> GeneratorControls:
        scalar = torch.empty((), dtype=torch.int64, device=generator.device)
        return GeneratorControls(
            seed=lambda seed: generator.manual_seed(seed & _LOW_63_BITS),
            draw=lambda: scalar.random_(generator=generator).item(),
        )

    def new_like(self, generator: Any) -> Any:
        return torch.Generator(generator.device)


class _PythonRandomAdapter(GeneratorAdapter):
    """For ``random.Random``."""

    def get_state(self, generator: Any) -> Any:
        return generator.getstate()

    def set_state(self, generator: Any, state: Any) -> None:
        generator.setstate(state)

    def comparable_state(self, generator: Any) -> object:
        return generator.getstate()

    def controls(self, generator: Any) -> GeneratorControls:
        return GeneratorControls(seed=generator.seed, draw=generator.random)


class _RandomStateAdapter(GeneratorAdapter):
    """For NumPy's older ``RandomState``, which is also behind functions such as ``np.random.rand``."""

    def get_state(self, generator: Any) -> Any:
        return generator.get_state(legacy=False)

    def set_state(self, generator: Any, state: Any) -> None:
        generator.set_state(state)

    def comparable_state(self, generator: Any) -> object:
        return pickle.dumps(generator.get_state(legacy=False))

    def controls(self, generator: Any) -> GeneratorControls:
        algorithm = generator.get_state(legacy=False)["bit_generator"]
        if algorithm == "MT19937":
            return GeneratorControls(
                seed=lambda seed: generator.seed(seed & _LOW_32_BITS), draw=generator.random_sample
            )
        # ``RandomState.seed`` refuses any other algorithm.
        bits_class = getattr(np.random, algorithm)
        return GeneratorControls(
            seed=lambda seed: generator.set_state(bits_class(seed).state), draw=generator.random_sample
        )

    def bit_generator(self, generator: Any) -> Any:
        return getattr(generator, "_bit_generator", generator)


class _NumpyGeneratorAdapter(GeneratorAdapter):
    """For NumPy's ``Generator``, and for a bit generator that is used without one."""

    def get_state(self, generator: Any) -> Any:
        return self.bit_generator(generator).state

    def set_state(self, generator: Any, state: Any) -> None:
        self.bit_generator(generator).state = state

    def comparable_state(self, generator: Any) -> object:
        bits = self.bit_generator(generator)
        state = pickle.dumps(bits.state)
        # ``spawn`` uses a generator without moving its state.
        seed_sequence = getattr(bits, "seed_seq", None)
        return state, getattr(seed_sequence, "n_children_spawned", None)

    def controls(self, generator: Any) -> GeneratorControls:
        bits = self.bit_generator(generator)
        # Unlike setting the state, ``__init__`` also renews the seed sequence that ``spawn`` draws on.
        return GeneratorControls(seed=bits.__init__, draw=bits.random_raw)

    def bit_generator(self, generator: Any) -> Any:
        return getattr(generator, "bit_generator", generator)


_TORCH = _TorchGeneratorAdapter()
_PYTHON = _PythonRandomAdapter()
_RANDOM_STATE = _RandomStateAdapter()
_NUMPY = _NumpyGeneratorAdapter()


def adapter_for(generator: Any) -> GeneratorAdapter:
    """Return the adapter for an instance of one of `generators.GENERATORS`, or of a subclass."""
    if isinstance(generator, torch.Generator):
        return _TORCH
    if isinstance(generator, random.Random):
        return _PYTHON
    if isinstance(generator, np.random.RandomState):
        return _RANDOM_STATE
    return _NUMPY
