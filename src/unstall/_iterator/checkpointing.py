"""``state_dict`` and ``load_state_dict``: the place of the latest iterator, and a pass that begins from one."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Protocol

from unstall._config.settings import Settings
from unstall._executor.in_process import InProcessState
from unstall._iterator.compatibility import fit, saver_of, shape_of, warn_if_seeded_otherwise, without_position
from unstall._iterator.fixed_steps import FixedStepsEpoch
from unstall._iterator.passes import LoaderState, Pass
from unstall._iterator.state_format import SavedState, decode_state, encode_state
from unstall._rng import generators as _generators
from unstall._sampling import samplers
from unstall._sampling.position import Position, WorkerStates
from unstall._transport.device.transfer import Transfer

LazyState = Callable[[], dict[str, Any]]  # gives the state as it was when the mark was made
_LOADED = "a state was loaded"


class PassProgress(Protocol):
    """The place in a pass. It holds no worker, so it can be kept after the iterator is dropped."""

    @property
    def worker_states(self) -> Callable[[int], WorkerStates] | None: ...

    def position(self) -> Position: ...


class Checkpointer:
    def __init__(self, state: LoaderState) -> None:
        self._state = state
        self.cursor: PassProgress | None = None  # of the iterator that was last made or advanced
        self.call: tuple[Any, Any] | None = None  # during ``next()``: the source, and its place from before
        self.loaded: SavedState | None = None  # until a batch is asked for, since trainers call iter() twice

    def mark(self, settings: Settings) -> LazyState:
        """The present place. Most of a state's cost is put off until the result is called, which it seldom is."""
        with self._state.lock:
            cursor = self.cursor
            if cursor is None and self.loaded is not None:
                return functools.partial(encode_state, self.loaded)
            if self.call is not None:  # a signal's handler asks, and the user does not have this batch yet
                source, place = self.call
                cursor = source.cursor_at(place)
            position = None if cursor is None else cursor.position()
            return functools.partial(
                _write,
                settings,
                history=self._state.history.saved_history(),
                generators=_generators.get_states(samplers.own_generators(settings)),
                epochs=samplers.epochs_of(settings.epoch_holder),
                position=position,
                worker_states=self._worker_states(settings, cursor, position),
                saver=saver_of(settings),
                pass_number=cursor.pass_number
                if isinstance(cursor, FixedStepsEpoch)
                else self._state.history.count - 1,
                steps=(cursor.steps - cursor.left) % cursor.steps if isinstance(cursor, FixedStepsEpoch) else 0,
            )

    def _worker_states(
        self, settings: Settings, cursor: PassProgress | None, position: Position | None
    ) -> WorkerStates | None:
        if cursor is not None and position is not None:
            return None if cursor.worker_states is None else cursor.worker_states(position.delivered)
        return None if settings.workers else InProcessState(settings, self._state.own_stream).worker_states()

    def load(self, state: Any, settings: Settings) -> None:
        saved = fit(decode_state(state), settings)
        warn_if_seeded_otherwise(saved, settings)
        with self._state.lock:
            samplers.restore_epochs(settings.epoch_holder, saved.epochs)
            self._state.refresh(_LOADED)
            self._rewind(saved, settings)
            self.cursor, self.loaded = None, saved

    def begin(self, settings: Settings, follows_set_epoch: bool) -> SavedState:
        """What the pass that ``iter()`` opens now is to begin from."""
        saved = self.loaded
        assert saved is not None
        if self.cursor is not None and saved.history.passes:
            self._state.refresh_now(_LOADED)
            self._rewind(saved, settings)
        saved = fit(saved, settings)  # the arguments may have been changed since
        if saved.position is not None and follows_set_epoch:
            epochs = samplers.epochs_of(settings.epoch_holder)
            if epochs not in (saved.epochs, saved.position.epochs):
                _warn_if_earlier(saved, epochs)
                saved = without_position(saved)
        self.loaded = saved
        return saved

    def _rewind(self, saved: SavedState, settings: Settings) -> None:
        self._state.history.restore(saved.history, settings)
        _generators.set_states(samplers.own_generators(settings), saved.generators)


def _write(settings: Settings, **fields: Any) -> dict[str, Any]:
    saved = SavedState(shape_of(settings), **fields)
    is_over = saved.position is not None and saved.position.ended and not saved.position.waiting
    return encode_state(without_position(saved) if is_over else saved)


def _warn_if_earlier(saved: SavedState, epochs: tuple[int, ...]) -> None:
    """A later epoch means that the trainer had left the pass unfinished. An earlier one is a mistake."""
    if saved.position is not None and epochs < saved.position.epochs:
        warnings.warn(
            f"The loaded state is from the middle of epoch {saved.position.epochs[0]}, but set_epoch({epochs[0]}) "
            "was called, so a whole pass begins instead. To resume, call set_epoch with the saved epoch.",
            stacklevel=2,
        )


class ResumedPass:
    """The rest of a saved pass. A whole one takes its place if nothing is left, or if the trainer has moved on."""

    def __init__(self, state: LoaderState, settings: Settings, transfer: Transfer | None, saved: SavedState) -> None:
        self._opening, self._saved = (state, settings, transfer), saved
        self._pass = Pass(state, settings, transfer, None, saved.position, saved.worker_states)
        self.cursor, self.holds_stateful_workers = self._pass.cursor, self._pass.holds_stateful_workers
        self._may_be_spent = self.cursor.delivered > 0

    def follow_set_epoch(self) -> None:
        if self.cursor.has_new_epoch():
            state, settings, _ = self._opening
            _warn_if_earlier(self._saved, samplers.epochs_of(settings.epoch_holder))
            state.refresh_now("set_epoch was called after a state was loaded")
            self._begin_whole(without_position(self._saved).worker_states)

    def take(self) -> Any:
        may_be_spent, self._may_be_spent = self._may_be_spent, False
        try:
            return self._pass.take()
        except StopIteration:
            if not may_be_spent:
                raise
        self._begin_whole(None)
        return self._pass.take()

    def place(self) -> tuple[Pass, int, bool]:
        return self._pass, self._pass.place(), self._may_be_spent

    def rewind(self, place: tuple[Pass, int, bool]) -> None:
        earlier, delivered, may_be_spent = place
        is_same = earlier is self._pass
        self._may_be_spent = may_be_spent and is_same
        self.cursor = self._pass.cursor
        self._pass.rewind(delivered if is_same else 0)

    def cursor_at(self, place: tuple[Pass, int, bool]) -> PassProgress:
        earlier, delivered, _ = place
        return self._pass.cursor_at(delivered if earlier is self._pass else 0)

    def release_workers(self) -> None:
        self._pass.release_workers()

    def _begin_whole(self, worker_states: WorkerStates | None) -> None:
        self._pass = Pass(*self._opening, worker_states=worker_states)
        self.cursor, self._may_be_spent = self._pass.cursor, False
