"""Follows a loader's epochs, and runs the checks for wrong data at the moments when their evidence is there."""

import os
import weakref
from collections.abc import Hashable
from typing import Any

from unstall import _torch
from unstall._doctor.formatting import printable
from unstall._doctor.recording import probes, trainers
from unstall._doctor.recording.audit import repeats
from unstall._doctor.recording.audit.lengths import LengthCheck
from unstall._doctor.recording.audit.ranks import RankCheck, rank_check_for
from unstall._doctor.recording.audit.streams import WorkerStreams
from unstall._doctor.recording.audit.subject import DIGESTED_BATCHES, MAX_INDICES, AuditedEpoch, read_loader
from unstall._doctor.recording.digests import digest_of
from unstall._doctor.recording.records import DataFault, Trace
from unstall._doctor.recording.stats import Stats
from unstall._errors import DataWarning, warn_user
from unstall._inspect.sources import resamples

# Repeats show within the first epochs, and at their first batches. Leaving out the rest makes the checks free.
_AUDITED_EPOCHS = 16
_AUDITED_BATCHES = 64
_EPOCHS_WITH_QUESTIONS = 4  # to other ranks
_WORKER_DIGESTS = 16  # so many stand for the first batches, if those cannot be read

_training_audits: "weakref.WeakKeyDictionary[DataAudit, int]" = weakref.WeakKeyDictionary()  # each with its process


