"""Reads a sampler again as far as a saved pass had, from the same random state, and leaves no trace of that."""

from collections.abc import Iterable
from typing import Any

import torch

from unstall._config.settings import Settings
from unstall._rng.generators import set_states, untouched
from unstall._sampling import distributed, sampler_state, samplers
from unstall._sampling.adapters import adapter_for
from unstall._sampling.order_digest import digest_order, does_order_differ, rank_in_digests, warn_if_order_differs
from unstall._sampling.position import Position, SamplerSnapshot
from unstall._sampling.reader import BatchRequest, SamplerReader
from unstall._sampling.shuffle import DrawnOrder, open_sampler
from unstall._util import typed_json
from unstall._util.budget import SnapshotSchedule


def replay_sampler(settings: Settings, saved: Position, schedule: SnapshotSchedule) -> "SamplerReplay":
    """Return the sampler at a saved position. It warns if that is not reached with the saved order."""
    snapshot = saved.sampler_snapshot
    can_check = saved.order_digest is not None and saved.order_digest[0] == rank_in_digests(settings)
    starts: tuple[SamplerSnapshot | None, ...] = (None,)
    if snapshot is not None and can_check and settings.resume == "state":
        # A sampler's state may not hold its position, so the start of the pass is tried too. If neither gives the
        # saved order, the state is the more likely to leave out just what has been delivered.
        starts = (snapshot, None, snapshot)
    for start in starts:
        replay = SamplerReplay(settings, saved, start, schedule)
        if not does_order_differ(saved.order_digest, digest_order(settings, replay.reader)):
            break
    warn_if_order_differs(saved, digest_order(settings, replay.reader))
    return replay


class SamplerReplay:
    """One try, from a snapshot or from the start of the pass. Making it does the work. A cursor takes its parts."""

    def __init__(
        self, settings: Settings, saved: Position, snapshot: SamplerSnapshot | None, schedule: SnapshotSchedule
    ) -> None:
        self.undelivered: list[BatchRequest] = []
        self.ended = False
        self.drawn_order = DrawnOrder()
        self.recorder: sampler_state.SamplerRecorder | None = None
        self._settings = settings
        self._saved = saved

        samplers.restore_epochs(settings.index_sampler, saved.epochs)
        if snapshot is None:
            sampler_state.restore_between_passes(settings, saved.sampler_state)
        generators = samplers.generators_of(settings)
        with untouched(generators):
            set_states(generators, saved.states_at_iter or {})
            self.reader = self._open(snapshot, schedule)
            set_states(generators, saved.states_at_first_read or {})
            self._read_up_to_position()
        self.reader.confirm()

    def _open(self, snapshot: SamplerSnapshot | None, schedule: SnapshotSchedule) -> SamplerReader:
        settings = self._settings
        saved = self._saved
        if saved.dealt:  # the offset keeps the seeds apart from those of the samples that have been dealt
            rest = iter(distributed.rest_of_pass(settings, saved.dealt))
            return SamplerReader(rest, settings, start=(0, saved.dealt, None, None), is_whole_order=False)
        sampler: Iterable[Any] = settings.index_sampler
        if saved.shuffle_seed is not None:
            sampler = samplers.copy_sampler(settings, torch.Generator().manual_seed(saved.shuffle_seed))
        if adapter_for(settings.index_sampler, settings.batched) is not None:
            return SamplerReader(open_sampler(sampler, self.drawn_order.record), settings)

        retries_if_empty = snapshot is None and saved.sampler_state is not None
        self.recorder = sampler_state.SamplerRecorder(settings, schedule, retries_if_empty)
        if snapshot is None:
            return SamplerReader(open_sampler(sampler, open_own=self.recorder.open), settings)
        self.recorder.go_on_from(snapshot)
        source = open_sampler(sampler, open_own=self.recorder.open)
        return SamplerReader(source, settings, start=typed_json.read(snapshot.reader))

    def _read_up_to_position(self) -> None:
        """Read as often as the saved pass had, and keep the batches that it had not delivered."""
        saved = self._saved
        waiting = set(saved.waiting)
        reads = saved.read
        if saved.ended:  # one more found the end
            reads += 1
        while not self.ended and self.reader.count < reads:
            request = self.reader.read()
            if request is None:
                self.ended = True
            elif request.number in waiting or request.number >= saved.read:
                self.undelivered.append(request)
