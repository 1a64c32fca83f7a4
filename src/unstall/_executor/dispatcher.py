"""Workers that share the loading, with the schedule and the forecast that keep them busy from lap to lap."""

from time import perf_counter

from unstall import _system, _torch
from unstall._executor.scheduling.autoscaler import Autoscaler, Capacity
from unstall._executor.scheduling.cost_model import CostModel
from unstall._executor.scheduling.records import Batch
from unstall._executor.scheduling.scheduler import Limits, Scheduler
from unstall._executor.worker_factory import WorkerFactory
from unstall._pool.supervisor import Supervisor, Wait
from unstall._sampling import paired_loaders
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.predictor import OrderPredictor, PassOrigin
from unstall._sampling.reader import BatchRequest
from unstall._sampling.rng_offset import RngOffset
from unstall._system.topology import local_ranks
from unstall._transport.failure import Failure
from unstall._transport.messages import Collate, Done, Retry

# A stock serves no batch until nearly all of it is loaded, and in longer epochs the boundary hardly counts.
_LONGEST_STOCKED_LAP = 16
_FORECAST_RETRY_LAPS = 16  # while stocking, how often to see whether the order could be forecast after all
_SPARE_SLOTS = 16  # beyond the buffer's own, for batches that the user holds for a while
# Each growth of "auto" may take this share of the free memory, since young workers have yet to grow.
_WORKERS_MEMORY_SHARE = 0.25
_SMALLEST_WORKER_BYTES = 16 << 20


