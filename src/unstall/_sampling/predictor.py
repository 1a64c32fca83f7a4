"""Predicts the batches to come, from copies of the sampler and its generator. The real ones are never touched.

A predicted batch is delivered only once the real sampler has asked for the same one, so a wrong prediction costs
nothing but time.
"""

from collections.abc import Iterator
from typing import Any

import torch

from unstall import _torch
from unstall._rng.seeds import PassInfo
from unstall._sampling import samplers
from unstall._sampling.adapters import adapter_for
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.history import PassHistory, PassIdentity
from unstall._sampling.reader import BatchRequest, SamplerReader
from unstall._sampling.rng_offset import draw_steps
from unstall._sampling.shuffle import draw_anew, open_sampler

# A larger order is not drawn ahead of its pass. That would double the sampler's time and memory, to gain a few batches
# at a boundary that hardly counts.
_MAX_SIZE_TO_DRAW_AHEAD = 250_000


class PassOrigin:
    """What decides the order and the seeds of one real pass, and so of the passes that are expected after it.

    A `Pass` makes it before the cursor starts, and completes it with `settle` afterwards. A predictor keeps the origin
    that it began from, also into later passes.
    """

    def __init__(self, cursor: SamplerCursor, history: PassHistory) -> None:
        settings = cursor.settings
        self.settings = settings
        self._history = history
        self._adapter = adapter_for(settings.index_sampler, settings.batched)  # None if there can be no prediction
        # The indices of a plain shuffle, or None. Such samples are seeded by index, so that they can be loaded before
        # the order is known.
        self.indices: Any | None = None
        self._ranks = samplers.ranks_of(settings)
        self.settled = False
        self.state: torch.Tensor | None = None  # of the sampler's generator, just before the sampler was first read
        self.has_generator = False  # whether a prediction needs a copy of that generator
        self.shares_generator = False  # whether each pass's base seed is drawn from it too
        self.is_long = False  # if so, no pass after it is predicted

        if cursor.dealt:  # the rest of a pass that was dealt out anew is not what the sampler gives
            self._adapter = None
        if self._adapter is None:
            return
        self.indices = self._adapter.shuffled_indices()
        self.is_long = self._adapter.draw_size() > _MAX_SIZE_TO_DRAW_AHEAD
        generator = self._adapter.generator()
        if generator is None:
            return
        # Predictions are drawn on the CPU, and another device would give other numbers.
        if generator.device.type != "cpu" or _torch.has_default_device():
            self._adapter = None
            return
        self.has_generator = True
        base_seed_generator = settings.generator or torch.default_generator
        self.shares_generator = generator is base_seed_generator and not settings.persistent

    def settle(self, cursor: SamplerCursor) -> None:
        """Take the pass's number, seeds and generator state from a cursor that has started, or has started anew."""
        self.settled = True
        self.number = cursor.number
        self.epochs = cursor.epochs
        if self._adapter is not None and cursor.states_at_first_read:
            (self.state,) = cursor.states_at_first_read.values()
        self.shuffle_seed = cursor.shuffle_seed
        self.drawn_order = cursor.drawn_order
        # A repeat has the seeds of an earlier pass, but a number of its own.
        self.pass_info = self._pass_info_of(cursor.identity())._replace(number=cursor.number)
        self.fresh = self.pass_info == self.pass_after(0)  # not a repeat of an earlier pass

    @property
    def core(self) -> Any:
        """The sampler of single indices, or None if its order cannot be predicted."""
        return None if self._adapter is None else self._adapter.sampler

    @property
    def draws_one_seed(self) -> bool:
        """Whether the sampler takes just a seed from the global generator, as for ``shuffle=True``."""
        return self._adapter is not None and self._adapter.draws_one_seed()

    def epochs_after(self, passes: int) -> tuple[int, ...]:
        """Return the epochs that the sampler is expected to have, this many passes later."""
        return tuple(epoch + passes * self._history.epoch_step for epoch in self.epochs)

    def pass_after(self, passes: int) -> PassInfo:
        """Return the seeds that a pass will have this many passes later, unless the user makes it repeat another."""
        return self._pass_info_of(PassIdentity(self.number + passes, self.epochs_after(passes)))

    def _pass_info_of(self, identity: PassIdentity) -> PassInfo:
        return self._history.pass_info(identity, self._ranks, by_index=self.indices is not None)


