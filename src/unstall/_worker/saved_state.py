"""Saves and restores the state of one copy of a dataset: where its stream stands, and the generators that it uses.

In torch's mode a worker's batches depend on all that it did before, so it sends its state with each.
"""

from typing import Any, Literal

from unstall._rng import generators as _generators
from unstall._rng.generators import global_generators
from unstall._transport.messages import WorkerState
from unstall._util import typed_json
from unstall._util.user_calls import calls_user_code
from unstall._worker import huggingface


class GeneratorSaver:
    """Saves and restores, as text, the states of the generators that one copy of a dataset draws from.

    A worker that seeds as torch's do owns one for as long as it runs. The main process makes one when it needs one.
    """

    def __init__(self, stored: list[Any], in_worker: bool) -> None:
        """`stored` are the generators that the dataset holds.

        In a worker the global ones are saved too. Those of the main process are the user's to save.
        """
        generators = stored
        if in_worker:
            generators = [*global_generators(), *stored]
        self._generators = {
            _generators.name_of(position, generator): generator for position, generator in enumerate(generators)
        }

    def generators(self) -> str:
        """Return the present states of the generators, as a `WorkerState` holds them."""
        return typed_json.write(_generators.get_states(self._generators))

    def restore_generators(self, worker_state: WorkerState) -> None:
        """Put the generators in the states that `worker_state` holds, if it holds any."""
        if worker_state.generators is not None:
            _generators.set_states(self._generators, typed_json.read(worker_state.generators))


@calls_user_code("other")
def save_stream(dataset: Any, exhausted: bool, generators: str | None) -> WorkerState:
    """Return a state that holds an iterable dataset's ``state_dict()``, or else the reason why it cannot.

    `exhausted` says that the dataset has given the last item of its pass.
    """
    worker_state = WorkerState(generators, stage="spent" if exhausted else "going")
    if not _has_method(dataset, "state_dict") or not _has_method(dataset, "load_state_dict"):
        return worker_state._replace(problem="the dataset has no state_dict and load_state_dict methods")
    try:
        return worker_state._replace(stream=typed_json.write(dataset.state_dict()))
    except Exception as error:
        return worker_state._replace(problem=f"the dataset's state_dict could not be saved: {error}")


def resume_stream(dataset: Any, worker_state: WorkerState | None) -> Any:
    """Return what to iterate over, in place of an iterable dataset, to go on from a state."""
    if worker_state is None:
        return dataset
    if worker_state.stream is not None:
        return _ResumedStream(dataset, worker_state)
    if worker_state.stage == "spent":
        return ()
    return dataset


class InProcessStream:
    """How far a loader has read the main process's own copy of an iterable dataset.

    Unlike a worker's copy, that one is never made anew. So the loader keeps this from one pass to the next, and the
    executor of each pass updates `stage`.
    """

    def __init__(self) -> None:
        self.stage: Literal["unread", "going", "spent"] = "unread"

    def state_before_pass(self, dataset: Any) -> WorkerState | None:
        """Return the state to save for a pass that has not begun. There is none if the last pass was left midway."""
        if self.stage == "going":  # only the dataset knows whether its next pass goes on from there
            return None
        worker_state = save_stream(dataset, exhausted=True, generators=None).carried_over()
        if self.stage == "unread":
            return worker_state._replace(stage="unread")
        return worker_state

    def applicable(self, saved: WorkerState | None) -> WorkerState | None:
        """Return a saved state if it should be loaded into the dataset, or else None.

        A state from before the first pass serves only to rewind, so an unread dataset does not load it. It may show
        that the user peeked at the stream, which a new pass would undo.
        """
        if saved is not None and saved.stage == "unread" and self.stage == "unread":
            return None
        return saved


class _ResumedStream:
    """The items of one pass that goes on from a saved state. It loads the state when the first item is asked for.

    It is not a generator, which an exception would end.
    """

    def __init__(self, dataset: Any, worker_state: WorkerState) -> None:
        self._dataset = dataset
        self._worker_state = worker_state
        self._items: Any = None

    def __iter__(self) -> "_ResumedStream":
        return self

    def __next__(self) -> Any:
        if self._items is not None:
            return next(self._items)
        self._items = iter(())  # what is left if the state is of a finished pass, or fails to load
        self._dataset.load_state_dict(typed_json.read(self._worker_state.stream or ""))
        try:
            with huggingface.resuming(self._dataset):
                if self._worker_state.stage != "spent":
                    self._items = iter(self._dataset)
                return next(self._items)
        except StopIteration:
            if self._worker_state.stage != "earlier":
                raise
        self._items = iter(self._dataset)  # the state stood at the end of the last pass, not the start of this one
        return next(self._items)


def _has_method(dataset: Any, name: str) -> bool:
    return callable(getattr(dataset, name, None))
