"""The place of one copy of a dataset: where its stream stands, and the state of the generators that it draws from.

In torch's mode a worker's batches depend on all that it did before, so it sends its bookmark with each.
"""

from typing import Any, Literal

from unstall._rng import generators as _generators
from unstall._rng.generators import global_generators
from unstall._transport.messages import WorkerState
from unstall._util import typed_json as _text
from unstall._util.user_calls import calls_user_code
from unstall._worker import huggingface


class GeneratorSaver:
    def __init__(self, stored: list[Any], in_worker: bool) -> None:
        """The trainer's global generators are the user's to save."""
        found = [*global_generators(), *stored] if in_worker else stored
        self._generators = {_generators.name_of(place, one): one for place, one in enumerate(found)}

    def generators(self) -> str:
        return _text.write(_generators.get_states(self._generators))

    def restore_generators(self, worker_state: WorkerState) -> None:
        if worker_state.generators is not None:
            _generators.set_states(self._generators, _text.read(worker_state.generators))


@calls_user_code("other")
def save_stream(dataset: Any, spent: bool, generators: str | None) -> WorkerState:
    worker_state = WorkerState(generators, stage="spent" if spent else "going")
    if not (callable(getattr(dataset, "state_dict", None)) and callable(getattr(dataset, "load_state_dict", None))):
        return worker_state._replace(problem="the dataset has no state_dict and load_state_dict methods")
    try:
        return worker_state._replace(stream=_text.write(dataset.state_dict()))
    except Exception as error:
        return worker_state._replace(problem=f"the dataset's state_dict could not be saved: {error}")


def resume_stream(dataset: Any, worker_state: WorkerState | None) -> Any:
    """What to iterate over in place of the dataset."""
    if worker_state is not None and worker_state.stream is not None:
        return _Resumed(dataset, worker_state)
    return () if worker_state is not None and worker_state.stage == "spent" else dataset


class InProcessStream:
    """How far a loader has read the trainer's own copy of a stream, which unlike a worker's is never made anew."""

    def __init__(self) -> None:
        self.stage: Literal["unread", "going", "spent"] = "unread"

    def state_before_pass(self, dataset: Any) -> WorkerState | None:
        if self.stage == "going":  # only the dataset knows whether its next pass goes on from there
            return None
        mark = save_stream(dataset, True, None).carried_over()
        return mark._replace(stage="unread") if self.stage == "unread" else mark

    def applicable(self, mark: WorkerState | None) -> WorkerState | None:
        """A state from before the first pass serves only to rewind: it may show a peek that a new pass would undo."""
        return None if mark is not None and mark.stage == "unread" == self.stage else mark


class _Resumed:
    """Loads the state only when the first item is asked for. Not a generator, which an exception would end."""

    def __init__(self, dataset: Any, worker_state: WorkerState) -> None:
        self._dataset, self._worker_state = dataset, worker_state
        self._items: Any = None

    def __iter__(self) -> "_Resumed":
        return self

    def __next__(self) -> Any:
        if self._items is not None:
            return next(self._items)
        self._items = iter(())
        self._dataset.load_state_dict(_text.read(self._worker_state.stream or ""))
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
