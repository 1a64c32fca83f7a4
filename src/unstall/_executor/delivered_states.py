"""What a saved state needs to know of workers that take turns."""

from unstall._pool.supervisor import Supervisor
from unstall._sampling.position import WorkerStates
from unstall._transport.worker_state import WorkerState


class DeliveredStates:
    """Each worker's state as of its last delivered batch, and whose turn is next.

    The cursor keeps it for ``state_dict``, so it outlives the executor and the workers.
    """

    def __init__(self, supervisor: Supervisor, turn: int, rank: int) -> None:
        self.final_states: dict[int, WorkerState] = {}  # of the workers whose streams have ended
        self._states = supervisor.worker_states  # the same list, so that the supervisor has them for the next pass
        self._turn = turn
        self._base_seed = supervisor.base_seed
        self._rank = rank
        # The number of delivered batches, the turn, the worker and its state, from before the latest delivery.
        # One plain tuple, since it is made for each batch and Ctrl-C must not leave it half written.
        self._undo: tuple[int, int, int, WorkerState | None] | None = None

    def save_undo(self, delivered: int, worker: int) -> None:
        """Keep what `record` is about to replace, for the batch that follows `delivered` others."""
        self._undo = (delivered, self._turn, worker, self._states[worker])

    def record(self, worker: int, worker_state: WorkerState | None) -> None:
        """Note that this worker has had its turn, which left it in this state."""
        self._turn = (worker + 1) % len(self._states)
        if worker_state is not None:
            self._states[worker] = worker_state

    def rewind(self, delivered: int) -> None:
        """Undo the latest delivery, if it came after this many batches."""
        turn, states = self._turn_and_states(delivered)
        self._turn = turn
        self._states[:] = states

    def worker_states(self, delivered: int) -> WorkerStates:
        """Return the states after this many batches, which may leave out the latest delivery."""
        turn, states = self._turn_and_states(delivered)
        return WorkerStates(self._rank, len(states), self._base_seed, turn, tuple(states))

    def _turn_and_states(self, delivered: int) -> tuple[int, list[WorkerState | None]]:
        states = list(self._states)
        if self._undo is not None:
            delivered_before, turn, worker, state = self._undo
            if delivered_before == delivered:
                states[worker] = state
                return turn, states
        return self._turn, states
