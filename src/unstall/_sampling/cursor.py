"""The real sampler, read at the very moments when torch's loader would read it.

Samplers draw from generators that the user shares, so reading sooner or later would change other random numbers.
"""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, Protocol

import torch
from torch.utils.data import BatchSampler

from unstall import _torch
from unstall._config.settings import Settings
from unstall._ranks.exchange import text_of_first_rank
from unstall._rng.generators import States, get_states, untouched
from unstall._sampling import distributed, sampler_state, samplers
from unstall._sampling.adapters import adapter_for
from unstall._sampling.history import PassHistory, PassIdentity
from unstall._sampling.order_digest import digest_order
from unstall._sampling.position import Position, WorkerStates
from unstall._sampling.reader import BatchRequest, SamplerReader
from unstall._sampling.saved_pass import replay_sampler
from unstall._sampling.shuffle import DrawnOrder, open_sampler
from unstall._sampling.shuffle_signature import noting_draws, signature_of_sampler, signature_of_stream
from unstall._transport.messages import BatchSpec
from unstall._util.own_state import state_or_none

_WIDE_REPLACEMENTS = 1024  # keys from before the batch, and as many from after it


class CursorEvents(Protocol):
    """Where a cursor adds up the time that it spends in the sampler, and shows an epoch's first indices."""

    sampler_seconds: float
    wants_indices: bool

    def note_indices(self, keys: Any) -> None: ...


