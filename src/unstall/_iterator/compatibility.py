"""Whether a saved pass can go on in this loader."""

from typing import Any

import torch

from unstall._config.settings import Settings
from unstall._errors import warn_user
from unstall._iterator.state_format import LoaderShape, SavedState
from unstall._rng.generators import untouched
from unstall._sampling import samplers
from unstall._util.lengths import length_of


def shape_of(settings: Settings) -> LoaderShape:
    sampler, world_size = settings.index_sampler, settings.topology.world_size
    if settings.iterable:
        return LoaderShape(True, None, None, settings.batch_size, world_size, "", ())
    core = samplers.known_core(sampler, settings.batched)
    replicas = (count for layer in samplers.layers(sampler) if type(count := getattr(layer, "num_replicas", 0)) is int)
    batch_size = getattr(sampler, "batch_size", None) if settings.batched else None
    # A sampler of the user's own may shuffle to count its batches.
    with untouched(samplers.generators_of(settings) if core is None else {}):
        batches = length_of(sampler)
    return LoaderShape(
        iterable=False,
        dataset_length=length_of(settings.dataset),
        batches=batches,
        batch_size=batch_size if type(batch_size) is int else None,
        world_size=max(world_size, *replicas, 1),
        sampler="another sampler" if core is None else type(core).__name__,
        generators=() if core is None else tuple(samplers.generators_of(settings)),
    )


def fit(saved: SavedState, settings: Settings) -> SavedState:
    """As much of the state as applies. Raises if it is in mid-pass, and the pass would be another one here."""
    position, worker_states, shape = saved.position, saved.worker_states, shape_of(settings)
    if position is not None and shape != saved.shape:
        if 0 < position.delivered != saved.shape.batches:
            raise ValueError(
                f"This state was saved in mid-epoch, after {position.delivered} batches, and cannot go on here: "
                f"{_differences(saved.shape, shape)}. Restore what differs, or resume from the end of an epoch."
                + (
                    " If the ranks' loaders differ, each must load its own state."
                    if settings.topology.world_size > 1
                    else ""
                )
            )
        return without_position(saved)._replace(worker_states=None)
    if worker_states is not None and (worker_states.rank, worker_states.workers) != (
        settings.topology.rank,
        settings.workers,
    ):
        saved = saved._replace(worker_states=None)
        if position is not None and not settings.iterable and 0 != worker_states.workers != settings.workers:
            warn_user(
                f"This state was saved in torch's mode with num_workers={worker_states.workers}. "
                f"With {settings.workers}, the order goes on exactly, "
                "but the dataset's random draws differ from those of the unbroken run."
            )
    if position is not None and settings.iterable and (problem := _why_stream_restarts(saved, worker_states)):
        if position.delivered:
            warn_user(f"The IterableDataset restarts its pass from the beginning, since {problem}.")
        return without_position(saved)
    return saved


def saver_of(settings: Settings) -> tuple[int, int] | None:
    """This rank and its sampler's seed, if there are other ranks and the order comes from a generator."""
    rank, ranks = settings.topology
    core = None if ranks == 1 or settings.iterable else samplers.known_core(settings.index_sampler, settings.batched)
    if type(core) not in samplers.DRAWING:
        return None
    generator = getattr(core, "generator", None) or torch.default_generator
    return rank, generator.initial_seed()


def warn_if_seeded_otherwise(saved: SavedState, settings: Settings) -> None:
    own, other = saver_of(settings), saved.saver
    if own is None or other is None or (saved.position is None and not saved.generators):
        return
    if own[0] != other[0] and own[1] != other[1]:
        warn_user(
            f"Rank {own[0]} has loaded the DataLoader state of rank {other[0]}, whose shuffle has another seed. "
            f"It will now take its samples in the order of rank {other[0]}. Save a state for each rank. "
            'With torch.distributed.checkpoint, give each its own key, such as f"loader-{rank}".'
        )


def without_position(saved: SavedState) -> SavedState:
    return saved._replace(position=None, worker_states=saved.worker_states and saved.worker_states.carried_over())


def _differences(saved: LoaderShape, now: LoaderShape) -> str:
    return "; ".join(
        f"{name.replace('_', ' ')} was {before} and is {after}"
        for name, before, after in zip(LoaderShape._fields, saved, now, strict=True)
        if before != after
    )


def _why_stream_restarts(saved: SavedState, worker_states: Any) -> str | None:
    if worker_states is None:
        return "its place was not saved"
    if saved.worker_states is None:
        return f"its state was saved on rank {worker_states.rank}, with num_workers={worker_states.workers}"
    return next(
        (mark.problem for mark in worker_states.states if mark and mark.stage == "going" and mark.problem), None
    )