class Dispatcher:
    def __init__(
        self,
        factory: WorkerFactory,
        cost_model: CostModel,
        autoscaler: Autoscaler | None,
        cursor: SamplerCursor,
        reason: str,
    ) -> None:
        self.factory, self.cursor, self._autoscaler = factory, cursor, autoscaler
        self.supervisor = self._start_worker(reason)
        self.stuck = False  # a timeout was raised: these workers should not serve another lap
        settings = factory.inspection.settings
        self._cost_model = cost_model
        self._live = factory.inspection.fingerprint.live
        limits = Limits(
            self.supervisor.workers,
            settings.threads,
            settings.on_error != "raise",
            factory.splittable,
            _torch.is_default_collation(settings.collate_fn),
            factory.most_bytes,
            settings.max_buffer_bytes is not None,
            settings.lead if settings.prefetch_factor else None,
        )
        self.scheduler = Scheduler(cost_model, limits, factory.arena.take)
        self.scheduler.groups = cursor.stored_seeds.groups
        self._predictor: OrderPredictor | None = None
        self._stride = RngOffset()
        self._trusted = True  # the latest forecast of a lap was right, or would have been
        self._used = False
        # Of the current lap:
        self._failed = False  # a batch has raised
        self._stocks_only = False  # no forecast was made, since the next lap is to be stocked
        self._stocked = False  # that has been done

    def begin(self, cursor: SamplerCursor, origin: PassOrigin) -> None:
        """Serve this order from now on."""
        scheduler, predictor, pass_info = self.scheduler, self._predictor, origin.pass_info
        self.cursor, self._origin = cursor, origin
        if cursor.stored_seeds.begin(is_repeat=not origin.fresh):
            self._rehire("a generator of the dataset was seeded or drawn from")
            scheduler.reload(lambda _: True)
            scheduler.groups = cursor.stored_seeds.groups
        if not cursor.window:
            cursor.advance()
        paired_loaders.note_start(cursor, pass_info.seed)
        self._set_horizon()
        scheduler.abandon(pass_info)
        hit = predictor is not None and bool(cursor.window) and scheduler.is_guessed(cursor.window[0], pass_info)
        if predictor is not None and (scheduler.guesses or predictor.between_passes):
            self._trusted = hit or (not scheduler.guesses and predictor.expects(origin))
        if origin.draws_one_seed and origin.state is not None:
            self._trusted |= self._stride.observe(pass_info.number, origin.state, hit)
        if not hit:
            self._miss()
        if self._used and self.factory.spoils and not self.factory.keeps_state:
            self._rehire("loading changes the dataset, so each epoch starts with fresh workers")
        self._used, self._failed, self._stocked = True, False, False
        scheduler.least_depth = self._stocked_batches() + 1  # the stock is ordered as the lap before it begins
        for request in cursor.window:
            self._accept(request)
        self._withdraw_needless()
        self._hand_out()  # before the forecast, which has a whole shuffle to repeat
        self._stocks_only = cursor.ended and pass_info.number % _FORECAST_RETRY_LAPS > 0 and self._stocked_batches() > 0
        if not hit and origin.core is not None and not self._live and not self._stocks_only:
            self._predictor = OrderPredictor(
                origin, cursor.reader.count, self._stride.steps if origin.draws_one_seed else None
            )
        scheduler.resize()
        self.top_up()

    def poll(self, wait: Wait | None = None) -> None:
        """Take in the workers' results, waiting for news if there is a wait."""
        supervisor, autoscaler, start = self.supervisor, self._autoscaler, perf_counter()
        replies = supervisor.collect(wait)
        if autoscaler is not None and wait is not None:
            autoscaler.observe_wait(perf_counter() - start)
        for reply in replies:
            if self.supervisor is not supervisor:
                break
            if isinstance(reply, Done):
                self.scheduler.settle(reply)
                if autoscaler is not None:
                    autoscaler.observe_work(reply.cost, self.scheduler.limits.threads)
            else:
                self._retry(reply)
        if replies:
            self.scheduler.resize()
            self._hand_out()
        elif wait is not None and not supervisor.starting:
            self.scheduler.take_over_collation()

    def deliver(self, batch: Batch) -> None:
        """Count a batch as the user's, and read the real sampler one further."""
        self.scheduler.deliver(batch, perf_counter())
        self.cursor.deliver(batch.request)
        if isinstance(batch.outcome, Failure):  # the user may mend the cause, and expect the next epoch to work
            self._failed = True
            self._drop_later_passes()
            self._withdraw_needless()
        if (request := self.cursor.advance()) is not None:
            self._accept(request)
        if self._autoscaler is not None:
            self._review(self._autoscaler)

    def _review(self, autoscaler: Autoscaler) -> None:
        if reason := autoscaler.observe_delivery(perf_counter(), bool(self.supervisor.starting), self._room):
            self.factory.events.decide("workers-added", reason)
        if autoscaler.workers > self.supervisor.workers:
            self.supervisor.grow(autoscaler.workers)
            self.scheduler.limits = self.scheduler.limits._replace(workers=autoscaler.workers)
            self.scheduler.resize()

    def _room(self) -> Capacity:
        if (cluster := self.factory.cluster) is not None:  # each actor brings the cores that it asks for
            most = self.factory.most_workers
            return Capacity(most, int(min(most, cluster.room() / self.cursor.settings.topology.world_size)))
        pid = self.supervisor.pids.get(0)
        each = (
            max(_SMALLEST_WORKER_BYTES, 0 if pid is None else _system.private_bytes(pid)) + self._cost_model.batch_bytes
        )
        free = int(_system.free_bytes() * _WORKERS_MEMORY_SHARE) // local_ranks()
        return Capacity(_system.cores_of_this_rank(), free // each)

    def top_up(self, lazily: bool = False) -> None:
        """Code that has not run since the last step is slow to run again, so `lazily` waits for work to add up."""
        scheduler = self.scheduler
        self._set_horizon()
        if scheduler.room() >= (scheduler.stride if lazily and scheduler.horizon is None else 1):
            while scheduler.room() > 0 and self._guess():
                pass
        self._hand_out()

    def _set_horizon(self) -> None:
        """Nothing is loaded beyond the epoch from live data, or by workers that will not stay."""
        if self._live or not self.factory.keeps:
            self.scheduler.horizon = self.cursor.steps_left

    def _accept(self, request: BatchRequest) -> None:
        scheduler, predictor, pass_info = self.scheduler, self._predictor, self._origin.pass_info
        if predictor is not None and not scheduler.guesses and (guess := predictor.read()) is not None:
            scheduler.guess(guess, predictor.pass_info)
        if scheduler.is_guessed(request, pass_info):
            scheduler.confirm(request)
            return
        if predictor is not None or scheduler.guesses:
            self._miss()
            self._withdraw_needless()
        scheduler.want(request, pass_info)

    def _miss(self) -> None:
        if self.scheduler.guesses:
            self.factory.events.decide("forecast-missed", "the sampler asked for other batches than were loaded ahead")
        self.scheduler.drop_guesses()
        self._predictor = None

    def _guess(self) -> bool:
        predictor = self._predictor
        if predictor is None:
            if self._stocks_only:
                self._stock()
            return False
        request = predictor.read()
        if request is None:
            if not self._may_cross():
                return False
            if not self._trusted:
                self._stock()
                return False
            predictor.next_pass()
            if (request := predictor.read()) is None:
                return False
        self.scheduler.guess(request, predictor.pass_info)
        return True

    def _may_cross(self) -> bool:
        return self.factory.keeps and not (self.factory.spoils or self._live or self._failed)

    def _stock(self) -> None:
        """The order of the next lap is anyone's guess, but a stock shuffle's samples do not depend on it."""
        if not self._stocked and self._stocked_batches():
            self._hand_out()
            origin, passes = self._origin, 1
            assert origin.indices is not None
            while self.scheduler.stock(origin.pass_after(passes), origin.indices, origin.pass_info):
                passes += 1
            self._stocked = passes > 1

    def _stocked_batches(self) -> int:
        """The length of a lap, if its samples are to be stocked; otherwise 0."""
        origin, size = self._origin, self.cursor.settings.batch_size or 1
        if self._trusted or origin.indices is None or not (origin.fresh and self._may_cross()):
            return 0
        batches = -(-len(origin.indices) // size)
        return batches if batches <= _LONGEST_STOCKED_LAP and self.scheduler.can_stock() else 0

    def _hand_out(self) -> None:
        scheduler = self.scheduler
        scheduler.dispatch()
        if scheduler.outbox:
            tasks, scheduler.outbox = scheduler.outbox, []
            for task in tasks:
                self.supervisor.submit(task, urgent=type(task) is Collate)
            most = self.factory.most_bytes // (self._cost_model.batch_bytes * scheduler.bundle + 1)
            self.factory.arena.spare = max(2, min(scheduler.depth + _SPARE_SLOTS, most))

    def _withdraw_needless(self) -> None:
        if needless := self.scheduler.needless():
            self._hand_out()
            tasks = self.supervisor.withdraw()
            self.scheduler.forget(task.id for task in tasks if task.id in needless)
            for task in tasks:
                if task.id not in needless:
                    self.supervisor.submit(task)

    def _retry(self, retry: Retry) -> None:
        scheduler, factory, current = self.scheduler, self.factory, self._origin.pass_info
        pass_info = scheduler.pass_of(retry.id)
        if (
            pass_info is not None
            and pass_info.number <= current.number
            and retry.reason == "changed"
            and factory.keeps_state
        ):
            scheduler.send_again(retry.id)
            return
        scheduler.forget([retry.id])
        if pass_info is None:
            return
        if retry.reason == "changed":
            factory.spoils = True
            self._drop_later_passes()
            if pass_info.number <= current.number:
                self._rehire("loading changed a worker's copy of the dataset")
        else:
            if retry.reason == "unseeded":
                self._cost_model.seed_all = True
                factory.events.decide("reloaded", "the dataset drew from a generator that it had not used before")
            else:
                self._cost_model.shippable = False
                factory.events.decide("whole-batches", "samples cannot be copied from one worker to another")
            self._reload()
        self._withdraw_needless()

    def accept_ties(self, batch: Batch) -> bool:
        """Untie the generators that the due batch took out of step. Returns False if it is being loaded again."""
        stored = self.cursor.stored_seeds
        # An exception may come between the draws for an image and those for its mask.
        has_raised = bool(batch.bad) or isinstance(batch.outcome, Failure)
        if not has_raised and not stored.is_stale(batch.tie_uses):
            stored.untie(batch.tie_uses)
        self.scheduler.groups = stored.groups
        if not stored.is_stale(batch.tie_uses):
            return True
        paired_loaders.note_untying(stored)
        stored.count_reload()
        self.factory.events.decide("reloaded", "generators that start alike do not stay in step")
        self.scheduler.reload(lambda one: stored.is_stale(one.tie_uses))
        self._reload()
        self._withdraw_needless()
        return False

    def _reload(self) -> None:
        factory = self.factory
        # Workers that stay check their copy before they load a sample again. That is in vain once a check has failed.
        if factory.keeps and (factory.keeps_state or not factory.spoils):
            self.scheduler.reload()
        else:
            self._rehire("some samples must be loaded again, from a dataset that loading may have changed")

    def _drop_later_passes(self) -> None:
        current = self._origin.pass_info
        self.scheduler.drop_later_passes(current)
        if self._predictor is not None and self._predictor.pass_info.number > current.number:
            self._predictor.abandon_pass()

    def _rehire(self, reason: str) -> None:
        self.supervisor.close()
        self.scheduler.forget()
        self.scheduler.reload()
        self.supervisor = self._start_worker(reason)

    def _start_worker(self, reason: str) -> Supervisor:
        workers = None if self._autoscaler is None else self._autoscaler.workers
        inspection = self.factory.inspection
        own_seeds = self.cursor.stored_seeds.for_workers(
            inspection.generator_digests, inspection.fingerprint.generators
        )
        return self.factory.start_workers(self.cursor.base_seed, None, reason, workers=workers, own_seeds=own_seeds)
