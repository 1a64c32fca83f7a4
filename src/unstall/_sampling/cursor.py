"""The real sampler, read at the very moments when torch's loader would read it.

Samplers draw from generators that the user shares, so reading sooner or later would change other random numbers.
"""

import copy
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, Protocol

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from unstall import _torch
from unstall._config.settings import Settings
from unstall._rng import generators as _generators
from unstall._rng.generators import States
from unstall._rng.seeds import mix
from unstall._sampling import samplers
from unstall._sampling.history import PassHistory
from unstall._sampling.position import Position, WorkerStates
from unstall._sampling.reader import BatchRequest, SamplerReader
from unstall._sampling.shuffle import open_sampler
from unstall._transport.messages import BatchSpec

_WIDE_SPARES = 1024  # on either side


class Clock(Protocol):
    sampler_seconds: float


class SamplerCursor:
    """One lap. Workers start between its construction and `start`, as they do in torch."""

    def __init__(
        self,
        settings: Settings,
        history: PassHistory,
        clock: Clock,
        steps_left: int | None,
        resumed: Position | None = None,
    ) -> None:
        self.settings, self.resumed, self._clock = settings, resumed, clock
        self.steps_left = steps_left  # until the epoch ends, if that is not when the lap does
        self.delivered = 0
        self.window: deque[BatchRequest] = deque()  # read, and not yet delivered
        self.ended = False
        self.reader = SamplerReader(iter(()), settings)
        # Set by a feed whose batches depend on earlier ones. It is given the number of delivered batches.
        self.worker_states: Callable[[int], WorkerStates] | None = None
        self.bad: list[tuple[Any, Exception]] = []  # samples left out of delivered batches, until they are counted
        self.states_at_first_read: States | None = None
        self.shuffle_seed: int | None = None
        self._latest: tuple[int, BatchRequest | None] = -1, None  # how many came before the latest delivery, and it
        self._states_at_iter: States | None = None
        self._source: Iterator[Any] | None = None
        self._history, self._lead = history, settings.lead
        self.stored_seeds = history.stored
        self._seeded_as: tuple[int, tuple[int, ...]] | None = None
        self._generators = {} if settings.iterable else samplers.generators_of(settings)
        if resumed is None:
            self._draw(history)
        else:
            self.number, self.delivered, self.epochs = resumed.number, resumed.delivered, resumed.epochs
            self.base_seed, self.drawn_seed, self.pipe_seed = resumed.base_seed, resumed.drawn_seed, resumed.pipe_seed

    def _draw(self, history: PassHistory) -> None:
        settings = self.settings
        self.pipe_seed = (
            _torch.draw_pipe_seed(settings.dataset, settings.generator, settings.topology.world_size)
            if settings.iterable
            else None
        )
        self.epochs = samplers.epochs_of(settings.epoch_holder)
        anew = history.draws_for(settings)
        source = self._open(settings.index_sampler) if anew else None
        self.base_seed = history.begin(settings)
        self.number = history.count - 1
        self.drawn_seed = self.base_seed if anew else None
        if not settings.workers:
            self._source = source
        elif anew and self.pipe_seed is not None:
            # With workers, torch throws away that first iterator, and a DataPipe's second seed.
            _torch.draw_pipe_seed(settings.dataset, settings.generator, settings.topology.world_size)

    def _open(self, sampler: Iterable[Any]) -> Iterator[Any]:
        if type(sampler) is not BatchSampler:  # which does nothing until it is read
            self._states_at_iter = _generators.get_states(self._generators)
        return open_sampler(sampler)

    def start(self) -> None:
        settings = self.settings
        if not settings.iterable:
            if self.resumed is not None:
                self._replay(self.resumed)
            else:
                source = self._open(settings.index_sampler) if self._source is None else self._source
                self.reader = SamplerReader(source, settings)
            while len(self.window) < self._lead and not self.ended:
                self._read()
        self._epochs_after_start = samplers.epochs_of(settings.epoch_holder)  # some advance their own

    def _read(self) -> BatchRequest | None:
        if self.states_at_first_read is None:
            self.states_at_first_read = _generators.get_states(self._generators)
        start = perf_counter()
        request = self.reader.read()
        self._clock.sampler_seconds += perf_counter() - start
        if request is None:
            self.ended = True
        else:
            self.window.append(request)
        self.reader.confirm()
        return request

    def advance(self) -> BatchRequest | None:
        """Read one more batch, as torch does at each delivery. A sampler's exception waits for its turn."""
        if self.ended:
            return None
        try:
            return self._read()
        except Exception as error:
            self.window.append(request := BatchRequest(self.reader.count, 0, None, 0, error))
            self.reader.confirm()
            return request

    def seeded_as(self) -> tuple[int, tuple[int, ...]]:
        """The number and the epochs that this lap's seeds are made from, once the first batch has been read."""
        if self._seeded_as is None:
            self._seeded_as = self._history.settle(self.number, self.epochs, self.drawn_seed, self.reader.first_keys)
        return self._seeded_as

    def wanted(self, request: BatchRequest) -> BatchSpec:
        """With the spares that shared workers would be given."""
        if self.settings.on_error == "raise":
            return request.wanted(0)
        ranks = self.settings.topology.rank, samplers.rank_of(self.settings.index_sampler)
        return request.wanted(self._history.predict(*self.seeded_as(), ranks, False).seed)

    def upcoming(self, after: int = -1) -> Iterator[Any]:
        """The keys of the batches after a number, reading the sampler sooner than torch would if need be."""
        yield from (request.keys for request in self.window if request.number > after and request.error is None)
        if not self.ended:
            yield from self.reader.peek()

    def widen_replacements(self, request: BatchRequest) -> bool:
        """For a wholly bad batch whose few spares were bad too. Returns False if that has been done already."""
        if request.wide_replacements is not None:
            return False
        later = itertools.chain.from_iterable(map(self.reader.as_list, self.upcoming(request.number)))
        earlier = itertools.chain.from_iterable(reversed(request.earlier))
        request.wide_replacements = [key for keys in (earlier, later) for key in itertools.islice(keys, _WIDE_SPARES)]
        return True

    def has_new_epoch(self) -> bool:
        """Whether ``set_epoch`` was called since `start`."""
        epochs = samplers.epochs_of(self.settings.epoch_holder)
        return epochs != self._epochs_after_start and (self.resumed is None or epochs != self.epochs)

    def follow_set_epoch(self) -> bool:
        """Begin anew if the epoch has changed. Returns whether it had."""
        if self.settings.iterable or not self.has_new_epoch():
            return False
        self.epochs = samplers.epochs_of(self.settings.index_sampler)
        self.ended, self._source, self.states_at_first_read, self._seeded_as = False, None, None, None
        self.window.clear()
        # torch reads the sampler once, so a second reading must leave no trace in the generators.
        shared = {"global": torch.default_generator, "own": self.settings.generator or torch.default_generator}
        with _generators.untouched(shared if self._lead else {}):
            self.start()
        return True

    def deliver(self, request: BatchRequest | None) -> None:
        """Count a batch, or the exception that took its place, as the user's."""
        self._latest = self.delivered, request
        if request is not None:
            self.window.remove(request)
        self.delivered += 1
        if self.steps_left is not None:
            self.steps_left -= 1

    def rewind(self, delivered: int) -> None:
        """Undo a call that began after so many batches, and was interrupted at any point."""
        before, request = self._latest
        if before == delivered and request is not None and request not in self.window:
            self.window.appendleft(request)
        self.delivered = delivered
        self.reader.recover()

    def copy_at(self, delivered: int) -> "SamplerCursor":
        """What `rewind` would leave, to take a position from."""
        earlier = copy.copy(self)
        earlier.window = self.window.copy()
        earlier.reader = copy.copy(self.reader)
        earlier.rewind(delivered)
        return earlier

    @property
    def finished(self) -> bool:
        return self.ended and not self.window

    def position(self) -> Position:
        return Position(
            number=self.number,
            delivered=self.delivered,
            base_seed=self.base_seed,
            drawn_seed=self.drawn_seed,
            pipe_seed=self.pipe_seed,
            epochs=self.epochs,
            states_at_iter=self._states_at_iter,
            states_at_first_read=self.states_at_first_read,
            shuffle_seed=self.shuffle_seed,
            read=self.reader.count,
            ended=self.ended,
            waiting=tuple(request.number for request in self.window if request.error is None),
            order_digest=self._order_digest(),
        )

    def _order_digest(self) -> tuple[int, int] | None:
        settings, reader = self.settings, self.reader
        core = samplers.known_core(settings.index_sampler, settings.batched)
        if type(core) is DistributedSampler:  # the same for every rank
            return 0, mix(core.seed, core.shuffle)
        if type(core) in (RandomSampler, SequentialSampler) or not reader.count:
            return None
        digest = repr((reader.first_keys, reader.last_keys))
        rank = self.settings.topology.rank or samplers.rank_of(settings.index_sampler)
        return None if " at 0x" in digest else (rank, mix(digest))

    def _replay(self, saved: Position) -> None:
        """Read the sampler as far as it had been read, from the same random state, and leave no trace of that."""
        settings, generators, waiting = self.settings, self._generators, set(saved.waiting)
        self._states_at_iter, self.states_at_first_read, self.shuffle_seed = (
            saved.states_at_iter,
            saved.states_at_first_read,
            saved.shuffle_seed,
        )
        sampler = settings.index_sampler
        if saved.shuffle_seed is not None:
            sampler = samplers.drawing_from(settings, torch.Generator().manual_seed(saved.shuffle_seed))
        samplers.restore_epochs(settings.index_sampler, saved.epochs)
        with _generators.untouched(generators):
            _generators.set_states(generators, saved.states_at_iter or {})
            self.reader = SamplerReader(open_sampler(sampler), settings)
            _generators.set_states(generators, saved.states_at_first_read or {})
            while not self.ended and self.reader.count < saved.read + saved.ended:
                if (request := self.reader.read()) is None:
                    self.ended = True
                elif request.number in waiting or request.number >= saved.read:
                    self.window.append(request)
        self.reader.confirm()
        order_digest = self._order_digest()
        if (
            order_digest
            and saved.order_digest
            and order_digest[0] == saved.order_digest[0]
            and order_digest != saved.order_digest
        ):
            warnings.warn(
                "The sampler did not give the saved pass again when it was replayed, so the rest of this epoch may "
                "repeat or miss samples. To resume exactly, it must have the same arguments, and its order must follow "
                "from its epoch and from the state of its generators at the start of the pass.",
                stacklevel=2,
            )