class OrderPredictor:
    """Reads a copy of the sampler: the rest of the origin's pass, and then the passes after it, unless it is long.

    A dispatcher or a threaded executor keeps one until it is wrong. The origin must be settled, and have a `core`.
    """

    def __init__(self, origin: PassOrigin, skip: int, rng_offset: int | None = None) -> None:
        """
        Args:
            origin: The real pass to begin in.
            skip: The number of the first batch to predict.
            rng_offset: The RNG offset: how far the sampler's generator moves from one pass to the next. With None, the
                loader is taken to be the only one that draws from it.
        """
        self.pass_info = origin.pass_info  # of the pass that is being predicted
        self.between_passes = False  # that pass has ended, and `next_pass` has not been called
        self._origin = origin
        self._skip = skip
        self._rng_offset = rng_offset
        self._passes_ahead = 0  # of the origin
        self._reader: SamplerReader | None = None
        self._state_at_pass_start = origin.state  # kept up to date only with an RNG offset
        self._generator: torch.Generator | None = None  # the copy of the sampler's
        if origin.has_generator:
            self._generator = torch.Generator()
            if origin.state is not None:
                self._generator.set_state(origin.state)
        # A sampler that has ended has let go of its order, and a long one is not worth drawing again.
        index_sampler: Any = origin.settings.index_sampler
        if origin.is_long and skip >= len(index_sampler):
            self.abandon_pass()

    def read(self) -> BatchRequest | None:
        """Return the next batch of the pass that is being predicted, or None at its end."""
        if self._reader is None:
            batches = _predicted_batches(self._origin, self._generator, self._passes_ahead)
            self._reader = SamplerReader(batches, self._origin.settings)
        while not self.between_passes:
            try:
                request = self._reader.read()
            except Exception:  # the real sampler will raise it too, at the right moment
                request = None
            if request is None:
                self._finish_pass()
            elif request.number >= self._skip:
                return request
        return None

    def next_pass(self) -> None:
        """Go on to the following pass, once `read` has returned None. After a long pass, stay at its end."""
        if self._origin.is_long:
            return
        self._passes_ahead += 1
        self.pass_info = self._origin.pass_after(self._passes_ahead)
        self._reader = None
        self._skip = 0
        self.between_passes = False

    def abandon_pass(self) -> None:
        """Predict no more of this pass. The generator's copy stays where it is, and is not moved to the pass's end."""
        self.between_passes = True
        self._reader = SamplerReader(iter(()), self._origin.settings)

    def expects(self, origin: PassOrigin) -> bool:
        """Return whether `next_pass` would have predicted this real pass, going by its seed and its generator alone."""
        if not self.between_passes:
            return False
        if self._origin.pass_after(self._passes_ahead + 1) != origin.pass_info:
            return False
        if self._generator is None or origin.state is None:
            return True
        return torch.equal(self._generator.get_state(), origin.state)

    def _finish_pass(self) -> None:
        """Move the generator's copy to where the real one should be when the next pass first reads the sampler."""
        self.between_passes = True
        if self._rng_offset is not None and self._generator is not None and self._state_at_pass_start is not None:
            self._generator.set_state(self._state_at_pass_start)
            draw_steps(self._generator, self._rng_offset)
            self._state_at_pass_start = self._generator.get_state()
        elif self._origin.shares_generator:
            _torch.draw_seed(self._generator)  # the next pass's base seed


def _predicted_batches(origin: PassOrigin, generator: torch.Generator | None, passes_ahead: int) -> Iterator[Any]:
    """Yield one pass of a copy of the sampler. `generator` is the copy of the one that the real sampler draws from.

    It is not a method, since a predictor would then be in a reference cycle, which keeps the dataset in memory.
    """
    if origin.draws_one_seed:
        if passes_ahead == 0 and origin.shuffle_seed is not None:  # the pass was resumed from this seed
            seed = origin.shuffle_seed
        else:
            seed = _torch.draw_seed(generator)
        generator = torch.Generator().manual_seed(seed)
    sampler = samplers.copy_sampler(origin.settings, generator, origin.epochs_after(passes_ahead))
    get_order = origin.drawn_order.reuse if passes_ahead == 0 else draw_anew
    yield from open_sampler(sampler, get_order, is_generator_kept=not origin.draws_one_seed)
