"""``steps_per_epoch``: an endless stream of passes, cut into epochs."""

import copy
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from unstall._config.settings import Settings
from unstall._iterator.passes import Engine, Pass
from unstall._iterator.state_format import Saved
from unstall._rng.generators import States, get_states, set_states
from unstall._sampling import samplers
from unstall._sampling.history import Past
from unstall._sampling.position import Bookmarks, Position
from unstall._transport.device.transfer import Mover
from unstall._util.lengths import length_of


class _BeforeWrap(NamedTuple):
    """What beginning a wrap changes."""

    wrap: int
    past: Past
    generators: dict[str, Any]
    states: States


class Stream:
    """Each wrap draws from the generators when its first batch is needed, as a chain of torch's epochs would."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pass: Pass | None = None
        self.wrap = -1
        self._length: int | None = None
        self._before_wrap: _BeforeWrap | None = None  # while `take` begins one

    def resume(self, settings: Settings, mover: Mover | None, steps: int, saved: Saved) -> "Cut":
        self._settings, self._mover, self.wrap = settings, mover, saved.wrap
        left = steps - saved.steps if saved.steps < steps else steps
        if saved.position is None:
            self._begin_wrap(left, saved.bookmarks)
        else:
            samplers.restore_epochs(settings.epoch_holder, saved.epochs)
            self._adopt(Pass(self._engine, settings, mover, left, saved.position, saved.bookmarks))
        return Cut(self, steps, left)

    def cut(self, settings: Settings, mover: Mover | None, steps: int) -> "Cut":
        self._settings, self._mover = settings, mover
        if self._pass is not None and self._pass.has_lost_its_place():
            warnings.warn(
                "The sampler or IterableDataset was interrupted, or its workers have stopped, so the rest of its pass "
                "is left out. This epoch begins a new pass.",
                stacklevel=2,
            )
        if self._pass is None or self._pass.is_over() or self._length != _length_of(settings):
            self._begin_wrap(steps)
        else:
            self.restore_epoch()
            self._pass.begin_epoch(settings, mover, steps)
        return Cut(self, steps, steps)

    def restore_epoch(self) -> None:
        """The wrap keeps its own epoch, whatever the trainer set."""
        sampler = self._settings.index_sampler
        if self._pass is not None and samplers.epochs_of(sampler) != self._epochs:
            samplers.set_epoch(sampler, self.wrap)

    def take(self, cut: "Cut") -> Any:
        while True:
            current = self._pass or self._begin_wrap_undoably(cut.left)
            current.order.steps_left = cut.left
            try:
                return current.take()
            except StopIteration:
                self._pass = None
            finally:
                cut.left = current.order.steps_left
            if not current.order.delivered:
                raise RuntimeError(
                    "steps_per_epoch needs an endless stream of batches, but a whole pass over the data gave none. "
                    "Is the dataset empty, smaller than one batch with drop_last=True, or readable only once?"
                )

    def place(self) -> tuple[Pass | None, int]:
        return self._pass, self.order.delivered

    def rewind(self, place: tuple[Pass | None, int]) -> None:
        earlier, delivered = place
        if self._pass is not None:
            self._pass.rewind(delivered if earlier is self._pass else 0)
        elif (before := self._before_wrap) is not None:
            self.wrap = before.wrap
            self._engine.laps.restore(before.past, self._settings)
            set_states(before.generators, before.states)
        self._before_wrap = None

    def copy_at(self, place: tuple[Pass | None, int]) -> "Stream":
        """What `rewind` would leave, to take a position from."""
        wrap, delivered = place
        earlier = copy.copy(self)
        if self._pass is not None:
            earlier.order = self._pass.cursor_at(delivered if wrap is self._pass else 0)
        return earlier

    def _begin_wrap_undoably(self, steps: int) -> Pass:
        """If Ctrl-C interrupts it, `rewind` takes back its draws, so that the next call begins the same wrap."""
        settings = self._settings
        generators = {"base seed": settings.generator or torch.default_generator}
        if not settings.iterable:
            generators |= samplers.generators_of(settings)
        self._before_wrap = _BeforeWrap(self.wrap, self._engine.laps.past(), generators, get_states(generators))
        try:
            wrap = self._begin_wrap(steps)
        except Exception:
            self._before_wrap = None
            raise
        self._before_wrap = None
        return wrap

    def _begin_wrap(self, steps: int, bookmarks: Bookmarks | None = None) -> Pass:
        samplers.set_epoch(self._settings.epoch_holder, self.wrap + 1)
        self._pass = None  # first, so that two sets of workers never run at once
        wrap = Pass(self._engine, self._settings, self._mover, steps, None, bookmarks)
        self.wrap += 1
        self._adopt(wrap)
        return wrap

    def _adopt(self, wrap: Pass) -> None:
        self._length, self._epochs = _length_of(self._settings), samplers.epochs_of(self._settings.index_sampler)
        self._pass, self.order = wrap, wrap.order


class Cut:
    """One epoch of the stream."""

    def __init__(self, stream: Stream, steps: int, left: int) -> None:
        self._stream = stream
        self.steps, self.left = steps, left

    @property
    def cursor(self) -> "Cut":
        return self

    @property
    def bookmarks(self) -> Callable[[int], Bookmarks] | None:
        return self._stream.order.bookmarks

    @property
    def wrap(self) -> int:
        return self._stream.wrap

    def position(self) -> Position:
        return self._stream.order.position()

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

    def cursor_at(self, place: tuple[int, tuple[Pass | None, int]]) -> "Cut":
        left, in_stream = place
        return Cut(self._stream.copy_at(in_stream), self.steps, left)


def _length_of(settings: Settings) -> int | None:
    """A wrap's remaining indices mean nothing once the dataset has another length."""
    return None if settings.iterable else length_of(settings.dataset)