class SamplerCursor:
    """One pass over the real sampler: the draws that begin it, the batches read so far, and those delivered.

    A `Pass` owns it, and it outlives any of that pass's executors. Constructing it makes the draws that torch makes
    before its workers start, and `start` makes those that come after, so workers are to start between the two.

    An iterable dataset has no sampler to read. Its cursor only draws the seeds and counts the deliveries.
    """

    def __init__(
        self,
        settings: Settings,
        history: PassHistory,
        events: CursorEvents,
        steps_left: int | None,
        resumed: Position | None = None,
        repeats: "SamplerCursor | None" = None,
    ) -> None:
        """Begin a new pass, or take up the one that was saved at `resumed`, which draws nothing.

        `repeats` is the pass before, if this one only fills its epoch. The other ranks then begin none.
        """
        self.settings = settings
        self.resumed = resumed
        self.steps_left = steps_left  # until the epoch ends, if that is not when the pass does
        self.delivered = 0
        self.window: deque[BatchRequest] = deque()  # read, and not yet delivered
        self.ended = False  # the sampler has no more batches
        self.reader = SamplerReader(iter(()), settings)
        self.drawn_order = DrawnOrder()  # of the iterator that the reader reads
        # Set by an executor whose batches depend on earlier ones. It is given the number of delivered batches.
        self.worker_states: Callable[[int], WorkerStates] | None = None
        self.bad: list[tuple[Any, Exception]] = []  # samples left out of delivered batches, until they are counted
        self.stored_seeds = history.stored
        self.copy_states = history.copy_states
        self.dealt = 0 if resumed is None else resumed.dealt  # see `Position`
        self._history = history
        self._events = events
        self._identity: PassIdentity | None = None
        self._early_iterator: Iterator[Any] | None = None  # opened before the base seed was drawn, for `start` to use
        # How many batches came before the latest delivery, and its request. One tuple, so that Ctrl-C cannot split it.
        self._latest_delivery: tuple[int, BatchRequest | None] = (-1, None)

        # What the sampler can be replayed from. `Position` describes these, and the seeds below.
        self._generators: dict[str, Any] = {}
        if not settings.iterable:
            self._generators = samplers.generators_of(settings)
        self._states_at_iter: States | None = None
        self.states_at_first_read: States | None = None
        self.shuffle_seed: int | None = None
        self._sampler_state: str | None = None

        # These serve only a sampler of a type that is not known.
        self._is_known = settings.iterable or adapter_for(settings.index_sampler, settings.batched) is not None
        self._recorder: sampler_state.SamplerRecorder | None = None
        self._has_loaded_sampler = history.has_loaded_sampler
        self._first_draws: list[object] = []  # see `noting_draws`
        history.has_loaded_sampler = False

        if resumed is None:
            self._begin_new_pass(repeats)
        else:
            self.number = resumed.number
            self.delivered = resumed.delivered
            self.epochs = resumed.epochs
            self.base_seed = resumed.base_seed
            self.drawn_seed = resumed.drawn_seed
            self.pipe_seed = resumed.pipe_seed
        self.common_number = self.number - history.repeats  # ranks that repeat their data begin more passes

    def _begin_new_pass(self, repeats: "SamplerCursor | None") -> None:
        """Do what torch's iterator does as it is made, in its order: pipe seed, ``iter(sampler)``, base seed."""
        settings = self.settings
        if not settings.persistent:  # its workers start from the main process's dataset
            self.copy_states.restore(())
        if repeats is not None:
            self._history.repeats += 1
            self.pipe_seed = repeats.pipe_seed
        else:
            self.pipe_seed = self._draw_pipe_seed() if settings.iterable else None
        self.epochs = samplers.epochs_of(settings.set_epoch_target)
        draws_base_seed = self._history.will_draw_base_seed(settings)
        iterator = self._open_sampler() if draws_base_seed else None
        self.base_seed = self._history.begin(settings)
        self.number = self._history.count - 1
        self.drawn_seed = self.base_seed if draws_base_seed else None
        if not settings.workers:
            self._early_iterator = iterator
        elif draws_base_seed and self.pipe_seed is not None:
            # With workers, torch throws away that first iterator, and a DataPipe's second seed.
            _torch.draw_seed(settings.generator)

    def _draw_pipe_seed(self) -> int | None:
        settings = self.settings
        seed = _torch.draw_pipe_seed(settings.dataset, settings.generator)
        if seed is None or settings.topology.world_size == 1:
            return seed
        return int(text_of_first_rank(settings.process_group, str(seed), None, "give the DataPipe's seed"))

    def _open_sampler(self) -> Iterator[Any]:
        settings = self.settings
        sampler = settings.index_sampler
        if type(sampler) is not BatchSampler:  # which does nothing until it is read
            self._states_at_iter = get_states(self._generators)
        self.drawn_order = DrawnOrder()
        if self._is_known:
            return open_sampler(sampler, self.drawn_order.record)
        schedule = self._history.sampler_snapshots(settings)
        self._sampler_state = state_or_none(sampler_state.stateful_layer(settings), schedule.max_bytes)
        self._first_draws = []
        self._recorder = sampler_state.SamplerRecorder(settings, schedule, retries_if_empty=self._has_loaded_sampler)
        with noting_draws(self._first_draws):
            return open_sampler(sampler, open_own=self._recorder.open)

    def start(self) -> None:
        """Open or replay the sampler, and read as many batches ahead as torch would before its first delivery."""
        settings = self.settings
        if not settings.iterable:
            if self.resumed is not None:
                self._replay(self.resumed)
            elif self._early_iterator is not None:
                self.reader = SamplerReader(self._early_iterator, settings)
            else:
                self.reader = SamplerReader(self._open_sampler(), settings)
            while len(self.window) < settings.read_ahead and not self.ended:
                self._read()
        # These may differ from `epochs`, since some samplers advance their own as they are read.
        self._epochs_after_start = samplers.epochs_of(settings.set_epoch_target)

    def _read(self) -> BatchRequest | None:
        is_first = self.states_at_first_read is None
        if is_first:
            self.states_at_first_read = get_states(self._generators)
        start = perf_counter()
        if is_first and not self._is_known:
            with noting_draws(self._first_draws):
                request = self.reader.read()
        else:
            request = self.reader.read()
        self._events.sampler_seconds += perf_counter() - start
        if request is None:
            self.ended = True
        else:
            self.window.append(request)
        self.reader.confirm()
        if request is not None and self._recorder is not None and self._recorder.has_state:
            self._recorder.after_read(self.reader, self.window[0].number)
        return request

    def advance(self) -> BatchRequest | None:
        """Read one more batch into the window, as torch does at each delivery. Returns it, or None at the end.

        If the sampler raises, the exception goes into the window in place of a batch, to be raised in its turn.
        """
        if self.ended:
            return None
        try:
            return self._read()
        except Exception as error:
            request = BatchRequest(number=self.reader.count, offset=0, keys=None, size=0, error=error)
            self.window.append(request)
            self.reader.confirm()
            return request

    def deliver(self, request: BatchRequest | None) -> None:
        """Count a batch, or the exception that took its place, as the user's. An iterable dataset has no request."""
        self._latest_delivery = (self.delivered, request)
        if request is not None:
            self.window.remove(request)
            if self._events.wants_indices:
                self._events.note_indices(request.keys)
        self.delivered += 1
        if self.steps_left is not None:
            self.steps_left -= 1

    @property
    def finished(self) -> bool:
        """True once every batch of the pass has been read and delivered."""
        return self.ended and not self.window

    @property
    def is_saved(self) -> bool:
        """Whether the user has ever saved or loaded the loader's state."""
        return self._history.is_saved

    @property
    def has_begun(self) -> bool:
        """Whether the user has had a batch of this pass, perhaps on other ranks."""
        return self.delivered > 0 or self.dealt > 0

    def batches_in_pass(self) -> int | None:
        """Return how many batches the pass has in all, if the sampler's length is known to be right."""
        if self.settings.iterable or not self._is_known:
            return None
        if self.dealt:
            return distributed.batches_in_rest(self.settings, self.dealt)
        return distributed.batches_in_pass(self.settings)

    def log_shuffle(self) -> None:
        """Add this pass to the history's log of shuffles, once its first batch has been delivered."""
        settings = self.settings
        if settings.resume == "never":
            return
        if settings.iterable:
            assert self.worker_states is not None
            signature = signature_of_stream(settings.dataset, self.worker_states(self.delivered))
        else:
            signature = signature_of_sampler(
                settings, self.states_at_first_read, self._first_draws, self.epochs, self.reader.first_keys
            )
        if signature is not None:
            self._history.shuffles.add(*signature)

    def identity(self) -> PassIdentity:
        """Return what this pass's seeds are made from. It depends on the first batch, which must have been read."""
        if self._identity is None:
            current = PassIdentity(self.number, self.epochs)
            self._identity = self._history.identify(current, self.drawn_seed, self.reader.first_keys)
        return self._identity

    def batch_spec(self, request: BatchRequest) -> BatchSpec:
        """Describe a batch for loading, with the replacements for bad samples that shared workers would be given."""
        if self.settings.on_error == "raise":
            return request.batch_spec(0)
        ranks = samplers.ranks_of(self.settings)
        pass_info = self._history.pass_info(self.identity(), ranks, by_index=False)
        return request.batch_spec(pass_info.seed)

    def upcoming(self, after: int = -1) -> Iterator[Any]:
        """Yield the keys of the undelivered batches whose number is above `after`.

        Beyond the window, this reads the sampler sooner than torch would.
        """
        for request in self.window:
            if request.number > after and request.error is None:
                yield request.keys
        if not self.ended:
            yield from self.reader.peek()

    def widen_replacements(self, request: BatchRequest) -> bool:
        """Give a batch many more replacements, after its samples and its first few replacements were all bad.

        Returns False if that has been done already.
        """
        if request.wide_replacements is not None:
            return False
        earlier_keys = itertools.chain.from_iterable(reversed(request.earlier))
        later_batches = map(self.reader.as_list, self.upcoming(after=request.number))
        later_keys = itertools.chain.from_iterable(later_batches)
        request.wide_replacements = [
            *itertools.islice(earlier_keys, _WIDE_REPLACEMENTS),
            *itertools.islice(later_keys, _WIDE_REPLACEMENTS),
        ]
        return True

    def has_new_epoch(self) -> bool:
        """Return whether ``set_epoch`` has changed the epoch since `start`.

        Setting a resumed pass to the epoch that it was saved in is no change.
        """
        epochs = samplers.epochs_of(self.settings.set_epoch_target)
        if epochs == self._epochs_after_start:
            return False
        return self.resumed is None or epochs != self.epochs

    def follow_set_epoch(self) -> bool:
        """Read the sampler again from its beginning if the epoch has changed since `start`. Returns whether it had."""
        settings = self.settings
        if settings.iterable or not self.has_new_epoch():
            return False
        self.epochs = samplers.epochs_of(settings.index_sampler)
        self.ended = False
        self._early_iterator = None
        self.states_at_first_read = None
        self._identity = None
        self.window.clear()
        # torch reads the sampler once. So if `start` has read ahead, a second reading must leave no trace.
        shared_generators = {}
        if settings.read_ahead:
            shared_generators["global"] = torch.default_generator
            shared_generators["loader"] = settings.generator or torch.default_generator
        with untouched(shared_generators):
            self.start()
        return True

    def rewind(self, delivered: int) -> None:
        """Undo a ``next()`` that began after `delivered` batches, and was interrupted at any point."""
        delivered_before, request = self._latest_delivery
        was_being_delivered = delivered_before == delivered
        if was_being_delivered and request is not None and request not in self.window:
            self.window.appendleft(request)
        self.delivered = delivered
        self.reader.recover()

    def copy_at(self, delivered: int) -> "SamplerCursor":
        """Return a rewound copy, and leave this cursor as it is. The copy is only for taking a `position` from."""
        rewound = copy.copy(self)
        rewound.window = self.window.copy()
        rewound.reader = copy.copy(self.reader)
        rewound.rewind(delivered)
        return rewound

    def position(self) -> Position:
        """Return what another cursor needs, as `resumed`, to go on from here."""
        snapshot = None
        if self._recorder is not None:
            first_undelivered = self.window[0].number if self.window else self.reader.count
            snapshot = self._recorder.snapshot_for(first_undelivered, self.reader.count)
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
            order_digest=digest_order(self.settings, self.reader),
            sampler_state=self._sampler_state,
            sampler_snapshot=snapshot,
            dealt=self.dealt,
        )

    def _replay(self, saved: Position) -> None:
        self._states_at_iter = saved.states_at_iter
        self.states_at_first_read = saved.states_at_first_read
        self.shuffle_seed = saved.shuffle_seed
        self._sampler_state = saved.sampler_state
        replay = replay_sampler(self.settings, saved, self._history.sampler_snapshots(self.settings))
        self.reader = replay.reader
        self.drawn_order = replay.drawn_order
        self.window.extend(replay.undelivered)
        self.ended = replay.ended
        self._recorder = replay.recorder
