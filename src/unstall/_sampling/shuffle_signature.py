"""Says what decided the shuffle of a pass, for the `ShuffleLog`. Signatures are saved, so they are a stored format."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from unstall import _torch
from unstall._config.settings import Settings
from unstall._rng.generators import States, comparable_state, global_generators
from unstall._rng.seeds import mix
from unstall._sampling import adapters, samplers
from unstall._sampling.position import WorkerStates
from unstall._sampling.shuffle_log import Cause
from unstall._util import typed_json

Signature = tuple[int, Cause]
_GLOBAL_POSITIONS = ("0:", "1:", "2:")  # how the names of the global generators begin, in a stream's state


@contextlib.contextmanager
def noting_draws(marks: list[object]) -> Iterator[None]:
    """Add to `marks` the earlier state of each global generator that is drawn from within this."""
    generators = global_generators()
    before = list(map(comparable_state, generators))
    yield
    marks += [mark for mark, generator in zip(before, generators, strict=True) if comparable_state(generator) != mark]


def signature_of_sampler(
    settings: Settings,
    states_at_first_read: States | None,
    draws: list[object],
    epochs: tuple[int, ...],
    first_keys: Any,
) -> Signature | None:
    """Return None for an order that is no shuffle, or whose generator is saved with the state."""
    adapter = adapters.adapter_for(settings.index_sampler, settings.batched)
    if adapter is not None and states_at_first_read and "torch" in states_at_first_read:
        # This is the seed that a default shuffle draws, which is all that the shortcuts in memory know.
        generator = torch.Generator().set_state(states_at_first_read["torch"])
        return None if _torch.has_default_device() else (_torch.draw_seed(generator), "generator")
    if draws:
        return mix(draws), "generator"
    *_, innermost = samplers.layers(settings.index_sampler)
    shuffles_by_epoch = any(epochs) or getattr(innermost, "shuffle", None) is True
    if epochs and shuffles_by_epoch and not samplers.is_unshuffled(settings.index_sampler):
        return (mix(epochs) if adapter is not None else mix(epochs, first_keys)), "epoch"
    return None


def signature_of_stream(worker_states: WorkerStates, epochs: tuple[int, ...]) -> Signature | None:
    """`worker_states` are from after the first batch."""
    for state in worker_states.states:
        if state is not None and state.checks and state.checks[0].before is not None:
            drawn = typed_json.read(state.checks[0].before)
            if any(name.startswith(_GLOBAL_POSITIONS) for name in drawn):
                return mix(state.checks[0].before), "generator"
    return (mix(epochs), "epoch") if any(epochs) else None
