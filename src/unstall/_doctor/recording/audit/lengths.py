"""Finds epochs that are empty or disagree with ``len()``, and the samples that ``drop_last`` costs a stream."""

import torch

from unstall._doctor.formatting import counted
from unstall._doctor.recording.audit.streams import WorkerStreams, duplicate_stream
from unstall._doctor.recording.audit.subject import AuditedEpoch, AuditedLoader
from unstall._doctor.recording.records import DataFault
from unstall._doctor.recording.stats import Stats

_MIN_DROPPED_SHARE = 0.01  # of an epoch's samples
_FIXED_STEPS = "If passes are meant to differ, steps_per_epoch=N on unstall.DataLoader gives every epoch N batches."


class LengthCheck:
    """Checks the length of each epoch. A `DataAudit` owns it.

    Only an epoch that ends by itself can be short, since the training loop may leave one at any time.
    """

    def __init__(self, streams: WorkerStreams) -> None:
        self._streams = streams
        self._previous_left_after = 0  # batches of the previous epoch, if it was left: its iterator may still be in use
        self._checked_length: int | None = None  # of an epoch that had no fault

    def on_left(self, loader: AuditedLoader, epoch: AuditedEpoch) -> DataFault | None:
        """Finds that the loop left an epoch at ``len()``, as Lightning does, while the workers had more."""
        self._previous_left_after = epoch.batches
        if epoch.is_resumed or loader.has_fixed_steps or not self._streams.has_short_batch(loader.batch_size):
            return None
        if self._streams.loaded_batches(epoch.number) <= epoch.batches or loader.claimed_length() != epoch.batches:
            return None
        return _too_long(loader, f"The loop stopped at len(), which is {epoch.batches}, but the workers had more.")

    def on_end(self, loader: AuditedLoader, epoch: AuditedEpoch, stats: Stats, knows_length: bool) -> DataFault | None:
        """Checks an epoch that has ended by itself. `knows_length` says that the program has asked ``len()``."""
        left_after = self._previous_left_after
        self._previous_left_after = 0
        batches = epoch.batches
        if epoch.is_resumed or loader.ends_with_other_ranks or batches == self._checked_length:
            return None
        length = loader.certain_length
        if length is None:
            length = loader.claimed_length()
        if not batches:
            return None if loader.may_be_empty else _short(loader, epoch, length, stats)
        if loader.certain_length is not None:
            return None
        if length is not None and loader.leeway.is_short(batches, length):
            is_interleaved = left_after < length and left_after + batches > length  # with the previous iterator
            return None if is_interleaved else _short(loader, epoch, length, stats)
        fault = None
        if loader.is_stream and length is not None and batches > length:
            fault = _surplus(loader, batches, length, knows_length, stats)
        elif loader.is_stream and loader.drop_last:
            fault = self._dropped(loader, epoch, length)
        if fault is None:
            self._checked_length = batches
        return fault

    def _dropped(self, loader: AuditedLoader, epoch: AuditedEpoch, length: int | None) -> DataFault | None:
        batch_size = loader.batch_size or 1
        dropped = self._streams.dropped_samples(epoch.number)
        bound = ""
        if dropped is None:  # torch's workers do not say
            is_whole_stream = length is not None and length - epoch.batches < loader.workers
            dropped = (length - epoch.batches) * batch_size if length is not None and is_whole_stream else 0
            bound = "at least "
        share = dropped / (dropped + epoch.batches * batch_size)
        if dropped < batch_size or share < _MIN_DROPPED_SHARE:
            return None
        return DataFault(
            "dropped-samples",
            f"With drop_last=True each of the {loader.workers} workers drops its own last batch. "
            f"So an epoch of {loader.dataset_name} loses {bound}{dropped:,} samples, which is {share:.0%} of them.",
            "Set drop_last=False, use fewer workers, or give each worker a multiple of batch_size samples.",
        )


def _short(loader: AuditedLoader, epoch: AuditedEpoch, length: int | None, stats: Stats) -> DataFault:
    stats.short_epochs += 1
    evidence = f"Pass {epoch.number} over {loader.dataset_name} "
    evidence += f"gave {counted(epoch.batches, 'batch')}" if epoch.batches else "was empty"
    evidence += f", where len() is {length}." if length else "."
    if stats.short_epochs > 1:
        evidence += f" {stats.short_epochs} of {epoch.number} passes have ended early."
    # The length of a sampler, or of a library's iterator, is often only an estimate.
    is_certain = loader.is_stream or not epoch.batches
    if loader.certain_length == 0 and not loader.drop_last and not torch.is_grad_enabled():  # no data for validation
        is_certain = False
    return DataFault("short-epoch", evidence, _advice_for_short(loader, length, stats), is_certain)


def _advice_for_short(loader: AuditedLoader, length: int | None, stats: Stats) -> str:
    if loader.is_prefetch:
        return "The source itself stops early. Check that it can be read again, and that its len() is right."
    has_had_batches = stats.short_epochs < stats.iter_calls
    if loader.certain_length is not None or not (length or has_had_batches):
        owner = "each worker" if loader.is_stream and loader.workers > 1 else "the loader"
        if loader.drop_last:
            return f"With drop_last=True, {owner} needs at least batch_size samples. Set drop_last=False, or add data."
        return "Check that the dataset has samples, and with several ranks that each gets some."
    advice = f"Make {loader.iter_method} start afresh at each call, and give as much as its __len__ says."
    if loader.is_stream and loader.workers > 1:
        advice += " Check that it is split between the workers only once."
    if loader.is_stream and loader.drop_last:
        advice += " With drop_last=True, each worker drops its own last batch."
    return f"{advice} A source that resets itself only at its StopIteration needs unstall.prefetch. {_FIXED_STEPS}"


def _surplus(loader: AuditedLoader, batches: int, length: int, knows_length: bool, stats: Stats) -> DataFault | None:
    workers = loader.workers
    if "duplicate-stream" in stats.faults:
        return None
    # Samples that are augmented differ between the workers, but the epoch is still too long.
    if 1 < workers <= length and batches >= workers * length:
        evidence = f"An epoch gave {batches} batches from {workers} workers, where len() is {length}."
        return duplicate_stream(loader, evidence)
    evidence = f"An epoch gave {counted(batches, 'batch')}, where len() is {length}."
    if batches - length < workers and not loader.drop_last:
        return _too_long(loader, evidence) if knows_length else None
    advice = f"Make {loader.dataset_name}.__len__ count all that a pass gives on this rank. {_FIXED_STEPS}"
    return DataFault("wrong-length", evidence, advice)


def _too_long(loader: AuditedLoader, evidence: str) -> DataFault:
    return DataFault(
        "wrong-length",
        f"{evidence} Each of the {loader.workers} workers of {loader.dataset_name} ends with a short batch of its own, "
        "and a trainer or a schedule that goes by len() leaves out the last ones.",
        "Give each worker a multiple of batch_size samples, or remove __len__, or set steps_per_epoch=N.",
    )
