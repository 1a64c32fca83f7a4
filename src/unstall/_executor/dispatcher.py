"""Connects the scheduler to workers that seed each sample, and recovers when they cannot give an exact result.

cursor --> planner --> scheduler --tasks--> router --> supervisor --> workers
                           ^-----answers-------------------'
"""

import math
from collections.abc import Callable

from unstall._doctor.recording.records import Trace
from unstall._executor.lifetime import IDLE_MARGIN_SECONDS
from unstall._executor.limits import limits_for, measure_capacity
from unstall._executor.memory_watch import MemoryWatch
from unstall._executor.notices import Notices
from unstall._executor.planner import Planner
from unstall._executor.router import Router
from unstall._executor.scheduling.autoscaler import Autoscaler, Capacity
from unstall._executor.scheduling.cost_model import CostModel
from unstall._executor.scheduling.records import Batch
from unstall._executor.scheduling.scheduler import Scheduler
from unstall._executor.worker_factory import WorkerFactory
from unstall._pool.waits import Wait
from unstall._sampling import paired_loaders
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.predictor import PassOrigin
from unstall._sampling.reader import BatchRequest
from unstall._transport.failure import Failure
from unstall._transport.messages import CopyFacts, Done, FirstDraws, Retry

_EXTRA_SLOTS = 16  # beyond the buffer's own, for batches that the user holds for a while
_REVIEW_EVERY_BATCHES = 32  # whether batches have stayed whole, for the report


