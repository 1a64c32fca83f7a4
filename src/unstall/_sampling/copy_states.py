"""The ``state_dict`` of each worker's copy of a map-style dataset, as of that worker's last delivered batch."""

from unstall._transport.worker_state import CopyState


class CopyStateLog:
    """A `PassHistory` has one for its life. It stays empty unless loading changes a dataset that has a state."""

    def __init__(self) -> None:
        self.to_load: tuple[CopyState, ...] = ()  # by workers that start before the next batch is delivered
        self._states: dict[int, CopyState] = {}  # by worker
        # The number of delivered batches and the states, from before the latest delivery.
        self._undo: tuple[int, dict[int, CopyState]] | None = None

    def restore(self, states: tuple[CopyState, ...]) -> None:
        self.to_load = states
        self._states = {state.worker: state for state in states}
        self._undo = None

    def record(self, delivered: int, state: CopyState) -> None:
        """Note a worker's state after the batch that follows `delivered` others. A stale one keeps the last text."""
        last = self._states.get(state.worker)
        if state.state is None and last is not None:
            state = state._replace(state=last.state)
        self._undo = (delivered, self._states)
        self._states = self._states | {state.worker: state}

    def after(self, delivered: int | None) -> tuple[CopyState, ...]:
        """Return the states after so many batches, which may leave out the latest delivery."""
        if self._undo is not None and self._undo[0] == delivered:
            return tuple(self._undo[1].values())
        return tuple(self._states.values())
