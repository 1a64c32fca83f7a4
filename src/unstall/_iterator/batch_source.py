"""The interface between an iterator and whatever gives it its batches."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from unstall._sampling.position import Position, WorkerStates

_UndoPoint = TypeVar("_UndoPoint")


class PassProgress(Protocol):
    """How far a pass has come, which is what a saved state needs to know of it.

    The `Checkpointer` keeps the latest one after its iterator has been dropped. So the progress of a pass must not
    keep that pass's workers alive.
    """

    @property
    def worker_states(self) -> Callable[[int], WorkerStates] | None:
        """A function that gives the workers' states after so many delivered batches.

        It is None where a batch does not depend on what its worker loaded before.
        """

    def position(self) -> Position:
        """Where the pass stands, in the form that is saved."""


class BatchSource(Protocol[_UndoPoint]):
    """The batches of one epoch. A `LoaderIterator` owns it until that is dropped, or begins another epoch.

    There are five kinds:

    - `Pass` is the general one, whose batches come from an executor.
    - `ResumedPass` is the rest of a pass that was saved.
    - `IndexedPass` and `PreloadedPass` are shortcuts for datasets in memory.
    - `FixedStepsEpoch` is the next ``steps_per_epoch`` batches.

    Each ``next()`` calls `undo_point` and then `take`. Ctrl-C may raise at any line after that, even once `take` has
    returned, and the iterator then calls `rewind`. All methods are called with the loader's lock held.
    """

    @property
    def progress(self) -> PassProgress:
        """How far the source has come. It may be another object after a call of any method that changes the source."""

    def follow_set_epoch(self) -> None:
        """Allow for a ``set_epoch`` that was called after ``iter()``. It is called before the first `take`."""

    def take(self) -> Any:
        """Return the next batch, or raise the exception that takes its place, or StopIteration at the epoch's end."""

    def undo_point(self) -> _UndoPoint:
        """Return what `rewind` needs to come back here. It runs for every batch, so it must be cheap."""

    def rewind(self, point: _UndoPoint, /) -> None:
        """Undo a call that began at `point` and was interrupted, however far it got.

        The next `take` gives the batch that the call would have given, or raises if that cannot be had again.
        """

    def progress_at(self, point: _UndoPoint, /) -> PassProgress:
        """Return the progress that `rewind` would leave, and change nothing.

        It is for a signal handler that saves the state in the middle of a call.
        """
