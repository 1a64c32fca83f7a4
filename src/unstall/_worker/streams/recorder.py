"""Keeps the `WorkerState` of one pass over a stream up to date, at a small share of the time.

Every batch is counted. After some, the stream's own state is taken: a *snapshot*. Of some, a *check* is made.

A snapshot counts only once another batch has followed it, and that batch gets a check. So a resume always reads one
batch again, which shows whether the stream's state is complete. With ``snapshot_every_n_steps`` a snapshot counts at
once, unless `replay` needs that batch to put the random generators right.
"""

from time import perf_counter

from unstall._inspect import huggingface
from unstall._transport.worker_state import ReplayCheck, StreamSnapshot, WorkerState
from unstall._util import typed_json
from unstall._util.own_state import NoStateError, state_or_none
from unstall._worker.generator_saver import Marks
from unstall._worker.streams.batches import StreamBatches
from unstall._worker.streams.check_maker import CheckMaker
from unstall._worker.streams.copy import StreamCopy
from unstall._worker.streams.snapshots import digest_snapshot, has_any_state, take_snapshot

_DRAWING_CHECKS_OF_A_HABIT = 8


def state_before_pass(copy: StreamCopy) -> WorkerState:
    """Return the state of a pass that is about to call ``iter()``."""
    options = copy.options
    if options.resume == "never":
        return WorkerState(batches=0)
    state = WorkerState(copy.generators.save(), batches=0)
    if copy.in_worker and not copy.passes:  # a new worker will have just such a copy
        return state
    return state._replace(stream=_state_between_passes(copy), attributes=copy.attributes.save(copy.passes))


def state_after_pass(copy: StreamCopy) -> WorkerState:
    """Return the state of a copy that has given its last item, with what its next pass depends on."""
    if not copy.lives_on or copy.options.resume == "never":
        return WorkerState(stage="spent")
    users_own = () if copy.in_worker else copy.generators.global_names
    return WorkerState(
        copy.generators.save(without=users_own),
        _state_between_passes(copy),
        stage="spent",
        attributes=copy.attributes.save(copy.passes),
    )


def _state_between_passes(copy: StreamCopy) -> str | None:
    if copy.options.resume == "replay" and not copy.passes:
        return None
    return state_or_none(copy.dataset, copy.snapshots.max_bytes)


def draws_at_start(state: WorkerState) -> bool:
    """Whether the stream drew random numbers for its first batch, where it may have shuffled."""
    return bool(state.checks) and state.checks[0].before is not None


class StreamRecorder:
    """Records one pass, whose `StreamPass` owns it."""

    def __init__(self, copy: StreamCopy, batches: StreamBatches, state: WorkerState, marks_at_start: Marks) -> None:
        """`state` is where `batches` stands, and `marks_at_start` are from when the pass began."""
        self.state = state
        self._copy = copy
        self._batches = batches
        self._marks_at_start = marks_at_start
        self._makes_checks = copy.options.resume != "never"
        self._takes_snapshots = copy.options.resume == "state" and has_any_state(copy.dataset, batches.iterator)
        self._waiting: StreamSnapshot | None = None  # for the batch after it
        # The training loop may draw from the main process's global generators too. So a replay needs their states from
        # before a rare draw, such as a shuffle of each file. Draws for every batch would be too many to keep.
        self._shared_generators: set[str] = set()
        self._drawing_checks_in_a_row = 0
        if draws_at_start(state) and not copy.in_worker:
            drawn_from = typed_json.read(state.checks[0].before or "")
            self._shared_generators = copy.generators.global_names & drawn_from.keys()
        if self._takes_snapshots:
            self.state = state._replace(has_own_state=True, loss=huggingface.what_state_loses(copy.dataset))

    def begin_batch(self) -> CheckMaker | None:
        """Return a `CheckMaker` if the next batch is to have a check."""
        if not self._makes_checks:
            return None
        is_needed = self._waiting is not None or not self.state.checks
        if is_needed or self._copy.check_budget.allows():
            return CheckMaker(self._copy)
        if self._shared_generators and self._drawing_checks_in_a_row < _DRAWING_CHECKS_OF_A_HABIT:
            return CheckMaker(self._copy, only_if_drawn_from=self._shared_generators)
        return None

    def on_error(self) -> None:
        """Count a batch that raised as it was read."""
        self._waiting = None
        self.state = self.state._replace(batches=(self.state.batches or 0) + 1, errors=self.state.errors + 1)

    def on_end(self) -> None:
        if self.state.stage != "spent":
            self.state = state_after_pass(self._copy) if self._copy.in_worker else WorkerState(stage="spent")

    def on_batch(self, check_maker: CheckMaker | None) -> None:
        """Count a batch that has been read and collated."""
        state = self.state
        count = (state.batches or 0) + 1
        if check_maker is not None:
            state = check_maker.finish(state, self._marks_at_start)
            self._note_draws(check_maker.used_to_read)
        elif self._drawing_checks_in_a_row < _DRAWING_CHECKS_OF_A_HABIT:
            self._drawing_checks_in_a_row = 0
        if self._takes_snapshots and not self._batches.exhausted:
            state = self._with_snapshot(state, count)
        if check_maker is not None:
            state = state._replace(checks=_checks_to_keep(state))
        self.state = state._replace(batches=count)

    def _note_draws(self, names: list[str]) -> None:
        self._drawing_checks_in_a_row = self._drawing_checks_in_a_row + 1 if names else 0
        if not self._copy.in_worker:
            self._shared_generators |= self._copy.generators.global_names.intersection(names)

    def _with_snapshot(self, state: WorkerState, count: int) -> WorkerState:
        schedule = self._copy.snapshots
        waiting = self._waiting
        self._waiting = None
        is_due = schedule.is_due(count)
        needs_digest = waiting is not None and draws_at_start(state)
        if not is_due and not needs_digest:
            return state if waiting is None else state._replace(snapshot=waiting)

        start = perf_counter()
        try:
            snapshot = take_snapshot(self._copy.dataset, self._batches.iterator, count, schedule.max_bytes)
        except NoStateError:
            self._takes_snapshots = False
            return state._replace(has_own_state=False)
        except Exception as error:
            schedule.budget.charge(perf_counter() - start)
            return state._replace(problem=f"the stream's state_dict could not be saved: {error}")
        generators = self._copy.generators
        snapshot = snapshot._replace(generators=generators.save_used(self._marks_at_start, generators.marks()))
        if waiting is not None:
            next_digest = digest_snapshot(snapshot) if needs_digest else None
            state = state._replace(snapshot=waiting._replace(next_digest=next_digest), problem=None)
        if is_due and (schedule.every is None or draws_at_start(state)):
            self._waiting = snapshot
        elif is_due:
            state = state._replace(snapshot=snapshot, problem=None)
        schedule.budget.charge(perf_counter() - start)
        return state


def _checks_to_keep(state: WorkerState) -> tuple[ReplayCheck, ...]:
    """Return the first check, that of the batch after the snapshot, the latest, and the latest that drew."""
    needed = {state.checks[0].batch, state.checks[-1].batch}
    needed.add(max((check.batch for check in state.checks if check.before is not None), default=0))
    if state.snapshot is not None:
        needed.add(state.snapshot.batches)
    return tuple(check for check in state.checks if check.batch in needed)
