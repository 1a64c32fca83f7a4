"""What ``state_dict`` and ``load_state_dict`` do."""

import functools
from collections.abc import Callable
from typing import Any

from unstall._config.settings import Settings
from unstall._executor.in_process import InProcessState
from unstall._inspect import huggingface
from unstall._iterator.batch_source import BatchSource, PassProgress
from unstall._iterator.compatibility import (
    applicable_state,
    rank_and_shuffle_seed,
    shape_of,
    warn_if_earlier_epoch,
    warn_if_from_another_rank,
    warn_of_missing_states,
    without_position,
)
from unstall._iterator.dataset_state import loading_dataset_state, stateful_dataset, take_state
from unstall._iterator.fixed_steps import FixedStepsEpoch
from unstall._iterator.loader_state import LoaderState
from unstall._iterator.redealing import replicas_of
from unstall._iterator.state_format import SavedState, decode_state, encode_state
from unstall._rng.generators import get_states, set_states
from unstall._sampling import sampler_state, samplers
from unstall._sampling.position import Position, WorkerStates
from unstall._util.own_state import has_state

# A function that builds a state dict, of the loader as it was when the function was made.
LazyState = Callable[[], dict[str, Any]]
# A function that gives what `take_state` does.
_StateGetter = Callable[[], tuple[str | None, tuple[str, ...]]]

_REFRESH_REASON = "a state was loaded"


class Checkpointer:
    """Saves where a loader's latest iterator stands, and holds a loaded state until an epoch has begun from it.

    The `IteratorFactory` owns it, for as long as it lives. The iterators keep its three attributes up to date.
    """

    def __init__(self, state: LoaderState) -> None:
        self._state = state
        self.progress: PassProgress | None = None  # of the iterator that was last made or advanced
        # During ``next()``: the source, and its undo point. It is a plain tuple for speed, since each batch makes one.
        self.active_call: tuple[BatchSource[Any], Any] | None = None
        self.loaded: SavedState | None = None  # kept until a batch is asked for, since trainers call iter() twice

    def capture(self, settings: Settings) -> LazyState:
        """Note where the loader stands. Most of the cost waits until the result is called, which it seldom is."""
        with self._state.lock:
            progress = self.progress
            if progress is None and self.loaded is not None:
                return functools.partial(encode_state, self.loaded, rank_with_own_state(settings))
            if self.active_call is not None:  # a signal handler asks, and the user does not have this batch yet
                source, undo_point = self.active_call
                progress = source.progress_at(undo_point)
            position = None if progress is None else progress.position()
            if isinstance(progress, FixedStepsEpoch):
                pass_number = progress.pass_number
                steps = progress.steps_into_epoch
            else:
                pass_number = self._state.history.count - 1
                steps = 0
            # What the next batch may change is taken now.
            is_mid_pass = position is not None and not position.is_over
            layer = sampler_state.stateful_layer(settings)
            dataset = stateful_dataset(settings)
            return functools.partial(
                _build_state_dict,
                self._state,
                settings,
                _state_getter(layer, "sampler", is_lazy=is_mid_pass),
                _state_getter(dataset, "dataset", is_lazy=settings.workers > 0),
                copy_states=self._state.history.copy_states.after(None if position is None else position.delivered),
                history=self._state.history.saved_history(),
                generators=get_states(samplers.own_generators(settings)),
                epochs=samplers.epochs_of(settings.set_epoch_target),
                position=position,
                worker_states=self._worker_states(settings, progress, position),
                saved_by=rank_and_shuffle_seed(settings),
                pass_number=pass_number,
                steps=steps,
            )

    def _worker_states(
        self, settings: Settings, progress: PassProgress | None, position: Position | None
    ) -> WorkerStates | None:
        if progress is not None and position is not None:
            if progress.worker_states is None:
                return None
            return progress.worker_states(position.delivered)
        # No pass has begun, so only the main process's own copy of the dataset can have a state.
        if settings.workers:
            return None
        if settings.iterable:
            return self._state.main_process_stream.states_between_passes(settings)
        return InProcessState(settings).worker_states()

    def load(self, state_dict: Any, settings: Settings) -> None:
        """Restore the history, the generators and the sampler's epoch, and keep the rest for the next ``iter()``.

        A state that is refused changes nothing.
        """
        saved = decode_state(state_dict, settings.topology.rank)
        with loading_dataset_state(saved, settings):
            saved = applicable_state(saved, settings)
            warn_if_from_another_rank(saved, settings)
            warn_of_missing_states(saved, settings)
        with self._state.lock:
            self._state.history.note_saving()
            self._restore_main_stream(saved, settings)
            samplers.restore_epochs(settings.set_epoch_target, saved.epochs)
            self._state.refresh(_REFRESH_REASON)
            self._restore_random_state(saved, settings)
            self.loaded = saved
            self.progress = None

    def _restore_main_stream(self, saved: SavedState, settings: Settings) -> None:
        """Give the main process's own stream what it needs now, so that a later ``set_epoch`` has the last word."""
        if not settings.iterable:
            return
        copy = self._state.main_process_stream.copy_for(settings)
        copy.generators.restore(saved.main_generators)
        if not settings.workers and saved.worker_states is not None:
            (state,) = saved.worker_states.states
            copy.attributes.restore(None if state is None else state.attributes)

    def prepare_resume(self, settings: Settings, follows_set_epoch: bool) -> SavedState:
        """Return the part of the loaded state that the epoch which ``iter()`` is opening should begin from.

        With `follows_set_epoch`, the saved pass is given up if ``set_epoch`` has named another epoch since.
        """
        saved = self.loaded
        assert saved is not None
        if self.progress is not None and saved.history.passes:
            # An earlier iter() began from this state and gave no batch, so its draws are taken back.
            self._state.refresh_now(_REFRESH_REASON)
            self._restore_random_state(saved, settings)
        saved = applicable_state(saved, settings)  # the arguments may have been changed since it was loaded
        if saved.position is not None and follows_set_epoch:
            epochs = samplers.epochs_of(settings.set_epoch_target)
            if epochs not in (saved.epochs, saved.position.epochs):
                warn_if_earlier_epoch(saved, epochs)
                saved = without_position(saved)
        self._state.history.copy_states.restore(saved.copy_states)
        if saved.position is None and saved.sampler_state is not None:
            sampler_state.restore_between_passes(settings, saved.sampler_state)
            self._state.history.has_loaded_sampler = True
        self.loaded = saved
        return saved

    def _restore_random_state(self, saved: SavedState, settings: Settings) -> None:
        self._state.history.restore(saved.history, settings, is_loaded=True)
        set_states(samplers.own_generators(settings), saved.generators)


