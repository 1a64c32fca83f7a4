"""Decides how much of a saved state applies to a loader, and tells the user about what does not."""

import warnings

from unstall._config.settings import Settings
from unstall._errors import warn_user
from unstall._inspect import huggingface
from unstall._iterator import redealing
from unstall._iterator.dataset_state import applicable_copy_states
from unstall._iterator.state_format import LoaderShape, SavedState
from unstall._rng.generators import untouched
from unstall._sampling import adapters, samplers
from unstall._sampling.position import Position, WorkerStates
from unstall._transport.worker_state import WorkerState
from unstall._util.lengths import length_of


def shape_of(settings: Settings) -> LoaderShape:
    """Describe a loader's passes, by what must be the same for a saved one to go on."""
    sampler = settings.index_sampler
    world_size = settings.topology.world_size
    if settings.iterable:
        return LoaderShape(
            iterable=True,
            dataset_length=None,
            batches=None,
            batch_size=settings.batch_size,
            world_size=world_size,
            sampler="",
            generators=(),
        )
    adapter = adapters.adapter_for(sampler, settings.batched)
    batch_size = getattr(sampler, "batch_size", None) if settings.batched else None
    if adapter is None:
        # A sampler of the user's own may shuffle to count its batches.
        with untouched(samplers.generators_of(settings)):
            batches = length_of(sampler)
        sampler_name = "another sampler"
        generator_names: tuple[str, ...] = ()
    else:
        batches = length_of(sampler)
        sampler_name = type(adapter.sampler).__name__
        generator_names = tuple(samplers.generators_of(settings))
    return LoaderShape(
        iterable=False,
        dataset_length=length_of(settings.dataset),
        batches=batches,
        batch_size=batch_size if type(batch_size) is int else None,
        world_size=max(world_size, *_replica_counts(sampler), 1),
        sampler=sampler_name,
        generators=generator_names,
    )


def _replica_counts(sampler: object) -> list[int]:
    """The ``num_replicas`` of a sampler and of those that it wraps. They shard even without a process group."""
    counts = [getattr(layer, "num_replicas", None) for layer in samplers.layers(sampler)]
    return [count for count in counts if type(count) is int]


def applicable_state(saved: SavedState, settings: Settings) -> SavedState:
    """Return as much of a state as applies to this loader. It warns if what is left out changes the batches.

    Raises:
        ValueError: The state is from the middle of a pass, and this loader's pass would be a different one.
    """
    saved = applicable_copy_states(_in_this_shape(saved, settings), settings)
    position = saved.position
    worker_states = saved.worker_states
    if worker_states is not None and not _are_for_these_workers(worker_states, settings):
        saved = saved._replace(worker_states=None)
        if position is not None and not settings.iterable:
            _warn_if_draws_differ(worker_states, settings)
    if position is not None and settings.iterable:
        problem = _why_stream_restarts(worker_states, settings)
        if problem is not None:
            if position.delivered:
                warn_user(f"The IterableDataset restarts its pass from the beginning, since {problem}.")
            # Other ranks may go on with the saved pass, so this one counts as the same.
            return without_position(saved)._replace(history=saved.history._replace(repeats=saved.history.repeats + 1))
    if settings.resume == "replay" and saved.worker_states is not None:
        states = tuple(map(_for_replay, saved.worker_states.states))
        return saved._replace(worker_states=saved.worker_states._replace(states=states))
    return saved


def _in_this_shape(saved: SavedState, settings: Settings) -> SavedState:
    """Return a state whose pass, if it has one, has the shape of this loader's."""
    position = saved.position
    shape = shape_of(settings)
    replicas = redealing.replicas_of(settings)
    if position is None or (shape == saved.shape and saved.replicas in (None, replicas)):
        return saved
    is_at_end = position.delivered == saved.shape.batches and not position.others_go_on
    new_position = None
    if position.has_begun and not is_at_end:
        reason = redealing.why_not_redealt(saved, shape, settings)
        if reason is not None:
            raise ValueError(_mismatch_message(position, saved.shape, shape, settings) + reason)
        new_position = redealing.redealt_position(saved, settings)
    if new_position is None:
        return without_position(saved)._replace(worker_states=None)
    # Workers that take turns are seeded anew for the rest. The main process's own generators go on.
    worker_states = None if settings.workers else saved.worker_states
    return saved._replace(position=new_position, shape=shape, replicas=replicas, worker_states=worker_states)


def _for_replay(state: WorkerState | None) -> WorkerState | None:
    """A state from before version 3 has no count of batches from the start of the pass, and keeps its snapshot."""
    if state is None or state.snapshot is None or not state.snapshot.batches:
        return state
    return state.without_snapshot()


