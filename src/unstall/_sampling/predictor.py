"""Guesses at the order, from copies of the sampler and its generator. The real ones are never touched."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler

from unstall import _torch
from unstall._rng.seeds import PassInfo
from unstall._sampling import samplers
from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.history import PassHistory
from unstall._sampling.reader import BatchRequest, SamplerReader
from unstall._sampling.rng_offset import draw
from unstall._sampling.shuffle import open_sampler


class PassOrigin:
    """What decides the order and the seeds of a lap."""

    def __init__(self, cursor: SamplerCursor, history: PassHistory) -> None:
        self._history = history
        settings = self.settings = cursor.settings
        self.core: Any = samplers.known_core(settings.index_sampler, settings.batched)
        self.indices = samplers.shuffled_indices(self.core)
        self._ranks = settings.topology.rank, samplers.rank_of(settings.index_sampler)
        self.settled = False
        self.state: torch.Tensor | None = None
        self.shares_generator = False  # whether each lap's base seed is drawn from the sampler's generator
        if type(self.core) in samplers.DRAWING:
            generator = self.core.generator or torch.default_generator
            if generator.device.type != "cpu" or _torch.has_default_device():
                self.core = None
                return
            self.shares_generator = not settings.persistent and generator is (
                settings.generator or torch.default_generator
            )

    def settle(self, cursor: SamplerCursor) -> None:
        """Find the lap itself, once the order has started."""
        self.settled, self.number, self.epochs = True, cursor.number, cursor.epochs
        if self.core is not None and cursor.states_at_first_read:
            (self.state,) = cursor.states_at_first_read.values()
        self.shuffle_seed = cursor.shuffle_seed
        number, epochs = cursor.seeded_as()
        self.pass_info = self._history.predict(number, epochs, self._ranks, self.indices is not None)._replace(
            number=cursor.number
        )
        self.fresh = self.pass_info == self.pass_after(0)  # not a repeat of an earlier lap

    @property
    def draws_one_seed(self) -> bool:
        """Whether the sampler takes just a seed from the global generator, as for ``shuffle=True``."""
        return type(self.core) is RandomSampler and self.core.generator is None

    def epochs_after(self, passes: int) -> tuple[int, ...]:
        return tuple(epoch + passes * self._history.epoch_step for epoch in self.epochs)

    def pass_after(self, passes: int) -> PassInfo:
        return self._history.predict(
            self.number + passes, self.epochs_after(passes), self._ranks, self.indices is not None
        )


class OrderPredictor:
    """The batches of one lap from number `skip` on, and then those of the laps after it.

    Without a `stride`, it takes the loader to be the only one that draws from the sampler's generator.
    """

    def __init__(self, origin: PassOrigin, skip: int, stride: int | None = None) -> None:
        self._origin, self._skip, self._stride = origin, skip, stride
        self._state = origin.state  # with a stride: as the lap began
        self._generator = torch.Generator() if type(origin.core) in samplers.DRAWING else None
        if self._generator is not None and origin.state is not None:
            self._generator.set_state(origin.state)
        self._laps_on = 0
        self._reader: SamplerReader | None = None
        self.pass_info = origin.pass_info
        self.between_passes = False

    def read(self) -> BatchRequest | None:
        """The next batch of `pass_info`, or None at its end."""
        if self._reader is None:
            self._reader = SamplerReader(_read_lap(self._origin, self._generator, self._laps_on), self._origin.settings)
        while not self.between_passes:
            try:
                request = self._reader.read()
            except Exception:  # the real sampler will raise it too, at the right moment
                request = None
            if request is None:
                self._finish_lap()
            elif request.number >= self._skip:
                return request
        return None

    def next_pass(self) -> None:
        self._laps_on += 1
        self.pass_info = self._origin.pass_after(self._laps_on)
        self._reader, self._skip, self.between_passes = None, 0, False

    def abandon_pass(self) -> None:
        self._reader, self.between_passes = SamplerReader(iter(()), self._origin.settings), True

    def expects(self, origin: PassOrigin) -> bool:
        """Between laps: would the next have been right, going by its seed and its generator alone?"""
        if not self.between_passes or self._origin.pass_after(self._laps_on + 1) != origin.pass_info:
            return False
        if self._generator is None or origin.state is None:
            return True
        return torch.equal(self._generator.get_state(), origin.state)

    def _finish_lap(self) -> None:
        self.between_passes = True
        if self._stride is not None and self._generator is not None and self._state is not None:
            draw(self._generator.set_state(self._state), self._stride)
            self._state = self._generator.get_state()
        elif self._origin.shares_generator:
            _torch.draw_seed(self._generator)


def _read_lap(origin: PassOrigin, generator: torch.Generator | None, laps_on: int) -> Iterator[Any]:
    """Not a method: a forecast would then be in a reference cycle, which keeps the dataset in memory."""
    epoch = None
    if type(origin.core) is DistributedSampler:
        (epoch,) = origin.epochs_after(laps_on)
    elif origin.draws_one_seed:
        seed = None if laps_on else origin.shuffle_seed
        generator = torch.Generator().manual_seed(_torch.draw_seed(generator) if seed is None else seed)
    yield from open_sampler(samplers.drawing_from(origin.settings, generator, epoch))
