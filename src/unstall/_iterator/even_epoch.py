"""``uneven="stop"`` and ``"repeat"``: an epoch that has the same number of batches on every rank."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from unstall._config.settings import Settings
from unstall._errors import DataWarning, warn_user
from unstall._executor.base import BatchesLeft
from unstall._iterator.loader_state import LoaderState
from unstall._iterator.pass_ import Pass
from unstall._iterator.resumed_pass import ResumedPass
from unstall._ranks.agreement import Agreement
from unstall._ranks.channel import channel_of
from unstall._rng.generators import untouched
from unstall._rng.seeds import as_base_seed, mix
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.position import Position, WorkerStates
from unstall._transport.device.transfer import Transfer

_MIN_BATCHES_TO_SKIP = 1000


class EvenProgress(NamedTuple):
    """The `PassProgress` of an `EvenEpoch`. Its pass is over when the ranks have agreed so, and no sooner."""

    cursor: SamplerCursor
    is_repeat: bool
    finished: bool

    @property
    def worker_states(self) -> Callable[[int], WorkerStates] | None:
        return self.cursor.worker_states

    def position(self) -> Position:
        position = self.cursor.position()._replace(is_repeat=self.is_repeat, others_go_on=not self.finished)
        if self.finished:
            return position._replace(ended=True, waiting=())
        return position


class _EvenUndoPoint(NamedTuple):
    """Where an `EvenEpoch` stood before a call."""

    source: Pass | ResumedPass
    point: Any  # the source's own
    steps: int


class EvenEpoch:
    """Gives a pass's batches for as long as the ranks agree to. It is a `BatchSource`, which an iterator owns.

    With ``"repeat"``, a rank that runs out goes on with further passes.
    """

    def __init__(
        self, state: LoaderState, settings: Settings, transfer: Transfer | None, source: Pass | ResumedPass
    ) -> None:
        self.holds_stateful_workers = source.holds_stateful_workers
        self._state = state
        self._settings = settings
        self._transfer = transfer
        self._source = source
        self._agreement: Agreement | None = None  # made at the first batch, since an iterator may never be used
        self._steps = 0
        self._is_over = False
        resumed = source.progress.resumed
        # How many batches the rank's own data had, once it is being repeated.
        self._own_batches = 0 if resumed is not None and resumed.is_repeat else None

    @property
    def progress(self) -> EvenProgress:
        return EvenProgress(self._source.progress, self._own_batches is not None, self._is_over)

    def follow_set_epoch(self) -> None:
        self._source.follow_set_epoch()
        if self._source.progress.resumed is None:
            self._own_batches = None

    def take(self) -> Any:
        if self._is_over:
            raise StopIteration
        left = self._source.batches_left()
        agreement = self._agreement or self._begin_agreement()
        if self._own_batches is None:
            has_step = agreement.has_step(self._steps, self._steps + left.batches, left.is_all)
        else:
            has_step = agreement.has_step(self._steps, self._own_batches, is_all=True)
        if not has_step:
            return self._end(agreement, left)
        if not left.batches:
            self._repeat()
        self._steps += 1
        return self._source.take()

    def _begin_agreement(self) -> Agreement:
        settings = self._settings
        assert settings.uneven == "stop" or settings.uneven == "repeat"
        resumed = self._source.progress.resumed
        is_resumed = resumed is not None and (resumed.has_begun or resumed.is_repeat)
        self._agreement = Agreement(channel_of(settings.process_group), settings.uneven, settings.timeout, is_resumed)
        return self._agreement

    def _end(self, agreement: Agreement, left: BatchesLeft) -> Any:
        """Raise StopIteration. But if the epoch was resumed at its very end, begin the next, and return its batch."""
        agreement.close()
        if left.batches:
            # The bound is for a stream without end. Data that is being repeated has one.
            max_batches = max(_MIN_BATCHES_TO_SKIP, self._source.progress.delivered)
            self._source.skip_rest_of_stream(max_batches if self._own_batches is None else sys.maxsize)
        self._source.finish(is_empty=not left.batches)
        if not self._steps and agreement.is_any_resumed:
            self._source = Pass(self._state, self._settings, self._transfer)
            self._agreement = None
            self._own_batches = None
            return self.take()
        self._is_over = True
        empty_ranks = None if self._steps else agreement.ranks_without_data()
        if empty_ranks is not None:
            text = f"{empty_ranks} had no batch at all, so with uneven='stop' this epoch is empty on every rank."
            warn_user(text, DataWarning)
        raise StopIteration

    def _repeat(self) -> None:
        """Begin the rank's data again. Its draws leave no trace in the generators, which ranks may keep in step."""
        if self._own_batches is None:
            self._own_batches = self._steps
        self._source.finish(is_empty=True)
        generators = {"global": torch.default_generator, "loader": self._settings.generator or torch.default_generator}
        seed = mix(self._source.progress.base_seed, "repeat")
        with untouched(generators):
            for generator in generators.values():
                generator.manual_seed(as_base_seed(seed))
            self._source = Pass(self._state, self._settings, self._transfer, repeats=self._source.progress)
            left = self._source.batches_left()
        if not left.batches:
            raise RuntimeError(
                "uneven='repeat' began this rank's data again, but got no batch. Can the dataset be read only once?"
            )

    def undo_point(self) -> _EvenUndoPoint:
        return _EvenUndoPoint(self._source, self._source.undo_point(), self._steps)

    def rewind(self, point: _EvenUndoPoint) -> None:
        """Undo an interrupted call. If that call began a pass, the pass stays, and goes back to its start."""
        self._steps = point.steps
        self._source.rewind(self._point_in_source(point))

    def progress_at(self, point: _EvenUndoPoint) -> EvenProgress:
        cursor = self._source.progress_at(self._point_in_source(point))
        return EvenProgress(cursor, self._own_batches is not None, self._is_over)

    def _point_in_source(self, point: _EvenUndoPoint) -> Any:
        return point.point if point.source is self._source else 0

    def release_workers(self) -> None:
        self._source.release_workers()