def warn_of_missing_states(saved: SavedState, settings: Settings) -> None:
    """Warn if the state of the sampler, the dataset or the stream could not be saved, or is known to lose samples."""
    for problem in saved.problems:
        warn_user(problem)
    states = () if saved.worker_states is None or saved.position is None else saved.worker_states.states
    going = [state for state in states if state is not None and state.stage == "going"]
    if going and saved.shuffle_seeds not in (None, huggingface.digest_of_shuffle_seeds(settings.dataset)):
        warn_user(
            "The datasets.IterableDataset is shuffled with another seed than when this state was saved, so the rest of "
            "this epoch repeats and misses many samples. Give .shuffle() the same seed= in every run."
        )
    losses = [state.loss for state in going if state.loss is not None and state.snapshot is not None]
    if losses:
        warn_user(
            f"This state leaves out {losses[0]}, in each worker, so the rest of this epoch misses them. To lose none, "
            "load the same state into a DataLoader with resume='replay', which reads the epoch again up to there."
        )
    problems = [state.problem for state in going if state.problem is not None and state.snapshot is None]
    if problems:
        warn_user(f"The IterableDataset is replayed from the start of its pass, since {problems[0]}.")


def without_position(saved: SavedState) -> SavedState:
    """The same state, but between passes: it begins a new pass, with what the workers carry over from the last."""
    worker_states = saved.worker_states
    if worker_states is not None:
        worker_states = worker_states.carried_over()
    return saved._replace(position=None, worker_states=worker_states)


def _are_for_these_workers(worker_states: WorkerStates, settings: Settings) -> bool:
    return worker_states.rank == settings.topology.rank and worker_states.workers == settings.workers


def _mismatch_message(position: Position, saved_shape: LoaderShape, shape: LoaderShape, settings: Settings) -> str:
    differences = "; ".join(
        f"{field.replace('_', ' ')} was {before} and is {after}"
        for field, before, after in zip(LoaderShape._fields, saved_shape, shape, strict=True)
        if before != after
    )
    message = (
        f"This state was saved in mid-epoch, after {position.delivered} batches, and cannot go on here: "
        f"{differences}. Restore what differs, or resume from the end of an epoch."
    )
    if settings.topology.world_size > 1:
        message += " If the ranks' loaders differ, each must load its own state."
    return message


def _warn_if_draws_differ(worker_states: WorkerStates, settings: Settings) -> None:
    """Warn if the states are those of worker processes, and this loader has another number of them."""
    if worker_states.workers in (0, settings.workers):
        return
    warn_user(
        f"This state was saved in torch's mode with num_workers={worker_states.workers}. "
        f"With {settings.workers}, the order goes on exactly, "
        "but the dataset's random draws differ from those of the unbroken run."
    )


def _why_stream_restarts(worker_states: WorkerStates | None, settings: Settings) -> str | None:
    """The reason why an iterable dataset cannot go on from these states, or None if it can."""
    if worker_states is None:
        return "its place was not saved"
    if not _are_for_these_workers(worker_states, settings):
        return f"its state was saved on rank {worker_states.rank}, with num_workers={worker_states.workers}"
    for state in worker_states.states:
        if state is not None and state.stage == "going" and state.batches is None and state.problem:
            return state.problem
    return None


def rank_and_shuffle_seed(settings: Settings) -> tuple[int, int] | None:
    """This rank, and the initial seed of its sampler's generator.

    It is None unless there are other ranks and the order is drawn from a generator.
    """
    rank, world_size = settings.topology
    if world_size == 1 or settings.iterable:
        return None
    adapter = adapters.adapter_for(settings.index_sampler, settings.batched)
    if adapter is None:
        return None
    generator = adapter.generator()
    if generator is None:
        return None
    return rank, generator.initial_seed()


def warn_if_from_another_rank(saved: SavedState, settings: Settings) -> None:
    """Warn if this rank is about to take over the shuffle of another, which was seeded differently."""
    loaded_by = rank_and_shuffle_seed(settings)
    affects_order = saved.position is not None or bool(saved.generators)
    if loaded_by is None or saved.saved_by is None or not affects_order:
        return
    rank, seed = loaded_by
    saved_rank, saved_seed = saved.saved_by
    if rank != saved_rank and seed != saved_seed:
        warn_user(
            f"Rank {rank} has loaded the DataLoader state of rank {saved_rank}, whose shuffle has another seed. "
            f"It will now take its samples in the order of rank {saved_rank}. Save a state for each rank. "
            'With torch.distributed.checkpoint, give each its own key, such as f"loader-{rank}".'
        )


def warn_if_earlier_epoch(saved: SavedState, epochs: tuple[int, ...]) -> None:
    """Warn if ``set_epoch`` has named an epoch before that of the saved pass, which is a mistake.

    A later epoch means only that the training loop had left the pass unfinished.
    """
    if saved.position is not None and epochs < saved.position.epochs:
        warnings.warn(
            f"The loaded state is from the middle of epoch {saved.position.epochs[0]}, but set_epoch({epochs[0]}) "
            "was called, so a whole pass begins instead. To resume, call set_epoch with the saved epoch.",
            stacklevel=2,
        )
