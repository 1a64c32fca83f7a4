"""Workers that share the loading, with the schedule and the forecast that keep them busy from lap to lap."""

from time import perf_counter

from unstall import _system, _torch
from unstall._executor.scheduling.autoscaler import Headcount, Room
from unstall._executor.scheduling.cost_model import Pace
from unstall._executor.scheduling.records import Batch
from unstall._executor.scheduling.scheduler import Limits, Schedule
from unstall._executor.worker_factory import Snapshot
from unstall._pool.supervisor import Team, Wait
from unstall._sampling import paired_loaders
from unstall._sampling.cursor import Order
from unstall._sampling.predictor import Forecast, Origin
from unstall._sampling.reader import Request
from unstall._sampling.rng_offset import Stride
from unstall._transport.failure import Failure
from unstall._transport.messages import Collate, Done, Retry

# A stock serves no batch until nearly all of it is loaded, and in longer epochs the boundary hardly counts.
_LONGEST_STOCKED_LAP = 16
_FORECAST_RETRY_LAPS = 16  # while stocking, how often to see whether the order could be forecast after all
_SPARE_SLOTS = 16  # beyond the buffer's own, for batches that the user holds for a while
# Each growth of "auto" may take this share of the free memory, since young workers have yet to grow.
_WORKERS_MEMORY_SHARE = 0.25
_SMALLEST_WORKER_BYTES = 16 << 20


