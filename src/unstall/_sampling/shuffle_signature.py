"""Says what decided the shuffle of a pass, for the `ShuffleLog`. Signatures are saved, so they are a stored format."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from unstall import _torch
from unstall._config.checks import SkipsBadItems
from unstall._config.settings import Settings
from unstall._inspect import huggingface
from unstall._rng.generators import States, comparable_state, global_generators
from unstall._rng.seeds import mix
from unstall._sampling import adapters, samplers
from unstall._sampling.position import WorkerStates
from unstall._sampling.shuffle_log import Cause
from unstall._util import typed_json
from unstall._util.own_state import has_state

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
    is_by_epoch = any(epochs) or getattr(innermost, "shuffle", None) is True
    if epochs and is_by_epoch and not samplers.is_unshuffled(settings.index_sampler):
        return (mix(epochs) if adapter is not None else mix(epochs, first_keys)), "epoch"
    return None


def signature_of_stream(dataset: Any, worker_states: WorkerStates) -> Signature | None:
    """`worker_states` are from after the first batch."""
    checks = [state.checks[0] for state in worker_states.states if state is not None and state.batches and state.checks]
    if not checks:
        return None
    drawn_from = typed_json.read(checks[0].before) if checks[0].before is not None else {}
    if any(name.startswith(_GLOBAL_POSITIONS) for name in drawn_from):
        return mix(checks[0].before), "generator"
    if shuffles_by_epoch(dataset):
        return mix(samplers.epochs_of(dataset), checks[0].digest), "epoch"
    if checks[0].attributes is not None or has_state(dataset):  # what its passes differ by is saved
        return None
    return mix(checks[0].digest), "items"


def shuffles_by_epoch(dataset: Any) -> bool:
    """A shard and a stream of ``datasets`` have an epoch even if they never shuffle."""
    if isinstance(dataset, SkipsBadItems):
        return shuffles_by_epoch(dataset.stream)
    if huggingface.is_stream(dataset):
        return huggingface.digest_of_shuffle_seeds(dataset) is not None
    return hasattr(dataset, "set_epoch") and bool(samplers.epochs_of(dataset))
