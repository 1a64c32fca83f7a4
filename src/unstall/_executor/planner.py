"""Tells the scheduler which batches to load: those that the sampler asks for, and those that the policy adds ahead."""

import math
from collections.abc import Callable

from unstall._executor.scheduling.cost_model import CostModel
from unstall._executor.scheduling.look_ahead import LookAhead, LookAheadFacts, can_skip_prediction, choose_look_ahead
from unstall._executor.scheduling.scheduler import Scheduler
from unstall._executor.worker_factory import WorkerFactory
from unstall._rng.seeds import PassInfo
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.predictor import OrderPredictor, PassOrigin
from unstall._sampling.reader import BatchRequest
from unstall._sampling.rng_offset import RngOffset

# In batches. It grows slowly, so that what is loaded in vain at the end stays a small part of the whole.
_EXTRA_DEPTH_PER_PASS = 2
_MAX_EXTRA_DEPTH = 12


class Planner:
    """Carries out the look-ahead policy, and checks each prediction against the real sampler.

    A dispatcher owns it from pass to pass. It never talks to the workers: the dispatcher does that between its calls.
    """

    _origin: PassOrigin  # of the current pass

    def __init__(
        self, scheduler: Scheduler, factory: WorkerFactory, cost_model: CostModel, clock: Callable[[], float]
    ) -> None:
        self._clock = clock
        self._cost_model = cost_model
        self._scheduler = scheduler
        self._factory = factory
        self._predictor: OrderPredictor | None = None  # it goes on into later passes until it is wrong
        self._rng_offset = RngOffset()
        self._trusts_prediction = True  # the latest prediction of a new pass was right, or would have been

        # Of the current pass:
        self._stops_at_pass_end = False  # what was planned beyond it has been dropped
        self._skips_prediction = False  # no predictor was made, since the next pass's samples are to be prefetched
        self._has_prefetched = False

    @property
    def current_pass(self) -> PassInfo:
        return self._origin.pass_info

    # The start of a pass. The dispatcher calls the first three in this order.

    def begin_pass(self, origin: PassOrigin, cursor: SamplerCursor) -> bool:
        """Return whether the first batch of a new pass was predicted. If it was not, drop all predictions."""
        self._origin = origin
        self._stops_at_pass_end = False
        self._has_prefetched = False
        was_predicted = False
        if self._predictor is not None and cursor.window:
            was_predicted = self._scheduler.is_predicted(cursor.window[0], origin.pass_info)
        self._update_trust(was_predicted)
        if not was_predicted:
            self.stop_predicting()
        return was_predicted

    def reserve_depth(self, sampler_has_ended: bool) -> None:
        """Keep the buffer deep enough that a sample prefetch can start as soon as the pass before it begins.

        Short passes that are predicted get a deeper one, so that several of them can be planned in one call.
        """
        facts = self._facts()
        min_depth = 1
        look_ahead = choose_look_ahead(facts)
        if look_ahead is LookAhead.NEXT_PASS_SAMPLES:
            min_depth += facts.shuffled_batches
        sizing = self._scheduler.sizing
        sizing.min_depth = min_depth
        sizing.extra_depth = 0
        if look_ahead is LookAhead.NEXT_PASS and sampler_has_ended and not self._factory.forks_ahead:
            sizing.extra_depth = min(_MAX_EXTRA_DEPTH, _EXTRA_DEPTH_PER_PASS * self.current_pass.number)

    def start_predicting(self, cursor: SamplerCursor, was_predicted: bool) -> None:
        """Make a predictor for the rest of the pass, if the policy needs one and the last one has been wrong."""
        origin = self._origin
        look_ahead = choose_look_ahead(self._facts())
        self._skips_prediction = can_skip_prediction(
            look_ahead, sampler_has_ended=cursor.ended, pass_number=origin.pass_info.number
        )
        needs_predictor = look_ahead is not LookAhead.NOTHING and not self._skips_prediction
        if needs_predictor and not was_predicted and origin.core is not None:
            rng_offset = self._rng_offset.steps if origin.draws_one_seed else None
            self._predictor = OrderPredictor(origin, cursor.reader.count, rng_offset)

    def _update_trust(self, was_predicted: bool) -> None:
        origin = self._origin
        predictor = self._predictor
        if predictor is not None:
            if self._scheduler.predicted:
                self._trusts_prediction = was_predicted
            elif predictor.between_passes:  # it stopped short of this pass
                self._trusts_prediction = predictor.expects(origin)
        if origin.draws_one_seed and origin.state is not None:
            has_steady_offset = self._rng_offset.observe(origin.pass_info.number, origin.state, was_predicted)
            if has_steady_offset:
                self._trusts_prediction = True

    # During a pass

    def accept(self, request: BatchRequest) -> bool:
        """Schedule a batch that the real sampler has asked for. Returns False instead if the prediction was wrong."""
        scheduler = self._scheduler
        predictor = self._predictor
        pass_info = self._origin.pass_info
        if predictor is not None and not scheduler.predicted:  # the predictor must keep in step with the sampler
            prediction = predictor.read()
            if prediction is not None:
                scheduler.add_prediction(prediction, predictor.pass_info)
        if scheduler.is_predicted(request, pass_info):
            scheduler.confirm_prediction(request)
            return True
        if predictor is not None or scheduler.predicted:
            return False
        scheduler.add_request(request, pass_info)
        return True

    def predict(self) -> bool:
        """Fill the room in the buffer with predicted batches, as far as the policy allows.

        Returns True if the room that is left should go to `prefetch_samples`.
        """
        scheduler = self._scheduler
        predictor = self._predictor
        if predictor is None:
            if not self._skips_prediction or self._has_prefetched:
                return False
            return choose_look_ahead(self._facts()) is LookAhead.NEXT_PASS_SAMPLES

        while scheduler.room() > 0:
            prediction = predictor.read()
            if prediction is None:  # the end of a pass
                look_ahead = choose_look_ahead(self._facts())
                if look_ahead is not LookAhead.NEXT_PASS:
                    return look_ahead is LookAhead.NEXT_PASS_SAMPLES and not self._has_prefetched
                is_in_later_pass = predictor.pass_info.number > self.current_pass.number
                if is_in_later_pass and self._factory.forks_ahead:  # each further pass would take more forks
                    return False
                predictor.next_pass()
                prediction = predictor.read()
                if prediction is None:
                    return False
            scheduler.add_prediction(prediction, predictor.pass_info)
        return False

    def prefetch_samples(self) -> None:
        """Load the samples of as many later passes as the buffer has room for."""
        origin = self._origin
        assert origin.indices is not None
        passes = 0
        while self._scheduler.prefetch_samples(origin.pass_after(passes + 1), origin.indices, origin.pass_info):
            passes += 1
        self._has_prefetched = passes > 0

    def stop_predicting(self) -> None:
        """Drop the predictor and its batches, because the real sampler has asked for something else."""
        if self._scheduler.predicted:
            self._factory.events.decide("forecast-missed", "the sampler asked for other batches than were loaded ahead")
        self._scheduler.drop_predictions()
        self._predictor = None

    def has_planned_pass(self, cursor: SamplerCursor) -> bool:
        """Return whether the scheduler has, or has had, every batch of the current pass."""
        predictor = self._predictor
        if predictor is None:
            return cursor.ended
        return predictor.between_passes or predictor.pass_info.number > self.current_pass.number

    def may_load_next_pass(self) -> bool:
        """Return whether the next pass is expected to be served from the same factory, and may be before it begins."""
        factory = self._factory
        if factory.forks_ahead and not self._cost_model.do_steps_take_time():  # it would gain nothing
            return False
        is_too_old = factory.lifetime.seconds_left(self._clock()) <= 0
        return factory.serves_next_pass_early and not self._stops_at_pass_end and not is_too_old

    def next_pass_info(self) -> PassInfo:
        return self._origin.pass_after(1)

    def drop_later_passes(self) -> None:
        """Drop all that was planned beyond the current pass, and plan no more of that until the next pass begins."""
        self._stops_at_pass_end = True
        current_pass = self._origin.pass_info
        self._scheduler.drop_later_passes(current_pass)
        if self._predictor is not None and self._predictor.pass_info.number > current_pass.number:
            self._predictor.abandon_pass()

    def _facts(self) -> LookAheadFacts:
        origin = self._origin
        factory = self._factory
        shuffled_batches = 0
        if origin.indices is not None:
            shuffled_batches = math.ceil(len(origin.indices) / (origin.settings.batch_size or 1))
        return LookAheadFacts(
            can_predict=self._predictor is not None or origin.core is not None,
            trusts_prediction=self._trusts_prediction,
            is_dataset_live=factory.inspection.fingerprint.has_shared_memory,
            may_load_next_pass=self.may_load_next_pass(),
            is_repeat=not origin.fresh,
            shuffled_batches=shuffled_batches,
            suits_sample_prefetch=self._scheduler.sizing.suits_sample_prefetch() and not factory.forks_ahead,
        )
