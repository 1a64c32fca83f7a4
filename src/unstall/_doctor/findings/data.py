"""The findings which mean that training sees other data than was meant."""

from unstall._doctor.findings.base import Finding, iter_method_name
from unstall._doctor.formatting import counted
from unstall._doctor.measures import Measures
from unstall._doctor.recording.stats import WrongLengthEpoch

# What the first samples of two workers need, if they are to show that the workers read the same stream.
_MIN_DISTINCT_SAMPLES = 3  # constants and toggles are the same in any shard
_MIN_DISTINCT_SHARE = 0.25  # a stream that cycles through a few values is the same in any shard
_MIN_SAMPLES_IN_ANY_ORDER = 8

_MAX_EXAMPLES = 3  # of short epochs


def duplicate_stream(measures: Measures) -> Finding | None:
    """Finds that every worker reads the whole of an iterable dataset."""
    setup = measures.setup
    if not setup.iterable or measures.workers < 2:
        return None
    evidence = _evidence_from_samples(measures) or _evidence_from_length(measures)
    if evidence is None:
        return None
    return Finding(
        "duplicate-stream",
        f"{evidence} Every worker reads {setup.dataset} whole, so an epoch has each sample {measures.workers} times.",
        "In __iter__, let each worker take its own share: info = torch.utils.data.get_worker_info(), then "
        "files[info.id::info.num_workers], or itertools.islice(items, info.id, None, info.num_workers). "
        "Or set num_workers=1.",
    )


def _evidence_from_samples(measures: Measures) -> str | None:
    streams = list(measures.stats.tasks.digests.values())
    if len(streams) < 2 or not all(_is_same_stream(streams[0], stream) for stream in streams[1:]):
        return None
    return f"The first {min(map(len, streams))} samples were the same in each of {len(streams)} workers."


def _evidence_from_length(measures: Measures) -> str | None:
    """Samples that are augmented differ between the workers, but the epoch is still too long."""
    epoch = measures.stats.overlong_epoch
    workers = measures.workers
    if epoch is None or epoch.length is None:
        return None
    if epoch.length < workers or epoch.batches < workers * epoch.length:
        return None
    return f"An epoch gave {epoch.batches} batches from {workers} workers, where len() is {epoch.length}."


def _is_same_stream(first: list[int | None], second: list[int | None]) -> bool:
    """Whether the digests of two workers' first samples show that they read the same stream."""
    count = min(len(first), len(second))
    first = first[:count]
    second = second[:count]
    distinct = set(first)
    if None in distinct or len(distinct) < _MIN_DISTINCT_SAMPLES:
        return False
    if len(distinct) == count and count >= _MIN_SAMPLES_IN_ANY_ORDER:  # each worker may shuffle for itself
        return distinct == set(second)
    return first == second and len(distinct) >= _MIN_DISTINCT_SHARE * count


def short_epoch(measures: Measures) -> Finding | None:
    """Finds epochs that were empty, or that ended by themselves before ``len()``."""
    stats = measures.stats
    if not stats.short_epoch_count:
        return None
    latest = list(stats.short_epochs)[-_MAX_EXAMPLES:]
    examples = "; ".join(map(_describe_epoch, latest))
    evidence = f"{stats.short_epoch_count} of {counted(stats.iter_calls, 'pass')} ended early: {examples}."
    return Finding("short-epoch", evidence, _short_epoch_advice(measures))


def _describe_epoch(epoch: WrongLengthEpoch) -> str:
    description = f"pass {epoch.number} gave {counted(epoch.batches, 'batch')}"
    if epoch.length:
        description += f" where len() is {epoch.length}"
    return description


def _short_epoch_advice(measures: Measures) -> str:
    if measures.setup.kind == "prefetch":
        return "The source itself stops early. Check that it can be read again, and that its len() is right."
    claims_batches = any(epoch.length for epoch in measures.stats.short_epochs)
    if not measures.batches and not claims_batches:
        return "Check that the dataset has samples on this rank, and at least batch_size of them if drop_last is set."
    return (
        f"Make {iter_method_name(measures)} start afresh at each call, and give as much as its __len__ says. "
        "A source that resets itself only at its StopIteration needs unstall.prefetch(source). "
        "If passes are meant to differ, steps_per_epoch=N on unstall.DataLoader gives every epoch N batches."
    )


def same_shuffle(measures: Measures) -> Finding | None:
    """Finds that a sampler with ``set_epoch`` gives the same order from one epoch to the next."""
    repeats = measures.stats.repeated_orders
    later_epochs = measures.stats.steps.epochs - 1
    if not repeats:
        return None
    if repeats == 1 and later_epochs > 1:  # a pass that was made before training, for statistics or a look
        return None
    return Finding(
        "same-shuffle",
        f"{measures.setup.sampler} repeated its last order in {repeats} of {counted(later_epochs, 'later epoch')}.",
        "Call sampler.set_epoch(epoch) before each epoch's loop. "
        "With steps_per_epoch, unstall.DataLoader calls set_epoch itself.",
    )
