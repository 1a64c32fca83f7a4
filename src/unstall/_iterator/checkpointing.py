"""What ``state_dict`` and ``load_state_dict`` do."""

import functools
from collections.abc import Callable
from typing import Any

from unstall._config.settings import Settings
from unstall._executor.in_process import InProcessState
from unstall._iterator.batch_source import BatchSource, PassProgress
from unstall._iterator.compatibility import (
    applicable_state,
    rank_and_shuffle_seed,
    shape_of,
    warn_if_earlier_epoch,
    warn_if_from_another_rank,
    without_position,
)
from unstall._iterator.fixed_steps import FixedStepsEpoch
from unstall._iterator.loader_state import LoaderState
from unstall._iterator.state_format import SavedState, decode_state, encode_state
from unstall._rng.generators import get_states, set_states
from unstall._sampling import samplers
from unstall._sampling.position import Position, WorkerStates

# A function that builds a state dict, of the loader as it was when the function was made.
LazyState = Callable[[], dict[str, Any]]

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
                return functools.partial(encode_state, self.loaded)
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
            return functools.partial(
                _build_state_dict,
                settings,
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
        return InProcessState(settings, self._state.in_process_stream).worker_states()

    def load(self, state_dict: Any, settings: Settings) -> None:
        """Restore the history, the generators and the sampler's epoch, and keep the rest for the next ``iter()``.

        A state that is refused changes nothing.
        """
        saved = applicable_state(decode_state(state_dict), settings)
        warn_if_from_another_rank(saved, settings)
        with self._state.lock:
            samplers.restore_epochs(settings.set_epoch_target, saved.epochs)
            self._state.refresh(_REFRESH_REASON)
            self._restore_random_state(saved, settings)
            self.loaded = saved
            self.progress = None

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
        self.loaded = saved
        return saved

    def _restore_random_state(self, saved: SavedState, settings: Settings) -> None:
        self._state.history.restore(saved.history, settings)
        set_states(samplers.own_generators(settings), saved.generators)


def _build_state_dict(settings: Settings, **fields: Any) -> dict[str, Any]:
    """The expensive part of saving. `fields` are those of `SavedState`, apart from the shape."""
    saved = SavedState(shape_of(settings), **fields)
    position = saved.position
    pass_is_over = position is not None and position.ended and not position.waiting
    if pass_is_over:
        saved = without_position(saved)
    return encode_state(saved)
