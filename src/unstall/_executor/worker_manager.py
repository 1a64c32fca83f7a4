"""Decides, at each epoch, whether the workers that a loader has can serve it."""

import weakref

from unstall._config.settings import Settings
from unstall._doctor.recording.events import Events
from unstall._executor.dispatcher import Crew
from unstall._executor.scheduling.autoscaler import Headcount
from unstall._executor.scheduling.cost_model import Pace
from unstall._executor.worker_factory import Inspection, Snapshot, most_auto_workers
from unstall._pool.round_trips import Trips
from unstall._pool.supervisor import Team
from unstall._sampling.cursor import Order
from unstall._transport.arena import Arena
from unstall._transport.messages import Bookmark


class Staff:
    """Owns the shared memory and the workers that stay. Others belong to their feed, and end with it."""

    def __init__(self, events: Events) -> None:
        self.pace = Pace()
        self.headcount: Headcount | None = None
        self._events = events
        self._arena: Arena | None = None
        self._snapshot: Snapshot | None = None
        self._snapshots: weakref.WeakSet[Snapshot] = weakref.WeakSet()
        self._imports: object = None
        self._crew: Crew | None = None
        self._team: Team | None = None
        self._reason = "the first epoch"

    def snapshot(self, settings: Settings) -> Snapshot:
        """The snapshot in use, if it still holds; or else a new one."""
        inspection = Inspection(settings)
        if self._snapshot is not None:
            reason = inspection.differs_from(self._snapshot.inspection)
            if reason is None and self._snapshot.is_usable():
                return self._snapshot
            self._reason = reason or self._snapshot.why_unusable()
        self._snapshot = self._crew = self._team = None
        if inspection.fixed_noise:
            self._events.decide("torch-mode", "the loader does not shuffle, and its dataset stores a generator")
        self._arena = self._arena or Arena()
        if settings.ray is None:
            self.pace.trips = Trips()
        snapshot = Snapshot(inspection, self._arena, self._events, self.pace.trips)
        self._snapshots.add(snapshot)
        self._imports = snapshot.imports
        if snapshot.keeps:
            self._snapshot = snapshot
        else:
            self._reason = inspection.why_not_keep() or self._reason
        return snapshot

    def crew(self, snapshot: Snapshot, order: Order) -> Crew:
        crew = self._crew
        if crew is None or crew.snapshot is not snapshot or crew.team.closed or crew.stuck:
            self._crew = crew = None
            crew = self.new_crew(snapshot, order, self._take_reason())
            if snapshot is self._snapshot:
                self._crew = crew
        return crew

    def new_crew(self, snapshot: Snapshot, order: Order, reason: str) -> Crew:
        settings = order.settings
        most = most_auto_workers(settings)
        if not settings.auto:
            self.headcount = None
        elif self.headcount is None or self.headcount.most != most:
            self.headcount = Headcount(settings.workers, most)
        return Crew(snapshot, self.pace, self.headcount, order, reason)

    def team(self, snapshot: Snapshot, order: Order, base_seed: int, marks: tuple[Bookmark | None, ...] = ()) -> Team:
        team = self._team if snapshot is self._snapshot else None
        if team is not None and team.closed and not marks and not order.settings.iterable:
            # Those that replace persistent workers go on with their draws, and do not repeat them.
            base_seed, marks = team.base_seed, tuple(mark and mark.carried_over() for mark in team.marks)
        if team is None or team.closed:
            team = snapshot.hire(base_seed, order.pipe_seed, self._take_reason(), marks)
            if snapshot is self._snapshot:
                self._team = team
        return team

    def note_error(self) -> None:
        """An exception has reached the user, who may mend its cause in a way that no check can see."""
        if self._snapshot is not None and not self._snapshot.keeps_state:
            self._snapshot.has_failed = True

    def _take_reason(self) -> str:
        reason, self._reason = self._reason, "the workers were stopped after an error"
        return reason

    def dismiss(self, reason: str, spare_streams: bool = False) -> None:
        """Stop the workers. An iterable dataset's cannot be replaced in mid-pass, so its iterator may keep them."""
        for snapshot in list(self._snapshots):
            if not (spare_streams and snapshot.inspection.settings.iterable):
                snapshot.close()
        self.let_go(reason)

    def let_go(self, reason: str) -> None:
        """The next pass gets new workers. The present ones end with the passes that use them."""
        self._snapshot = self._crew = self._team = None
        self._reason = reason

    def close(self) -> None:
        self.dismiss("the loader was closed")
        self._imports = None
        if self._arena is not None:
            self._arena.close()
            self._arena = None
