"""Begins each epoch of a loader: it chooses the source of the batches, and the iterator that serves them."""

import weakref
from typing import Any

from unstall._config.settings import Settings
from unstall._errors import name_limit
from unstall._inspect.kinds import NotInspected
from unstall._iterator.bad_samples import BadSampleLog
from unstall._iterator.batch_source import BatchSource
from unstall._iterator.checkpointing import Checkpointer
from unstall._iterator.even_epoch import EvenEpoch
from unstall._iterator.fixed_steps import RepeatedPasses
from unstall._iterator.in_memory import InMemoryPasses
from unstall._iterator.iterator import SOURCES_WITH_EXECUTOR, LoaderIterator
from unstall._iterator.loader_state import LoaderState
from unstall._iterator.pass_ import Pass
from unstall._iterator.resumed_pass import ResumedPass
from unstall._transport.device.transfer import Transfer


class IteratorFactory(NotInspected):
    """Makes a loader's iterators, and holds all that lasts from one epoch to the next.

    It is the one private object that a loader keeps, made on first use in each process. Its iterators keep it too, so
    an epoch can outlive its loader.
    """

    def __init__(self) -> None:
        self.state = LoaderState()
        self.checkpointer = Checkpointer(self.state)
        self._in_memory_passes = InMemoryPasses(self.state)
        self.epochs_begun = 0
        # The loader keeps its latest settings here, with the attributes that they were made from.
        self.settings: Settings | None = None
        self.bad_sample_log: BadSampleLog | None = None  # of the latest epoch
        self.watched_attributes: tuple[Any, ...] = ()
        self.iterators_with_workers: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        self.reuses_persistent_workers = False  # set during an ``iter()`` that is to go on with the last one's workers
        self._repeated_passes: RepeatedPasses | None = None  # with steps_per_epoch
        self._stateful_iterator: weakref.ref[LoaderIterator] | None = None  # the one that stateful workers serve

    def begin_epoch(
        self,
        settings: Settings,
        transfer: Transfer | None,
        steps: int | None,
        reported_length: int | None,
        iterator: LoaderIterator | None = None,
    ) -> LoaderIterator:
        """Begin an epoch, and return the iterator that serves it.

        Args:
            settings: The loader's arguments.
            transfer: What pins each batch or moves it to a device, if that was asked for.
            steps: The value of ``steps_per_epoch``.
            reported_length: The length that an iterable dataset last gave to ``len(loader)``, if any.
            iterator: An existing iterator that is to serve the epoch.
        """
        state = self.state
        with state.lock:
            try:
                state.is_busy = True
                if settings.persistent and iterator is None and not self.reuses_persistent_workers:
                    self._release_persistent_workers()
                source = self._open_source(settings, transfer, steps)
            except Exception as error:
                name_limit(error)
                raise
            finally:
                state.is_busy = False
                state.run_postponed()
            # As in torch, workers with a state of their own serve one iterator, which iter() starts again.
            is_stateful = isinstance(source, SOURCES_WITH_EXECUTOR) and source.holds_stateful_workers
            if iterator is None and is_stateful and self._stateful_iterator is not None:
                iterator = self._stateful_iterator()
            if iterator is None:
                iterator = LoaderIterator(self)
            if is_stateful:
                self._stateful_iterator = weakref.ref(iterator)
            self.epochs_begun += 1
        iterator.start(source, settings, transfer, steps, reported_length)
        self.bad_sample_log = iterator.bad_sample_log
        if isinstance(source, SOURCES_WITH_EXECUTOR) and settings.workers:
            self.iterators_with_workers.add(iterator)
        return iterator

    def _release_persistent_workers(self) -> None:
        """Make the next pass draw a seed and start workers, as torch's ``_get_iterator()`` does.

        The earlier workers stay with their iterator.
        """
        history = self.state.history
        if history.kept_seed is None or self.checkpointer.loaded is not None:
            return
        history.kept_seed = None
        self._stateful_iterator = None
        self.state.worker_manager.release_workers("a new iterator was asked for")

    def _open_source(self, settings: Settings, transfer: Transfer | None, steps: int | None) -> BatchSource[Any]:
        if self.checkpointer.loaded is not None:
            return self._resume(settings, transfer, steps)
        if steps is not None:
            if self._repeated_passes is None:
                self._repeated_passes = RepeatedPasses(self.state)
            return self._repeated_passes.next_epoch(settings, transfer, steps)
        self._repeated_passes = None
        if transfer is None and not settings.ends_with_other_ranks:
            shortcut = self._in_memory_passes.open(settings)
            if shortcut is not None:
                return shortcut
        return self._with_other_ranks(Pass(self.state, settings, transfer), settings, transfer)

    def _resume(self, settings: Settings, transfer: Transfer | None, steps: int | None) -> BatchSource[Any]:
        """Open the source that goes on from the loaded state."""
        self._repeated_passes = None
        saved = self.checkpointer.prepare_resume(settings, follows_set_epoch=steps is None)
        if saved.position is not None or saved.steps:
            self.state.events.resumed()
        if steps is not None:
            self._repeated_passes = RepeatedPasses(self.state)
            return self._repeated_passes.resume(settings, transfer, steps, saved)
        source: Pass | ResumedPass
        if saved.position is None:
            source = Pass(self.state, settings, transfer, worker_states=saved.worker_states)
        else:
            source = ResumedPass(self.state, settings, transfer, saved)
        return self._with_other_ranks(source, settings, transfer)

    def _with_other_ranks(
        self, source: Pass | ResumedPass, settings: Settings, transfer: Transfer | None
    ) -> BatchSource[Any]:
        """Return the pass, or an epoch that ends as the other ranks' do. Epochs of fixed steps do that anyway."""
        if settings.ends_with_other_ranks:
            return EvenEpoch(self.state, settings, transfer, source)
        return source
