"""All of a loader's running state: it opens a pass for each epoch, and chooses the feed that serves it."""

import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from unstall._config.settings import Settings
from unstall._doctor.recording.events import Events
from unstall._executor.base import Feed
from unstall._executor.delivery import Delivery
from unstall._executor.in_process import InlineFeed, freeze_if_small
from unstall._executor.round_robin import RoundRobinFeed
from unstall._executor.shared import SharedFeed
from unstall._executor.threaded import ThreadedFeed
from unstall._executor.worker_manager import Staff
from unstall._inspect.kinds import Unwatched
from unstall._pool.base import NurseryLostError
from unstall._sampling.cursor import Order
from unstall._sampling.history import Laps
from unstall._sampling.position import Bookmarks, Position
from unstall._sampling.predictor import Origin
from unstall._transport.device.transfer import Mover, Movers
from unstall._worker.saved_state import OwnStream


class Engine(Unwatched):
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.lock = threading.RLock()
        self.events = Events()
        self.laps = Laps()
        self.movers = Movers()
        self.own_stream = OwnStream()
        self.staff = Staff(self.events)
        self.bad: list[tuple[Any, Exception]] = []  # the samples left out of the batch that is being delivered
        self.feeds: weakref.WeakSet[Feed] = weakref.WeakSet()  # those that load ahead, and so hold batches
        self.generation = 0  # advances when what was loaded ahead must be dropped
        # A signal's handler can run in the middle of any call, and would take away the workers that it is using.
        self.is_busy = False
        self.postponed: list[Callable[[], None]] = []

    def refresh(self, reason: str = "refresh() was called") -> None:
        self.when_idle(functools.partial(self.refresh_now, reason))

    def close(self) -> None:
        self.when_idle(self._close_now)

    def refresh_now(self, reason: str) -> None:
        """For the call that keeps the engine busy."""
        self.generation += 1
        self.staff.dismiss(reason, spare_streams=True)

    def _close_now(self) -> None:
        self.generation += 1
        self.staff.close()
        for feed in list(self.feeds):
            feed.close()
        self.movers.close()

    def when_idle(self, action: Callable[[], None]) -> None:
        """Run an action now; or, from a signal's handler, once the call that was interrupted has ended."""
        with self.lock:
            if self.is_busy:
                self.postponed.append(action)
                return
            try:
                self.is_busy = True
                action()
            finally:
                self.is_busy = False
                self.catch_up()

    def catch_up(self) -> None:
        while self.postponed and not self.is_busy:
            self.when_idle(self.postponed.pop())


