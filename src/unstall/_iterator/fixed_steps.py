"""``steps_per_epoch``: an endless stream of passes, cut into epochs."""

import copy
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from unstall._config.settings import Settings
from unstall._iterator.passes import LoaderState, Pass
from unstall._iterator.state_format import SavedState
from unstall._rng.generators import States, get_states, set_states
from unstall._sampling import samplers
from unstall._sampling.history import SavedHistory
from unstall._sampling.position import Position, WorkerStates
from unstall._transport.device.transfer import Transfer
from unstall._util.lengths import length_of


class _BeforePass(NamedTuple):
    """What beginning a wrap changes."""

    pass_number: int
    saved_history: SavedHistory
    generators: dict[str, Any]
    states: States


class RepeatedPasses:
    """Each wrap draws from the generators when its first batch is needed, as a chain of torch's epochs would."""

    def __init__(self, state: LoaderState) -> None:
        self._state = state
        self._pass: Pass | None = None
        self.pass_number = -1
        self._length: int | None = None
        self._before_pass: _BeforePass | None = None  # while `take` begins one

    def resume(self, settings: Settings, transfer: Transfer | None, steps: int, saved: SavedState) -> "FixedStepsEpoch":
        self._settings, self._transfer, self.pass_number = settings, transfer, saved.pass_number
        left = steps - saved.steps if saved.steps < steps else steps
        if saved.position is None:
            self._begin_pass(left, saved.worker_states)
        else:
            samplers.restore_epochs(settings.epoch_holder, saved.epochs)
            self._adopt(Pass(self._state, settings, transfer, left, saved.position, saved.worker_states))
        return FixedStepsEpoch(self, steps, left)

    def cut(self, settings: Settings, transfer: Transfer | None, steps: int) -> "FixedStepsEpoch":
        self._settings, self._transfer = settings, transfer
        if self._pass is not None and self._pass.has_lost_its_place():
            warnings.warn(
                "The sampler or IterableDataset was interrupted, or its workers have stopped, so the rest of its pass "
                "is left out. This epoch begins a new pass.",
                stacklevel=2,
            )
        if self._pass is None or self._pass.is_over() or self._length != _length_of(settings):
            self._begin_pass(steps)
        else:
            self.restore_epoch()
            self._pass.begin_epoch(settings, transfer, steps)
        return FixedStepsEpoch(self, steps, steps)

    def restore_epoch(self) -> None:
        """The wrap keeps its own epoch, whatever the trainer set."""
        sampler = self._settings.index_sampler
        if self._pass is not None and samplers.epochs_of(sampler) != self._epochs:
            samplers.set_epoch(sampler, self.pass_number)

    def take(self, cut: "FixedStepsEpoch") -> Any:
        while True:
            current = self._pass or self._begin_pass_undoably(cut.left)
            current.cursor.steps_left = cut.left
            try:
                return current.take()
            except StopIteration:
                self._pass = None
            finally:
                cut.left = current.cursor.steps_left
            if not current.cursor.delivered:
                raise RuntimeError(
                    "steps_per_epoch needs an endless stream of batches, but a whole pass over the data gave none. "
                    "Is the dataset empty, smaller than one batch with drop_last=True, or readable only once?"
                )

    def place(self) -> tuple[Pass | None, int]:
        return self._pass, self.cursor.delivered

    def rewind(self, place: tuple[Pass | None, int]) -> None:
        earlier, delivered = place
        if self._pass is not None:
            self._pass.rewind(delivered if earlier is self._pass else 0)
        elif (before := self._before_pass) is not None:
            self.pass_number = before.pass_number
            self._state.history.restore(before.saved_history, self._settings)
            set_states(before.generators, before.states)
        self._before_pass = None

    def copy_at(self, place: tuple[Pass | None, int]) -> "RepeatedPasses":
        """What `rewind` would leave, to take a position from."""
        noted, delivered = place
        earlier = copy.copy(self)
        if self._pass is not None:
            earlier.cursor = self._pass.cursor_at(delivered if noted is self._pass else 0)
        return earlier

    def _begin_pass_undoably(self, steps: int) -> Pass:
        """If Ctrl-C interrupts it, `rewind` takes back its draws, so that the next call begins the same wrap."""
        settings = self._settings
        generators = {"base seed": settings.generator or torch.default_generator}
        if not settings.iterable:
            generators |= samplers.generators_of(settings)
        self._before_pass = _BeforePass(
            self.pass_number, self._state.history.saved_history(), generators, get_states(generators)
        )
        try:
            new_pass = self._begin_pass(steps)
        except Exception:
            self._before_pass = None
            raise
        self._before_pass = None
        return new_pass

    def _begin_pass(self, steps: int, worker_states: WorkerStates | None = None) -> Pass:
        samplers.set_epoch(self._settings.epoch_holder, self.pass_number + 1)
        self._pass = None  # first, so that two sets of workers never run at once
        new_pass = Pass(self._state, self._settings, self._transfer, steps, None, worker_states)
        self.pass_number += 1
        self._adopt(new_pass)
        return new_pass

    def _adopt(self, new_pass: Pass) -> None:
        self._length, self._epochs = _length_of(self._settings), samplers.epochs_of(self._settings.index_sampler)
        self._pass, self.cursor = new_pass, new_pass.cursor


class FixedStepsEpoch:
    """One epoch of the stream."""

    def __init__(self, stream: RepeatedPasses, steps: int, left: int) -> None:
        self._stream = stream
        self.steps, self.left = steps, left

    @property
    def cursor(self) -> "FixedStepsEpoch":
        return self

    @property
    def worker_states(self) -> Callable[[int], WorkerStates] | None:
        return self._stream.cursor.worker_states

    @property
    def pass_number(self) -> int:
        return self._stream.pass_number

    def position(self) -> Position:
        return self._stream.cursor.position()

    def follow_set_epoch(self) -> None:
        self._stream.restore_epoch()

    def take(self) -> Any:
        if not self.left:
            raise StopIteration
        return self._stream.take(self)

    def place(self) -> tuple[int, tuple[Pass | None, int]]:
        return self.left, self._stream.place()

    def rewind(self, place: tuple[int, tuple[Pass | None, int]]) -> None:
        self.left, in_stream = place
        self._stream.rewind(in_stream)

    def cursor_at(self, place: tuple[int, tuple[Pass | None, int]]) -> "FixedStepsEpoch":
        left, in_stream = place
        return FixedStepsEpoch(self._stream.copy_at(in_stream), self.steps, left)


def _length_of(settings: Settings) -> int | None:
    """A wrap's remaining indices mean nothing once the dataset has another length."""
    return None if settings.iterable else length_of(settings.dataset)