class DataAudit:
    """Writes the faults of one loader's data into `stats`, and warns once of each kind.

    The loader's `Events` owns it, from the first ``iter()`` on, and calls it on the training loop's thread.
    """

    def __init__(self, loader: Any, stats: Stats, is_ours: bool) -> None:
        """`is_ours` is False for torch's own loader under the doctor, which gives no warnings."""
        self.stats = stats
        self.wants_indices = False  # of the next batch
        self.wants_batches = False  # otherwise it is enough to add to ``epoch.batches``
        self.epoch = AuditedEpoch(0, has_ended=True)
        self._is_ours = is_ours
        self._loader = read_loader(loader, is_ours)
        self._outer_loader = weakref.ref(probes.outer_loader_of(loader))
        self._streams = WorkerStreams()
        self._lengths = LengthCheck(self._streams)
        self._ranks: RankCheck | None = None
        self._may_overlap = self._loader.is_stream and resamples(loader.dataset)
        self._epochs = 0
        self._graph_nodes_at_end: int | None = None  # of the last epoch, if that computed no gradients
        self._has_checked_order = False
        self._has_new_draws = False
        self._pending_warnings: list[str] = []

    @property
    def is_needed(self) -> bool:
        """Whether it must be told of the next epoch."""
        return self._epochs < _AUDITED_EPOCHS or self._loader.certain_length is None

    def start_epoch(self, loader: Any, is_resumed: bool) -> None:
        """Notes a call of ``iter()``."""
        self.leave_epoch()
        if self._epochs and self._loader.is_stream and self._loader.workers != loader.num_workers:
            self._loader = read_loader(loader, self._is_ours)
            self._streams = WorkerStreams()
            self._lengths = LengthCheck(self._streams)
        self._streams.workers = self._loader.workers
        self._epochs += 1
        self.stats.iter_calls += 1
        self.epoch = AuditedEpoch(self.stats.iter_calls, is_resumed)
        self.epoch.is_refill = self._loader.has_set_epoch and trainers.is_refilling()
        self._has_checked_order = False
        self.wants_batches = self._epochs <= _AUDITED_EPOCHS and not self._loader.is_prefetch
        self.wants_indices = self.wants_batches and not self._loader.is_stream
        if not self.wants_batches or (self._ranks is not None and not self._ranks.is_usable()):
            self._ranks = None
        elif self._ranks is None and self._epochs <= _EPOCHS_WITH_QUESTIONS:
            self._ranks = rank_check_for(loader, self._is_ours)
        self.epoch.trains_elsewhere = self._trains_elsewhere()
        self._warn()

    def _trains_elsewhere(self) -> bool:
        """Loops for evaluation often turn gradients off only around the model."""
        if self._graph_nodes_at_end not in (None, _torch.graph_nodes_made()):
            return True
        # Ranks are compared in the first epoch, so there only another loader can show it.
        return self._ranks is not None and os.getpid() in list(_training_audits.values())

    def leave_epoch(self) -> None:
        """Closes the current epoch, if it has not ended by itself."""
        epoch = self.epoch
        if epoch.has_ended or not epoch.batches:
            return
        self._add(self._lengths.on_left(self._loader, epoch))
        self.close_epoch()

    def end_epoch(self) -> None:
        """Notes a StopIteration."""
        epoch = self.epoch
        if epoch.has_ended:
            return
        epoch.has_ended = True
        if epoch.batches:
            epoch.look_at_loop()
            self.close_epoch()
        outer_loader = self._outer_loader()
        knows_length = (
            self._loader.is_stream and outer_loader is not None and _torch.reported_length(outer_loader) is not None
        )
        self._add(self._lengths.on_end(self._loader, epoch, self.stats, knows_length))
        if self._ranks is not None and self._ranks.is_usable():
            self._add(self._ranks.on_end(self._loader, epoch))
        self._warn()

    def add_indices(self, keys: Any) -> None:
        """Takes the keys of the batch that is about to be delivered."""
        indices = self.epoch.indices
        if hasattr(keys, "tolist"):
            keys = keys.tolist()
        indices += keys[:MAX_INDICES] if type(keys) is list else [keys]
        self.wants_indices = len(indices) < MAX_INDICES

    def add_trace(self, trace: Trace) -> None:
        """Takes what a worker has sent with a task."""
        if self._loader.is_stream:
            self._streams.add(trace.worker, trace.stream, not trace.warm, self.epoch.number)
        if trace.notes is not None and trace.notes.draws is not None:
            self.epoch.draws[trace.worker] = trace.notes.draws
            self._has_new_draws = True
        if self._has_new_draws or self._streams.has_new_digests:
            self.wants_batches |= self._epochs <= _AUDITED_EPOCHS

    def add_batch(self, batch: Any) -> None:
        """Takes a batch that is being delivered, and has been counted."""
        epoch = self.epoch
        loader = self._loader
        ranks = self._ranks if self._ranks is not None and self._ranks.is_usable() else None
        is_early = epoch.batches <= _AUDITED_BATCHES
        if is_early:
            epoch.look_at_loop()
        compares_ranks = ranks is not None and not ranks.has_posted_samples and epoch.has_gradients
        if epoch.batches <= DIGESTED_BATCHES and (compares_ranks or (loader.is_stream and loader.reshuffles)):
            epoch.batch_digests.append(digest_of(batch))
        if ranks is not None and epoch.batches == 1:
            self._add(ranks.on_first_batch(loader, epoch))
        is_power_of_two = epoch.batches.bit_count() == 1
        if (is_early and is_power_of_two) or self._has_new_draws or self._streams.has_new_digests:
            self._run_checks(is_over=False)

        watches_ends = ranks is not None and ranks.watches_ends(loader, epoch)
        if ranks is not None and watches_ends and "uneven-ranks" not in self.stats.faults:
            is_known = self._streams.dropped_samples(epoch.number) is not None
            total = self._streams.loaded_batches(epoch.number) if is_known else None
            self._add(ranks.check_progress(epoch.batches, total))
        self.wants_batches = epoch.batches < _AUDITED_BATCHES or watches_ends
        self._warn()

    def close_epoch(self) -> None:
        """Runs the checks that waited for the epoch to be over, and keeps it for comparing with the next."""
        if self._epochs > _AUDITED_EPOCHS or self._loader.is_prefetch:
            return
        self._run_checks(is_over=True)
        self._graph_nodes_at_end = None if self.epoch.builds_graph else _torch.graph_nodes_made()
        if not self.epoch.is_resumed and not self.epoch.is_refill:
            repeats.remember(self._loader, self.epoch, self._order(), self.stats)

    def _run_checks(self, is_over: bool) -> None:
        epoch = self.epoch
        loader = self._loader
        stats = self.stats
        if epoch.builds_graph:
            _training_audits[self] = os.getpid()
        has_first_samples = is_over or (epoch.batches >= DIGESTED_BATCHES and not self.wants_indices)
        if has_first_samples and not self._has_checked_order and repeats.is_training(loader, epoch):
            self._check_order(is_over)
        if loader.is_stream and not self._may_overlap and "duplicate-stream" not in stats.faults:
            self._add(self._streams.find_duplicates(loader, is_over))
        self._streams.has_new_digests = False
        self._has_new_draws = False
        if epoch.draws and "repeated-draws" not in stats.faults:
            self._add(
                repeats.check_draws_of_workers(loader, epoch) or repeats.check_draws_of_epochs(loader, epoch, stats)
            )

        ranks = self._ranks
        if ranks is None or not ranks.is_usable():
            return
        is_training = ranks.is_for_training(loader, epoch)
        if is_training:
            ranks.post_length(loader)
        is_whole_start = epoch.has_ended or (epoch.batches >= DIGESTED_BATCHES and not self.wants_indices)
        if is_training and is_whole_start and not ranks.has_posted_samples:
            ranks.post_samples(loader, epoch, self._contents())
        is_time_to_ask = is_over or epoch.batches.bit_count() == 1
        if is_time_to_ask and self._epochs <= _EPOCHS_WITH_QUESTIONS:
            for fault in ranks.ask():
                self._add(fault)

    def _check_order(self, is_over: bool) -> None:
        earlier = self.stats.earlier_epoch
        if earlier is not None and earlier.left_after is not None and not is_over:
            return  # whether they can be compared depends on where this one is left
        self._has_checked_order = True
        order = self._order()
        if order is not None and not self.epoch.is_resumed and not self.epoch.is_refill:
            self._add(repeats.check_order(self._loader, self.epoch, order, self.stats))

    def _order(self) -> Hashable | None:
        loader = self._loader
        if not loader.reshuffles or loader.has_fixed_steps:
            return None
        return self._contents() if loader.is_stream else self.epoch.order()

    def _contents(self) -> Hashable | None:
        return self.epoch.contents() or self._streams.first_digests(_WORKER_DIGESTS)

    def _add(self, fault: DataFault | None) -> None:
        if fault is None:
            return
        stats = self.stats
        was_warned_of = stats.warned_of(fault.kind)
        stats.faults[fault.kind] = fault._replace(is_certain=fault.is_certain or was_warned_of)
        if self._is_ours and fault.is_certain and not was_warned_of:
            self._pending_warnings.append(printable(f"{fault.evidence} {fault.advice}"))

    def _warn(self) -> None:
        """It comes last in each call, since the user may have made warnings errors."""
        while self._pending_warnings:
            warn_user(self._pending_warnings.pop(0), DataWarning)
