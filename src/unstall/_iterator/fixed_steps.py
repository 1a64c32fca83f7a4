"""``steps_per_epoch``: one pass after another without end, cut into epochs of a fixed number of batches."""

import copy
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from unstall._config.settings import Settings
from unstall._iterator.loader_state import LoaderState
from unstall._iterator.pass_ import Pass
from unstall._iterator.state_format import SavedState
from unstall._rng.generators import States, get_states, set_states
from unstall._sampling import samplers
from unstall._sampling.history import SavedHistory
from unstall._sampling.position import Position, WorkerStates
from unstall._transport.device.transfer import Transfer
from unstall._util.lengths import length_of


class _BeforePass(NamedTuple):
    """All that beginning a pass changes, as it was beforehand."""

    pass_number: int
    history: SavedHistory
    generators: dict[str, Any]
    generator_states: States


class _StepsUndoPoint(NamedTuple):
    """Where a `FixedStepsEpoch` stood before a call."""

    steps_left: int
    active_pass: Pass | None
    delivered: int  # in that pass


class RepeatedPasses:
    """The endless sequence of passes from which epochs take their batches.

    The `IteratorFactory` keeps it from epoch to epoch, until a state is loaded or ``steps_per_epoch`` is unset. Each
    pass draws from the generators when its first batch is needed, as a chain of torch's epochs would.
    """

    def __init__(self, state: LoaderState) -> None:
        self._state = state
        self.active_pass: Pass | None = None  # None between passes, when `cursor` is still that of the last one
        self.pass_number = -1  # of the latest pass that has begun. It is what ``set_epoch`` is given
        self._dataset_length: int | None = None  # when that pass began
        self._before_pass: _BeforePass | None = None  # set while `take` begins a pass

    def resume(self, settings: Settings, transfer: Transfer | None, steps: int, saved: SavedState) -> "FixedStepsEpoch":
        """Go on from a saved state. Returns the rest of the saved epoch, or a whole one if nothing was left."""
        self._settings = settings
        self._transfer = transfer
        self.pass_number = saved.pass_number
        steps_left = steps - saved.steps
        if steps_left <= 0:  # steps_per_epoch has been lowered since
            steps_left = steps
        if saved.position is None:
            self._begin_pass(steps_left, saved.worker_states)
        else:
            samplers.set_epoch(settings.set_epoch_target, self.pass_number)  # it may keep that under any name
            samplers.restore_epochs(settings.set_epoch_target, saved.epochs)
            resumed_pass = Pass(
                self._state,
                settings,
                transfer,
                steps=steps_left,
                position=saved.position,
                worker_states=saved.worker_states,
            )
            self._activate(resumed_pass)
        return FixedStepsEpoch(self, steps, steps_left)

    def next_epoch(self, settings: Settings, transfer: Transfer | None, steps: int) -> "FixedStepsEpoch":
        """Begin an epoch of `steps` batches: where the last one stopped if that is possible, or else in a new pass."""
        self._settings = settings
        self._transfer = transfer
        if self.active_pass is not None and self.active_pass.has_lost_its_position():
            warnings.warn(
                "The sampler or IterableDataset was interrupted, or its workers have stopped, so the rest of its pass "
                "is left out. This epoch begins a new pass.",
                stacklevel=2,
            )
        # The remaining indices of a pass mean nothing once the dataset has another length.
        if self.active_pass is None or self.active_pass.is_over() or self._dataset_length != _dataset_length(settings):
            self._begin_pass(steps)
        else:
            self.restore_sampler_epoch()
            self.active_pass.begin_epoch(settings, transfer, steps)
        return FixedStepsEpoch(self, steps, steps_left=steps)

    def restore_sampler_epoch(self) -> None:
        """Undo a ``set_epoch`` from the training loop. A pass keeps its own number as the sampler's epoch."""
        sampler = self._settings.index_sampler
        if self.active_pass is not None and samplers.epochs_of(sampler) != self._sampler_epochs:
            samplers.set_epoch(sampler, self.pass_number)

    def take(self, epoch: "FixedStepsEpoch") -> Any:
        """Return the next batch, from a new pass if the last has ended, and count it against the epoch's steps."""
        while True:
            current = self.active_pass or self._begin_pass_undoably(epoch.steps_left)
            current.cursor.steps_left = epoch.steps_left
            try:
                return current.take()
            except StopIteration:
                self.active_pass = None
            finally:
                epoch.steps_left = current.cursor.steps_left
            if not current.cursor.delivered:
                raise RuntimeError(
                    "steps_per_epoch needs an endless stream of batches, but a whole pass over the data gave none. "
                    "Is the dataset empty, smaller than one batch with drop_last=True, or readable only once?"
                )

    def rewind(self, point: _StepsUndoPoint) -> None:
        """Undo an interrupted call. A pass that it began stays, unless that was only half begun."""
        before = self._before_pass
        if self.active_pass is not None:
            self.active_pass.rewind(self._delivered_at(point))
        elif before is not None:
            self.pass_number = before.pass_number
            self._state.history.restore(before.history, self._settings)
            set_states(before.generators, before.generator_states)
        self._before_pass = None

    def copy_at(self, point: _StepsUndoPoint) -> "RepeatedPasses":
        """Return a copy that stands where `rewind` would leave this. It serves only to read a position from."""
        earlier = copy.copy(self)
        if self.active_pass is not None:
            earlier.cursor = self.active_pass.progress_at(self._delivered_at(point))
        return earlier

    def _delivered_at(self, point: _StepsUndoPoint) -> int:
        if point.active_pass is not self.active_pass:
            return 0  # the pass began after that point
        return point.delivered

    def _begin_pass_undoably(self, steps: int) -> Pass:
        """Begin a pass. If Ctrl-C interrupts that, `rewind` takes back the draws, so the next try is the same pass."""
        settings = self._settings
        generators = {"base seed": settings.generator or torch.default_generator}
        if not settings.iterable:
            generators |= samplers.generators_of(settings)
        self._before_pass = _BeforePass(
            pass_number=self.pass_number,
            history=self._state.history.saved_history(),
            generators=generators,
            generator_states=get_states(generators),
        )
        try:
            new_pass = self._begin_pass(steps)
        except Exception:  # not `finally`: after an interruption, `rewind` needs the record
            self._before_pass = None
            raise
        self._before_pass = None
        return new_pass

    def _begin_pass(self, steps: int, worker_states: WorkerStates | None = None) -> Pass:
        samplers.set_epoch(self._settings.set_epoch_target, self.pass_number + 1)
        self.active_pass = None  # first, so that two sets of workers never run at once
        new_pass = Pass(self._state, self._settings, self._transfer, steps=steps, worker_states=worker_states)
        self.pass_number += 1
        self._activate(new_pass)
        return new_pass

    def _activate(self, new_pass: Pass) -> None:
        self._dataset_length = _dataset_length(self._settings)
        self._sampler_epochs = samplers.epochs_of(self._settings.index_sampler)
        # One statement, because `rewind` could not recover from Ctrl-C between the two assignments.
        self.active_pass, self.cursor = new_pass, new_pass.cursor


