"""Training sees other data than was meant."""

from unstall._doctor.findings.base import Finding, pass_method
from unstall._doctor.measures import Measures
from unstall._doctor.words import counted

_LEAST_DISTINCT = 3  # samples: constants and toggles are the same in any shard
_LEAST_TO_COMPARE_UNORDERED = 8
_LEAST_DISTINCT_SHARE = 0.25  # a stream that cycles through a few values is the same in any shard
_EXAMPLES = 3


def duplicate_stream(measures: Measures) -> Finding | None:
    setup, stats, workers = measures.setup, measures.stats, measures.workers
    if not setup.iterable or workers < 2:
        return None
    streams, long = list(stats.tasks.digests.values()), stats.overlong
    if len(streams) >= 2 and all(_is_same(streams[0], other) for other in streams[1:]):
        evidence = f"The first {min(map(len, streams))} samples were the same in each of {len(streams)} workers."
    elif long is not None and long.length and long.length >= workers and long.batches >= workers * long.length:
        evidence = f"An epoch gave {long.batches} batches from {workers} workers, where len() is {long.length}."
    else:
        return None
    return Finding(
        "duplicate-stream",
        f"{evidence} Every worker reads {setup.dataset} whole, so an epoch has each sample {workers} times.",
        "In __iter__, let each worker take its own share: info = torch.utils.data.get_worker_info(), then "
        "files[info.id::info.num_workers], or itertools.islice(items, info.id, None, info.num_workers). "
        "Or set num_workers=1.",
    )


def _is_same(one: list[int | None], other: list[int | None]) -> bool:
    count = min(len(one), len(other))
    one, other = one[:count], other[:count]
    distinct = set(one)
    if None in distinct or len(distinct) < _LEAST_DISTINCT:
        return False
    if len(distinct) == count >= _LEAST_TO_COMPARE_UNORDERED:  # each worker may shuffle for itself
        return distinct == set(other)
    return one == other and len(distinct) >= _LEAST_DISTINCT_SHARE * count


def short_epoch(measures: Measures) -> Finding | None:
    setup, stats = measures.setup, measures.stats
    if not stats.short_epochs:
        return None
    examples = "; ".join(
        f"pass {one.number} gave {counted(one.batches, 'batch')}" + (f" where len() is {one.length}" * bool(one.length))
        for one in list(stats.short)[-_EXAMPLES:]
    )
    if setup.kind == "prefetch":
        advice = "The source itself stops early. Check that it can be read again, and that its len() is right."
    elif not measures.batches and not any(one.length for one in stats.short):
        advice = "Check that the dataset has samples on this rank, and at least batch_size of them if drop_last is set."
    else:
        advice = (
            f"Make {pass_method(measures)} start afresh at each call, and give as much as its __len__ says. "
            "A source that resets itself only at its StopIteration needs unstall.prefetch(source). "
            "If passes are meant to differ, steps_per_epoch=N on unstall.DataLoader gives every epoch N batches."
        )
    evidence = f"{stats.short_epochs} of {counted(stats.passes, 'pass')} ended early: {examples}."
    return Finding("short-epoch", evidence, advice)


def same_shuffle(measures: Measures) -> Finding | None:
    """One repeat among several epochs is a pass that was made before training, for statistics or a look."""
    repeats, later = measures.stats.repeated_orders, measures.stats.steps.epochs - 1
    if not repeats or (repeats == 1 and later > 1):
        return None
    return Finding(
        "same-shuffle",
        f"{measures.setup.sampler} repeated its last order in {repeats} of {counted(later, 'later epoch')}.",
        "Call sampler.set_epoch(epoch) before each epoch's loop. "
        "With steps_per_epoch, unstall.DataLoader calls set_epoch itself.",
    )
