"""Watches one batch of a stream being read and collated, and makes its `ReplayCheck`."""

from collections.abc import Collection
from time import perf_counter
from typing import Any

from unstall._transport.worker_state import ReplayCheck, WorkerState
from unstall._util import typed_json
from unstall._worker.generator_saver import Marks, used_between
from unstall._worker.streams.copy import StreamCopy
from unstall._worker.streams.snapshots import digest_items


class CheckMaker:
    """It is made just before the batch is read, and lasts for that batch."""

    def __init__(self, copy: StreamCopy, only_if_drawn_from: Collection[str] | None = None) -> None:
        """With `only_if_drawn_from`, it watches just the generators of those names, which costs much less."""
        start = perf_counter()
        self.used_to_read: list[str] = []
        self._copy = copy
        self._names = only_if_drawn_from
        self._states_before = copy.generators.states(self._names)
        self._marks_before = copy.generators.marks(self._names)
        self._seconds = perf_counter() - start

    def on_read(self, items: list[Any]) -> bool:
        """Return whether the check is to be finished."""
        start = perf_counter()
        self.used_to_read = used_between(self._marks_before, self._copy.generators.marks(self._names))
        if self._names is not None and not self.used_to_read:
            return False
        self.used_to_read = [name for name in self.used_to_read if name in self._states_before]
        self._marks_between = self._copy.generators.marks()
        self._digest = digest_items(items)
        self._seconds += perf_counter() - start
        return True

    def finish(self, state: WorkerState, marks_at_start: Marks) -> WorkerState:
        """Return the `state` from before the batch, with the check and with what has been learnt of ``collate_fn``."""
        start = perf_counter()
        copy = self._copy
        copy.add_late_generators()
        marks = copy.generators.marks()
        used_to_collate = used_between(self._marks_between, marks)
        if not set(self.used_to_read).isdisjoint(used_to_collate):
            state = state._replace(collates="always")
        elif used_to_collate and state.collates == "never":
            state = state._replace(collates="late")
        before = {name: self._states_before[name] for name in self.used_to_read}
        check = ReplayCheck(
            batch=state.batches or 0,
            digest=self._digest,
            before=typed_json.write(before) if before else None,
            after=copy.generators.save_used(marks_at_start, marks),
            attributes=copy.attributes.save(copy.passes),
        )
        copy.check_budget.charge(self._seconds + perf_counter() - start)
        return state._replace(checks=(*state.checks, check))
