"""The pass that follows ``load_state_dict``, when the state was saved in mid-pass."""

from typing import Any, NamedTuple

from unstall._config.settings import Settings
from unstall._executor.base import BatchesLeft
from unstall._iterator.compatibility import warn_if_earlier_epoch, without_position
from unstall._iterator.loader_state import LoaderState
from unstall._iterator.pass_ import Pass
from unstall._iterator.state_format import SavedState
from unstall._sampling import samplers
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.position import WorkerStates
from unstall._transport.device.transfer import Transfer


class _ResumedUndoPoint(NamedTuple):
    """Where a `ResumedPass` stood before a call."""

    active_pass: Pass
    delivered: int
    may_be_exhausted: bool


class ResumedPass:
    """The rest of a saved pass. It is a `BatchSource`, which an iterator owns for one epoch.

    It gives a whole new pass instead if nothing was left of the saved one, or if ``set_epoch`` is called with another
    epoch before the first batch.
    """

    def __init__(self, state: LoaderState, settings: Settings, transfer: Transfer | None, saved: SavedState) -> None:
        self._state = state
        self._settings = settings
        self._transfer = transfer
        self._saved = saved
        self._pass = Pass(state, settings, transfer, position=saved.position, worker_states=saved.worker_states)
        self.progress = self._pass.cursor
        self.holds_stateful_workers = self._pass.holds_stateful_workers
        # The state may be from just after the last batch. Only the first `take` shows whether it was.
        self._may_be_exhausted = self.progress.delivered > 0 and not _is_for_all_ranks_to_say(saved, settings)

    def follow_set_epoch(self) -> None:
        """Give up the saved pass for a whole one, if ``set_epoch`` has named another epoch."""
        if not self.progress.has_new_epoch():
            return
        warn_if_earlier_epoch(self._saved, samplers.epochs_of(self._settings.set_epoch_target))
        self._state.refresh_now("set_epoch was called after a state was loaded")
        self._begin_whole_pass(without_position(self._saved).worker_states)

    def take(self) -> Any:
        may_be_exhausted = self._may_be_exhausted
        self._may_be_exhausted = False
        try:
            return self._pass.take()
        except StopIteration:
            if not may_be_exhausted:
                raise
        self._begin_whole_pass(worker_states=None)
        return self._pass.take()

    def batches_left(self) -> BatchesLeft:
        return self._pass.batches_left()

    def finish(self, is_empty: bool) -> None:
        self._pass.finish(is_empty)

    def skip_rest_of_stream(self, max_batches: int) -> None:
        self._pass.skip_rest_of_stream(max_batches)

    def undo_point(self) -> _ResumedUndoPoint:
        return _ResumedUndoPoint(self._pass, self._pass.undo_point(), self._may_be_exhausted)

    def rewind(self, point: _ResumedUndoPoint) -> None:
        """Undo an interrupted call. If that call began a whole pass, the pass stays, and goes back to its start."""
        self._may_be_exhausted = point.may_be_exhausted and point.active_pass is self._pass
        self.progress = self._pass.cursor
        self._pass.rewind(self._delivered_at(point))

    def progress_at(self, point: _ResumedUndoPoint) -> SamplerCursor:
        return self._pass.progress_at(self._delivered_at(point))

    def _delivered_at(self, point: _ResumedUndoPoint) -> int:
        if point.active_pass is not self._pass:
            return 0  # the pass began after that point
        return point.delivered

    def release_workers(self) -> None:
        """Stop the workers that serve only this pass."""
        self._pass.release_workers()

    def _begin_whole_pass(self, worker_states: WorkerStates | None) -> None:
        self._pass = Pass(self._state, self._settings, self._transfer, worker_states=worker_states)
        self.progress = self._pass.cursor
        self._may_be_exhausted = False


def _is_for_all_ranks_to_say(saved: SavedState, settings: Settings) -> bool:
    """Whether other ranks may have batches left of the saved pass even if this one has none."""
    assert saved.position is not None
    if settings.ends_with_other_ranks:
        return True
    if settings.uneven != "allow" or saved.position.dealt or saved.position.ended:
        return False
    return saved.position.delivered < (saved.shape.batches or 0)