class Crew:
    def __init__(self, snapshot: Snapshot, pace: Pace, headcount: Headcount | None, order: Order, reason: str) -> None:
        self.snapshot, self.order, self._headcount = snapshot, order, headcount
        self.team = self._hire(reason)
        self.stuck = False  # a timeout was raised: these workers should not serve another lap
        settings = snapshot.inspection.settings
        self._pace = pace
        self._live = snapshot.inspection.survey.live
        limits = Limits(
            self.team.workers,
            settings.threads,
            settings.on_error != "raise",
            snapshot.splittable,
            _torch.is_stock_collation(settings.collate_fn),
            snapshot.most_bytes,
            settings.max_buffer_bytes is not None,
            settings.lead if settings.prefetch_factor else None,
        )
        self.schedule = Schedule(pace, limits, snapshot.arena.take)
        self.schedule.groups = order.stored_seeds.groups
        self._forecast: Forecast | None = None
        self._stride = Stride()
        self._trusted = True  # the latest forecast of a lap was right, or would have been
        self._used = False
        # Of the current lap:
        self._failed = False  # a batch has raised
        self._stocks_only = False  # no forecast was made, since the next lap is to be stocked
        self._stocked = False  # that has been done

    def begin(self, order: Order, origin: Origin) -> None:
        """Serve this order from now on."""
        schedule, forecast, lap = self.schedule, self._forecast, origin.lap
        self.order, self._origin = order, origin
        if order.stored_seeds.begin(is_repeat=not origin.fresh):
            self._rehire("a generator of the dataset was seeded or drawn from")
            schedule.reload(lambda _: True)
            schedule.groups = order.stored_seeds.groups
        if not order.window:
            order.advance()
        paired_loaders.note_start(order, lap.seed)
        self._set_horizon()
        schedule.abandon(lap)
        hit = forecast is not None and bool(order.window) and schedule.is_guessed(order.window[0], lap)
        if forecast is not None and (schedule.guesses or forecast.between_laps):
            self._trusted = hit or (not schedule.guesses and forecast.expects(origin))
        if origin.draws_one_seed and origin.state is not None:
            self._trusted |= self._stride.observe(lap.number, origin.state, hit)
        if not hit:
            self._miss()
        if self._used and self.snapshot.spoils and not self.snapshot.keeps_state:
            self._rehire("loading changes the dataset, so each epoch starts with fresh workers")
        self._used, self._failed, self._stocked = True, False, False
        schedule.least_depth = self._stocked_batches() + 1  # the stock is ordered as the lap before it begins
        for request in order.window:
            self._accept(request)
        self._withdraw_needless()
        self._hand_out()  # before the forecast, which has a whole shuffle to repeat
        self._stocks_only = order.ended and lap.number % _FORECAST_RETRY_LAPS > 0 and self._stocked_batches() > 0
        if not hit and origin.core is not None and not self._live and not self._stocks_only:
            self._forecast = Forecast(origin, order.reader.count, self._stride.steps if origin.draws_one_seed else None)
        schedule.resize()
        self.top_up()

    def hear(self, wait: Wait | None = None) -> None:
        """Take in the workers' results, waiting for news if there is a wait."""
        team, headcount, start = self.team, self._headcount, perf_counter()
        replies = team.collect(wait)
        if headcount is not None and wait is not None:
            headcount.observe_wait(perf_counter() - start)
        for reply in replies:
            if self.team is not team:
                break
            if isinstance(reply, Done):
                self.schedule.settle(reply)
                if headcount is not None:
                    headcount.observe_work(reply.cost, self.schedule.limits.threads)
            else:
                self._retry(reply)
        if replies:
            self.schedule.resize()
            self._hand_out()
        elif wait is not None and not team.starting:
            self.schedule.take_over_collation()

    def deliver(self, batch: Batch) -> None:
        """Count a batch as the user's, and read the real sampler one further."""
        self.schedule.deliver(batch, perf_counter())
        self.order.deliver(batch.request)
        if isinstance(batch.outcome, Failure):  # the user may mend the cause, and expect the next epoch to work
            self._failed = True
            self._drop_later_laps()
            self._withdraw_needless()
        if (request := self.order.advance()) is not None:
            self._accept(request)
        if self._headcount is not None:
            self._review(self._headcount)

    def _review(self, headcount: Headcount) -> None:
        if reason := headcount.observe_delivery(perf_counter(), bool(self.team.starting), self._room):
            self.snapshot.events.decide("workers-added", reason)
        if headcount.workers > self.team.workers:
            self.team.grow(headcount.workers)
            self.schedule.limits = self.schedule.limits._replace(workers=headcount.workers)
            self.schedule.resize()

    def _room(self) -> Room:
        if (cluster := self.snapshot.cluster) is not None:  # each actor brings the cores that it asks for
            most = self.snapshot.most_workers
            return Room(most, int(min(most, cluster.room() / _torch.world()[1])))
        pid = self.team.pids.get(0)
        each = max(_SMALLEST_WORKER_BYTES, 0 if pid is None else _system.private_bytes(pid)) + self._pace.batch_bytes
        free = int(_system.free_bytes() * _WORKERS_MEMORY_SHARE) // _system.local_ranks()
        return Room(_system.cores_of_this_rank(), free // each)

    def top_up(self, lazily: bool = False) -> None:
        """Code that has not run since the last step is slow to run again, so `lazily` waits for work to add up."""
        schedule = self.schedule
        self._set_horizon()
        if schedule.room() >= (schedule.stride if lazily and schedule.horizon is None else 1):
            while schedule.room() > 0 and self._guess():
                pass
        self._hand_out()

    def _set_horizon(self) -> None:
        """Nothing is loaded beyond the epoch from live data, or by workers that will not stay."""
        if self._live or not self.snapshot.keeps:
            self.schedule.horizon = self.order.steps_left

    def _accept(self, request: Request) -> None:
        schedule, forecast, lap = self.schedule, self._forecast, self._origin.lap
        if forecast is not None and not schedule.guesses and (guess := forecast.read()) is not None:
            schedule.guess(guess, forecast.lap)
        if schedule.is_guessed(request, lap):
            schedule.confirm(request)
            return
        if forecast is not None or schedule.guesses:
            self._miss()
            self._withdraw_needless()
        schedule.want(request, lap)

    def _miss(self) -> None:
        if self.schedule.guesses:
            self.snapshot.events.decide("forecast-missed", "the sampler asked for other batches than were loaded ahead")
        self.schedule.drop_guesses()
        self._forecast = None

    def _guess(self) -> bool:
        forecast = self._forecast
        if forecast is None:
            if self._stocks_only:
                self._stock()
            return False
        request = forecast.read()
        if request is None:
            if not self._may_cross():
                return False
            if not self._trusted:
                self._stock()
                return False
            forecast.next_lap()
            if (request := forecast.read()) is None:
                return False
        self.schedule.guess(request, forecast.lap)
        return True

    def _may_cross(self) -> bool:
        return self.snapshot.keeps and not (self.snapshot.spoils or self._live or self._failed)

    def _stock(self) -> None:
        """The order of the next lap is anyone's guess, but a stock shuffle's samples do not depend on it."""
        if not self._stocked and self._stocked_batches():
            self._hand_out()
            origin, laps = self._origin, 1
            assert origin.indices is not None
            while self.schedule.stock(origin.lap_after(laps), origin.indices, origin.lap):
                laps += 1
            self._stocked = laps > 1

    def _stocked_batches(self) -> int:
        """The length of a lap, if its samples are to be stocked; otherwise 0."""
        origin, size = self._origin, self.order.settings.batch_size or 1
        if self._trusted or origin.indices is None or not (origin.fresh and self._may_cross()):
            return 0
        batches = -(-len(origin.indices) // size)
        return batches if batches <= _LONGEST_STOCKED_LAP and self.schedule.can_stock() else 0

    def _hand_out(self) -> None:
        schedule = self.schedule
        schedule.dispatch()
        if schedule.outbox:
            tasks, schedule.outbox = schedule.outbox, []
            for task in tasks:
                self.team.submit(task, urgent=type(task) is Collate)
            most = self.snapshot.most_bytes // (self._pace.batch_bytes * schedule.bundle + 1)
            self.snapshot.arena.spare = max(2, min(schedule.depth + _SPARE_SLOTS, most))

    def _withdraw_needless(self) -> None:
        if needless := self.schedule.needless():
            self._hand_out()
            tasks = self.team.withdraw()
            self.schedule.forget(task.id for task in tasks if task.id in needless)
            for task in tasks:
                if task.id not in needless:
                    self.team.submit(task)

    def _retry(self, retry: Retry) -> None:
        schedule, snapshot, current = self.schedule, self.snapshot, self._origin.lap
        lap = schedule.lap_of(retry.id)
        if lap is not None and lap.number <= current.number and retry.reason == "changed" and snapshot.keeps_state:
            schedule.send_again(retry.id)
            return
        schedule.forget([retry.id])
        if lap is None:
            return
        if retry.reason == "changed":
            snapshot.spoils = True
            self._drop_later_laps()
            if lap.number <= current.number:
                self._rehire("loading changed a worker's copy of the dataset")
        else:
            if retry.reason == "unseeded":
                self._pace.seed_all = True
                snapshot.events.decide("reloaded", "the dataset drew from a generator that it had not used before")
            else:
                self._pace.shippable = False
                snapshot.events.decide("whole-batches", "samples cannot be copied from one worker to another")
            self._reload()
        self._withdraw_needless()

    def accept_ties(self, batch: Batch) -> bool:
        """Untie the generators that the due batch took out of step. Returns False if it is being loaded again."""
        stored = self.order.stored_seeds
        # An exception may come between the draws for an image and those for its mask.
        has_raised = bool(batch.bad) or isinstance(batch.outcome, Failure)
        if not has_raised and not stored.is_stale(batch.tie_uses):
            stored.untie(batch.tie_uses)
        self.schedule.groups = stored.groups
        if not stored.is_stale(batch.tie_uses):
            return True
        paired_loaders.note_untying(stored)
        stored.count_reload()
        self.snapshot.events.decide("reloaded", "generators that start alike do not stay in step")
        self.schedule.reload(lambda one: stored.is_stale(one.tie_uses))
        self._reload()
        self._withdraw_needless()
        return False

    def _reload(self) -> None:
        snapshot = self.snapshot
        # Workers that stay check their copy before they load a sample again. That is in vain once a check has failed.
        if snapshot.keeps and (snapshot.keeps_state or not snapshot.spoils):
            self.schedule.reload()
        else:
            self._rehire("some samples must be loaded again, from a dataset that loading may have changed")

    def _drop_later_laps(self) -> None:
        current = self._origin.lap
        self.schedule.drop_later_laps(current)
        if self._forecast is not None and self._forecast.lap.number > current.number:
            self._forecast.abandon_lap()

    def _rehire(self, reason: str) -> None:
        self.team.close()
        self.schedule.forget()
        self.schedule.reload()
        self.team = self._hire(reason)

    def _hire(self, reason: str) -> Team:
        workers = None if self._headcount is None else self._headcount.workers
        inspection = self.snapshot.inspection
        own_seeds = self.order.stored_seeds.for_workers(inspection.generator_digests, inspection.survey.generators)
        return self.snapshot.hire(self.order.base_seed, None, reason, workers=workers, own_seeds=own_seeds)