def rank_with_own_state(settings: Settings) -> int | None:
    """Return this rank if there are others, and one rank's state may not serve them all.

    The answer depends on the arguments alone, since ``torch.distributed.checkpoint`` goes by the keys of a new loader.
    """
    rank, world_size = settings.topology
    if world_size == 1:
        return None
    has_own_state = has_state(settings.dataset) or sampler_state.stateful_layer(settings) is not None
    return rank if settings.iterable or settings.uneven is not None or has_own_state else None


def _state_getter(owner: Any | None, name: str, is_lazy: bool) -> _StateGetter:
    get_state = functools.partial(take_state, owner, name)
    if is_lazy or owner is None:
        return get_state
    return functools.partial(tuple, get_state())  # type: ignore[return-value]


def _build_state_dict(
    state: LoaderState,
    settings: Settings,
    get_sampler_state: _StateGetter,
    get_dataset_state: _StateGetter,
    **fields: Any,
) -> dict[str, Any]:
    """The expensive part of saving. `fields` are the other fields of `SavedState`."""
    state.history.note_saving()
    state_of_sampler, sampler_problems = get_sampler_state()
    state_of_dataset, dataset_problems = get_dataset_state()
    saved = SavedState(
        shape_of(settings),
        sampler_state=state_of_sampler,
        dataset_state=state_of_dataset,
        problems=sampler_problems + dataset_problems,
        replicas=replicas_of(settings),
        **fields,
    )
    if saved.position is not None and saved.position.is_over:
        saved = without_position(saved)
    if settings.iterable:
        saved = saved._replace(shuffle_seeds=huggingface.digest_of_shuffle_seeds(settings.dataset))
    if settings.iterable and settings.workers:  # for those that have yet to give a batch
        generators = state.main_process_stream.copy_for(settings).generators
        saved = saved._replace(main_generators=generators.save(without=generators.global_names))
    if saved.copy_states:
        saved = saved._replace(copies_of=(settings.topology.rank, settings.workers))
    return encode_state(saved, rank_with_own_state(settings))
