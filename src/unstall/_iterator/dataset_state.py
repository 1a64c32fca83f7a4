"""Saves and loads the ``state_dict`` of the main process's own map-style dataset. Workers are forked from that."""

import contextlib
from collections.abc import Iterator
from typing import Any

from unstall._config.settings import Settings
from unstall._errors import warn_user
from unstall._iterator.state_format import SavedState
from unstall._util.own_state import has_state, load_state, save_state, state_or_none


def stateful_dataset(settings: Settings) -> Any | None:
    """Return the loader's dataset if it is a map-style one that has a state."""
    return settings.dataset if not settings.iterable and has_state(settings.dataset) else None


def take_state(owner: Any | None, name: str) -> tuple[str | None, tuple[str, ...]]:
    """Return the state of a dataset or a sampler, or else why that cannot be saved. It never raises."""
    if owner is None:
        return None, ()
    try:
        return save_state(owner), ()
    except Exception as error:
        return None, (f"The {name}'s state_dict could not be saved, so it goes on without that: {error}",)


@contextlib.contextmanager
def loading_dataset_state(saved: SavedState, settings: Settings) -> Iterator[None]:
    """Give the dataset its saved state, on which its length may depend. If the block raises, take that back."""
    dataset = stateful_dataset(settings)
    if dataset is None or saved.dataset_state is None:
        yield
        return
    earlier = state_or_none(dataset)
    try:
        load_state(dataset, saved.dataset_state)
        yield
    except BaseException:
        if earlier is not None:
            load_state(dataset, earlier)
        raise


def applicable_copy_states(saved: SavedState, settings: Settings) -> SavedState:
    """Leave out the states of the workers' copies unless these workers can take them over. Warn if any is inexact."""
    is_needed = saved.position is not None or settings.persistent
    if not saved.copy_states or not is_needed:
        return saved._replace(copy_states=())
    saved_rank, saved_workers = saved.copies_of
    if (saved_rank, saved_workers) != (settings.topology.rank, settings.workers):
        warn_user(
            f"The workers' copies of the dataset had states of their own, on rank {saved_rank} with "
            f"num_workers={saved_workers}. These workers start from the state of the main process's dataset."
        )
        return saved._replace(copy_states=())
    if any(state.is_stale for state in saved.copy_states):
        warn_user(
            "The workers' copies of the dataset go on from states that are some batches old. Pass "
            "snapshot_every_n_steps=1 to take one with every batch."
        )
    return saved._replace(copy_states=tuple(state._replace(is_stale=False) for state in saved.copy_states))