class Dispatcher:
    """Owns one set of shared workers, with the planner and the scheduler that keep them busy from pass to pass.

    It serves one cursor at a time. The executor of that pass owns it, and so does the worker manager if the workers
    stay between epochs. It starts them as it is made, and they end when it is dropped.
    """

    def __init__(
        self,
        factory: WorkerFactory,
        cursor: SamplerCursor,
        reason: str,
        *,
        cost_model: CostModel,
        autoscaler: Autoscaler | None,
        clock: Callable[[], float],
    ) -> None:
        self.factory = factory
        self.cursor = cursor
        self.clock = clock
        self.has_timed_out = False  # if so, these workers should not serve another pass
        self.is_serving = False  # an executor that is still open has begun its pass
        self._cost_model = cost_model
        self._autoscaler = autoscaler
        self._notices = Notices(factory)
        # Nothing is loaded beyond the epoch from live data, or by workers that will not stay.
        self._stops_at_epoch_end = factory.inspection.fingerprint.has_shared_memory or not factory.policy.keeps_workers

        self._start_workers(reason)
        self.scheduler = Scheduler(cost_model, limits_for(factory, self.supervisor.workers), factory.arena.take)
        self._follow_facts()
        self.scheduler.tasks.tie_groups = cursor.stored_seeds.groups
        self._planner = Planner(self.scheduler, factory, cost_model, clock)

    def is_usable(self) -> bool:
        """Return whether its workers are fit to serve another pass."""
        return not self.supervisor.closed and not self.has_timed_out

    def carries_state(self) -> bool:
        """Return whether the rest of the pass depends on what these very workers have loaded."""
        return self.factory.facts.changed is not None and not self.cursor.finished

    def schedule_idle_stop(self) -> None:
        """Note that no epoch is under way. The workers then stop by themselves once they are too old to be kept."""
        factory = self.factory
        seconds_left = factory.lifetime.seconds_left(self.clock())
        if factory.policy.keeps_workers and math.isfinite(seconds_left):
            self.supervisor.stop_after(max(0.0, seconds_left) + IDLE_MARGIN_SECONDS)

    def cancel_idle_stop(self) -> None:
        """Take back `schedule_idle_stop`, before the workers' age is looked at."""
        self.supervisor.stop_after(None)

    # Serving a pass

    def begin(self, cursor: SamplerCursor, origin: PassOrigin) -> None:
        """Serve this cursor from now on, keeping whatever was rightly loaded ahead for it."""
        scheduler = self.scheduler
        planner = self._planner
        self.cancel_idle_stop()
        self.cursor = cursor
        self.is_serving = True
        self._notices.begin_pass(cursor)
        have_seeds_changed = cursor.stored_seeds.begin(is_repeat=not origin.fresh)
        if have_seeds_changed:
            self._restart_workers("a generator of the dataset was seeded or drawn from", reloads_all=True)
            scheduler.tasks.tie_groups = cursor.stored_seeds.groups
        if not cursor.window:
            cursor.advance()
        paired_loaders.note_start(cursor, origin.pass_info.seed)

        self._set_horizon()
        scheduler.begin_pass(origin.pass_info)
        was_predicted = planner.begin_pass(origin, cursor)
        why_clean = self.factory.why_needs_clean_workers
        if why_clean is not None and not was_predicted and self._router.has_used_workers():
            self._restart_workers(f"{why_clean}, so each epoch starts with clean workers")

        planner.reserve_depth(cursor.ended)
        for request in cursor.window:
            if not planner.accept(request):
                self._on_wrong_prediction(request)
        self._withdraw_unneeded_tasks()
        self._submit_tasks()  # before the predictor, which has a whole shuffle to repeat

        planner.start_predicting(cursor, was_predicted)
        scheduler.sizing.update()
        self.refill(lazily=was_predicted)

    def refill(self, lazily: bool = False) -> None:
        """Plan batches to fill the buffer, and send their tasks to the workers.

        With `lazily`, it plans only once there is room for several. After a training step the CPU's caches are cold, so
        one call for several batches is cheaper than a call for each.
        """
        scheduler = self.scheduler
        self._set_horizon()
        min_room = 1
        if lazily and scheduler.horizon is None:
            min_room = scheduler.sizing.refill_size
        if scheduler.room() >= min_room:
            should_prefetch_samples = self._planner.predict()
            if should_prefetch_samples:
                self._submit_tasks()  # the batches of this pass go first
                self._planner.prefetch_samples()
        self._submit_tasks()

    def poll(self, wait: Wait | None = None) -> None:
        """Take in the workers' answers, and send the tasks that follow from them. Given a wait, block for a message."""
        supervisor = self.supervisor
        autoscaler = self._autoscaler
        start = self.clock()
        replies = supervisor.collect(wait)
        if autoscaler is not None and wait is not None:
            autoscaler.observe_wait(self.clock() - start)

        for reply in replies:
            if reply.facts is not None and self.supervisor is supervisor:
                self._on_facts(reply.facts, has_refused=isinstance(reply, Retry) and reply.reason == "changed")
            if self.supervisor is not supervisor:  # the workers were restarted, and these tasks are forgotten
                break
            if isinstance(reply, Done):
                if reply.first_draws is not None and self.factory.policy.threads > 1:
                    self.adopt_first_draws(reply.first_draws)  # at once, since an earlier task may have drawn them
                    break
                self.scheduler.on_done(reply)
                if reply.trace is not None:
                    self._memory_watch.observe(Trace._make(reply.trace), reply.cost)
                if autoscaler is not None:
                    autoscaler.observe_work(reply.cost, self.scheduler.sizing.limits.threads)
            else:
                self._on_retry(reply)

        if replies:
            self.scheduler.sizing.update()
            self._submit_tasks()
        elif wait is not None and not supervisor.awaits_starts:
            self.scheduler.take_over_collation()

    def deliver(self, batch: Batch) -> None:
        """Count a ready batch as the user's, and read one more batch from the real sampler."""
        self.scheduler.deliver(batch, self.clock())
        if batch.copy_state is not None and self.factory.facts.changed is not None:
            self.cursor.copy_states.record(self.cursor.delivered, batch.copy_state)
        self.cursor.deliver(batch.request)
        if isinstance(batch.outcome, Failure):
            self._planner.drop_later_passes()  # the user may mend the cause, and expect the next epoch to work
            self._withdraw_unneeded_tasks()
        request = self.cursor.advance()
        if request is not None and not self._planner.accept(request):
            self._on_wrong_prediction(request)
        if self._autoscaler is not None:
            self._autoscale(self._autoscaler)
        if (batch.request.number + 1) % _REVIEW_EVERY_BATCHES == 0 and self.scheduler.sizing.would_repeat_work():
            self._notices.on_repeated_work()

    def _set_horizon(self) -> None:
        if self._stops_at_epoch_end:
            self.scheduler.horizon = self.cursor.steps_left

    def _on_wrong_prediction(self, request: BatchRequest) -> None:
        self._planner.stop_predicting()
        why_clean = self.factory.why_needs_clean_workers
        if why_clean is not None:
            reason = f"the sampler asked for other batches than were loaded ahead, and {why_clean}"
            self._restart_workers(reason, reloads_all=True)
        self._withdraw_unneeded_tasks()
        self.scheduler.add_request(request, self._planner.current_pass)

    # The assignment

    def _on_facts(self, reported: CopyFacts, has_refused: bool) -> None:
        """Take in what a worker has seen of its copy. With `has_refused`, it saw that before it loaded more."""
        factory = self.factory
        facts = factory.facts
        took_turns = factory.takes_turns
        had_changed = facts.changed is not None
        facts.add(reported, factory.inspection.constant_ids)
        self._follow_facts()
        if facts.changed is not None and not had_changed and not factory.serves_next_pass_early:
            self._planner.drop_later_passes()
            self._withdraw_unneeded_tasks()
        # After a refusal it is too late to take turns from the start, unless a worker is still at its first batch.
        is_in_time = not has_refused or self.scheduler.tasks.has_tasks_in_turn()
        if factory.takes_turns and not took_turns and self._router.has_shared and is_in_time:
            self._restart_workers(facts.describe(), reloads_all=True)
        self._notices.on_facts(reported)

    def _follow_facts(self) -> None:
        self.scheduler.tasks.in_turn = self.factory.takes_turns
        if self.factory.facts.depends_on_worker:  # a task could not be done again
            self._cost_model.seed_all = True
        self.scheduler.sizing.limits = limits_for(self.factory, self.supervisor.workers)
        self.scheduler.sizing.update()

    def _fork_ahead(self) -> None:
        """Have clean workers started for the next pass, once the present ones have done all their work."""
        scheduler = self.scheduler
        planner = self._planner
        number = planner.current_pass.number
        is_done = planner.has_planned_pass(self.cursor) and scheduler.has_finished_pass(number)
        if is_done and planner.may_load_next_pass():
            self._router.renew_for(planner.next_pass_info())
        # In a shared queue, the next pass's tasks could go to a used worker.
        if not self.factory.takes_turns and self._router.workers_used_before(number + 1):
            scheduler.last_open_pass = number

    # Sending tasks, and taking them back

    def _submit_tasks(self) -> None:
        scheduler = self.scheduler
        scheduler.last_open_pass = None
        if self.factory.forks_ahead:
            self._fork_ahead()
        scheduler.send_batches()
        tasks = scheduler.tasks.outbox
        if not tasks:
            return
        scheduler.tasks.outbox = []
        for task in tasks:
            self._router.submit(task, self.cursor.settings.in_order)

        # The arena keeps as many unused slots as the buffer may come to need.
        sizing = scheduler.sizing
        max_slots = self.factory.max_buffer_bytes // (self._cost_model.batch_bytes * sizing.bundle_size + 1)
        self.factory.arena.max_free_blocks = max(2, min(sizing.depth + _EXTRA_SLOTS, max_slots))

    def _withdraw_unneeded_tasks(self) -> None:
        """Take the tasks of dropped batches out of the workers' queue. Those that have been begun run to their end."""
        unneeded = self.scheduler.unneeded_tasks()
        if not unneeded:
            return
        self._submit_tasks()
        withdrawn = self.supervisor.withdraw()
        self.scheduler.tasks.forget(task.id for task in withdrawn if task.id in unneeded)
        for task in withdrawn:
            if task.id not in unneeded:
                self.supervisor.submit(task)

    # Loading again

    def _on_retry(self, retry: Retry) -> None:
        """Deal with a task that a worker refused, because it could not be sure of an exact result."""
        tasks = self.scheduler.tasks
        pass_info = self.scheduler.pass_that_needs(retry.id)
        if pass_info is None:
            tasks.forget([retry.id])
            return
        has_pass_begun = pass_info.number <= self._planner.current_pass.number
        if retry.reason == "changed" and has_pass_begun and self.factory.policy.keeps_state:
            # Workers that keep their state refuse a task only while its header says that its pass has not begun.
            tasks.send_again(retry.id)
            return

        tasks.forget([retry.id])
        if retry.reason == "changed":
            self._planner.drop_later_passes()
            if has_pass_begun:
                self._restart_workers("loading changed a worker's copy of the dataset", reloads_all=True)
        elif retry.reason == "unseeded":
            self._cost_model.seed_all = True
            self.factory.events.decide("reloaded", "the dataset drew from a generator that it had not used before")
            self._reload()
        else:
            self._cost_model.can_copy_samples = False
            self.factory.events.decide("whole-batches", "samples cannot be copied from one worker to another")
            self._reload()
        self._withdraw_unneeded_tasks()

    def adopt_first_draws(self, first_draws: FirstDraws) -> None:
        """Start again from the due batch, whose worker has looked into the generators that it drew from."""
        self.factory.facts.first_draws = first_draws
        self._restart_workers("loading both changes the dataset and draws from one of its generators", reloads_all=True)

    def reload_whole(self, batch: Batch) -> None:
        """Load the due batch again, because its request has been given more replacements."""
        if self.factory.forks_ahead:
            self._planner.drop_later_passes()
        self.scheduler.reload_whole(batch)

    def check_ties(self, batch: Batch) -> bool:
        """Untie the stored generators that started alike, but that the due batch drew from unequally.

        Returns False if the batch relied on a tie that has ended. It is then loaded again, with all others that did.
        """
        stored_seeds = self.cursor.stored_seeds
        # An exception may come between the draws for an image and those for its mask.
        has_raised = bool(batch.bad) or isinstance(batch.outcome, Failure)
        if not has_raised and not stored_seeds.is_stale(batch.tie_uses):
            stored_seeds.untie(batch.tie_uses)
        self.scheduler.tasks.tie_groups = stored_seeds.groups
        if not stored_seeds.is_stale(batch.tie_uses):
            return True

        paired_loaders.note_untying(stored_seeds)
        stored_seeds.count_reload()
        self.factory.events.decide("reloaded", "generators that start alike do not stay in step")
        self.scheduler.reload(is_stale=lambda planned: stored_seeds.is_stale(planned.tie_uses))
        self._reload()
        self._withdraw_unneeded_tasks()
        return False

    def _reload(self) -> None:
        """Load every unfinished batch again, on new workers unless the present ones can be relied on for that."""
        factory = self.factory
        # Where a batch depends on those before it, what is loaded again must not depend on timing.
        reloads_all = factory.facts.depends_on_worker
        # Workers that stay check their copy before they load a sample again.
        if factory.policy.keeps_workers and factory.why_needs_clean_workers is None:
            self.scheduler.reload(is_stale=lambda _: reloads_all)
        else:
            reason = "some samples must be loaded again, from a dataset that loading may have changed"
            self._restart_workers(reason, reloads_all)

    # Starting workers

    def _start_workers(self, reason: str) -> None:
        workers = None if self._autoscaler is None else self._autoscaler.workers
        inspection = self.factory.inspection
        own_seeds = self.cursor.stored_seeds.for_workers(
            inspection.generator_digests, inspection.fingerprint.generators
        )
        base_seed = self.cursor.base_seed
        self.supervisor = self.factory.start_workers(
            reason, self.cursor, base_seed=base_seed, workers=workers, own_seeds=own_seeds
        )
        self._router = Router(self.factory, self.supervisor)
        self._memory_watch = MemoryWatch(self.factory, self.supervisor, self._cost_model)

    def _restart_workers(self, reason: str, reloads_all: bool = False) -> None:
        """Start new workers, which load the unfinished batches, or all that have not been delivered."""
        self.supervisor.close()
        self.scheduler.tasks.forget_all()
        self.scheduler.reload(is_stale=lambda _: reloads_all)
        self._start_workers(reason)

    def _autoscale(self, autoscaler: Autoscaler) -> None:
        def capacity() -> Capacity:
            return measure_capacity(self.factory, self.supervisor.pids.get(0), self._cost_model.batch_bytes)

        reason = autoscaler.observe_delivery(self.clock(), self.supervisor.awaits_starts, capacity)
        if reason:
            self.factory.events.decide("workers-added", reason)
        if autoscaler.workers > self.supervisor.workers:
            self.supervisor.grow(autoscaler.workers)
            self._router.note_growth()
            self._follow_facts()