class FixedStepsEpoch:
    """The next so many batches of `RepeatedPasses`. It is a `BatchSource`, which an iterator owns for one epoch.

    It is also its own `PassProgress`, since a saved state needs the steps as well as the position in the pass.
    """

    def __init__(self, passes: RepeatedPasses, steps: int, steps_left: int) -> None:
        self._passes = passes
        self._steps = steps
        self.steps_left = steps_left

    @property
    def progress(self) -> "FixedStepsEpoch":
        return self

    @property
    def worker_states(self) -> Callable[[int], WorkerStates] | None:
        return self._passes.cursor.worker_states

    @property
    def pass_number(self) -> int:
        return self._passes.pass_number

    @property
    def steps_into_epoch(self) -> int:
        """How many steps have been taken. It is 0 again once all have been, since the next epoch is a whole one."""
        return (self._steps - self.steps_left) % self._steps

    def position(self) -> Position:
        return self._passes.cursor.position()

    def follow_set_epoch(self) -> None:
        self._passes.restore_sampler_epoch()

    def take(self) -> Any:
        if not self.steps_left:
            raise StopIteration
        return self._passes.take(self)

    def undo_point(self) -> _StepsUndoPoint:
        passes = self._passes
        return _StepsUndoPoint(self.steps_left, passes.active_pass, passes.cursor.delivered)

    def rewind(self, point: _StepsUndoPoint) -> None:
        self.steps_left = point.steps_left
        self._passes.rewind(point)

    def progress_at(self, point: _StepsUndoPoint) -> "FixedStepsEpoch":
        return FixedStepsEpoch(self._passes.copy_at(point), self._steps, point.steps_left)


def _dataset_length(settings: Settings) -> int | None:
    return None if settings.iterable else length_of(settings.dataset)
