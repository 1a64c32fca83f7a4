"""Connects the scheduler to workers that share the loading, and recovers when they cannot give an exact result.

cursor --> planner --> scheduler --tasks--> supervisor --> workers
                           ^-----answers--------'
"""

from collections.abc import Callable

from unstall import _system, _torch
from unstall._executor.planner import Planner
from unstall._executor.scheduling.autoscaler import Autoscaler, Capacity
from unstall._executor.scheduling.cost_model import CostModel
from unstall._executor.scheduling.records import Batch
from unstall._executor.scheduling.scheduler import Scheduler
from unstall._executor.scheduling.sizing import Limits
from unstall._executor.worker_factory import WorkerFactory
from unstall._pool.supervisor import Supervisor, Wait
from unstall._sampling import paired_loaders
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.predictor import PassOrigin
from unstall._sampling.reader import BatchRequest
from unstall._system.topology import local_ranks
from unstall._transport.failure import Failure
from unstall._transport.messages import Collate, Done, Retry

_EXTRA_SLOTS = 16  # beyond the buffer's own, for batches that the user holds for a while
# Each growth of "auto" may take this share of the free memory, since young workers have yet to grow.
_WORKERS_MEMORY_SHARE = 0.25
_MIN_WORKER_BYTES = 16 << 20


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
        self._cost_model = cost_model
        self._autoscaler = autoscaler
        self._has_served_pass = False
        # Nothing is loaded beyond the epoch from live data, or by workers that will not stay.
        self._stops_at_epoch_end = factory.inspection.fingerprint.has_shared_memory or not factory.policy.keeps_workers

        self.supervisor = self._start_workers(reason)
        self.scheduler = Scheduler(cost_model, _limits_for(factory, self.supervisor.workers), factory.arena.take)
        self.scheduler.tasks.tie_groups = cursor.stored_seeds.groups
        self._planner = Planner(self.scheduler, factory)

    def is_usable(self) -> bool:
        """Return whether its workers are fit to serve another pass."""
        return not self.supervisor.closed and not self.has_timed_out

    # Serving a pass

    def begin(self, cursor: SamplerCursor, origin: PassOrigin) -> None:
        """Serve this cursor from now on, keeping whatever was rightly loaded ahead for it."""
        scheduler = self.scheduler
        planner = self._planner
        self.cursor = cursor
        have_seeds_changed = cursor.stored_seeds.begin(is_repeat=not origin.fresh)
        if have_seeds_changed:
            self._restart_workers("a generator of the dataset was seeded or drawn from")
            scheduler.reload(is_stale=lambda _: True)
            scheduler.tasks.tie_groups = cursor.stored_seeds.groups
        if not cursor.window:
            cursor.advance()
        paired_loaders.note_start(cursor, origin.pass_info.seed)

        self._set_horizon()
        scheduler.begin_pass(origin.pass_info)
        was_predicted = planner.begin_pass(origin, cursor)
        if self._has_served_pass and self.factory.loading_changes_dataset and not self.factory.policy.keeps_state:
            self._restart_workers("loading changes the dataset, so each epoch starts with fresh workers")
        self._has_served_pass = True

        planner.reserve_depth()
        for request in cursor.window:
            if not planner.accept(request):
                self._on_wrong_prediction(request)
        self._withdraw_unneeded_tasks()
        self._submit_tasks()  # before the predictor, which has a whole shuffle to repeat

        planner.start_predicting(cursor, was_predicted)
        scheduler.sizing.update()
        self.refill()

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
            if self.supervisor is not supervisor:  # the workers were restarted, and these tasks are forgotten
                break
            if isinstance(reply, Done):
                self.scheduler.on_done(reply)
                if autoscaler is not None:
                    autoscaler.observe_work(reply.cost, self.scheduler.sizing.limits.threads)
            else:
                self._on_retry(reply)

        if replies:
            self.scheduler.sizing.update()
            self._submit_tasks()
        elif wait is not None and not supervisor.starting:
            self.scheduler.take_over_collation()

    def deliver(self, batch: Batch) -> None:
        """Count a ready batch as the user's, and read one more batch from the real sampler."""
        self.scheduler.deliver(batch, self.clock())
        self.cursor.deliver(batch.request)
        if isinstance(batch.outcome, Failure):
            self._planner.on_failed_batch()
            self._withdraw_unneeded_tasks()
        request = self.cursor.advance()
        if request is not None and not self._planner.accept(request):
            self._on_wrong_prediction(request)
        if self._autoscaler is not None:
            self._autoscale(self._autoscaler)

    def _set_horizon(self) -> None:
        if self._stops_at_epoch_end:
            self.scheduler.horizon = self.cursor.steps_left

    def _on_wrong_prediction(self, request: BatchRequest) -> None:
        self._planner.stop_predicting()
        self._withdraw_unneeded_tasks()
        self.scheduler.add_request(request, self._planner.current_pass)

    # Sending tasks, and taking them back

    def _submit_tasks(self) -> None:
        scheduler = self.scheduler
        scheduler.send_batches()
        tasks = scheduler.tasks.outbox
        if not tasks:
            return
        scheduler.tasks.outbox = []
        for task in tasks:
            self.supervisor.submit(task, urgent=type(task) is Collate)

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
            self.factory.loading_changes_dataset = True
            self._planner.drop_later_passes()
            if has_pass_begun:
                self._restart_workers("loading changed a worker's copy of the dataset")
        elif retry.reason == "unseeded":
            self._cost_model.seed_all = True
            self.factory.events.decide("reloaded", "the dataset drew from a generator that it had not used before")
            self._reload()
        else:
            self._cost_model.can_copy_samples = False
            self.factory.events.decide("whole-batches", "samples cannot be copied from one worker to another")
            self._reload()
        self._withdraw_unneeded_tasks()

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
        policy = self.factory.policy
        # Workers that stay check their copy before they load a sample again. That is in vain once a check has failed.
        is_check_in_vain = self.factory.loading_changes_dataset and not policy.keeps_state
        if policy.keeps_workers and not is_check_in_vain:
            self.scheduler.reload()
        else:
            self._restart_workers("some samples must be loaded again, from a dataset that loading may have changed")

    # Starting workers

    def _start_workers(self, reason: str) -> Supervisor:
        workers = None if self._autoscaler is None else self._autoscaler.workers
        inspection = self.factory.inspection
        own_seeds = self.cursor.stored_seeds.for_workers(
            inspection.generator_digests, inspection.fingerprint.generators
        )
        return self.factory.start_workers(reason, base_seed=self.cursor.base_seed, workers=workers, own_seeds=own_seeds)

    def _restart_workers(self, reason: str) -> None:
        self.supervisor.close()
        self.scheduler.tasks.forget_all()
        self.scheduler.reload()
        self.supervisor = self._start_workers(reason)

    def _autoscale(self, autoscaler: Autoscaler) -> None:
        reason = autoscaler.observe_delivery(self.clock(), bool(self.supervisor.starting), self._measure_capacity)
        if reason:
            self.factory.events.decide("workers-added", reason)
        if autoscaler.workers > self.supervisor.workers:
            self.supervisor.grow(autoscaler.workers)
            sizing = self.scheduler.sizing
            sizing.limits = sizing.limits._replace(workers=autoscaler.workers)
            sizing.update()

    def _measure_capacity(self) -> Capacity:
        ray_launcher = self.factory.ray_launcher
        if ray_launcher is not None:  # each actor brings the cores that it asks for
            max_workers = self.factory.max_workers
            more_actors = ray_launcher.room() / self.cursor.settings.topology.world_size
            return Capacity(cores=max_workers, more_workers=int(min(max_workers, more_actors)))

        pid = self.supervisor.pids.get(0)
        private_bytes = 0 if pid is None else _system.private_bytes(pid)
        bytes_per_worker = max(_MIN_WORKER_BYTES, private_bytes) + self._cost_model.batch_bytes
        free_bytes = int(_system.free_bytes() * _WORKERS_MEMORY_SHARE) // local_ranks()
        return Capacity(cores=_system.cores_of_this_rank(), more_workers=free_bytes // bytes_per_worker)


def _limits_for(factory: WorkerFactory, workers: int) -> Limits:
    settings = factory.inspection.settings
    return Limits(
        workers=workers,
        threads=factory.policy.threads,
        tolerates_bad_samples=settings.on_error != "raise",
        splits_batches=factory.policy.splits_batches,
        has_default_collation=_torch.is_default_collation(settings.collate_fn),
        max_bytes=factory.max_buffer_bytes,
        is_max_bytes_strict=settings.max_buffer_bytes is not None,
        max_batches=settings.read_ahead if settings.prefetch_factor else None,
    )
