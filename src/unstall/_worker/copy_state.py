"""Takes the ``state_dict`` of a worker's copy of a map-style dataset, if loading changes it, and loads a saved one."""

from time import perf_counter
from typing import Any

from unstall._errors import UserCodeError
from unstall._transport.messages import WorkerConfig
from unstall._transport.worker_state import CopyState
from unstall._util.budget import SnapshotSchedule
from unstall._util.own_state import load_state, state_or_none


class CopyStateKeeper:
    """A worker's context owns one if its dataset has a state. It acts on batches that are loaded in turn."""

    def __init__(self, dataset: Any, config: WorkerConfig, worker_id: int) -> None:
        self._dataset = dataset
        self._worker_id = worker_id
        self._schedule = SnapshotSchedule(config.stream_options.snapshot_every)
        self._schedule.is_saved = bool(config.copy_states)
        self._to_load = next((saved for saved in config.copy_states if saved.worker == worker_id), None)
        # A worker that is started for a later pass is a clean one, unless workers keep their state.
        self._pass_to_load_in = None if config.keeps_state else config.copy_states_pass
        self._first_state: str | None = None
        self._has_changed = False
        self._batches = 0

    def before_batch(self, pass_number: int | None) -> None:
        """Note the first state, and load the saved one. In torch's mode there is no number, and only one pass."""
        if self._batches:
            return
        self._first_state = state_or_none(self._dataset, self._schedule.max_bytes)
        saved = self._to_load
        is_later_pass = None not in (pass_number, self._pass_to_load_in) and pass_number != self._pass_to_load_in
        if saved is not None and saved.state is not None and not is_later_pass:
            try:
                load_state(self._dataset, saved.state)
            except Exception as error:
                raise UserCodeError(error, "loading the dataset's state") from None

    def after_batch(self) -> CopyState | None:
        """Return what to send with the batch, or None while the state is as the main process has it."""
        self._batches += 1
        if self._batches > 1 and not self._schedule.is_due(self._batches):
            return CopyState(self._worker_id, None, is_stale=True) if self._has_changed else None
        start = perf_counter()
        state = state_or_none(self._dataset, self._schedule.max_bytes)
        self._schedule.budget.charge(perf_counter() - start)
        self._has_changed = self._has_changed or state != self._first_state
        return CopyState(self._worker_id, state, is_stale=state is None) if self._has_changed else None