class Pass:
    """One lap, from the draws that begin it to its last batch. It outlives any of its feeds."""

    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        mover: Mover | None,
        steps: int | None = None,
        position: Position | None = None,
        bookmarks: Bookmarks | None = None,
    ) -> None:
        self._engine, self._settings, self._mover = engine, settings, mover
        self.order = self.cursor = Order(settings, engine.laps, engine.events, steps, position)
        self.order.bad = engine.bad
        self.holds_stateful_workers = False
        self._lost_at: int | None = None
        self._origin: Origin | None = None
        self._interrupted: Bookmarks | None = None  # where the workers stood, until new ones have taken their place
        self._feed: Feed | None = self._new_feed(bookmarks)
        self.order.start()
        self._begin(self._feed)

    def follow_set_epoch(self) -> None:
        if self._feed is not None and self.order.follow_set_epoch():
            if self._origin is not None:
                self._origin.settled = False
            if not self._feed.closed:
                self._begin(self._feed)

    def take(self) -> Any:
        feed = self._feed
        if feed is None:
            raise StopIteration
        if self._generation != self._engine.generation and not self._settings.iterable:
            feed.close()
        if feed.closed:
            feed = self._replace_feed()
        try:
            return feed.take()
        except StopIteration:
            self._feed, self.order.ended = None, True
            feed.close()
            raise
        except NurseryLostError as error:
            if not isinstance(feed, SharedFeed) or self._lost_at == self.order.delivered:
                raise RuntimeError(str(error)) from None
            self._lost_at = self.order.delivered
            warnings.warn(f"{error} New workers go on, with the dataset as it is now.", stacklevel=2)
        return self.take()

    def place(self) -> int:
        return self.order.delivered

    def rewind(self, delivered: int) -> None:
        """Go back to the `place` from before a call that was interrupted. The next call gets a new feed."""
        self.order.rewind(delivered)
        if self._origin is not None:
            self._origin.settled = False
        if self._feed is not None:
            self._feed.abort()
        if isinstance(self._feed, RoundRobinFeed) and self.order.bookmarks is not None:
            self._interrupted = self.order.bookmarks(delivered)

    def cursor_at(self, delivered: int) -> Order:
        return self.order.copy_at(delivered)

    def release_workers(self) -> None:
        """Workers that serve only this pass end."""
        if self._feed is not None:
            self._feed.close()

    def is_over(self) -> bool:
        """True if no batch can come: all were delivered, or the pass has lost its place."""
        return self._feed is None or self.order.finished or self.has_lost_its_place()

    def has_lost_its_place(self) -> bool:
        """True if the sampler or the IterableDataset was stopped partway and cannot give the rest of this pass."""
        if self.order.reader.is_lost:
            return True
        return self._settings.iterable and self._feed is not None and self._feed.closed and not self.order.finished

    def begin_epoch(self, settings: Settings, mover: Mover | None, steps: int) -> None:
        """Go on into a new epoch of `steps` batches, with the dataset as it is now."""
        self.order.steps_left = steps
        if settings.workers != self._settings.workers:
            self._interrupted = None
        if not settings.iterable:
            self._settings, self._mover = settings, mover
        if self._feed is not None and not self._feed.closed:
            self._feed.begin_epoch(self._settings)
            if self._feed.closed:
                self._replace_feed()

    def _replace_feed(self) -> Feed:
        if self._settings.iterable:
            raise RuntimeError(
                "This pass over an IterableDataset cannot go on: it was interrupted, or its workers have stopped, and "
                "the place in the stream is lost. Iterate over the loader again to begin a new pass."
            )
        if self.order.finished:
            self._feed = None
            raise StopIteration
        feed = self._new_feed(self._interrupted if self._generation == self._engine.generation else None)
        self._begin(feed)
        self._feed = feed
        self._interrupted = None
        return feed

    def _new_feed(self, bookmarks: Bookmarks | None = None) -> Feed:
        settings, order, staff, events = self._settings, self.order, self._engine.staff, self._engine.events
        self._generation = self._engine.generation
        if not settings.workers and settings.threads > 1:
            origin = Origin(order, self._engine.laps)
            return self._track(ThreadedFeed(settings, order, events, origin, self._mover, bookmarks))
        if not settings.workers:
            return InlineFeed(settings, order, events, self._mover, saved=bookmarks, own=self._engine.own_stream)
        if (frozen := freeze_if_small(settings)) is not None:
            return InlineFeed(settings, order, events, self._mover, frozen)
        snapshot = staff.snapshot(settings)
        if not snapshot.inspection.shared:
            if settings.auto or settings.threads > 1:
                warnings.warn(
                    "num_workers='auto' and threads_per_worker are off, to keep the noise fixed: the loader does "
                    "not shuffle, and its dataset stores a random generator.",
                    stacklevel=2,
                )
            self.holds_stateful_workers = snapshot.keeps
            return self._track(RoundRobinFeed(settings, order, staff, snapshot, Delivery(self._mover), bookmarks))
        self._origin = self._origin or Origin(order, self._engine.laps)
        return self._track(SharedFeed(settings, order, self._origin, staff, snapshot, Delivery(self._mover)))

    def _track(self, feed: Feed) -> Feed:
        self._engine.feeds.add(feed)
        return feed

    def _begin(self, feed: Feed) -> None:
        if self._origin is not None and not self._origin.settled:
            self._origin.settle(self.order)
        try:
            feed.begin()
        except BaseException:
            self._engine.staff.dismiss("the workers were stopped after an error")
            raise
