"""Guesses at the order, from copies of the sampler and its generator. The real ones are never touched."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler

from unstall import _torch
from unstall._rng.seeds import Lap
from unstall._sampling import samplers
from unstall._sampling.cursor import Order
from unstall._sampling.history import Laps
from unstall._sampling.reader import Reader, Request
from unstall._sampling.rng_offset import draw
from unstall._sampling.shuffle import open_sampler


class Origin:
    """What decides the order and the seeds of a lap."""

    def __init__(self, order: Order, laps: Laps) -> None:
        self._laps = laps
        settings = self.settings = order.settings
        self.core: Any = samplers.known_core(settings.index_sampler, settings.batched)
        self.indices = samplers.shuffled_indices(self.core)
        self._ranks = _torch.world()[0], samplers.rank_of(settings.index_sampler)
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

    def settle(self, order: Order) -> None:
        """Find the lap itself, once the order has started."""
        self.settled, self.number, self.epochs = True, order.number, order.epochs
        if self.core is not None and order.at_first:
            (self.state,) = order.at_first.values()
        self.shuffle_seed = order.shuffle_seed
        number, epochs = order.seeded_as()
        self.lap = self._laps.predict(number, epochs, self._ranks, self.indices is not None)._replace(
            number=order.number
        )
        self.fresh = self.lap == self.lap_after(0)  # not a repeat of an earlier lap

    @property
    def draws_one_seed(self) -> bool:
        """Whether the sampler takes just a seed from the global generator, as for ``shuffle=True``."""
        return type(self.core) is RandomSampler and self.core.generator is None

    def epochs_after(self, laps: int) -> tuple[int, ...]:
        return tuple(epoch + laps * self._laps.epoch_step for epoch in self.epochs)

    def lap_after(self, laps: int) -> Lap:
        return self._laps.predict(self.number + laps, self.epochs_after(laps), self._ranks, self.indices is not None)


class Forecast:
    """The batches of one lap from number `skip` on, and then those of the laps after it.

    Without a `stride`, it takes the loader to be the only one that draws from the sampler's generator.
    """

    def __init__(self, origin: Origin, skip: int, stride: int | None = None) -> None:
        self._origin, self._skip, self._stride = origin, skip, stride
        self._state = origin.state  # with a stride: as the lap began
        self._generator = torch.Generator() if type(origin.core) in samplers.DRAWING else None
        if self._generator is not None and origin.state is not None:
            self._generator.set_state(origin.state)
        self._laps_on = 0
        self._reader: Reader | None = None
        self.lap = origin.lap
        self.between_laps = False

    def read(self) -> Request | None:
        """The next batch of `lap`, or None at its end."""
        if self._reader is None:
            self._reader = Reader(_read_lap(self._origin, self._generator, self._laps_on), self._origin.settings)
        while not self.between_laps:
            try:
                request = self._reader.read()
            except Exception:  # the real sampler will raise it too, at the right moment
                request = None
            if request is None:
                self._finish_lap()
            elif request.number >= self._skip:
                return request
        return None

    def next_lap(self) -> None:
        self._laps_on += 1
        self.lap = self._origin.lap_after(self._laps_on)
        self._reader, self._skip, self.between_laps = None, 0, False

    def abandon_lap(self) -> None:
        self._reader, self.between_laps = Reader(iter(()), self._origin.settings), True

    def expects(self, origin: Origin) -> bool:
        """Between laps: would the next have been right, going by its seed and its generator alone?"""
        if not self.between_laps or self._origin.lap_after(self._laps_on + 1) != origin.lap:
            return False
        if self._generator is None or origin.state is None:
            return True
        return torch.equal(self._generator.get_state(), origin.state)

    def _finish_lap(self) -> None:
        self.between_laps = True
        if self._stride is not None and self._generator is not None and self._state is not None:
            draw(self._generator.set_state(self._state), self._stride)
            self._state = self._generator.get_state()
        elif self._origin.shares_generator:
            _torch.draw_seed(self._generator)


def _read_lap(origin: Origin, generator: torch.Generator | None, laps_on: int) -> Iterator[Any]:
    """Not a method: a forecast would then be in a reference cycle, which keeps the dataset in memory."""
    epoch = None
    if type(origin.core) is DistributedSampler:
        (epoch,) = origin.epochs_after(laps_on)
    elif origin.draws_one_seed:
        seed = None if laps_on else origin.shuffle_seed
        generator = torch.Generator().manual_seed(_torch.draw_seed(generator) if seed is None else seed)
    yield from open_sampler(samplers.drawing_from(origin.settings, generator, epoch))
